"""Starting and reaping processes, without ever touching a user's path on the keeper's loop.

Every command is started by a *starter*, which makes it the keeper's own child. A starter is busy until its child has
exec'd, so each user may keep a few busy at once. One that takes long, as on a hung file server, stops counting among
those few, and another is forked in its place: it holds up only its own job.

The keeper learns a child's id from the starter's shared memory. It looks there when the starter answers or takes long,
and before it reaps, places or kills any process.
"""

import asyncio
import contextlib
import errno
import gc
import os
import resource
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from hasched.worker.keeper.process import contained, procfs, starter, vfork
from hasched.worker.keeper.process.become import Confinement
from hasched.worker.keeper.process.plan import Plan, SpawnError
from hasched.worker.keeper.process.tracking import ProcessTree, Tracker, send, with_descendants

AT_ONCE = 4
"""For each user."""
SLOW = 0.025
"""A start that has taken this long no longer counts towards `AT_ONCE`."""
IDLE_SECONDS = 10.0
"""After which a starter ends, unless it is the last."""
_ABANDONED = 127
"""The exit code of a forked child whose work returns or raises."""
_HANDLED = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(slots=True)
class Child:
    pid: int
    ended: Callable[[], None]
    status: int | None = None
    usage: resource.struct_rusage | None = None
    _container: contained.Signals | None = None

    def mark_as_runtime(self) -> None:
        """It runs the command in a container."""
        self._container = contained.Signals(lambda: with_descendants([self.pid]) if self.status is None else [])

    def signal_command(self, number: int) -> None:
        if self._container:
            self._container.send(number, command_only=True)
        elif self.status is None:
            send([self.pid], number)

    def signal_group(self, number: int) -> None:
        if self._container:
            self._container.send(number)
        elif self.status is None:
            send([-self.pid], number)

    @property
    def signal(self) -> int | None:
        return os.WTERMSIG(self.status) if self.status is not None and os.WIFSIGNALED(self.status) else None

    @property
    def exit_code(self) -> int | None:
        if self.status is None:
            return None
        return 128 + self.signal if self.signal else os.WEXITSTATUS(self.status)


@dataclass(eq=False, slots=True)
class _Start:
    tree: ProcessTree | None
    ended: Callable[[], None]
    turns: asyncio.Semaphore
    over: asyncio.Future[SpawnError | None]
    slow: asyncio.TimerHandle | None = None
    """Set for as long as it counts towards `AT_ONCE`."""
    child: Child | None = None
    signal: int = 0
    """What the child must send itself first, since its tree got it before the child's id was known."""

    @property
    def cut_short(self) -> bool:
        """Whether the child may have ended in the middle of its work. If so, its starter never answers."""
        return bool(self.child and (self.child.signal or self.child.exit_code == _ABANDONED))


@dataclass(eq=False, slots=True)
class _Starter:
    process: Child
    channel: socket.socket
    board: starter.Board
    idle_since: float = field(default_factory=time.monotonic)

    def kill(self) -> None:
        if self.process.status is None:
            send([self.process.pid], signal.SIGKILL)


class Spawner:
    def __init__(self, tracker: Tracker) -> None:
        """Raises `Invalid` on a host that cannot start processes this way."""
        vfork.check_c_library()
        self._loop = asyncio.get_running_loop()
        self._tracker = tracker
        self._oom_score = procfs.oom_score()
        self._children: dict[int, Child] = {}
        self._turns: defaultdict[int, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
        self._waiting: set[_Start] = set()
        self._busy: dict[_Starter, _Start] = {}
        self._idle: list[_Starter] = []
        """The one that was used last comes last."""
        tracker.is_starting = self._is_starting
        self._loop.add_signal_handler(signal.SIGCHLD, self.reap)

    async def spawn(self, plan: Plan, tree: ProcessTree | None, ended: Callable[[], None]) -> Child:
        """Returns once the command runs, or its process has been killed. Raises `SpawnError`."""
        start = _Start(tree, ended, self._turns[plan.account.uid], self._loop.create_future())
        order = starter.order(plan, self._confinement(tree))
        # An idle starter may have been killed, and the keeper be yet to notice. The last try has a new one.
        for _ in range(len(self._idle) + AT_ONCE + 1):
            self._waiting.add(start)
            try:
                await start.turns.acquire()
            finally:
                self._waiting.discard(start)
            try:
                self._hand_over(start, order, plan.descriptors)
            except OSError as error:
                start.turns.release()
                raise SpawnError("start", error.errno) from None
            if failure := await start.over:
                raise failure
            if start.child:
                return start.child
            start.over = self._loop.create_future()
        raise SpawnError("start", errno.EAGAIN)

    def fork(
        self, work: Callable[[int], None], keep: Iterable[int], tree: ProcessTree | None, ended: Callable[[], None]
    ) -> tuple[Child, int]:
        """Runs `work` in a child that has only the descriptors in `keep` and a pipe, whose other end is returned."""
        ours, theirs = os.pipe()
        # Until the child has dropped the keeper's handlers, a signal to it would be passed on to the keeper's loop.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        try:
            if (pid := os.fork()) == 0:
                _run_child(work, theirs, keep)
        except OSError:
            os.close(ours)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(theirs)
        return self._register(pid, tree, ended), ours

    def interrupt(self, tree: ProcessTree, number: int) -> None:
        """Lets a signal that is about to go to the tree reach the processes that are still being started."""
        for start in self._waiting:
            if start.tree is tree:
                start.signal = number
        for each, start in self._busy.items():
            if start.tree is tree:
                start.signal = each.board.head.signal = number
        # Only now: a child whose id is not there yet has still to read the signal.
        self._collect()

    def tend(self) -> None:
        while len(self._idle) > 1 and time.monotonic() - self._idle[0].idle_since > IDLE_SECONDS:
            self._retire(self._idle[0])

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.wait4(-1, os.WNOHANG))[0]:
                self._reaped(*found)

    def _reaped(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        self._collect()
        self._tracker.reaped(pid, usage)
        if child := self._children.pop(pid, None):
            child.status, child.usage = status, usage
            child.ended()
            for each, start in self._busy.items():
                if start.child is child and start.cut_short:
                    each.kill()

    def _confinement(self, tree: ProcessTree | None) -> Confinement:
        """No child keeps the keeper's protection from the OOM killer."""
        score = tree.oom_score if tree else 0
        cgroup = os.fsencode(tree.cgroup.path) if tree and tree.cgroup else b""
        return Confinement(cgroup, tree.keyring if tree else None, score if score > self._oom_score else None)

    def _register(self, pid: int, tree: ProcessTree | None, ended: Callable[[], None]) -> Child:
        child = self._children[pid] = Child(pid, ended)
        self._tracker.own(pid, tree)
        return child

    def _collect(self) -> None:
        for each, start in self._busy.items():
            if not start.child and (pid := each.board.head.pid):
                start.child = self._register(pid, start.tree, start.ended)

    def _is_starting(self, process: procfs.Stat) -> bool:
        """A child shows in /proc a moment before its id does. Until it has run, it is in its starter's session."""
        self._collect()
        return self._tracker.knows(process.pid) or any(process.session == each.process.pid for each in self._busy)

    def _hand_over(self, start: _Start, order: bytes, descriptors: list[int]) -> None:
        if not self._idle:
            self._idle.append(self._new_starter())
        each = self._idle[-1]
        each.board.post(order, start.signal)
        # A starter that has died is found by `_answered`.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(each.channel, [b"."], descriptors)
        self._busy[self._idle.pop()] = start
        start.slow = self._loop.call_later(SLOW, self._end_turn, start)

    def _end_turn(self, start: _Start) -> None:
        self._collect()
        if start.slow:
            start.slow.cancel()
            start.slow = None
            start.turns.release()

    def _answered(self, each: _Starter) -> None:
        try:
            alive = bool(each.channel.recv(1))
        except ConnectionError:
            alive = False
        if start := self._busy.get(each):
            self._end_turn(start)
            del self._busy[each]
            each.idle_since = time.monotonic()
            self._idle.append(each)
            if not start.over.done():
                start.over.set_result(each.board.failure())
        if not alive or (start and start.cut_short):
            self._retire(each)

    def _new_starter(self) -> _Starter:
        with contextlib.ExitStack() as undo:
            board, keeper = starter.Board(), os.getpid()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            undo.enter_context(ours)

            def serve(pipe: int) -> None:
                os.close(pipe)
                starter.serve(theirs, board, keeper)

            with theirs:
                process, pipe = self.fork(serve, [theirs.fileno()], None, lambda: None)
            undo.pop_all()
        os.close(pipe)
        board.keep_from_children()
        ours.setblocking(False)
        self._loop.add_reader(ours, self._answered, each := _Starter(process, ours, board))
        return each

    def _retire(self, each: _Starter) -> None:
        self._idle.remove(each)
        self._loop.remove_reader(each.channel)
        each.channel.close()
        each.kill()


async def read_to_end(descriptor: int) -> bytes:
    """Closes the descriptor."""
    loop = asyncio.get_running_loop()
    chunks: list[bytes] = []
    done = loop.create_future()

    def readable() -> None:
        chunks.append(os.read(descriptor, 1 << 16))
        if not chunks[-1] and not done.done():
            done.set_result(None)

    loop.add_reader(descriptor, readable)
    try:
        await done
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)
    return b"".join(chunks)


def _run_child(work: Callable[[int], None], pipe: int, keep: Iterable[int]) -> NoReturn:
    try:
        gc.disable()
        # First of all: a child that hangs must not hold other jobs' pipes or the keeper's socket open.
        low = 3
        for descriptor in sorted({pipe, *keep}):
            os.closerange(low, descriptor)
            low = max(low, descriptor + 1)
        os.closerange(low, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        # A user's path can name a descriptor, as /dev/stderr does. These are the keeper's log and, while it starts, the
        # pipe for whose end its agent waits.
        os.close(1)
        os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
        os.dup2(1, 0)
        os.dup2(1, 2)
        os.setsid()
        for number in (*_HANDLED, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        work(pipe)
    finally:
        os._exit(_ABANDONED)
