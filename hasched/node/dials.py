"""Paces the connections that a follower or a worker opens to the leader for its clients' requests."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace
from weakref import WeakValueDictionary

import aiohttp

from hasched.node.sharing import current_user

CONNECT_SECONDS = 2.0
MAX_DIALS = 2
"""For one user to one member at a time. Each costs it a TLS handshake, and a burst would delay its heartbeats."""


class _Line:
    """One user's dials to one member. A long line is no fault, as long as it moves."""

    def __init__(self) -> None:
        self.turns, self.answered = asyncio.Semaphore(MAX_DIALS), 0

    async def enter(self) -> None:
        while True:
            answered = self.answered
            with suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_SECONDS):
                    await self.turns.acquire()
                    return
            if answered == self.answered:
                raise aiohttp.ConnectionTimeoutError("earlier dials are still unanswered")


def paced_dials() -> aiohttp.TraceConfig:
    """A request's `trace_request_ctx` names the member that it goes to. One without is the node's own, and free."""
    lines: WeakValueDictionary[tuple[str, str], _Line] = WeakValueDictionary()

    async def begin(_: object, context: SimpleNamespace, __: object) -> None:
        if context.trace_request_ctx:
            line = lines.setdefault((context.trace_request_ctx["member"], current_user.get()), _Line())
            await line.enter()
            context.line = line

    async def end(_: object, context: SimpleNamespace, outcome: object) -> None:
        if line := vars(context).pop("line", None):
            line.answered += isinstance(outcome, aiohttp.TraceConnectionCreateEndParams)
            line.turns.release()

    trace = aiohttp.TraceConfig()
    trace.on_connection_create_start.append(begin)
    trace.on_connection_create_end.append(end)
    trace.on_request_exception.append(end)
    return trace
