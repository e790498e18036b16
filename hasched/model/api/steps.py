"""Numbered steps, and what a job and its steps have used."""

from typing import Annotated

from msgspec import Meta

from hasched.model.api import Answer, JobRef, Request
from hasched.model.jobs import Name, StepHistory, StepRecord, StepUsage
from hasched.model.steps import StepEnding, StepShare

MAX_JOBS = 100


class StepUsageView(StepUsage, frozen=True, omit_defaults=False):
    pass


class StepRecordView(StepRecord, frozen=True, kw_only=True, omit_defaults=False):
    """Its times are seconds since the epoch."""

    used: StepUsageView | None = None
    """Of a running step, null unless all its hosts were asked and have answered."""


class StepHistoryView(StepHistory, frozen=True, omit_defaults=False):
    records: tuple[StepRecordView, ...] = ()


class JobUse(Answer, frozen=True):
    """What the last attempt has used so far."""

    cpu_seconds: float
    mem_mb: int
    """Now, on all its hosts; 0 once it has ended."""
    peak_mem_mb: int
    """On the host where that is highest."""
    summed_peaks_mb: int
    gpu_percent: float | None
    """How much of the time its GPUs were busy, on average. Null where the driver has not said."""
    gpu_mem_mb: int
    """The most on any one GPU."""


class StepsQuery(Request, frozen=True):
    ids: Annotated[tuple[JobRef, ...], Meta(min_length=1, max_length=MAX_JOBS)]
    usage: bool = False
    """Asks all the hosts of a running job what it and its steps use now. For one job at a time."""


class JobSteps(Answer, frozen=True):
    job: int
    steps: StepHistoryView
    used: JobUse
    interactive: bool
    """Its command serves a client, as that of `srun` or `salloc` does, and is no batch script."""
    answered: bool
    """False where the job runs and its first host is away, so that its steps are not known."""


class StepsOfJobs(Answer, frozen=True):
    jobs: tuple[JobSteps, ...]
    """Those that exist."""


class Granted(Answer, frozen=True):
    number: int
    shares: tuple[StepShare, ...]
    """Empty while other steps hold what it needs: ask again."""


class StepEnd(Request, frozen=True):
    ending: StepEnding | None = None
    """From the client that has seen all its parts end. Without it they are killed first."""


class StepSignal(Request, frozen=True):
    signal: Name = "KILL"


class Presence(Request, frozen=True):
    job: bool = False
    """The job is not to outlive this client."""
    step: Name = ""
    """The id of the numbered step that this client follows."""
