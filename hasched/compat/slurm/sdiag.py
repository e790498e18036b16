"""`sdiag`: the counts of jobs, and the age of the scheduler's last round. The metrics have more."""

import time

from hasched.client import routes
from hasched.client.jobs import LIVE, STATES, WAITING
from hasched.compat.columns import print_lines
from hasched.compat.line import ONE_CLUSTER, CommandLine, connect, named_cluster
from hasched.options.table import Option, refused

OPTIONS = [
    Option("-a --all", "accepted: it is the default"),
    ONE_CLUSTER,
    *refused("no calls are counted; see the metrics", "-r --reset", "-i --sort-by-id", "-t --sort-by-time"),
]
_LINE = CommandLine("sdiag [OPTIONS]", "sdiag -a", OPTIONS)
_COUNTS = {
    "submitted": STATES,
    "completed": ("done",),
    "canceled": ("cancelled",),
    "failed": ("failed", "timeout", "lost"),
    "pending": WAITING,
    "running": LIVE,
}


def sdiag(argv: list[str]) -> int:
    settings = _LINE.read_alone(argv).settings
    with connect() as transport:
        named_cluster("sdiag", transport, settings)
        status = routes.STATUS.call(transport)
    now, age = status["time"], status["scheduler"]["last_round_age"]
    counts = {name: sum(status["jobs"].get(state, 0) for state in states) for name, states in _COUNTS.items()}
    print_lines(
        [
            f"sdiag output at {time.ctime(now)} ({now:.0f})",
            "",
            *(f"{f'Jobs {name}:':<16}{number}" for name, number in counts.items()),
            "",
            f"Last cycle when: {'never' if age is None else time.ctime(now - age)}",
        ]
    )
    return 0
