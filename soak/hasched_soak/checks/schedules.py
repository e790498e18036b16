"""Whether each due time gave one job, and an outage one run: P2 and P8.

A leader counts the next due time from its clock as it prepares a job, which is before that job's submission and after
that of the job before.
"""

from collections.abc import Iterator
from itertools import pairwise

from hasched_soak.checks.dossier import Dossier
from hasched_soak.evidence import SCHEDULE_PERIOD, Violation, leaders_clock_jumped

CLOCKS_DIFFER = 0.2
"""Between controllers that no fault has skewed."""


def one_job_for_each_due_time(dossier: Dossier) -> Iterator[Violation]:
    evidence = dossier.evidence
    jobs = sorted((job for job in evidence.scheduled if job.overlap), key=lambda job: job.id)
    trusted = not leaders_clock_jumped(evidence)
    # A recovery passes over the due times that lost entries may have dealt with.
    whole = trusted and all(fault.kind != "recover" for fault in evidence.faults)
    for a, b in pairwise(jobs):
        if b.due <= a.due:
            yield Violation("P2", "due_time_repeated", f"job {b.id} is for a due time no later than that of job {a.id}")
        elif whole and b.due > a.submitted + SCHEDULE_PERIOD:
            yield Violation("P8", "due_time_missed", f"a due time between jobs {a.id} and {b.id} gave no job")
    for a, c in zip(jobs, jobs[2:], strict=False):
        if trusted and c.due < a.submitted - CLOCKS_DIFFER:
            yield Violation(
                "P2", "burst", f"job {c.id} is for a due time that had passed when job {a.id} was submitted"
            )


def runs_do_not_overlap(dossier: Dossier) -> Iterator[Violation]:
    if len(ids := sorted(job.id for job in dossier.evidence.scheduled if not job.overlap)) > 1:
        yield Violation("P2", "runs_overlap", f"job {ids[1]} was submitted while job {ids[0]} had not ended")


RULES = (one_job_for_each_due_time, runs_do_not_overlap)
