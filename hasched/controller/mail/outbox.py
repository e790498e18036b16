"""Sends the waiting letters, so that no user's mail holds up another's.

Each user with letters has a task, which sends one at a time at that user's rate, and queues with the others for one of
a few connections. A letter that the server puts off waits alone. A connection is held from the barrier that proves the
leadership until the log has the letter as sent, so a failover repeats at most `CONNECTIONS` letters.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from hasched.controller.mail.wording import message_of
from hasched.controller.replication.replica import Replica, Unavailable
from hasched.model.commands import Mailed
from hasched.model.config import Mail
from hasched.model.letters import Letter
from hasched.model.text import printable
from hasched.node.sharing import current_user
from hasched.state import Changes

log = logging.getLogger(__name__)

CONNECTIONS = 4
FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 30.0
LAST_DEFERRAL_SECONDS = 1800.0
GIVE_UP_SECONDS = 3 * 86_400.0
HOUR = 3600.0


class ServerTrouble(Exception):
    """No letter can be sent. `status` shows `problem` to all, so only the log gets the cause."""

    def __init__(self, problem: str, cause: Exception) -> None:
        super().__init__(f"{problem}: {str(cause) or type(cause).__name__}")
        self.problem = problem


class Deferred(Exception):
    """This letter may get through later."""


class Rejected(Exception):
    """This letter never will."""


class Outbox:
    def __init__(
        self,
        replica: Replica,
        settings: Mail,
        send: Callable[[str, str, bytes], Awaitable[None]],
        tails: Callable[[Letter, int], Awaitable[list[str]]],
        report: Callable[[str], None],
    ) -> None:
        self._replica, self._settings, self._send, self._tails, self._report = replica, settings, send, tails, report
        self._sender = settings.sender or f"hasched@{settings.domain or socket.gethostname()}"
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._now = asyncio.get_running_loop().time
        self._news = asyncio.Event()
        self._lanes: dict[str, asyncio.Event] = {}
        self._paid_until: dict[str, float] = {}
        """Each try costs its user a part of an hour, and they may be one hour in debt."""
        self._pause = 0.0
        self._rejected: set[str] = set()
        """The users whose letters were rejected since the last was taken."""

    def applied(self, changes: Changes) -> None:
        for letter in filter(None, changes.letters.values()):
            self._lanes.get(letter.user, self._news).set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._news.clear()
                for user in sorted(self._replica.state.letters_of.keys() - self._lanes.keys()):
                    self._lanes[user] = asyncio.Event()
                    tasks.create_task(self._serve(user))
                await self._news.wait()

    async def _serve(self, user: str) -> None:
        current_user.set(user)
        deferred: dict[int, tuple[float, float]] = {}
        """When each is tried again, and the pause before that."""
        while ids := self._replica.state.letters_of.get(user):
            self._lanes[user].clear()
            id_, due = min(((id_, deferred.get(id_, (0.0,))[0]) for id_ in ids), key=lambda pair: pair[1])
            if due > self._now():
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await self._lanes[user].wait()
                continue
            pause = min(2 * deferred.pop(id_, (0.0, FIRST_RETRY_SECONDS))[1], LAST_DEFERRAL_SECONDS)
            await self._wait_for_allowance(user)
            if not await self._deliver(id_):
                deferred[id_] = self._now() + pause, pause
        del self._lanes[user]

    async def _wait_for_allowance(self, user: str) -> None:
        paid = max(self._paid_until.get(user, 0.0), self._now()) + HOUR / self._settings.max_per_hour
        self._paid_until[user] = paid
        await asyncio.sleep(paid - HOUR - self._now())

    async def _deliver(self, id_: int) -> bool:
        """False where the server has put it off."""
        letter = self._replica.state.letters.get(id_)
        output = await self._tails(letter, self._settings.output_lines) if letter else []
        while True:
            async with self._connections:
                try:
                    await self._replica.barrier()
                    if letter := self._replica.state.letters.get(id_):
                        await self._hand_over(letter, output)
                        await self._commit(id_)
                    return True
                except Deferred as error:
                    log.info("mail %d is put off: %s", id_, printable(str(error)))
                    return False
                except Unavailable:
                    await asyncio.sleep(FIRST_RETRY_SECONDS)
                except ServerTrouble as trouble:
                    if not self._pause:
                        log.warning("mail is not sent, and is tried again: %s", printable(str(trouble)))
                    self._report(trouble.problem)
                    self._pause = min(self._pause * 1.5 or FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS)
                    # With the connection held, so that the number of users does not multiply the tries.
                    await asyncio.sleep(self._pause)

    async def _hand_over(self, letter: Letter, output: list[str]) -> None:
        if self._replica.wall() - letter.time > GIVE_UP_SECONDS:
            log.warning("the mail to %s about job %s is too old, and is dropped", letter.to, letter.label)
            return
        message = message_of(letter, self._replica.state.config.cluster.name, self._sender, output)
        try:
            await self._send(self._sender, letter.to, message)
            self._rejected.clear()
        except Rejected as error:
            log.warning("the mail to %s about job %s was rejected: %s", letter.to, letter.label, printable(str(error)))
            self._rejected.add(letter.user)
        self._pause = 0.0
        # One user's wrong address is nothing for an operator to look into.
        self._report("its server rejects every mail; the leader's log says why" if len(self._rejected) > 1 else "")

    async def _commit(self, id_: int) -> None:
        while id_ in self._replica.state.letters:
            with suppress(Unavailable):
                await self._replica.commit(Mailed(id_))
            if id_ in self._replica.state.letters:
                await asyncio.sleep(FIRST_RETRY_SECONDS)
