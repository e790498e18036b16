"""The PMI server's process. Its input is the `Layout`, descriptor 3 leads to the keeper, 4 is the tasks' port, and 5
the first call to that.

One port serves all protocols, since only PMI's first message is text. A PMIx connection is passed on, byte for byte, to
the library, which is loaded at the first such call. Going through here is what lets the server start late, turn away
other users, and see a rank's death at once.
"""

import asyncio
import contextlib
import os
import resource
import shutil
import signal
import socket
import sys
import threading
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from hasched.worker.keeper.pmi import callers
from hasched.worker.keeper.pmi.exchange import Exchange, PmiClient
from hasched.worker.keeper.pmi.messages import BACKLOG, Abort, Gather, Layout, Presence, ToKeeper, framed, server_reader

if TYPE_CHECKING:
    from hasched.worker.keeper.pmi.pmix import PmixServer

_CHUNK = 1 << 16
_TEXT = b"cmd="
_PMI, _PMIX = b"1", b"x"
_MIXED = Abort("some tasks speak PMI and others PMIx; all must use the same MPI library")
_IGNORED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
"""These are meant for the ranks, which may answer them with a checkpoint and then need this process to finalize."""


class PmiServer:
    def __init__(self, layout: Layout, keeper: socket.socket, folder: str) -> None:
        self._layout, self._keeper, self._folder = layout, keeper, folder
        self._writing = threading.Lock()
        self._exchange = Exchange(layout, partial(self._pass_on, _PMI))
        self._pmix: PmixServer | None = None
        self._programs: Counter[int] = Counter()
        self._protocols: dict[int, bytes] = {}
        """Of the tasks' first program, their second, and so on."""
        self._handshake = asyncio.Lock()
        self._joins: asyncio.Queue[int] = asyncio.Queue()

    def gathered(self, data: list[bytes]) -> None:
        if len(protocols := {each[:1] for each in data}) > 1:
            self._tell(_MIXED)
        else:
            (self._pmix if self._pmix and _PMIX in protocols else self._exchange).gathered([each[1:] for each in data])

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if (inode := callers.socket_of(writer.get_extra_info("socket"), os.getuid())) is None:
                return
            if (first := await reader.readexactly(len(_TEXT))) == _TEXT:
                await self._serve_pmi(first, reader, writer)
            else:
                await self._serve_pmix(first, inode, reader, writer)
        except (ConnectionResetError, BrokenPipeError, asyncio.IncompleteReadError):
            pass
        except Exception as error:
            await self._fail(f"the PMI server cannot serve a task: {error}")
        finally:
            writer.close()

    def _pass_on(self, protocol: bytes, message: ToKeeper) -> None:
        """Ranks of the two protocols would each wait for the others for good, so they are told apart here."""
        if isinstance(message, Gather):
            message = Gather(protocol + message.data)
        elif isinstance(message, Presence) and message.event == "joined":
            self._programs[message.local_rank] += 1
            if self._protocols.setdefault(self._programs[message.local_rank], protocol) != protocol:
                message = _MIXED
        self._tell(message)

    def _tell(self, message: ToKeeper) -> None:
        with self._writing:
            self._keeper.sendall(framed(message))

    async def _fail(self, reason: str) -> None:
        """Never returns: Open MPI 5 would take a closed connection as leave to run alone."""
        self._tell(Abort(reason))
        await asyncio.Event().wait()

    async def _serve_pmi(self, data: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A single task may run many programs at once, each of which is an MPI job of its own.
        exchange = self._exchange if self._layout.size > 1 else Exchange(self._layout, self._tell)
        client = PmiClient(writer.write)
        try:
            while data and exchange.feed(client, data):
                await writer.drain()
                data = await reader.read(_CHUNK)
        finally:
            exchange.closed(client)

    async def _serve_pmix(
        self, first: bytes, inode: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        # The library says which rank has joined, but not on which connection, so they are let in one at a time.
        async with self._handshake:
            pmix = self._started_pmix(inode)
            inner_reader, inner_writer = await asyncio.open_connection(*pmix.address)
            inner_writer.write(first)
            copies = [asyncio.create_task(_copy(*ends)) for ends in ((reader, inner_writer), (inner_reader, writer))]
            joined = asyncio.create_task(self._joins.get())
            await asyncio.wait([joined, *copies], return_when=asyncio.FIRST_COMPLETED)
            if not joined.done():
                await self._fail("the PMIx library refused a task; start the program with its own mpiexec")
            pmix.finalized.discard(local_rank := joined.result())
        with contextlib.closing(inner_writer):
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        if local_rank not in pmix.finalized:
            self._tell(Presence(local_rank, "lost"))

    def _started_pmix(self, inode: int) -> "PmixServer":
        from hasched.worker.keeper.pmi.pmix import PmixServer

        loop = asyncio.get_running_loop()

        def on_join(local_rank: int) -> None:
            loop.call_soon_threadsafe(self._joins.put_nowait, local_rank)

        if self._pmix is None:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            libraries, tell = callers.libraries_of(inode), partial(self._pass_on, _PMIX)
            self._pmix = PmixServer(self._layout, libraries, self._folder, tell, on_join)
        return self._pmix


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(_CHUNK):
            writer.write(data)
            await writer.drain()


async def _run(layout: Layout, keeper: socket.socket, port: socket.socket, first: socket.socket, folder: str) -> None:
    """Until the keeper hangs up. Its socket blocks, so that the library's thread can write to it."""
    server, reader = PmiServer(layout, keeper, folder), server_reader()
    # The loop holds a task only weakly.
    _serving = asyncio.create_task(server.serve(*await asyncio.open_connection(sock=first)))  # noqa: RUF006
    await asyncio.start_server(server.serve, sock=port, backlog=BACKLOG)
    with contextlib.suppress(ConnectionError):
        while data := await asyncio.to_thread(keeper.recv, 1 << 20):
            for message in reader.feed(data):
                server.gathered(message.data)
    shutil.rmtree(folder, ignore_errors=True)
    # The library's threads are not waited for.
    os._exit(0)


def main(folder: str) -> None:
    """`folder` is made if Open MPI needs one for its session files."""
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    # A rank takes up to three descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    layout = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Layout)
    asyncio.run(_run(layout, socket.socket(fileno=3), socket.socket(fileno=4), socket.socket(fileno=5), folder))
