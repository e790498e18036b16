"""Guesses at how long a job will run, from its user's last runs. They order and backfill jobs, and never end one.

The runs are replicated, in the user's `FairUsage` under no project. The state machine and the simulator add to them
with `remember`. All is in whole seconds, so that replicas agree.
"""

from functools import lru_cache
from zlib import crc32

from hasched.model.cluster import PastRuns
from hasched.model.events import SlimJob
from hasched.model.jobs import Needs

RECENT = 16
MAX_RUNS = 24
"""Beyond the recent ones, a run stays only while it is one of the last two of its kind."""
SHORTEST = 60
UNKNOWN = 3600
"""What is assumed of a job with no limit, until its user has two runs."""

_DIGITS = b"0123456789"


def kind_of(name: str, needs: Needs) -> int:
    """Equal for jobs of one size whose names differ only in their numbers. 0 for a job with no name."""
    if not name:
        return 0
    size = _written(needs.tasks, needs.hosts, needs.cpus, needs.gpus + needs.gpus_per_host)
    return 1 + crc32(name.encode("utf-8", "replace").translate(None, _DIGITS) + size) % 99_999


@lru_cache(maxsize=4096)
def _written(*size: int | None) -> bytes:
    return str(size).encode()


def remember(runs: PastRuns, kind: int, seconds: float) -> PastRuns:
    kept = [(kind, max(round(seconds), 1)), *runs[: RECENT - 1]]
    if older := [run for run in runs[RECENT - 1 :] if run[0]]:
        kinds = [run[0] for run in kept]
        for run in older:
            if len(kept) < MAX_RUNS and kinds.count(run[0]) < 2:
                kept.append(run)
                kinds.append(run[0])
    return tuple(kept)


def recall(runs: PastRuns, kind: int) -> tuple[int, int]:
    """A guess and a soft limit, each 0 where the runs are too few.

    The guess is the mean of the last two runs of this kind, or else of any. The soft limit is the longest recent run.
    """
    if not runs:
        return 0, 0
    alike = [seconds for each, seconds in runs if each == kind][:2] if kind else []
    recent = [seconds for _, seconds in runs[:RECENT]]
    longest = max(*recent, *alike, SHORTEST if len(runs) > 1 else UNKNOWN)
    last = alike or (recent[:2] if len(runs) > 1 else [])
    return max(sum(last) // len(last), SHORTEST) if last else 0, longest


def at_most(job: SlimJob, soft_limit: int) -> float:
    """The time limit, or what stands in for it."""
    return job.time_limit or max(soft_limit or UNKNOWN, job.estimate or 0)


def likely(job: SlimJob, guess: int, soft_limit: int) -> float:
    most = at_most(job, soft_limit)
    return min(job.estimate or guess or most, most)
