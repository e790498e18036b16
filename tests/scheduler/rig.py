"""A supervisor with its scheduler, the real state machine, and a log of one member whose faults a test chooses."""

import asyncio
import contextlib
import functools
import random

from hasched.controller.replication.replica import Unavailable
from hasched.controller.supervisor import Supervisor
from hasched.model.cluster import Facts
from hasched.model.commands import ApplyConfig, Call, Decide, Done, Register, Report, Submission, Submit
from hasched.model.configfile import parse_config
from hasched.model.jobs import Exit, JobSpec
from hasched.scheduler.inline import InlineLauncher, MemoryStore
from hasched.state import State, apply_calls, validate_state
from hasched_raft.memory import VirtualLoop

EPOCH = 1_900_000_000.0


def virtual(test):
    """Runs an async test on a virtual clock."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(*args, **kwargs))

    return run


async def until(condition, seconds=600.0):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


class LoneReplica:
    name = "c1"
    level = 1
    voters = ("c1", "c2", "c3")

    def __init__(self):
        self.state = State()
        self.leading = False
        self.latency = 0.002
        self.transfers = 0
        self.commands = []
        self.fate = lambda command: "apply"
        """Or `drop`, for a call that is lost, or `unknown`, for one that applies although its answer is lost."""
        self._listeners = []
        self._last = 0.0

    def wall(self):
        return EPOCH + asyncio.get_running_loop().time()

    def listen(self, listener):
        self._listeners.append(listener)

    def lead(self, leading=True):
        self.leading = leading
        for listener in self._listeners:
            listener.leadership(leading)

    def apply(self, command, user=""):
        """As an entry from whoever leads."""
        self.commands.append(command)
        (result,), changes = apply_calls(self.state, self.wall(), 0.0, [Call(command, user, admin=True)], self.level)
        for listener in self._listeners:
            listener.applied(len(self.commands), changes)
        return result

    def propose(self, call):
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def settle():
            fate = self.fate(call.command) if self.leading else "drop"
            result = None if fate == "drop" else self.apply(call.command)
            if future.done():
                return
            if fate == "apply":
                future.set_result(result)
            else:
                future.set_exception(Unavailable("no answer", maybe_applied=True))

        self._last = max(self._last + 1e-6, loop.time() + self.latency)
        loop.call_at(self._last, settle)
        return future

    async def commit(self, command):
        return await self.propose(Call(command))

    async def transfer(self):
        self.transfers += 1
        self.lead(False)
        return "c2"


class Rig:
    def __init__(self, config="", *, cpus=4, hosts=1, leading=True, launcher=None, store=None):
        self.replica = LoneReplica()
        self.store = store or MemoryStore()
        self.soft = []
        self.launcher = launcher or InlineLauncher(self.replica.wall, self.store)
        self.supervisor = Supervisor(self.replica, lambda: self.soft, self.launcher, random.Random(1))
        self._setup = config, cpus, hosts, leading

    async def __aenter__(self):
        config, cpus, hosts, leading = self._setup
        self.configure(config)
        for number in range(1, hosts + 1):
            self.replica.apply(Register(f"w{number}", Facts(cpus, 4096 * cpus), "journal", "boot"))
        if leading:
            self.replica.lead()
        self._task = asyncio.create_task(self.supervisor.run())
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task
        validate_state(self.state)

    @property
    def state(self):
        return self.replica.state

    def configure(self, text):
        assert isinstance(self.replica.apply(ApplyConfig(parse_config(text), text)), Done)

    def submit(self, count=1, user="ann", **spec):
        result = self.replica.apply(Submit((Submission(JobSpec(command=("true",), **spec)),) * count), user)
        assert isinstance(result, Done), result
        return result.ids

    def running(self):
        return sorted(job.id for job in self.state.jobs.values() if job.live_attempt)

    def finish(self, *ids):
        for job_id in ids:
            attempt = self.state.jobs[job_id].live_attempt
            outcome = "stopped" if attempt.stop else "exited"
            exits = tuple(Exit(job_id, attempt.number, share.host, outcome, 0) for share in attempt.allocation.shares)
            self.replica.apply(Report("journal", exits))

    def batches(self):
        return [command for command in self.replica.commands if isinstance(command, Decide)]

    async def export(self, path):
        await self.supervisor.flush_recording()
        path.write_bytes(self.store.data)
        return path
