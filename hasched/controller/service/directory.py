"""Keeps the log's record of who is in which Unix group in step with the leader's host.

Nothing here runs unless the config or a reservation names such a group. Each lookup is a child process with a deadline,
so a directory that hangs costs no heartbeat. A user has one lookup at a time, and a request waits for it only so long.
Whatever a lookup fails to answer keeps its last answer, or else stays unknown: see `hasched.model.lists`.

Every user with a job has a record before a list of Unix groups can bear on that job. Without one, `@physics` would
match nobody, as it did below level 3.
"""

import asyncio
import json
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.service.base import Refused
from hasched.model import levels
from hasched.model.commands import NoteGroups
from hasched.model.config import Config
from hasched.model.userlists import unix_groups_named
from hasched.node import unixgroups
from hasched.state import Changes
from hasched.state.memberships import unix_groups

FRESH_SECONDS = 10.0
SWEEP_SECONDS = 60.0
LOOKUP_SECONDS = 10.0
WAIT_WITH_ANSWER, WAIT_WITHOUT = 1.0, 5.0
USERS_A_LOOKUP = 100
_THREADS = ThreadPoolExecutor(4, "directory")
"""The shared ones carry the raft log."""

Names = tuple[str, ...]


class Found(NamedTuple):
    groups: list[str] | None
    """Those that exist. None where the directory did not answer."""
    users: dict[str, dict[str, bool]]


def look_up(groups: Names, users: Names) -> Found:
    command, question = [sys.executable, "-I", "-S", unixgroups.__file__], json.dumps([groups, users]).encode()
    try:
        output = subprocess.run(command, input=question, stdout=subprocess.PIPE, timeout=LOOKUP_SECONDS).stdout
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
    except OSError:
        output = b""
    lines = [json.loads(line) for line in output.split(b"\n")[:-1]]
    return Found(lines[0] if lines else None, dict(zip(users, lines[1:], strict=False)))


class Directory:
    def __init__(self, replica: Replica, look_up: Callable[[Names, Names], Found] = look_up) -> None:
        self._replica, self._look_up = replica, look_up
        self._named: Names | None = None
        self._asked: dict[str, float] = {}
        """When each user's last lookup began."""
        self._lookups: dict[str, asyncio.Task[None]] = {}
        self._sweeping: asyncio.Task[None] | None = None
        self._level = 0
        self._of_groups = ""
        self._unanswered: set[str] = set()
        replica.listen(self)

    @property
    def named(self) -> Names:
        if self._named is None:
            state = self._replica.state
            self._named = unix_groups_named(state.config, state.reservations.values())
        return self._named

    @property
    def _in_use(self) -> bool:
        return bool(self.named) and self._replica.state.level >= levels.SITE_RULES

    def applied(self, index: int, changes: Changes) -> None:
        if changes.configs or changes.reservations or self._level != self._replica.state.level:
            self.reloaded()

    def reloaded(self) -> None:
        self._named = None
        self.leadership(self._replica.leading)

    def leadership(self, leading: bool) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        self._asked, self._of_groups, self._unanswered = {}, "", set()
        self._level = self._replica.state.level
        self._sweeping = asyncio.create_task(self._sweep()) if leading and self._in_use else None

    async def refresh(self, user: str) -> None:
        """Before a request that the user's groups may decide."""
        if not self._in_use:
            return
        now, groups = asyncio.get_running_loop().time(), self.named
        began = self._asked.get(user)
        if user not in self._lookups and (began is None or now - began > FRESH_SECONDS):
            began = self._asked[user] = now
            self._lookups[user] = asyncio.create_task(self._learn(groups, (user,)))
            self._lookups[user].add_done_callback(lambda _: self._lookups.pop(user))
        if lookup := self._lookups.get(user):
            answered = (unix_groups(self._replica.state, user) or {}).keys() >= set(groups)
            until = (began or now) + (WAIT_WITH_ANSWER if answered else WAIT_WITHOUT)
            if (await asyncio.wait([lookup], timeout=max(until - now, 0)))[1]:
                self._unanswered.add(user)
        await self._note(groups, {user: {}})

    @asynccontextmanager
    async def consulted(self, user: str) -> AsyncIterator[None]:
        """Around such a request. Somebody who is refused may be added to the group, and try again at once."""
        await self.refresh(user)
        try:
            yield
        except Refused as refused:
            if refused.code == "forbidden":
                self._asked.pop(user, None)
            raise

    async def try_config(self, config: Config, applying: bool) -> list[str]:
        """Returns the warnings for a config. If it is about to be applied, those who have jobs are looked up for it."""
        if not (wanted := unix_groups_named(config, ())):
            return []
        if self._replica.state.level < levels.SITE_RULES:
            return [f"@{wanted[0]} matches nobody until every controller has been upgraded"]
        if applying and (users := self._active_users()):
            groups = tuple(sorted({*wanted, *self.named}))
            await self._note(groups, {user: {} for user in users})
            with suppress(TimeoutError):
                await asyncio.wait_for(self._learn(groups, users), WAIT_WITHOUT)
        try:
            found = await asyncio.wait_for(self._ask(wanted, ()), WAIT_WITHOUT)
        except TimeoutError:
            found = Found(None, {})
        return [*filter(None, [self._problem(wanted, found)])]

    def warnings(self) -> Iterator[str]:
        if self._of_groups:
            yield self._of_groups
        if self._unanswered:
            names = sorted(self._unanswered)
            users = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
            yield f"{self._replica.name} could not look up the Unix groups of {users}; {_MEANWHILE}"

    def _problem(self, groups: Names, found: Found) -> str:
        if found.groups is None:
            return f"{self._replica.name} gets no answer when it looks up Unix groups; {_MEANWHILE}"
        missing = ", ".join(f"@{name}" for name in groups if name not in found.groups)
        return missing and f"{self._replica.name} knows no Unix group {missing[:200]}; {_MEANWHILE}"

    def _active_users(self) -> Names:
        state = self._replica.state
        return tuple(sorted({*state.space.waiting.by_user, *(state.jobs[id_].user for id_ in state.live)}))

    async def _sweep(self) -> None:
        while True:
            users = self._active_users()
            self._unanswered.intersection_update(users)
            await self._learn(self.named, users)
            await asyncio.sleep(SWEEP_SECONDS)

    async def _ask(self, groups: Names, users: Names) -> Found:
        return await asyncio.get_running_loop().run_in_executor(_THREADS, self._look_up, groups, users)

    async def _learn(self, groups: Names, users: Names) -> None:
        for first in range(0, len(users) or 1, USERS_A_LOOKUP):
            found = await self._ask(groups, some := users[first : first + USERS_A_LOOKUP])
            answers = {user: found.users.get(user, {}) for user in some}
            self._of_groups = self._problem(groups, found)
            self._unanswered.difference_update(some)
            self._unanswered.update(user for user in some if len(answers[user]) < len(found.groups or ()))
            # The next leader looks again. So does this one, if the groups that are named have changed meanwhile.
            with suppress(Unavailable):
                await self._note(tuple(sorted({*groups, *self.named})), answers)

    async def _note(self, groups: Names, answers: dict[str, dict[str, bool]]) -> None:
        def is_news(user: str) -> bool:
            known = unix_groups(self._replica.state, user)
            return known is None or not answers[user].items() <= known.items()

        if news := {user: answer for user, answer in answers.items() if is_news(user)}:
            await self._replica.commit(NoteGroups(groups, news))


_MEANWHILE = (
    "the last answers hold, and whoever has none is refused what depends on them, and counts against such limits"
)
