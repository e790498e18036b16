"""Which conditions the end of a job meets, for the jobs that depend on it.

A job that never ran has not failed, so it sets off nothing that waits for a failure. Slurm and LSF count a job that a
person cancelled as failed all the same, and their jobs are judged as they would be there. A job whose own dependency
can never be met is cancelled here, where Slurm and LSF leave it waiting for good, so to their jobs it never ends.
"""

from hasched.model import idsets, levels
from hasched.model.jobs import Dependency, Ending, Job
from hasched.state.store import State

NEVER_MET = "a dependency can never be met: "
"""The start of the stored reason, so it never changes."""
_ENDED_AS = {"unrun": "was cancelled before it ran", "unmet": "never ran, for a dependency of its own"}
_NEEDED = {"done": "end done", "failed": "end failed", "ended": "end", "started": "start"}


def ending(state: State, job: Job) -> Ending:
    """Of a job that has ended."""
    if job.state != "cancelled" or job.attempts or state.level < levels.UNRUN_JOBS:
        return job.state
    if job.reason.startswith(NEVER_MET) and not job.spec.unmet_is_cancel:
        return "unmet"
    return "unrun" if job.array is None or idsets.count(job.array.cancelled) == job.array.size else job.state


def meets(state: State, waiter: Job, dependency: Dependency, end: Ending) -> bool:
    on, foreign = dependency.on, bool(waiter.spec.flavor)
    if end == "unmet":
        return on == "ended" and (not foreign or _is_for_singleton(state, waiter, dependency))
    if end == "unrun" and on == "failed":
        return foreign
    return on in ("ended", "started") or (end == "done") == (on == "done")


def _is_for_singleton(state: State, waiter: Job, dependency: Dependency) -> bool:
    """A singleton only takes turns, so any end of its namesake will do."""
    spec = state.jobs.get(waiter.parent, waiter).spec
    return spec.singleton and dependency not in spec.after


def why_never(dependency: Dependency, end: Ending) -> str:
    ended = _ENDED_AS.get(end, f"ended {end}")
    return f"{NEVER_MET}it needed job {dependency.job} to {_NEEDED[dependency.on]}, but it {ended}"
