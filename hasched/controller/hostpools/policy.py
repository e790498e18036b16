"""What is to become of a pool's host, and how long a failing pool rests. No I/O and no clock.

A host is stopped only when no `start` for it can still be running, or the stop could come first and the host would
leak. That is known once the host has joined, or this leader has seen the command end, or its deadline has passed.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hasched.model import hostpools
from hasched.model.config import Config
from hasched.model.units import format_duration
from hasched.state import State

FIRST_PAUSE, LONGEST_PAUSE = 10.0, 600.0
FIRST_JOB_SECONDS = 5.0
"""A host that has just joined, or met a new leader, is not idle before the scheduler has had time to use it."""
MARGIN_SECONDS = 1.0
"""For a command to be killed at its deadline."""
UNWANTED = "its pool has no place for it any more, so it stops when its jobs have ended"


@dataclass(slots=True)
class Watch:
    """What the present leader has seen of a host. Times are on its monotonic clock."""

    token: str
    join_by: float
    began: float = -math.inf
    joined: bool = False
    start_ended: bool = False
    start_trouble: str = ""
    start_output: str = ""
    idle_since: float | None = None
    """None until it has joined."""


class Verdict(NamedTuple):
    action: Literal["leave", "drain", "resume", "stop"]
    why: str = ""
    failure: bool = False
    """It counts against the pool."""


LEAVE = Verdict("leave")


@dataclass(slots=True)
class Backoff:
    failures: int = 0
    failed_at: float = -math.inf
    until: float = -math.inf
    trouble: str = ""
    output: str = ""

    def fail(self, began: float, now: float, trouble: str, output: str = "") -> None:
        """What was begun before the last failure was known adds nothing to the pause."""
        self.trouble, self.output = trouble, output
        if began >= self.failed_at or not self.failures:
            self.until = now + min(FIRST_PAUSE * 2 ** min(self.failures, 16), LONGEST_PAUSE)
            self.failures, self.failed_at = self.failures + 1, now

    def room(self, starting: int, now: float) -> float:
        """How many more hosts may be started. After a failure they are tried one at a time."""
        return 0 if now < self.until else max(1 - starting, 0) if self.failures else math.inf


def is_wanted(state: State, name: str) -> bool:
    pool = hostpools.pool_of(state.config, name)
    return pool is not None and hostpools.promised(pool) == state.pool_hosts[name].promised


def judge(state: State, name: str, watch: Watch, now: float, *, needed: bool) -> Verdict:
    """For a host that is starting or up. It is `needed` unless the scheduler has said that no waiting job needs it."""
    host, worker = state.pool_hosts[name], state.workers.get(name)
    if host.state == "starting":
        if watch.start_trouble:
            return Verdict("stop", f"the start command for {name} {watch.start_trouble}", failure=True)
        if now >= watch.join_by + MARGIN_SECONDS:
            return Verdict("stop", f"{name} did not join within {format_duration(host.join_timeout)}", failure=True)
        return Verdict("stop", UNWANTED) if watch.start_ended and not is_wanted(state, name) else LEAVE
    if worker is None:
        return Verdict("stop", "its worker was removed")
    wanted = is_wanted(state, name) and not state.enrollments[name].revoked
    if state.used[name].attempts or (worker.testimony and worker.state == "up"):
        if not (wanted or worker.drain):
            return Verdict("drain", UNWANTED)
        return Verdict("resume") if wanted and worker.drain == UNWANTED else LEAVE
    if worker.state == "lost":
        return Verdict("stop", f"{name} was lost")
    if not wanted or worker.drain == UNWANTED:
        return Verdict("stop", UNWANTED)
    if worker.drain and not worker.drained_by:
        return Verdict("stop", f"{name} was drained: {worker.drain}", failure=True)
    return LEAVE if needed or not _is_idle(state.config, name, watch, now) else Verdict("stop", "it is idle")


def _is_idle(config: Config, name: str, watch: Watch, now: float) -> bool:
    return watch.idle_since is not None and now >= watch.idle_since + config.pools[hostpools.pool_name(name)].idle_after
