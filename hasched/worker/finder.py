"""Finds the leader, and finds the next one the moment that it is elected.

There is a connection to every controller: those of the settings, those remembered, and those that any of them names.
Whichever claims the lead in the latest epoch and term is served, and the one before it is hung up on. So a leader that
freezes costs no timeout here; its successor speaks up. Idle connections are pinged, briskly while none leads.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager

from hasched.model.link import AgentEnd, Closed, Down, Handshake, Ping, Rejection, Up
from hasched.model.watermarks import Watermark

log = logging.getLogger(__name__)

Dial = Callable[[str], AbstractAsyncContextManager[AgentEnd]]
"""Connects to a link address, or raises `OSError`."""
Serve = Callable[[AgentEnd, Handshake], Awaitable[Rejection]]

MAX_ADDRESSES = 32
DIAL_SECONDS = 2.0
MAX_DIAL_SECONDS = 8.0
FIRST_PAUSE = 0.02
SEARCH_SECONDS = 1.0
"""Between pings, and at most between dials, while no leader is known."""
CALM_SECONDS = 10.0
"""The same while one is."""
MAX_MISSED = 2


class _ControllerLine:
    """A connection to one controller. As an `AgentEnd` it keeps the handshakes to itself."""

    def __init__(
        self, address: str, channel: AgentEnd, handshake: Handshake, on_handshake: Callable[["_ControllerLine"], None]
    ) -> None:
        self.address, self.channel, self.handshake = address, channel, handshake
        self.missed = 0
        self.in_session = False
        self._on_handshake = on_handshake

    @property
    def rank(self) -> tuple[int, int]:
        return self.handshake.epoch, self.handshake.term

    def send(self, message: Up, /) -> None:
        self.channel.send(message)

    def close(self, reason: str) -> None:
        self.channel.close(reason)

    async def next(self) -> Down:
        message = await self.channel.receive()
        self.missed = 0
        if isinstance(message, Handshake):
            self.handshake = message
            self._on_handshake(self)
        return message

    async def receive(self) -> Down:
        while isinstance(message := await self.next(), Handshake):
            pass
        return message


class Finder:
    """Keeps a connection to each known controller. `leader` is the one that claims the latest epoch and term."""

    def __init__(
        self,
        addresses: Iterable[str],
        dial: Dial,
        serve: Serve | None,
        *,
        remembered: Iterable[str] = (),
        remember: Callable[[tuple[str, ...]], None] | None = None,
        watermark: Callable[[], Watermark | None] | None = None,
        rng: random.Random | None = None,
    ) -> None:
        """Without `serve` it only keeps track of who leads. Without `remember` it dials nothing but `addresses`."""
        self._configured, self._remembered = tuple(addresses), tuple(remembered)
        self._dial, self._serve, self._remember = dial, serve, remember
        self._watermark = watermark
        self._rng = rng or random.Random()
        self._watched: set[str] = set()
        self._lines: dict[str, _ControllerLine] = {}
        """By the controller's name, which may have several addresses."""
        self._leader: _ControllerLine | None = None
        self._problems: dict[str, str] = {}
        self._turn = asyncio.Lock()
        self._change = asyncio.Event()

    @property
    def leader(self) -> str | None:
        """Its link address."""
        return self._leader.address if self._leader else None

    @property
    def next_change(self) -> asyncio.Event:
        """Is set when `leader` changes."""
        return self._change

    def why_no_leader(self) -> str:
        if self._problems or not self._lines:
            return "; ".join(f"{address}: {why}" for address, why in self._problems.items()) or "it is still dialling"
        return f"none of {', '.join(sorted(self._lines))} leads"

    def redial(self, reason: str) -> None:
        for line in self._lines.values():
            line.close(reason)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._watch_new()
            while True:
                if await self._sleep(CALM_SECONDS if self._leader else SEARCH_SECONDS) and self._leader:
                    continue
                for line in list(self._lines.values()):
                    self._ping(line)

    def _ping(self, line: _ControllerLine) -> None:
        if line.in_session:
            return
        if line.missed >= MAX_MISSED:
            line.close("it does not answer")
        line.missed += 1
        line.send(Ping(self._watermark() if self._watermark else None))

    async def _sleep(self, seconds: float) -> bool:
        """Ends early, with True, when the leader changes."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._change.wait()
        return False

    def _wanted(self) -> list[str]:
        hints = [address for line in self._lines.values() for address in line.handshake.controllers]
        learned = (*self._remembered, *hints) if self._remember else ()
        return list(dict.fromkeys((*self._configured, *learned)))[:MAX_ADDRESSES]

    def _watch_new(self) -> None:
        for address in self._wanted():
            if address not in self._watched:
                self._watched.add(address)
                self._tasks.create_task(self._watch(address))

    async def _watch(self, address: str) -> None:
        now, failures = asyncio.get_running_loop().time, 0
        while address in self._wanted():
            timeout = min(DIAL_SECONDS * (1 + failures), MAX_DIAL_SECONDS)
            began = now()
            try:
                await self._connect(address, timeout)
            except OSError as error:
                self._note(address, str(error) or f"no answer in {timeout:g} s", expected=isinstance(error, Closed))
                lasted = isinstance(error, Closed) and now() - began > SEARCH_SECONDS
                failures = 0 if lasted else min(failures + 1, 16)
            longest = min(FIRST_PAUSE * 2**failures, CALM_SECONDS if self._leader else SEARCH_SECONDS)
            await self._sleep(longest * self._rng.uniform(0.5, 1.0))
        self._watched.remove(address)
        self._problems.pop(address, None)

    def _note(self, address: str, problem: str, *, expected: bool = False) -> None:
        if self._problems.get(address) != problem:
            log.log(logging.INFO if expected else logging.WARNING, "%s: %s", address, problem)
        self._problems[address] = problem

    async def _connect(self, address: str, timeout: float) -> None:
        async with asyncio.timeout(timeout) as limit, self._dial(address) as channel:
            handshake = await channel.receive()
            if not isinstance(handshake, Handshake):
                raise Closed("it sent no handshake")
            limit.reschedule(None)
            refusal = None
            if handshake.name not in self._lines:
                refusal = await self._attend(_ControllerLine(address, channel, handshake, self._on_handshake))
        if refusal:
            self._note(address, refusal.reason, expected=not refusal.lasting)
            await asyncio.sleep(min(refusal.retry_after, CALM_SECONDS))
        while handshake.name in self._lines:
            await self._sleep(CALM_SECONDS if self._leader else SEARCH_SECONDS)

    async def _attend(self, line: _ControllerLine) -> Rejection:
        name = line.handshake.name
        self._lines[name] = line
        self._problems.pop(line.address, None)
        try:
            if self._watermark:
                # A controller that has just started waits for this before it takes part in an election.
                line.send(Ping(self._watermark()))
            self._on_handshake(line)
            while self._serve is None or self._leader is not line:
                await line.next()
            # The session before this one has been hung up on, but may not have seen that yet.
            async with self._turn:
                line.in_session = True
                return await self._serve(line, line.handshake)
        finally:
            del self._lines[name]
            if self._leader is line:
                self._follow(None)

    def _on_handshake(self, line: _ControllerLine) -> None:
        handshake, leader = line.handshake, self._leader
        if handshake.leading and (leader is None or line.rank > leader.rank):
            if leader:
                leader.close(f"{handshake.name} leads now")
            log.info("%s at %s leads in term %d", handshake.name, line.address, handshake.term)
            self._follow(line)
        elif line is leader and not handshake.leading:
            self._follow(None)
        if self._remember and line is self._leader and handshake.controllers not in ((), self._remembered):
            self._remembered = handshake.controllers
            self._remember(self._remembered)
        self._watch_new()

    def _follow(self, line: _ControllerLine | None) -> None:
        self._leader = line
        self._change.set()
        self._change = asyncio.Event()
