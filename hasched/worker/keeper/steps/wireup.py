"""Makes the tasks of a step one MPI job, if they turn out to be MPI programs.

Nothing tells beforehand whether they are, so a step gets only a loopback port and the variables that name it. The first
call to that port by the job's user starts the PMI server (see `hasched.worker.keeper.pmi`), which takes the port over.
Anybody else's must not, since the server takes the job's memory. From then on the keeper passes the server's gathers to
the step's other hosts, and ends the step where ranks would wait for good.

The server is the user's process, so all that it says is checked and bounded, and can end only its own step.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections import deque

import msgspec

from hasched.model.text import printable, to_bytes
from hasched.node.memfd import memory_file
from hasched.worker.keeper.launch.environment import encoded
from hasched.worker.keeper.launch.hooks import RETRY_SECONDS
from hasched.worker.keeper.pmi import variables
from hasched.worker.keeper.pmi.attendance import GRACE, Attendance, Departure
from hasched.worker.keeper.pmi.messages import BACKLOG, Abort, Gather, Gathered, Layout, framed, keeper_reader
from hasched.worker.keeper.process.plan import DEFAULT_PATH, Plan, SpawnError
from hasched.worker.keeper.process.procfs import MARKER
from hasched.worker.keeper.process.spawn import Child
from hasched.worker.keeper.process.tracking import send
from hasched.worker.keeper.steps.services import StepService, StepSite

MAX_OPEN_GATHERS = 4
MAX_DEPARTURES = 1000
MAX_REASON = 500
PATIENCE = 2.0
"""For the server to remove its files and exit."""
_CHUNK = 1 << 16
_DRAIN_CHUNKS = 8
"""More than the socket holds."""
_STALE = [name.encode() for name in variables.NAMES]
_SERVER = (
    f"import sys; sys.path[:] = {sys.path!a}; from hasched.worker.keeper.pmi.server import main; main(sys.argv[1])"
)


def mpi_service(site: StepSite) -> StepService:
    return _Unwired() if site.spec.mpi == "none" else WireUp(site)


class _Unwired(StepService):
    async def before(self, local_rank: int, plan: Plan) -> None:
        _forget_parent(plan)


def _forget_parent(plan: Plan) -> None:
    """The step may have been started by a task of another."""
    for name in _STALE:
        plan.env.pop(name, None)


class WireUp(StepService):
    def __init__(self, site: StepSite) -> None:
        self._site, self._loop = site, asyncio.get_running_loop()
        self._layout = Layout(f"hasched-{site.name}", tuple(site.spec.hosts), site.spec.ranks, site.node)
        self._attendance = Attendance(self._layout.here)
        self._reader = keeper_reader()
        self._gathers: deque[bytes] = deque()
        self._departures: set[int] = set()
        self._gathering: asyncio.Task[None] | None = None
        self._held = contextlib.ExitStack()
        self._channel: socket.socket | None = None
        self._server: Child | None = None
        self._over = False
        self._sending = 0

    @property
    def buffered(self) -> int:
        return self._reader.waiting + sum(map(len, self._gathers)) + self._sending

    async def prepare(self) -> None:
        self._port = self._held.enter_context(socket.socket())
        self._port.bind(("127.0.0.1", 0))
        self._port.listen(BACKLOG)
        self._port.setblocking(False)
        # By number, since the loop would otherwise describe the socket for an error that it then catches.
        self._loop.add_reader(self._port.fileno(), self._called)
        self._held.callback(self._loop.remove_reader, self._port)

    async def before(self, local_rank: int, plan: Plan) -> None:
        layout, env, port = self._layout, plan.env, self._port.getsockname()[1]
        _forget_parent(plan)
        env |= encoded(variables.for_pmi(layout, local_rank, port) | variables.for_pmix(layout, local_rank, port))
        # Offered both PMI and PMIx, MPICH 5 refuses to choose.
        env.setdefault(b"MPIR_CVAR_PMI_VERSION", b"1")
        # Open MPI 4 looks for a server only where it sees a Slurm step.
        env.setdefault(b"SLURM_NODELIST", env.get(b"SLURM_STEP_NODELIST", b""))
        if self._site.spec.mpi == "pmi2":
            plan.inherit.append(await self._preconnected(layout.here[local_rank]))
            env[b"PMI_FD"] = b"%d" % (2 + len(plan.inherit))

    def exited(self, local_rank: int, exit_code: int) -> None:
        # Whether the rank had finalized may not have been read yet.
        for _ in range(_DRAIN_CHUNKS):
            if not self._read():
                break
        self._act(self._attendance.exited(local_rank, exit_code))

    def received(self, node: int, data: bytes) -> None:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            self._watch(msgspec.msgpack.decode(data, type=Departure))

    def close(self) -> None:
        self._over = True
        if self._gathering and self._gathering.cancel():
            # The loop must stop watching the socket before its number is free for another.
            self._gathering.add_done_callback(lambda _: self._held.close())
        else:
            self._held.close()
        if self._server:
            self._loop.call_later(PATIENCE, self._kill_server)

    async def _preconnected(self, rank: int) -> int:
        with socket.socket() as connection:
            connection.setblocking(False)
            await self._loop.sock_connect(connection, self._port.getsockname())
            connection.send(b"cmd=preconnected pmiid=%d\n" % rank)
            connection.setblocking(True)
            return connection.detach()

    def _called(self) -> None:
        self._loop.remove_reader(self._port)
        self._starting = self._loop.create_task(self._take_call())

    async def _take_call(self) -> None:
        if self._over:
            return
        try:
            with self._port.accept()[0] as call:
                if await self._site.host.may_be_from(call, self._site.account.uid):
                    await self._start_server(call)
                    return
        except OSError:
            # The caller has gone, or the keeper is short of something for now.
            await asyncio.sleep(RETRY_SECONDS)
        if not self._over:
            self._loop.add_reader(self._port, self._called)

    async def _start_server(self, call: socket.socket) -> None:
        site = self._site
        if self._over:
            return
        try:
            with contextlib.ExitStack() as lent:
                ours, theirs = socket.socketpair()
                self._held.enter_context(ours).setblocking(False)
                lent.enter_context(theirs)
                self._said = self._held.enter_context(memory_file("pmi-output")).fileno()
                layout = lent.enter_context(memory_file("pmi-layout"))
                layout.write(msgspec.msgpack.encode(self._layout))
                layout.seek(0)
                argv = [sys.executable, "-I", "-S", "-c", _SERVER]
                env = encoded({"PATH": DEFAULT_PATH, "TMPDIR": site.tmpdir, MARKER: site.tree.marker})
                folder = to_bytes(f"{site.tmpdir}/mpi.{site.spec.number}")
                # Copies, since the step may end and close its own while the process is being started.
                port = lent.enter_context(self._port.dup())
                lent.callback(os.close, said := os.dup(self._said))
                plan = Plan([*map(os.fsencode, argv), folder], env, b"/", layout.fileno(), said, said, site.account)
                plan.inherit, plan.cores = [theirs.fileno(), port.fileno(), call.fileno()], site.tree.cores
                self._server = await site.host.spawner.spawn(plan, site.tree, self._server_ended)
        except (OSError, SpawnError) as error:
            self._act(Abort(f"cannot start the PMI server with {sys.executable}: {error}"))
            return
        if self._over:
            self._kill_server()
        elif self._server.status is not None:
            self._server_ended()
        else:
            self._channel = ours
            self._loop.add_reader(ours, self._read)
            self._held.callback(self._loop.remove_reader, ours)

    def _server_ended(self) -> None:
        self._site.tree.condition.notify()
        if self._server and not self._over:
            tail = os.pread(self._said, MAX_REASON // 2, max(os.fstat(self._said).st_size - MAX_REASON // 2, 0))
            said = "".join(f": {line}" for line in tail.decode(errors="replace").strip().splitlines()[-1:])
            self._act(Abort(f"the PMI server ended with exit code {self._server.exit_code}{said}"))

    def _kill_server(self) -> None:
        if self._server and self._server.status is None:
            send([self._server.pid], signal.SIGKILL)

    def _read(self) -> bool:
        """Whether there was anything."""
        if not self._channel:
            return False
        try:
            data = self._channel.recv(_CHUNK)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data or self._over:
            self._loop.remove_reader(self._channel)
            return False
        try:
            for message in self._reader.feed(data):
                if isinstance(message, Gather):
                    self._gather(message.data, self._channel)
                else:
                    self._act(message if isinstance(message, Abort) else self._attendance.heard(message))
        except ValueError as error:
            self._act(Abort(f"the PMI server broke its protocol: {error}"))
        return True

    def _gather(self, data: bytes, channel: socket.socket) -> None:
        if len(self._gathers) >= MAX_OPEN_GATHERS:
            raise ValueError(f"more than {MAX_OPEN_GATHERS} fences are open")
        self._gathers.append(data)
        if not self._gathering or self._gathering.done():
            self._gathering = self._loop.create_task(self._gather_in_turn(channel))

    async def _gather_in_turn(self, channel: socket.socket) -> None:
        while self._gathers:
            try:
                pieces = await self._site.all_gather("pmi", self._gathers.popleft())
            except ConnectionError as error:
                self._act(Abort(f"ranks wait in MPI_Init or MPI_Finalize for others that cannot come: {error}"))
                break
            self._sending = 2 * sum(map(len, pieces))
            with contextlib.suppress(OSError):
                await self._loop.sock_sendall(channel, framed(Gathered(pieces)))
            self._sending, pieces = 0, []

    def _act(self, news: Abort | Departure | None) -> None:
        # A rank that answers its job's TERM with a checkpoint keeps its grace, though the others have gone.
        if news is None or self._over or self._site.is_doomed():
            return
        if isinstance(news, Abort):
            self._over = True
            self._site.abort(printable(news.reason[:MAX_REASON]), news.exit_code)
        elif self._watch(news):
            for node in range(len(self._layout.hosts)):
                if node != self._layout.node:
                    self._site.send(node, msgspec.msgpack.encode(news))

    def _watch(self, departure: Departure) -> bool:
        """Whether it is the first of its program."""
        if departure.program in self._departures or len(self._departures) >= MAX_DEPARTURES:
            return False
        self._departures.add(departure.program)
        self._loop.call_later(GRACE, lambda: self._act(self._attendance.overdue(departure)))
        return True
