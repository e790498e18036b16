"""The faults. Each is a context manager: it strikes on entry, and on exit heals and waits for its process to be back.

Each records what harm the promises allow it to do, and the checker excuses nothing else. A fault that is left by an
exception does not heal, since its cluster is then thrown away. Faults on processes must not overlap on one node.
"""

import asyncio
import random
import resource
import signal
import sqlite3
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from hasched.persistence.disk import DAMAGED
from hasched.scheduler.launch import PID_FILE
from hasched.worker.keeper.journal.file import JOURNAL_FILE
from hasched.worker.keeper_link import end_keeper
from hasched_soak.evidence import Fault
from hasched_soak.real.network import Way
from hasched_soak.real.processes import descendants, send
from hasched_soak.real.rig import CLIENT, Rig, until

Direction = Literal["both", "in", "out"]
Lasting = AsyncIterator[None]
_ARROWS = {"both": "<->", "out": "->", "in": "<-"}


class Faults:
    """Deals faults to a rig. Each is logged before it strikes, with the harm that it may do, until it has healed."""

    def __init__(self, rig: Rig, log: list[Fault], rng: random.Random) -> None:
        self._rig, self._log, self._rng = rig, log, rng

    @contextmanager
    def recorded(self, kind: str, target: str, **harm: Any) -> Iterator[None]:
        fault = Fault(kind=kind, target=target, start=self._rig.now(), end=self._rig.now(), **harm)
        self._log.append(fault)
        self._rig.note(f"begin {kind} {target}")
        try:
            yield
        finally:
            fault.end = self._rig.now()
            self._rig.note(f"end {kind} {target}")

    def _absence(self, *nodes: str) -> dict[str, Any]:
        workers = tuple(node for node in nodes if node in self._rig.site.workers)
        return {"cuts": workers, "control": len(workers) < len(nodes)}

    # Processes

    @asynccontextmanager
    async def kill(self, *nodes: str, number: int = signal.SIGKILL) -> Lasting:
        """Of a worker, only the agent."""
        kind = "kill" if number == signal.SIGKILL else "stop"
        with self.recorded(
            kind, nodes[0] if len(nodes) == 1 else f"several {','.join(nodes)}", **self._absence(*nodes)
        ):
            await asyncio.gather(*(self._rig.stop(node, number) for node in nodes))
            yield
            await asyncio.gather(*map(self._rig.start, nodes))

    @asynccontextmanager
    async def pause(self, node: str) -> Lasting:
        with self.recorded("pause", node, **self._absence(node)), _paused(self._rig.pid(node)):
            yield

    async def scheduler_pid(self, controller: str) -> int:
        async def probe() -> int | None:
            with suppress(OSError, ValueError):
                pid = int((self._rig.home(controller) / PID_FILE).read_text())
                # The file outlives a controller that was killed, and the id may be another process's by now.
                return pid if pid in descendants(self._rig.pid(controller)) else None
            return None

        return await until(f"{controller} to start a scheduler", probe)

    @asynccontextmanager
    async def kill_scheduler(self, controller: str) -> Lasting:
        pid = await self.scheduler_pid(controller)
        with self.recorded("kill-scheduler", controller):
            send([pid], signal.SIGKILL)
            yield

    @asynccontextmanager
    async def pause_scheduler(self, controller: str) -> Lasting:
        pid = await self.scheduler_pid(controller)
        with self.recorded("pause-scheduler", controller), _paused(pid):
            yield

    @asynccontextmanager
    async def kill_keeper(self, worker: str) -> Lasting:
        with self.recorded("kill-keeper", worker, destroys=(worker,), unfences=(worker,)):
            await self._kill_keeper(worker)
            yield
            await self._rig.start(worker)

    async def _kill_keeper(self, worker: str, *, with_jobs: bool = False) -> None:
        keeper = self._rig.keeper_pid(worker)
        if with_jobs:
            # Stopped first, so that it can neither start a process nor see one end.
            send([keeper], signal.SIGSTOP)
            for _ in range(2):
                send(descendants(keeper), signal.SIGKILL)
        send([keeper], signal.SIGKILL)

        async def is_gone() -> bool:
            return keeper is None or self._rig.keeper_pid(worker) != keeper

        await until(f"the keeper of {worker} to die", is_gone, "run")

    @asynccontextmanager
    async def pause_keeper(self, worker: str) -> Lasting:
        harm = {"cuts": (worker,), "unfences": (worker,)}
        with self.recorded("pause-keeper", worker, **harm), _paused(self._rig.keeper_pid(worker)):
            yield

    @asynccontextmanager
    async def crash_host(self, worker: str, *, damage_journal: bool = False) -> Lasting:
        """The agent, the keeper and every job."""
        with self.recorded("corrupt" if damage_journal else "crash-host", worker, destroys=(worker,)):
            await self._rig.stop(worker)
            await self._kill_keeper(worker, with_jobs=True)
            if damage_journal:
                journal = self._rig.home(worker) / JOURNAL_FILE
                zero(journal, journal.stat().st_size // 2, min(64, journal.stat().st_size // 4))
            yield
            await self._rig.start(worker)

    @asynccontextmanager
    async def shut_down(self, worker: str) -> Lasting:
        """The agent is stopped, and then the keeper, which ends its jobs."""
        with self.recorded("shutdown", worker, destroys=(worker,)):
            await self._rig.stop(worker, signal.SIGTERM)
            await end_keeper(self._rig.home(worker))
            yield
            await self._rig.start(worker)

    @asynccontextmanager
    async def fail_starts(self, worker: str, cause: Literal["prolog", "tmp_dir"]) -> Lasting:
        """Its prolog fails, or no job can be given a `TMPDIR`. The host may be drained for it, even afterwards."""
        rig, before = self._rig, self._rig.settings[worker]
        with self.recorded("unhealthy", worker):
            async with self.kill(worker):
                # No folder can be made in /proc, though it passes for a disk with room.
                rig.settings[worker] = before | {cause: {"prolog": "false", "tmp_dir": "/proc"}[cause]}
            yield
            async with self.kill(worker):
                rig.settings[worker] = before

    # The network

    def _ways(self, node: str, others: Sequence[str] = (), direction: Direction = "both") -> list[Way]:
        site = self._rig.site
        others = others or (*(site.controllers if node in site.workers else self._rig.nodes), self._rig.spare)
        out = [(node, other) for other in others if other != node]
        back = [(other, node) for _, other in out]
        return {"both": out + back, "out": out, "in": back}[direction]

    @asynccontextmanager
    async def partition(self, node: str, others: Sequence[str] = (), direction: Direction = "both") -> Lasting:
        """Cuts the node off from `others`, by default all nodes. Clients still reach it, unless they are named."""
        ways = self._ways(node, others, direction)
        kind = "partition" if direction == "both" else "one-way"
        target = f"{node} {_ARROWS[direction]} {','.join(others) or 'all'}"
        with self.recorded(kind, target, **self._network_harm(node, others)), self._rig.network.cut(ways):
            yield
            if self._rng.random() < 0.5:
                self._rig.network.drop(ways)

    def _network_harm(self, node: str, others: Sequence[str]) -> dict[str, Any]:
        """A controller that is cut off from its peers stops leading, so it keeps no worker off for long."""
        named = [each for each in (node, *others) if each != CLIENT]
        return self._absence(*named) if node in self._rig.site.controllers else self._absence(node)

    @asynccontextmanager
    async def delay(self, node: str, seconds: float) -> Lasting:
        target, ways = f"{node} by {seconds:.2f} s", self._ways(node)
        with self.recorded("delay", target, **self._absence(node)), self._rig.network.delay(ways, seconds):
            yield

    @asynccontextmanager
    async def drop(self, node: str) -> Lasting:
        """Its connections are closed again and again, those of clients too."""

        async def keep_dropping() -> None:
            while True:
                self._rig.network.drop([*self._ways(node), (CLIENT, node)])
                await asyncio.sleep(self._rng.uniform(0.1, 1.0))

        with self.recorded("drop", node, **self._absence(node)):
            task = asyncio.create_task(keep_dropping())
            try:
                yield
            finally:
                task.cancel()

    @asynccontextmanager
    async def close_ports(self, controller: str) -> Lasting:
        """Nobody can dial its link port, nor the load its API, while raft goes on. It must not stay the leader."""
        rig = self._rig
        api, _, link = rig.cluster.layout.ports[controller]

        async def does_not_lead() -> bool:
            view = await rig.health(controller)
            return not view or view["role"] != "leader"

        harm = {"control": True, "cuts": rig.site.workers}
        with self.recorded("unreachable", controller, **harm), rig.network.closed(api), rig.network.closed(link):
            await until(f"{controller}, which nobody can reach, to hand over", does_not_lead)
            yield

    # Disks and clocks

    @asynccontextmanager
    async def wipe_controller(self, controller: str) -> Lasting:
        """It ends only once the controller has rejoined, and no other disk may be harmed until then."""
        with self.recorded("wipe", controller, control=True):
            await self._rig.stop(controller)
            self._rig.wipe(controller)
            yield
            await self._rig.start(controller)
            await self._rig.rejoined(controller)

    @asynccontextmanager
    async def corrupt(self, controller: str, file: str) -> Lasting:
        """Zeroes a block in the middle of a database. Otherwise it is like `wipe_controller`."""
        home = self._rig.home(controller)
        with self.recorded("corrupt", f"{controller} {file}", control=True):
            await self._rig.stop(controller)
            before = set((home / DAMAGED).glob("*"))
            await asyncio.to_thread(_zero_middle_page, home / file)
            yield
            await self._rig.start(controller)

            async def noticed() -> bool:
                return bool(set((home / DAMAGED).glob("*")) - before)

            await until(f"{controller} to notice the damage to its {file}", noticed, "P6")
            await self._rig.rejoined(controller)

    @asynccontextmanager
    async def wipe_worker(self, worker: str) -> Lasting:
        """Under its running agent, keeper and jobs."""
        with self.recorded("wipe", worker, destroys=(worker,)):
            ended = self._rig.let_end(worker)
            self._rig.wipe(worker)

            async def has_ended() -> bool:
                return ended.done()

            await until(f"the agent of {worker} to notice that its folder is gone", has_ended)
            yield
            await self._rig.start(worker)

    @asynccontextmanager
    async def fill_disk(self, controller: str) -> Lasting:
        with self.recorded("disk-full", controller, control=True):
            pid = self._rig.pid(controller)
            _limit_files([pid, *descendants(pid)], full=True)
            yield
            _limit_files([pid, *descendants(pid)], full=False)

    @asynccontextmanager
    async def fill_worker_disk(self, worker: str) -> Lasting:
        with self.recorded("disk-full", worker):
            pids = [self._rig.pid(worker), self._rig.keeper_pid(worker)]
            _limit_files(pids, full=True)
            yield
            _limit_files([*pids, self._rig.keeper_pid(worker)], full=False)

    @asynccontextmanager
    async def skew(self, node: str, seconds: float) -> Lasting:
        """The wall clock of all the node's processes jumps, and jumps back."""
        with self.recorded("skew", f"{node} by {seconds:+.0f} s"):
            self._rig.set_skew(node, seconds)
            yield
            self._rig.set_skew(node, 0)


@contextmanager
def _paused(pid: int | None) -> Iterator[None]:
    send([pid], signal.SIGSTOP)
    try:
        yield
    finally:
        send([pid], signal.SIGCONT)


def _limit_files(pids: Sequence[int | None], *, full: bool) -> None:
    """With no room for any file to have a first byte, every write fails."""
    for pid in filter(None, pids):
        with suppress(ProcessLookupError):
            _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0 if full else hard, hard))


def zero(path: Path, offset: int, size: int) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(size))


def _zero_middle_page(path: Path) -> None:
    """The database is first rid of its free pages and its write-ahead log, either of which could hide the damage."""
    with closing(sqlite3.connect(path)) as database:
        database.execute("VACUUM")
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (size,) = database.execute("PRAGMA page_size").fetchone()
    zero(path, path.stat().st_size // size // 2 * size, size)
