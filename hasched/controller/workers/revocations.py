"""The leader's part in keeping revocations on the workers, and in getting lost ones back from them.

`hasched.model.revocations` says why. A worker's list is replaced only once the log has all that it held.
"""

import asyncio
import hmac
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace

from hasched.controller.replication.replica import Replica
from hasched.controller.replication.witness import Witness
from hasched.controller.workers.session import Session
from hasched.model.commands import Call, Done, Result, ResumeAccess
from hasched.model.link import ControllerEnd, Hello, Keep
from hasched.model.revocations import AccessList, SealedList
from hasched.state import revocations
from hasched.state.lineage import lineage_of

SPREAD_SECONDS = 2.0
"""The longest that a revocation's answer waits for the workers. It is in force from its commit."""
GRACE_SECONDS = 2.0
"""How long a new leader waits for all the workers, before half of them will do."""


@dataclass(slots=True)
class _Holder:
    channel: ControllerEnd
    stored: int
    sent: int


class AccessLists:
    """Lasts for one term of leadership. Each worker has at most one list on its way."""

    def __init__(self, replica: Replica, witness: Witness | None) -> None:
        self._replica, self._witness = replica, witness
        self._list: SealedList | None = None
        self._spread = replica.state.header.revoked_at
        self._holders: dict[str, _Holder] = {}
        self._heard: set[str] = set()
        self._patient = True
        self._news = asyncio.Event()
        self._timer = asyncio.get_running_loop().call_later(GRACE_SECONDS, self._lose_patience)

    def close(self) -> None:
        self._timer.cancel()
        self._holders.clear()
        self._news.set()

    def hear(self, name: str, hello: Hello, channel: ControllerEnd, session: Session | None) -> None:
        """One without a session is heard too, since it may be kept out for the very entries that were lost."""
        if hello.access_stamp is None:
            return
        holder, state = _Holder(channel, hello.access_stamp, hello.access_stamp), self._replica.state
        sealed = hello.access_list
        if sealed and hmac.compare_digest(sealed.seal.encode(), self._seal(sealed.text).encode()):
            kept = msgspec.json.decode(sealed.text, type=AccessList)
            missed = revocations.missed(state, kept)
            is_apart = kept.place is not None and lineage_of(state).lacks(kept.place)
            has_news = missed.tokens or missed.locked or missed.hosts
            if revocations.is_in_doubt(state, kept.stamp) or (is_apart and has_news):
                self._replica.propose(Call(missed)).add_done_callback(partial(self._taken, name, holder, session))
                return
        self._enlist(name, holder, session)

    def stored(self, name: str, channel: ControllerEnd, stamp: int) -> None:
        if (holder := self._holders.get(name)) and holder.channel is channel:
            holder.stored = holder.sent = stamp
            self._send(holder)
            self._news.set()

    def leave(self, name: str, channel: ControllerEnd) -> None:
        if (holder := self._holders.get(name)) and holder.channel is channel:
            del self._holders[name]
            self._news.set()

    def applied(self) -> None:
        if self._spread != (stamp := self._replica.state.header.revoked_at):
            self._spread = stamp
            for holder in self._holders.values():
                self._send(holder)

    async def outlast_controllers(self) -> None:
        """Returns once most of the workers that are up have stored every revocation so far."""
        stamp = self._replica.state.header.revoked_at
        up = {name for name, worker in self._replica.state.workers.items() if worker.state == "up"}

        def is_safe() -> bool:
            have = {name for name, holder in self._holders.items() if holder.stored >= stamp}
            return len(have) == len(self._holders) or 2 * len(have & up) > len(up)

        with suppress(TimeoutError):
            async with asyncio.timeout(SPREAD_SECONDS):
                while not is_safe():
                    self._news.clear()
                    await self._news.wait()

    def _taken(self, name: str, holder: _Holder, session: Session | None, outcome: "asyncio.Future[Result]") -> None:
        if outcome.exception() is None and isinstance(outcome.result(), Done):
            self._enlist(name, holder, session)
        else:
            holder.channel.close("the log did not get its revocations")

    def _enlist(self, name: str, holder: _Holder, session: Session | None) -> None:
        self._heard.add(name)
        self._resume_if_heard()
        if session and not session.ended:
            self._holders[name] = holder
            self._send(holder)

    def _lose_patience(self) -> None:
        self._patient = False
        self._resume_if_heard()

    def _resume_if_heard(self) -> None:
        doubt = self._replica.state.header.access_doubt
        if doubt and doubt.paused_below and self._heard:
            heard, wanted = len(self._heard.intersection(doubt.witnesses)), len(doubt.witnesses)
            if 0 < heard == wanted or (not self._patient and 2 * heard >= wanted):
                self._replica.propose(Call(ResumeAccess()))

    def _send(self, holder: _Holder) -> None:
        stamp = self._replica.state.header.revoked_at
        if stamp and holder.sent == holder.stored != stamp:
            holder.sent = stamp
            holder.channel.send(Keep(self._current()))

    def _current(self) -> SealedList:
        state = self._replica.state
        if self._list is None or self._list.stamp != state.header.revoked_at:
            hosts = tuple(replace(host, pooled=None) for _, host in sorted(state.enrollments.items()) if host.stamp)
            place = self._witness.watermark if self._witness else None
            made = AccessList(state.header.revoked_at, tuple(sorted(state.tokens)), state.header.locked, hosts, place)
            text = msgspec.json.encode(made).decode()
            self._list = SealedList(made.stamp, text, self._seal(text))
        return self._list

    def _seal(self, text: str) -> str:
        return self._witness.sign(text) if self._witness else ""
