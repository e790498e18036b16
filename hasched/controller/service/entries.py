"""The lines of `--each-line`, for the jobs that are shown."""

from collections import defaultdict
from collections.abc import Iterable

from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller
from hasched.model import lines
from hasched.model.jobs import Job

ROW_CHARS = 1024


async def entries_of(replica: Replica, caller: Caller, jobs: Iterable[Job], *, whole: bool = False) -> dict[int, str]:
    """By id, for the elements whose arguments the caller may see. Only one page is in memory at a time."""
    by_page = defaultdict[str, list[Job]](list)
    for job in jobs:
        if job.parent and job.spec.lines and caller.may_read(job.user):
            by_page[job.spec.lines[0]].append(job)
    found = {}
    for name, elements in by_page.items():
        if page := (await replica.texts([name])).get(name):
            for job in elements:
                line = lines.line_of(page, job.line)
                found[job.id] = line if whole or len(line) <= ROW_CHARS else line[:ROW_CHARS] + "..."
    return found
