"""Which of a host's tasks are inside MPI, and what it means when one goes. No I/O and no clock.

Ranks wait for each other without limit, so one that has gone must end the step. A task that fails inside MPI does so
at once. Anything milder is a `Departure`: a program that ends without `MPI_Finalize`, or a task that ends without the
`MPI_Init` that its neighbours have called. That ends the step only where ranks of the same program are still there
after `GRACE`, so a program whose ranks all just return is not made to fail.

Programs are counted from one for each task, which may run several in turn.
"""

from collections import Counter

import msgspec

from hasched.worker.keeper.pmi.messages import Abort, Presence

GRACE = 5.0


class Departure(msgspec.Struct, frozen=True):
    """For every host of the step."""

    program: int
    abort: Abort


class Attendance:
    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks = ranks
        self._programs: Counter[int] = Counter()
        self._inside: set[int] = set()
        self._lost: set[int] = set()
        """Their program has gone and their task has not, within the last `GRACE`."""
        self._exited: dict[int, int] = {}

    def heard(self, presence: Presence) -> Abort | Departure | None:
        """Raises `ValueError` for a rank that is not here."""
        if (local := presence.local_rank) >= len(self._ranks):
            raise ValueError(f"there is no local rank {local}")
        if presence.event == "joined":
            self._programs[local] += 1
            self._inside.add(local)
            return self._absent(self._programs[local])
        was_inside = local in self._inside
        self._inside.discard(local)
        if presence.event == "lost" and was_inside:
            self._lost.add(local)
            return self._left(local)
        return None

    def exited(self, local: int, code: int) -> Abort | Departure | None:
        self._exited[local] = code
        if local not in self._inside and local not in self._lost:
            program = self._programs[local] + 1
            return self._absent(program) if self._has_ranks_in(program) else None
        self._inside.discard(local)
        if code:
            return Abort(f"task {self._ranks[local]} ended with exit code {code} before MPI_Finalize", code)
        return self._left(local)

    def overdue(self, departure: Departure) -> Abort | None:
        """For `GRACE` after a departure on any host."""
        self._lost = {local for local in self._lost if self._programs[local] > departure.program}
        return departure.abort if self._has_ranks_in(departure.program) else None

    def _has_ranks_in(self, program: int) -> bool:
        return any(self._programs[local] == program for local in self._inside)

    def _left(self, local: int) -> Departure:
        said = f"the program of task {self._ranks[local]} ended without MPI_Finalize, and other ranks are still running"
        return Departure(self._programs[local], Abort(said))

    def _absent(self, program: int) -> Departure | None:
        for local, code in self._exited.items():
            if self._programs[local] < program:
                said = f"task {self._ranks[local]} ended without calling MPI_Init, which other tasks wait in"
                return Departure(program, Abort(said, code or 1))
        return None
