"""hasched, a highly available batch scheduler.

These names are the public Python interface. They load on first use, since every command and daemon imports this file.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hasched.client.calls.executor import JobExecutor
    from hasched.client.calls.pool import Pool
    from hasched.client.client import Client
    from hasched.client.errors import ClientError, JobFailed, NotFound, Refused, Unavailable
    from hasched.client.records import Changed, Completed, Job, JobOptions, Outcome, Why
    from hasched.client.schedules import Schedule
    from hasched.model.errors import Invalid
    from hasched.version import __version__

__all__ = [
    "Changed",
    "Client",
    "ClientError",
    "Completed",
    "Invalid",
    "Job",
    "JobExecutor",
    "JobFailed",
    "JobOptions",
    "NotFound",
    "Outcome",
    "Pool",
    "Refused",
    "Schedule",
    "Unavailable",
    "Why",
    "__version__",
]
_HOMES = (
    "version",
    "model.errors",
    "client.errors",
    "client.records",
    "client.schedules",
    "client.client",
    "client.calls.executor",
    "client.calls.pool",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            module = __import__(f"hasched.{home}", fromlist=[name])
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module 'hasched' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
