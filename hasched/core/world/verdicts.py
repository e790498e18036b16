"""What rounds have found out about shapes, kept for exactly as long as it is sure to be true.

A verdict carries no date, and no reader checks one. The `Verdicts` belong to the ledger, which alone changes the live
room and empties the tables in the same step. They go with the ledger when the config or the hosts' facts change.
"""

from typing import Any

from hasched.core.room import Mask
from hasched.core.shapes.catalog import MAX_SHAPES
from hasched.core.shapes.shape import Shape
from hasched.core.world.backlog import Group


class Finding:
    """The shapes of which one thing is true, each on the hosts that it was allowed, and `given` whatever else mattered.

    Masks are never changed, so the same object means the same hosts. Only steady groups read or write a finding.
    """

    __slots__ = ("_shapes", "clear")

    def __init__(self) -> None:
        self._shapes: dict[Shape, tuple[Mask, object]] = {}
        self.clear = self._shapes.clear

    def known(self, group: Group, allowed: Mask, given: object = None) -> bool:
        found = self._shapes.get(group.shape)
        return found is not None and found[0] is allowed and group.steady and found[1] == given

    def note(self, group: Group, allowed: Mask, given: object = None) -> None:
        if group.steady:
            if len(self._shapes) >= MAX_SHAPES:
                self.clear()
            self._shapes[group.shape] = allowed, given


class Verdicts:
    __slots__ = ("behind", "fits", "fits_idle", "no_room", "plans")

    def __init__(self) -> None:
        self.fits_idle = Finding()
        """It would fit if every job had ended. No charge bears on that."""
        self.no_room = Finding()
        """It does not fit now, and so will not until the room grows."""
        self.fits = Finding()
        self.behind = Finding()
        """It fits now, but not beside the given backfill reservations."""
        self.plans: dict[object, Any] = {}
        """Backfill reservations, by everything but the room that they follow from."""

    def room_changed(self, grew: bool) -> None:
        self.fits.clear()
        self.behind.clear()
        self.plans.clear()
        if grew:
            self.no_room.clear()
