"""Which job the core is working on, kept where whoever outlives a crash or a hang of the core can read it."""

from typing import Any


class Attention:
    __slots__ = ("cells",)

    def __init__(self, cells: Any = None) -> None:
        self.cells = [0, 0] if cells is None else cells
        """The job's id, or 0; and a number that changes whenever that is set. They may be in shared memory."""

    @property
    def job(self) -> int:
        return int(self.cells[0])

    def turn_to(self, job_id: int) -> None:
        cells = self.cells
        cells[0] = job_id
        cells[1] += 1
