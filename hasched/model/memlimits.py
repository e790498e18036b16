"""Memory that is reserved apart from memory that is limited, as LSF has it.

Mostly a job's memory is both. With `mem_limit`, and in an LSF job whose memory comes from `rusage`, the allocation is
only what the job can count on. It may borrow beyond that, up to its limit if it has one. A worker below level 3 knows
none of this, and keeps a job to its allocation.

A limit arrives as a person wrote it. The leader settles its unit and its scope by the config of that moment, so a
stored one reads `512M/host` or `512M/task`, and means the same for good.
"""

import re
from typing import NamedTuple

from msgspec.structs import replace

from hasched.model.config import Scheduler
from hasched.model.errors import Invalid
from hasched.model.jobs import JobSpec, Share
from hasched.model.units import format_size, parse_size

MAX_LIMIT_MB = 2**40
_RUSAGE_WORDS = re.compile(r"(?P<open>rusage\s*\[)|\]|(?<=[\[:,\s])(?P<mem>mem)\s*=", re.IGNORECASE)
_RUSAGE_REACH = 1001
_RESERVING = ("mem_mb", "mem_per_host_mb")
_STORED = Scheduler()


class MemoryLimit(NamedTuple):
    size_mb: int
    per_task: bool

    def __str__(self) -> str:
        return format_size(self.size_mb, exact=True) + ("/task" if self.per_task else "/host")


def reserves_memory(request: str) -> bool:
    """Whether a `rusage` names `mem`. In one pass, since `apply` asks and must not be held up."""
    opened = None
    for word in _RUSAGE_WORDS.finditer(request):
        if not word["mem"]:
            opened = word.end() if word["open"] else None
        elif opened == (at := word.start()) or (opened and at - opened <= _RUSAGE_REACH and request[at - 1] != "["):
            return True
    return False


def read_limit(text: str, site: Scheduler = _STORED) -> MemoryLimit:
    size, slash, per = text.partition("/")
    if (slash and per not in ("task", "host")) or not 0 < (size_mb := parse_size(size, site.size_unit)) <= MAX_LIMIT_MB:
        raise Invalid(f"{text!r} is not a memory limit; write it like 4GB, 4GB/host or 4GB/task")
    return MemoryLimit(size_mb, (per or site.mem_per) == "task")


def settled(spec: JobSpec, site: Scheduler, largest_host_mb: int) -> tuple[JobSpec, str]:
    """With its limit as it is stored, and a warning if there is one. A job that reserves nothing reserves its limit."""
    limit = read_limit(spec.mem_limit, site)
    stored = replace(spec, mem_limit=str(limit))
    if spec.mem_mb is not None or spec.mem_per_host_mb is not None or any(map(reserves_memory, spec.requests)):
        return stored, ""
    if 0 < largest_host_mb < limit.size_mb:
        unit = f"; a number alone is in {site.size_unit}" if spec.mem_limit.isdigit() else ""
        return stored, f"no host has the {format_size(limit.size_mb)} of its memory limit, so none is reserved{unit}"
    return replace(stored, **{_RESERVING[not limit.per_task]: limit.size_mb}), ""


def settled_changes(old: JobSpec, changes: dict[str, object], site: Scheduler, largest_mb: int) -> dict[str, object]:
    """An update's changes, with those that follow from them for a limit and for what it has reserved."""
    text, requests = changes.get("mem_limit", old.mem_limit), changes.get("requests", old.requests)
    if not isinstance(text, str) or not isinstance(requests, list | tuple):
        return changes
    # Whether the memory that it has now stands for a limit, and so goes with that.
    as_limit = old.flavor == "lsf" or (old.mem_limit and read_limit(old.mem_limit).size_mb == old.mem_per_host_mb)
    if "mem_limit" not in changes and any(changes.get(name) is not None for name in _RESERVING):
        return changes | {"mem_limit": ""} if as_limit else changes
    if "mem_limit" not in changes and "requests" not in changes:
        return changes
    spec = replace(old, mem_limit=text, requests=tuple(map(str, requests)))
    if as_limit:
        spec = replace(spec, mem_mb=None, mem_per_host_mb=None)
    spec = settled(spec, site, largest_mb)[0] if text else spec
    return {name: getattr(spec, name) for name in _RESERVING} | changes | {"mem_limit": spec.mem_limit}


def limit_on_host(spec: JobSpec, share: Share) -> int | None:
    """The most that the job may use there: 0 for no bound of its own, and None where that is its allocation."""
    if not spec.mem_limit:
        return 0 if spec.flavor == "lsf" and spec.mem_mb is None and spec.mem_per_host_mb is None else None
    limit = read_limit(spec.mem_limit)
    for_all_tasks = min(limit.size_mb * share.tasks, MAX_LIMIT_MB)
    # LSF's limit may be for each process, so Nextflow divides what it reserves by the tasks to get it.
    return for_all_tasks if limit.per_task else max(limit.size_mb, min(for_all_tasks, share.mem_mb))
