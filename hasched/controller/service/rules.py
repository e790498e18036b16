"""Puts jobs to the site's submit rules, which run in child processes.

The loop only waits for a line from a child, with a deadline. A child that misses one, or fails in any other way, is
killed, and the job is refused: a rule that is down must not let everything through. A user has one child at a time, so
whatever one user's jobs make a rule do, the others' go on.
"""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from hasched.controller.service.base import Refused
from hasched.model.config import Config, SubmitRuleSettings
from hasched.model.errors import Invalid
from hasched.model.submitrules import Question, Ruling, amended
from hasched.node.rulehost import LOAD_SECONDS, Docket

log = logging.getLogger(__name__)

MAX_CHILDREN = 8
MAX_ANSWER = 1 << 20
_THREADS = ThreadPoolExecutor(2, "rules")
"""The shared ones carry the raft log, and the loop's own way to spawn copies this large process."""

_decode = msgspec.json.Decoder(Ruling).decode


class _Failed(Exception):
    pass


class _Child:
    def __init__(
        self, process: "subprocess.Popen[bytes]", reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process, self._reader, self._writer = process, reader, writer

    @classmethod
    async def start(cls) -> "_Child":
        ours, theirs = socket.socketpair()

        def spawn() -> "subprocess.Popen[bytes]":
            with theirs:
                return subprocess.Popen(
                    [sys.executable, "-P", "-m", "hasched.node.rulehost"], stdin=theirs.fileno(), process_group=0
                )

        try:
            process = await asyncio.get_running_loop().run_in_executor(_THREADS, spawn)
            return cls(process, *await asyncio.open_unix_connection(sock=ours, limit=MAX_ANSWER))
        except BaseException:
            ours.close()
            raise

    async def ask(self, docket: Docket) -> list[Ruling]:
        self._writer.write(msgspec.json.encode(docket) + b"\n")
        await self._answer(LOAD_SECONDS)
        return [await self._answer(docket.settings.timeout) for _ in docket.questions]

    async def _answer(self, seconds: float) -> Ruling:
        try:
            async with asyncio.timeout(seconds):
                ruling = _decode(await self._reader.readline())
        except TimeoutError:
            raise _Failed(f"it took more than {seconds:g} s") from None
        except (OSError, ValueError, msgspec.DecodeError):
            raise _Failed("its process ended without an answer") from None
        if ruling.failure:
            raise _Failed(ruling.failure)
        return ruling

    def end(self) -> None:
        self._writer.transport.abort()
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            _THREADS.submit(partial(self.process.wait, 1))


class SubmitRules:
    def __init__(self) -> None:
        self._idle: list[_Child] = []
        self._places = asyncio.Semaphore(MAX_CHILDREN)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._failures: dict[str, str] = {}
        self._spare: asyncio.Task[None] | None = None

    def reset(self) -> None:
        """The next job is put to rules that are loaded afresh."""
        self._failures.clear()
        if self._spare:
            self._spare.cancel()
        while self._idle:
            self._idle.pop().end()

    def warnings(self) -> Iterator[str]:
        for name, cause in sorted(self._failures.items()):
            yield f"the submit rule {name} failed on the last job that it was given, which was refused: {cause}"

    async def try_config(self, config: Config, caller: str) -> None:
        """Raises `Invalid` for a rule that does not load, or refuses its options."""
        for name, settings in config.submit_rules.items():
            try:
                async with self._child(caller, fresh=True) as child:
                    await child.ask(Docket(name, settings, []))
            except (_Failed, OSError) as error:
                raise Invalid(f"submit_rules.{name}: {error}") from None

    async def review(
        self, rules: dict[str, SubmitRuleSettings], caller: str, questions: list[Question]
    ) -> list[Ruling]:
        """What all the rules together make of each job. Each sees the amendments of those before it."""
        totals = [Ruling()] * len(questions)
        for name, settings in rules.items():
            try:
                async with self._child(caller) as child:
                    rulings = await child.ask(Docket(name, settings, questions))
            except (_Failed, OSError) as error:
                self._failures[name] = str(error)
                log.warning("the submit rule %s failed on a job of %s: %s", name, questions[0].user, error)
                raise Refused("internal", f"the site's submit rule {name} failed: {error}; tell an admin") from None
            self._failures.pop(name, None)
            totals = [_joined(total, ruling, name) for total, ruling in zip(totals, rulings, strict=True)]
            if any(total.refusal for total in totals):
                break
            pairs = zip(questions, rulings, strict=True)
            questions = [replace(question, job=amended(question.job, ruling.changes)) for question, ruling in pairs]
        return totals

    async def _start_spare(self) -> None:
        """So that the next user does not wait for Python to start while this one's job keeps a child."""
        with suppress(OSError):
            self._idle.append(await _Child.start())

    @asynccontextmanager
    async def _child(self, caller: str, *, fresh: bool = False) -> AsyncIterator[_Child]:
        async with self._turns.setdefault(caller, asyncio.Lock()), self._places:
            while self._idle and self._idle[-1].process.poll() is not None:
                self._idle.pop().end()
            child, keep = self._idle.pop() if self._idle and not fresh else await _Child.start(), False
            if not (fresh or self._idle) and (self._spare is None or self._spare.done()):
                self._spare = asyncio.create_task(self._start_spare())
            try:
                yield child
                keep = not fresh
            finally:
                self._idle.append(child) if keep else child.end()


def _joined(total: Ruling, ruling: Ruling, name: str) -> Ruling:
    messages = (*total.messages, *(f"the site's rule {name}: {message}" for message in ruling.messages))
    refusal = ruling.refusal and f"the site's rule {name} refuses the job: {ruling.refusal}"
    return Ruling(total.changes | ruling.changes, messages, refusal)
