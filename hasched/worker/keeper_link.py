"""The agent's handle on its keeper.

`connect` starts a keeper where none is running, as a process that is no child of the agent's and is in a session of its
own. When `receive` raises `KeeperGone`, connecting again starts the next keeper, whose `KeeperHello` has the dead one's
attempts as lost.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Protocol

import msgspec

from hasched.model.launch import LAUNCH_FORMAT, AttemptUsage, Failure, Reply, Request
from hasched.model.levels import LEVEL
from hasched.model.steps import GpuReading
from hasched.node.datadir import running_pid
from hasched.version import __version__
from hasched.worker.keeper.protocol import (
    LOG_FILE,
    PID_FILE,
    SOCKET_FILE,
    Ask,
    Configure,
    KeeperAnswer,
    KeeperHello,
    KeeperSettings,
    News,
    Order,
    frame,
    read_frame,
)

log = logging.getLogger(__name__)

START_TIMEOUT = 120.0
MAX_LOG = 8 << 20
UNENFORCED_AT_LEVEL_1 = "ulimits, diskio, assured memory, CPU binding, GPU access, processes, keyrings or TMPDIR"

_decoder: msgspec.msgpack.Decoder[KeeperHello | News | KeeperAnswer] = msgspec.msgpack.Decoder(
    KeeperHello | News | KeeperAnswer
)


class KeeperGone(ConnectionError):
    """The keeper has died, or could not be started. The message says which, and why."""


def outdated(hello: KeeperHello) -> str:
    """Why this agent would start another keeper than this one, if it would."""
    if hello.version != __version__:
        stays = f"the keeper stays at release {hello.version} until no job runs here"
        return f"{stays}, and does not enforce {UNENFORCED_AT_LEVEL_1}" if hello.level == 1 else stays
    if hello.level < LEVEL:
        return f"the keeper stays at level {hello.level} until no job runs here"
    return f"the keeper keeps its old {', '.join(hello.stale)} until no job runs here" if hello.stale else ""


class KeeperLink(Protocol):
    async def connect(self) -> KeeperHello:
        """All that the keeper holds. What `receive` gives afterwards follows on from it.

        A keeper that is `outdated` and runs nothing is replaced first.
        """

    def send(self, order: Order) -> None:
        """Orders arrive in order. One sent to a dead keeper is dropped, and `receive` says so."""

    async def receive(self) -> News:
        """Raises `KeeperGone`."""

    async def call(self, request: Request) -> Reply:
        """With no keeper, the reply is an `unavailable` failure."""

    async def usage(self, gpus: tuple[GpuReading, ...] = ()) -> tuple[AttemptUsage, ...]:
        """The latest samples, which are at most a few seconds old."""

    def close(self) -> None:
        """The keeper and its jobs go on."""


class SocketLink:
    def __init__(self, folder: Path, settings: KeeperSettings) -> None:
        self._folder = folder.absolute()
        self._settings = settings
        self._writer: asyncio.StreamWriter | None = None
        self._reading: asyncio.Task[None] | None = None
        # Bounded by the attempts that the keeper holds.
        self._news: asyncio.Queue[News | None] = asyncio.Queue()
        self._asked: dict[int, asyncio.Future[KeeperAnswer | None]] = {}
        self._ids = itertools.count(1)

    async def connect(self) -> KeeperHello:
        self.close()
        try:
            async with asyncio.timeout(START_TIMEOUT):
                reader, writer, hello = await self._handshake()
                if outdated(hello) and all(held.exit for held in hello.held):
                    # An idle keeper can be replaced, since its journal keeps the exits.
                    writer.close()
                    await end_keeper(self._folder)
                    reader, writer, hello = await self._handshake()
        except TimeoutError:
            raise KeeperGone(f"the keeper does not answer; see {self._folder / LOG_FILE}") from None
        if hello.format != LAUNCH_FORMAT:
            writer.close()
            raise KeeperGone(f"the keeper is of release {hello.version}; it is replaced once its jobs have ended")
        if why := outdated(hello):
            log.warning("%s", why)
        self._writer, self._news = writer, asyncio.Queue()
        self._reading = asyncio.create_task(self._read(reader))
        return hello

    def send(self, order: Order | Ask) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(order))

    async def receive(self) -> News:
        queue = self._news
        if self._writer or not queue.empty():
            if news := await queue.get():
                return news
            queue.put_nowait(None)  # The end stays there for any other reader.
        raise KeeperGone(f"the keeper has ended; see {self._folder / LOG_FILE}")

    async def call(self, request: Request) -> Reply:
        answer = await self._ask(request)
        return answer.reply if answer and answer.reply else Failure("unavailable", "the worker's keeper is restarting")

    async def usage(self, gpus: tuple[GpuReading, ...] = ()) -> tuple[AttemptUsage, ...]:
        answer = await self._ask(None, gpus)
        return answer.usage if answer else ()

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()
        if self._writer:
            self._writer.close()
            self._news.put_nowait(None)
        self._reading = self._writer = None
        for future in self._asked.values():
            if not future.done():
                future.set_result(None)

    async def _ask(self, request: Request | None, gpus: tuple[GpuReading, ...] = ()) -> KeeperAnswer | None:
        if not self._writer:
            return None
        number = next(self._ids)
        future: asyncio.Future[KeeperAnswer | None] = asyncio.get_running_loop().create_future()
        self._asked[number] = future
        try:
            self.send(Ask(number, request, gpus))
            return await future
        finally:
            del self._asked[number]

    async def _read(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            while True:
                message = _decoder.decode(await read_frame(reader))
                if isinstance(message, KeeperAnswer):
                    if (future := self._asked.get(message.id)) and not future.done():
                        future.set_result(message)
                elif not isinstance(message, KeeperHello):
                    self._news.put_nowait(message)
        self.close()

    async def _handshake(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, KeeperHello]:
        while True:
            if running_pid(self._folder, PID_FILE) is None:
                await asyncio.to_thread(start_keeper, self._folder, self._settings)
            # A keeper that is starting or stopping holds the lock and does not answer.
            with contextlib.suppress(ConnectionError, FileNotFoundError, BlockingIOError):
                reader, writer = await asyncio.open_unix_connection(sock=_dial(self._folder))
                try:
                    writer.write(frame(Configure(self._settings)))
                    hello = _decoder.decode(await read_frame(reader))
                except BaseException:
                    writer.close()
                    raise
                assert isinstance(hello, KeeperHello)
                return reader, writer, hello
            await asyncio.sleep(0.05)


def start_keeper(folder: Path, settings: KeeperSettings) -> None:
    """Blocks until a new keeper listens. It says on its standard output why it cannot start, and closes it."""
    path = folder / LOG_FILE
    try:
        if path.exists() and path.stat().st_size > MAX_LOG:
            path.replace(path.with_suffix(".log.old"))
        with path.open("ab") as errors:
            started = subprocess.run(
                [sys.executable, "-P", "-m", "hasched.worker.keeper", str(folder)],
                input=msgspec.json.encode(settings),
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
                timeout=START_TIMEOUT,
            )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KeeperGone(f"cannot start a keeper in {folder}: {error}") from None
    if (said := started.stdout.decode(errors="replace").strip()) != "ready" and not running_pid(folder, PID_FILE):
        raise KeeperGone(f"the keeper could not start: {said or f'see {path}'}")


async def end_keeper(folder: Path) -> None:
    """Returns once the folder's keeper, if it has one, has killed its jobs, journalled them as lost, and gone."""
    if not (pid := running_pid(folder, PID_FILE)):
        return
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + START_TIMEOUT
    while running_pid(folder, PID_FILE) == pid:
        if time.monotonic() > deadline:
            raise KeeperGone(f"the keeper does not end; see {folder / LOG_FILE}")
        await asyncio.sleep(0.02)


def _dial(folder: Path) -> socket.socket:
    # A socket's path holds 107 bytes; one through the folder's descriptor is short wherever the folder is.
    descriptor = os.open(folder, os.O_PATH)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(f"/proc/self/fd/{descriptor}/{SOCKET_FILE}")
    except OSError:
        connection.close()
        raise
    finally:
        os.close(descriptor)
    return connection
