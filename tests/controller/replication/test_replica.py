"""Replicas with their real files and real raft, on a virtual clock and a network in memory."""

import asyncio
import functools
import inspect
import random
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from hasched.controller.replication import proposals
from hasched.controller.replication.addresses import load_addresses
from hasched.controller.replication.members import Members
from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.service.base import Caller
from hasched.controller.service.jobs import Jobs
from hasched.controller.service.submit import Submitter
from hasched.controller.settings import Addresses, ControllerSettings
from hasched.deploy.bootstrap import bootstrap_member, first_state
from hasched.model.api.jobs import SubmitRequest
from hasched.model.commands import Audit, Call, Control, Refusal, RequestKey, Selector, Submission, Submit
from hasched.model.errors import Invalid
from hasched.model.jobs import Dependency, JobSpec
from hasched.persistence.disk import DAMAGED, SNAPSHOT_FILE, FolderDisk
from hasched.state import digest, store
from hasched_raft import Limits
from hasched_raft.memory import MemoryHub, VirtualLoop
from hasched_storage.errors import DiskFull

THREE = ("c1", "c2", "c3")
ONE_JOB = Submit((Submission(JobSpec(command=("true",))),))


def place(host):
    return Addresses(f"https://{host}:1", f"{host}:2", f"{host}:3")


def settings_of(name, names=THREE, **places):
    return ControllerSettings(name=name, cluster_id="test", members={each: place(each) for each in names} | places)


class Group:
    def __init__(self, folder):
        self.folder, self.hub = folder, MemoryHub(random.Random(0))
        self.replicas, self.members, self._tasks = {}, {}, {}

    async def bootstrap(self, names=THREE, start=None):
        self.names, state = names, first_state("root")[0]
        for name in names:
            (self.folder / name).mkdir()
            bootstrap_member(self.folder / name, "test", state)
        for name in start or names:
            self.start(name)
        return await self.leader()

    def start(self, name, **places):
        def network():
            return self.hub.network(name, members.encode_info)

        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        options = {"limits": Limits(tail_entries=0), "snapshot_interval": 0.5, "rng": random.Random(name)}
        replica = self.replicas[name] = Replica(name, self.names, FolderDisk(folder, "test"), network, **options)
        settings = settings_of(name, self.names, **places)
        members = self.members[name] = Members(settings, replica, lambda: None, lambda *_: None, folder)
        self._tasks[name] = [asyncio.create_task(replica.run()), asyncio.create_task(members.run())]
        return replica

    async def stop(self, *names):
        for name in names:
            del self.replicas[name]
            for task in self._tasks.pop(name):
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task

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


@pytest.fixture(autouse=True)
def keep_none(monkeypatch):
    monkeypatch.setattr(store, "KEEP_ENDED", 0)


async def archive_a_job(leader):
    (id_,) = (await leader.commit(ONE_JOB, "alice")).ids
    await leader.commit(Control("cancel", Selector((id_,))), "alice")
    await asyncio.sleep(2)
    return id_


async def damage_the_history(group, leader):
    id_ = await archive_a_job(leader)
    with closing(sqlite3.connect(group.folder / leader.name / SNAPSHOT_FILE)) as file, file:
        assert file.execute("UPDATE history SET record = replace(record, 'alice', 'clice')").rowcount == 1
    return id_


async def submit_after(replica, id_):
    spec = JobSpec(command=("true",), after=(Dependency(id_, "ended"),))
    return await Submitter(replica).submit(Caller("alice", "user"), SubmitRequest(jobs=(spec,)))


@in_group
async def test_calls_share_entries_and_apply_in_their_order(group):
    leader = await group.bootstrap()
    before = leader.applied
    results = await asyncio.gather(*(leader.propose(Call(ONE_JOB, "alice")) for _ in range(600)))
    assert [result.ids for result in results] == [(id_,) for id_ in range(1, 601)]
    assert leader.applied - before < 20
    await group.settle()


@in_group
async def test_calls_beyond_the_bounds_are_refused_and_change_nothing(group, monkeypatch):
    leader = await group.bootstrap(("c1",))
    assert isinstance(await leader.commit(Audit("x", "x" * proposals.MAX_CALL_BYTES)), Refusal)
    monkeypatch.setattr(proposals, "MAX_WAITING_BYTES", 1000)
    results = await asyncio.gather(*(leader.propose(Call(ONE_JOB, "alice")) for _ in range(50)), return_exceptions=True)
    shed = [each for each in results if isinstance(each, Unavailable)]
    assert shed and not any(each.maybe_applied for each in shed)
    assert leader.state.next_id - 1 == len(results) - len(shed) > 0


@in_group
async def test_a_cut_off_leader_answers_nothing_and_a_retry_applies_once(group):
    old, key = await group.bootstrap(), RequestKey("k", "digest")
    group.hub.blocked |= {(name, old.name) for name in group.others(old)}
    write, read = await asyncio.gather(old.commit(ONE_JOB, "alice", key=key), old.barrier(), return_exceptions=True)
    assert isinstance(read, Unavailable) and write.maybe_applied and not old.leading

    new = await group.leader()
    assert new.state.next_id == 2
    assert (await new.commit(ONE_JOB, "alice", key=key)).ids == (1,)
    group.hub.heal()
    await group.settle()
    assert old.state.next_id == 2


@in_group
async def test_a_member_whose_snapshot_cannot_be_written_leaves_and_loses_nothing(group, monkeypatch):
    def full(*_):
        raise DiskFull("the disk is full")

    leader = await group.bootstrap()
    with monkeypatch.context() as patch:
        patch.setattr(leader.disk, "write", full)
        id_ = await archive_a_job(leader)
        await until(lambda: leader.problem == "the disk is full")
        await (await group.leader()).commit(ONE_JOB, "alice")
    await group.settle()
    assert leader.history.job(id_).state == "cancelled" and not group.set_aside(leader.name)


@pytest.mark.parametrize("read", [lambda replica, id_: Jobs(replica, None).find(id_), submit_after])
@in_group
async def test_damage_that_a_reader_finds_is_rebuilt_with_no_restart(group, read):
    old = await group.bootstrap()
    id_ = await damage_the_history(group, old)
    with pytest.raises(Unavailable, match="is damaged"):
        await read(old, id_)
    await until(lambda: group.set_aside(old.name))
    await group.settle()
    assert old.history.job(id_).user == "alice"


@in_group
async def test_a_damaged_member_hands_over_and_votes_until_it_can_be_spared(group):
    old = await group.bootstrap()
    id_ = await damage_the_history(group, old)
    away, heir = group.others(old)
    await group.stop(away)
    with pytest.raises(Unavailable):
        await Jobs(old, None).find(id_)
    await asyncio.sleep(10)
    assert (await group.leader()).name == heir and not group.set_aside(old.name)
    assert [view.name for view in group.members[heir].views() if view.info and view.info.damaged] == [old.name]
    await group.replicas[heir].commit(ONE_JOB, "alice")

    group.start(away)
    await until(lambda: group.set_aside(old.name))
    await group.settle()


@in_group
async def test_damage_found_while_a_member_is_replaced_does_not_cost_the_quorum(group):
    old = await group.bootstrap()
    id_ = await damage_the_history(group, old)
    replaced = group.others(old)[0]
    await group.stop(replaced)
    shutil.rmtree(group.folder / replaced)
    group.start(replaced)
    await until(lambda: group.set_aside(old.name))
    await group.settle()
    assert [each.history.job(id_).user for each in group.replicas.values()] == ["alice"] * 3


@in_group
async def test_the_only_member_keeps_its_damaged_files_and_serves(group):
    only = await group.bootstrap(("c1",))
    id_ = await damage_the_history(group, only)
    with pytest.raises(Unavailable):
        await Jobs(only, None).find(id_)
    await asyncio.sleep(10)
    assert only.damage and (await only.commit(ONE_JOB, "alice")).ids


@in_group
async def test_a_dependency_that_the_history_has_dropped_is_named(group):
    leader = await group.bootstrap(("c1",))
    id_ = await archive_a_job(leader)
    assert (await submit_after(leader, id_)).ids
    with leader.disk.snapshots.file.writing() as writer:
        writer.connection.exec_driver_sql("DELETE FROM history")
    with pytest.raises(Invalid, match=f"there is no job {id_} any more"):
        await submit_after(leader, id_)


@in_group
async def test_a_first_member_is_recorded_only_once_it_has_stored_an_entry(group):
    leader = await group.bootstrap(start=("c1", "c2"))
    group.hub.tap = lambda sender, receiver, message: None if receiver == "c3" else message
    late = group.start("c3")
    await asyncio.sleep(5)
    assert sorted(leader.state.members) == ["c1", "c2"]
    group.members["c3"].on_info(leader.name, group.members[leader.name].encode_info())

    group.hub.tap = None
    await until(lambda: "c3" in leader.state.members)
    group.members["c3"].on_info(leader.name, group.members[leader.name].encode_info())
    await asyncio.sleep(1)
    assert late.role == "follower" and not group.set_aside("c3")


@in_group
async def test_a_learned_address_outlasts_a_restart_but_not_an_edit_of_the_settings(group):
    await group.bootstrap()
    await group.stop("c2")
    group.start("c2", c2=place("new"))
    await asyncio.sleep(3)
    await group.stop("c1", "c2")
    group.start("c1")
    assert group.members["c1"].addresses("c2") == place("new")

    folder = group.folder / "c1"
    assert load_addresses(folder, settings_of("c1", c2=place("edited")))["c2"] == place("edited")
    assert load_addresses(folder, SimpleNamespace(pin_addresses=True, members={"c2": place("c2")})) == {
        "c2": place("c2")
    }
    (folder / "moved.json").write_bytes(b"\xff{")
    assert load_addresses(folder, settings_of("c1"))["c2"] == place("c2")
