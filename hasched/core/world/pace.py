"""When the next round is due, and what one round leaves for the next."""

import math

from msgspec import Struct

Announcement = tuple[float | None, tuple[str, ...]]
"""The start and the hosts of a backfill reservation."""


class Pace(Struct):
    """A round is called for exactly when something has happened since the last, or a time has come that it named.

    A round that decided something counts as such a happening, so rounds go on until one decides nothing.
    """

    dirty: bool = True
    """Something has happened that could change a decision."""
    due: float | None = None
    cut_short: bool = False
    watches_gauges: bool = False
    stirred: float = 0.0
    """When a round last followed a change. Pickers see this time, so their order never changes unprompted."""
    announced: dict[int, Announcement] = {}
    """The last `Reserve` of each job that has one."""
    blocked: tuple[int, ...] = ()
    """The first jobs that the last round found blocked for lack of resources."""
    quiet_until: float | None = None
    """What `due` would be without the groups that wait for a look."""

    def restore(self, saved: "Pace") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(saved, name))

    def prompt(self) -> None:
        self.dirty = True

    def gauges_moved(self) -> None:
        self.dirty |= self.watches_gauges

    def begin_round(self, now: float) -> bool:
        """Returns whether anything calls for one."""
        if prompted := self.dirty or (self.due is not None and now >= self.due):
            self.stirred = now
        return prompted

    def has_changed(self, now: float) -> bool:
        return self.dirty or (self.quiet_until is not None and now >= self.quiet_until)

    def call_by(self, moment: float) -> None:
        """After `end_round`, for a round that follows no change."""
        if moment < math.inf:
            self.due = moment if self.due is None else min(self.due, moment)

    def announce(self, announced: dict[int, Announcement]) -> None:
        self.announced = announced

    def end_round(
        self, now: float, due: float, blocked: tuple[int, ...], *, decided: bool, cut_short: bool, watches: bool
    ) -> None:
        """The round that goes on from one that was cut short still watches the gauges for both."""
        self.due = self.quiet_until = now if cut_short else None if due == math.inf else max(due, now)
        self.watches_gauges = watches or (self.cut_short and self.watches_gauges)
        self.dirty, self.cut_short, self.blocked = decided, cut_short, blocked
