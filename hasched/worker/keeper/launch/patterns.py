"""File patterns of `-o`, `-e` and `-i`, such as `%x-%A_%4a.out`."""

import re

from msgspec.structs import replace

from hasched.model.launch import Assignment

_FIELD = re.compile(r"%(\d{0,2})([jJAaIxuNnts%])")
NO_INDEX = 4294967294
"""What Slurm puts for `%a` outside an array."""


def expand(pattern: str, assignment: Assignment, rank: int, host_rank: int | None = None, step: str = "batch") -> str:
    """An unknown field stays as it is written. A width pads a number with zeroes."""
    if assignment.flavor == "slurm" and "\\" in pattern:
        return re.sub(r"\\(.?)", r"\1", pattern)  # To Slurm, a backslash anywhere turns all fields off.
    if "%" not in pattern:
        return pattern
    element = assignment.element
    host_rank = assignment.host_rank if host_rank is None else host_rank
    array = element.array if element else assignment.job
    values: dict[str, int | str] = {
        "j": assignment.job,
        # LSF numbers an array's elements alike, and tells them apart by %I.
        "J": array if assignment.flavor == "lsf" else assignment.job,
        "A": array,
        "a": element.index if element else NO_INDEX if assignment.flavor == "slurm" else 0,
        "I": element.index if element else 0,
        "x": job_name(assignment).replace("/", "_"),
        "u": assignment.user,
        "N": assignment.peers[host_rank].host,
        "n": host_rank,
        "t": rank,
        "s": step,
        "%": "%",
    }

    def fill(field: re.Match[str]) -> str:
        value = values[field[2]]
        return value if isinstance(value, str) else str(value).zfill(min(int(field[1] or 0), 10))

    return _FIELD.sub(fill, pattern)


def is_of_whole_array(pattern: str, assignment: Assignment) -> bool:
    """Whether the other elements of the job's array write to the same file."""
    if (element := assignment.element) is None or element.count == 1:
        return False
    other = replace(assignment, job=assignment.job + 1, element=replace(element, index=element.index + 1))
    return expand(pattern, assignment, 0) == expand(pattern, other, 0)


def job_name(assignment: Assignment) -> str:
    return assignment.name or assignment.command[0].rpartition("/")[2]
