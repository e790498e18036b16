"""Tells the configured receivers of the notices in the replicated outbox, at least once each.

Only the leader delivers. Each receiver has a task of its own, which goes through the outbox in order, retries a notice
until it is taken, and commits its cursor now and then. A new leader goes on from the committed cursor, so a receiver
may hear a notice twice, always under the same event id. Nothing else ever waits for a receiver.
"""

import asyncio
import json
import logging
import os
import signal
import subprocess
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import aiohttp
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from hasched.model.cluster import Notice
from hasched.model.commands import Call, Delivered
from hasched.model.config import Receiver
from hasched.model.text import printable, to_bytes
from hasched.state import Changes, State
from hasched.state.notices import wants

if TYPE_CHECKING:
    from hasched.controller.replication.replica import Replica

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.5
LAST_RETRY_SECONDS = 30.0
COMMIT_EVERY = 100
"""Notices. It bounds how many a busy receiver hears again after a failover."""

Event = dict[str, object]


class Undelivered(Exception):
    """The message names no URL or command, since one often holds a secret, and `status` shows it to all."""


def event_of(state: State, notice: Notice) -> Event:
    head = {"id": f"{notice.epoch}-{notice.id}", "event": notice.kind, "time": notice.time}
    return head | {"cluster": state.config.cluster.name} | dict(notice.data)


async def deliver(receiver: Receiver, event: Event) -> None:
    try:
        async with asyncio.timeout(receiver.timeout or None):
            await (_post(receiver.url, event) if receiver.url else _run(receiver.command, event))
    except TimeoutError:
        raise Undelivered(f"it took more than {receiver.timeout:g} s") from None


async def _post(url: str, event: Event) -> None:
    headers = {"X-Hasched-Event-Id": str(event["id"])}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.post(url, json=event, headers=headers, allow_redirects=False) as answer,
        ):
            status = answer.status
    except (aiohttp.ClientError, ValueError) as error:
        raise Undelivered(f"its webhook could not be reached ({type(error).__name__})") from None
    if not 200 <= status < 300:
        raise Undelivered(f"its webhook answered {status}")


async def _run(command: tuple[str, ...], event: Event) -> None:
    env = {name: os.environ[name] for name in ("PATH", "HOME", "LANG", "TZ") if name in os.environ}
    for name, value in event.items():
        variable = "HASCHED_EVENT" if name == "event" else f"HASCHED_EVENT_{name.upper()}"
        env[variable] = printable("" if value is None else str(value))
    started: Future[subprocess.Popen[bytes]] = Future()
    # A thread of its own: the shared ones carry the raft log, and the loop's way to spawn copies this large process.
    threads = ThreadPoolExecutor(1, "notify")
    try:
        code = await asyncio.wrap_future(threads.submit(_spawn, command, env, json.dumps(event) + "\n", started))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise Undelivered(f"its command could not be started: {cause}") from None
    except asyncio.CancelledError:
        started.add_done_callback(lambda done: _kill(done.result()))
        raise
    finally:
        threads.shutdown(wait=False)
    if code:
        raise Undelivered(f"its command exited with {code}")


def _spawn(command: tuple[str, ...], env: dict[str, str], text: str, started: "Future[subprocess.Popen[bytes]]") -> int:
    words = [to_bytes(word) for word in command]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=env, process_group=0) as process:
        started.set_result(process)
        process.communicate(text.encode())
    return process.returncode


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


class Notifier:
    def __init__(self, replica: "Replica", send: Callable[[Receiver, Event], Awaitable[None]] = deliver) -> None:
        self._replica = replica
        self._send = send
        self._changed = asyncio.Event()
        self._tasks: dict[str, tuple[Receiver, asyncio.Event, asyncio.Task[None]]] = {}
        self.problems: dict[str, str] = {}
        """Why each receiver that is failing did not take its last notice."""
        replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        if changes.configs:
            self._changed.set()
        if changes.notices:
            for _, wake, _ in self._tasks.values():
                wake.set()

    def reloaded(self) -> None:
        self._changed.set()

    def leadership(self, leading: bool) -> None:
        self._changed.set()

    async def run(self) -> None:
        try:
            while True:
                self._changed.clear()
                self._serve(self._replica.state.config.notify if self._replica.leading else {})
                await self._changed.wait()
        finally:
            self._serve({})

    def _serve(self, receivers: dict[str, Receiver]) -> None:
        for name, (receiver, _, task) in list(self._tasks.items()):
            if receivers.get(name) != receiver or task.done():
                task.cancel()
                del self._tasks[name]
                self.problems.pop(name, None)
        for name, receiver in receivers.items():
            if name not in self._tasks:
                wake = asyncio.Event()
                self._tasks[name] = (receiver, wake, asyncio.create_task(self._keep_telling(name, receiver, wake)))

    async def _keep_telling(self, name: str, receiver: Receiver, wake: asyncio.Event) -> None:
        told = 0
        while True:
            wake.clear()
            state = self._replica.state
            told = max(told, state.delivered.get(name, 0))
            batch = list(islice(state.notice_ids.irange(told + 1), COMMIT_EVERY))
            if not batch:
                await wake.wait()
                continue
            for told in batch:
                if (notice := state.notices.get(told)) and wants(receiver, notice.kind):
                    await self._tell(name, receiver, event_of(state, notice), told - 1)
            await self._commit(name, told)

    async def _tell(self, name: str, receiver: Receiver, event: Event, told: int) -> None:
        def failed(call: RetryCallState) -> None:
            error = call.outcome and call.outcome.exception()
            problem = str(error) if isinstance(error, Undelivered) else f"it failed with {type(error).__name__}"
            if self.problems.get(name) != problem:
                log.warning("receiver %s did not take event %s, and is tried again: %s", name, event["id"], problem)
            self.problems[name] = problem

        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(Exception),
            wait=wait_exponential(FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS),
            before_sleep=failed,
        ):
            with attempt:
                if attempt.retry_state.attempt_number == 2:
                    await self._commit(name, told)
                await self._send(receiver, event)
        if self.problems.pop(name, None):
            log.info("receiver %s takes events again", name)

    async def _commit(self, name: str, told: int) -> None:
        """A failure costs only repeats, under the next leader."""
        if told > self._replica.state.delivered.get(name, told):
            await asyncio.gather(self._replica.propose(Call(Delivered(name, told))), return_exceptions=True)
