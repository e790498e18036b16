"""What an admin does about a host that has been drained because it could not start jobs: resumes it."""

from collections.abc import Iterable

from hasched_soak.clients import Json
from hasched_soak.evidence import Fault

RESUME_SECONDS = 4.0


def to_resume(workers: Iterable[Json], faults: Iterable[Fault]) -> list[str]:
    """A host that had no such fault stays drained, and the jobs that then stall show that it was wronged."""
    troubled = {fault.target for fault in faults if fault.kind == "unhealthy"}
    return [worker["name"] for worker in workers if worker["drain"] and worker["name"] in troubled]
