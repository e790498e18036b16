"""Reservations of hosts for a period. Any other job starts on those hosts only if it is sure to end before."""

import math
from collections.abc import Mapping
from typing import Final

from hasched.core.fleet import Fleet
from hasched.core.room import Mask
from hasched.model.cluster import Reservation
from hasched.model.events import SlimJob

_MAX_MASKS = 1024


class Calendar:
    """The reservations, and the masks of hosts that they allow.

    The masks are made from the reservations and from the fleet's open hosts. They are dropped by the two methods that
    change the first, and by `allowed` when it is shown another mask of the second.
    """

    def __init__(self) -> None:
        self._reservations: dict[str, Reservation] = {}
        self.reservations: Final[Mapping[str, Reservation]] = self._reservations
        self._masks: dict[tuple[str, ...], Mask] = {}
        self._open: Mask | None = None

    def put(self, reservation: Reservation) -> None:
        self._reservations[reservation.name] = reservation
        self._masks = {}

    def remove(self, name: str) -> None:
        self._reservations.pop(name, None)
        self._masks = {}

    def in_the_way(self, job: SlimJob, start: float) -> list[Reservation]:
        """The reservations that the job would run into if it started then."""
        end = math.inf if job.time_limit is None else start + job.time_limit
        return [
            each
            for name, each in sorted(self.reservations.items())
            if start < each.end and end > each.start and name != job.needs.reservation
        ]

    def allowed(self, job: SlimJob, start: float, fleet: Fleet) -> Mask:
        """The hosts on which the job may start then. Equal answers are as a rule the same object."""
        if not self.reservations:
            return fleet.open
        own, barring = self.reservations.get(job.needs.reservation), self.in_the_way(job, start)
        if own is None and not barring:
            return fleet.open
        key = (job.needs.reservation, *(each.name for each in barring))
        if self._open is not fleet.open or len(self._masks) >= _MAX_MASKS:
            self._open, self._masks = fleet.open, {}
        if key not in self._masks:
            mask = fleet.open & (fleet.hosts(own.hosts) if own else True)
            for each in barring:
                mask &= ~fleet.hosts(each.hosts)
            self._masks[key] = mask
        return self._masks[key]

    def next_change(self, now: float, time_limit: float | None = None) -> float:
        """When a reservation next begins or ends, or becomes too near for a job with this limit."""
        moments = [moment for each in self.reservations.values() for moment in (each.start, each.end)]
        if time_limit:
            moments += [each.start - time_limit + 0.001 for each in self.reservations.values()]
        return min((moment for moment in moments if moment > now), default=math.inf)
