"""Replicas with their real files and real raft, on a virtual clock and a network in memory."""

import asyncio
import functools
import inspect
import random

import pytest
from msgspec.structs import replace

from hasched.controller.replication.members import Members
from hasched.controller.replication.replica import Replica
from hasched.controller.replication.witness import Witness
from hasched.controller.settings import Addresses, ControllerSettings
from hasched.deploy.bootstrap import bootstrap_member, first_state
from hasched.model.commands import Submission, Submit
from hasched.model.jobs import JobSpec
from hasched.model.levels import LEVEL
from hasched.persistence.disk import DAMAGED, FolderDisk
from hasched.state import digest
from hasched_raft import Limits
from hasched_raft.membership import name_of
from hasched_raft.memory import MemoryHub, VirtualLoop

THREE = ("c1", "c2", "c3")
ONE_JOB = Submit((Submission(JobSpec(command=("true",))),))


def place(host):
    return Addresses(f"https://{host}:1", f"{host}:2", f"{host}:3")


def settings_of(name, names=THREE, **places):
    return ControllerSettings(name=name, cluster_id="test", members={each: place(each) for each in names} | places)


class Group:
    def __init__(self, folder):
        self.folder, self.hub = folder, MemoryHub(random.Random(0))
        self.closed = set()
        """Who cannot reach whom on which port."""
        self.replicas, self.members, self.witnesses, self._tasks = {}, {}, {}, {}
        self.hub.tap, self._passed = self._pass_standing, {}

    def _pass_standing(self, sender, receiver, message):
        """On the real network, each connection opens with this."""
        one, other = self.replicas.get(name_of(sender)), self.replicas.get(name_of(receiver))
        if one and other and (sender, receiver) not in self.hub.blocked:
            news = (one.node, other.node, one.applied, one.leader)
            if news != self._passed.get((sender, receiver)):
                self._passed[sender, receiver] = news
                self.witnesses[other.name].hear_peer(sender, self.witnesses[one.name].standing())
        return message

    async def bootstrap(self, names=THREE, start=None, level=LEVEL):
        self.names, state = names, first_state("root")[0]
        state.header = replace(state.header, level=level)
        for name in names:
            (self.folder / name).mkdir()
            bootstrap_member(self.folder / name, "test", state)
        for name in start or names:
            self.start(name)
        return await self.leader()

    def start(self, name, added=0, **places):
        def network():
            return self.hub.network(settings.member_id, members.encode_info)

        async def probe(peer, addresses, port):
            if (name, peer, port) in self.closed:
                raise ConnectionRefusedError

        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        options = {"limits": Limits(tail_entries=0), "snapshot_interval": 0.5, "rng": random.Random(name)}
        settings = replace(settings_of(name, (*self.names, name), **places), added={name: added})
        disk = FolderDisk(folder, "test")
        replica = self.replicas[name] = Replica(settings.member_id, settings.member_ids, disk, network, **options)
        stored = self.witnesses[name].watermark if name in self.witnesses else None
        witness = self.witnesses[name] = Witness(replica, b"", stored, disk.keep_for_good)
        members = self.members[name] = Members(settings, replica, lambda: None, lambda *_: None, folder, probe, witness)
        self._tasks[name] = [asyncio.create_task(each.run()) for each in (replica, members, witness)]
        return replica

    async def stop(self, *names):
        for name in names:
            del self.replicas[name]
            for task in self._tasks.pop(name):
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task

    async def ended(self, name):
        """Waits for a replica to stop by itself, and raises what stopped it."""
        del self.replicas[name]
        replica, *others = self._tasks.pop(name)
        for task in others:
            task.cancel()
        await asyncio.wait_for(replica, 60)

    async def leader(self):
        return await until(lambda: next((each for each in self.replicas.values() if each.leading), None))

    def others(self, replica):
        return [name for name in self.names if name != replica.name]

    async def settle(self):
        """Until every running member votes, and holds the same state."""

        def agreed():
            all_ = self.replicas.values()
            voting = all(each.role in ("leader", "follower") and not each.damage for each in all_)
            return voting and len({each.applied for each in all_}) == 1

        await until(agreed)
        assert len({digest(each.state.capture()) for each in self.replicas.values()}) == 1

    def set_aside(self, name):
        return (self.folder / name / DAMAGED).exists()


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.05)
    return value


def in_group(test):
    """Runs an async test on a virtual clock, with a `Group` as its first argument."""

    async def run(folder, arguments):
        group = Group(folder)
        try:
            await test(group, **arguments)
        finally:
            await group.stop(*group.replicas)

    @functools.wraps(test, assigned=("__name__", "__doc__"))
    def wrapper(tmp_path, **arguments):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(run(tmp_path, arguments))

    first, *rest = inspect.signature(test).parameters.values()
    wrapper.__signature__ = inspect.Signature([first.replace(name="tmp_path"), *rest])
    del wrapper.__wrapped__
    return wrapper
