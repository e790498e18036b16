"""Watches from the inside, which only a simulation can: every applied entry, every log line, every stray exception.

It adds findings to the evidence and excuses nothing. It also tells faults of the moments that are worth aiming at.
"""

import asyncio
import logging
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

from hasched.controller.replication.replica import Replica
from hasched.state import Changes, State, validate_state
from hasched_soak import raft_rules
from hasched_soak.evidence import Evidence, LeaderSighting, Mark, Promise, Violation
from hasched_soak.sim.loop import Loop, current

Moment = Literal["entry", "election", "load", "start", "end", "peril", "change"]
"""In peril are a write when disks hang before a power cut, and a read when there may be two leaders.
A change is one of the controllers, at the instant that its leader appends it."""

VALIDATE_EVERY = 100
"""Entries."""
_ALARMS = ("failed and was undone", "the log did not take", "repeats a decision", "differs from this controller")
"""In a log line, these show a fault of the product's own, though they come without a traceback."""


class Referee(logging.Handler):
    """Keeps the changes that each log index first made, and finds any replica that makes others at that index."""

    def __init__(self, loop: Loop, evidence: Evidence) -> None:
        super().__init__(logging.INFO)
        self.lines: list[str] = []
        self.counts = Counter[str]()
        self._loop, self._evidence = loop, evidence
        self._changes: dict[int, tuple[str, Changes]] = {}
        self._busy: set[str] = set()
        self._moments: dict[Moment, asyncio.Event] = defaultdict(asyncio.Event)
        loop.set_exception_handler(self._on_exception)

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """Nothing counts that happens while a finished run is taken apart."""
        kept = self.lines, self.counts, self._evidence
        self.lines, self.counts, self._evidence = [], Counter(), Evidence()
        yield
        self.lines, self.counts, self._evidence = kept

    @property
    def last_applied(self) -> int:
        return max(self._changes, default=0)

    def has_job(self, host: str) -> bool:
        """By the latest entry that anybody has applied."""
        return host in self._busy

    def say(self, who: str, text: str) -> None:
        self.lines.append(f"{self._loop.now:9.4f} {who:<9} {text}")

    def find(self, promise: Promise, rule: str, detail: str) -> None:
        self.say("referee", f"{promise} {rule}: {detail}")
        self._evidence.findings.append(Violation(promise, rule, detail[:1000], self._loop.now))

    def crashed(self, what: str, error: BaseException | None) -> None:
        if error:
            self.say("referee", "".join(traceback.format_exception(error)))
        self.find("run", "crash", f"{what}: {error!r}" if error else what)

    def _on_exception(self, _: object, context: dict[str, Any]) -> None:
        self.crashed(context["message"], context.get("exception"))

    def emit(self, record: logging.LogRecord) -> None:
        text, who = record.getMessage(), current().name
        self.say(who, text)
        if record.exc_info or record.name == "hasched.scheduler.driver" or any(each in text for each in _ALARMS):
            self.crashed(f"{who} logged: {text}", record.exc_info[1] if record.exc_info else None)

    def note(self, mark: Mark) -> None:
        self._evidence.marks.append(mark)

    def happened(self, moment: Moment) -> None:
        if event := self._moments.pop(moment, None):
            event.set()

    async def wait_for(self, moment: Moment, seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._moments[moment].wait()

    def watch(self, replica: Replica) -> None:
        replica.listen(_Watch(self, replica))

    def elected(self, name: str, term: int) -> None:
        self._evidence.leaders.append(LeaderSighting(self._loop.now, name, term))
        self.happened("election")
        self.happened("peril")

    def applied(self, name: str, index: int, changes: Changes, state: State) -> None:
        """Whoever applies an entry, and however often, must come to the same rows."""
        first, expected = self._changes.setdefault(index, (name, changes))
        if expected is changes:
            self.counts["entries"] += 1
            self._busy = set(state.on_worker)
            self.happened("entry")
            if self.counts["entries"] % VALIDATE_EVERY == 0:
                self.validate(name, state)
        elif expected != changes:
            self.find("P6", "entry_differs", f"entry {index} changed other rows on {name} than it had on {first}")

    def validate(self, name: str, state: State) -> None:
        try:
            validate_state(state)
        except AssertionError as error:
            self.find("P6", "invalid_state", f"on {name}, {error}")


class _Watch:
    def __init__(self, referee: Referee, replica: Replica) -> None:
        self._referee, self._replica = referee, replica

    def applied(self, index: int, changes: Changes) -> None:
        self._referee.applied(self._replica.name, index, changes, self._replica.state)
        if breach := raft_rules.miscount(self._replica, index):
            self._referee.find("P6", "membership_differs", breach)

    def reloaded(self) -> None:
        self._referee.counts["snapshots_installed"] += self._replica.node is not None
        self._referee.happened("load")

    def leadership(self, leading: bool) -> None:
        if leading:
            self._referee.elected(self._replica.name, self._replica.term)
