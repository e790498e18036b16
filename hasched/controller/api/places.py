"""What a user's requests may hold on one controller at a time. One beyond that is refused, and may be repeated."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from hasched.controller.service.base import Refused
from hasched.node.sharing import Pool, current_user

MAX_IN_FLIGHT = {"read": 512, "write": 1024, "stream": 2048}
"""These and the bytes are for each user. Readers and streams have bounds of their own, so they keep no write out."""
MAX_BYTES = 32 * 2**20
SMALL = 64 * 1024
"""A body or an answer of this size takes no more than its connection does."""
TLS_PIECE = 32 * 1024
"""A TLS connection keeps buffers as large as its largest read and write, up to 1 MB, for as long as it is open."""
MAX_SWOLLEN = 32
"""Connections that stay open after more than that has been read from them, at either end."""


class Places:
    def __init__(self, member: str) -> None:
        self._member = member
        self._requests = {kind: Pool(most, f"{kind}s in flight") for kind, most in MAX_IN_FLIGHT.items()}
        self._bodies = {kind: Pool(MAX_BYTES, "bytes of requests in flight") for kind in MAX_IN_FLIGHT}
        self.working = Pool(MAX_BYTES, "large requests under way")
        """What large requests take in memory once they are decoded."""
        self.waiting = Pool(MAX_BYTES, "jobs being waited for")
        self.answers = Pool(MAX_BYTES, "answers waiting to be read")
        self._swollen_room = Pool(MAX_SWOLLEN)
        self._swollen: set[asyncio.Task[None]] = set()

    def enter(self, user: str, kind: str, size: int) -> None:
        self._take(self._requests[kind], user, 1)
        try:
            self._take(self._bodies[kind], user, size)
        except Refused:
            self._requests[kind].give_back(user, 1)
            raise

    def leave(self, user: str, kind: str, size: int) -> None:
        self._requests[kind].give_back(user, 1)
        self._bodies[kind].give_back(user, size)

    @contextmanager
    def holding(self, pool: Pool, size: int) -> Iterator[None]:
        """For the user whose request is running."""
        self._take(pool, user := current_user.get(), size)
        try:
            yield
        finally:
            pool.give_back(user, size)

    def may_swell(self, connection: asyncio.Task[None]) -> bool:
        """Whether the connection that this task serves may stay open. It counts against this user until it ends."""
        if connection in self._swollen:
            return True
        if not self._swollen_room.take(user := current_user.get(), 1):
            return False

        def closed(_: object) -> None:
            self._swollen.remove(connection)
            self._swollen_room.give_back(user, 1)

        self._swollen.add(connection)
        connection.add_done_callback(closed)
        return True

    def _take(self, pool: Pool, user: str, amount: int) -> None:
        if not pool.take(user, amount):
            whom = user or "callers that it does not know"
            raise Refused("overloaded", f"{self._member} has too many {pool.what} for {whom}; try again shortly")


async def write_in_pieces(response: web.StreamResponse, data: bytes) -> None:
    for start in range(0, len(data), TLS_PIECE):
        await response.write(data[start : start + TLS_PIECE])
