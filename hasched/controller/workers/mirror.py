"""The leader's picture of one agent: the attempts that it holds, what it was told of each, and its blobs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hasched.controller.workers.liveness import HostLink
from hasched.model.jobs import Job
from hasched.model.launch import Assignment, Key, Wanted
from hasched.model.link import ControllerEnd, Work
from hasched.state import State

MAX_CACHED_BYTES = 16 << 20
MAX_CACHED_BLOBS = 1024
BATCH_BYTES = 1 << 20
ASSIGNMENT_BYTES = 2000
"""Allowed for all of an assignment but its command and its peers."""


@dataclass(slots=True)
class Mirrored:
    """An attempt that an agent has."""

    attempt: int
    wanted: Wanted | None
    reported: bool = False


@dataclass(slots=True, eq=False)
class Mirror:
    host: HostLink
    journal: str
    channel: ControllerEnd
    send: Callable[[Work], None]
    resync: Callable[[str], None]
    attempts: dict[int, Mirrored] = field(default_factory=dict)
    """By job."""
    leases: dict[Key, float] = field(default_factory=dict)
    _cached: dict[str, int] = field(default_factory=dict)
    """The sizes of the blobs that the agent has, the least recently used first."""
    _cached_size: int = 0
    _assignments: list[Assignment] = field(default_factory=list)
    _texts: dict[str, str] = field(default_factory=dict)
    _batch_size: int = 0

    @property
    def unsent(self) -> int:
        """About how many bytes wait for the link."""
        return self._batch_size + self.channel.queued

    def find(self, job: int, attempt: int) -> Mirrored | None:
        known = self.attempts.get(job)
        return known if known and known.attempt == attempt else None

    def blobs_for(self, state: State, job: Job) -> list[str]:
        """Only a new attempt needs any."""
        return [] if job.id in self.attempts else [name for name in (job.env, job.script) if name in state.blobs]

    def lacks(self, state: State, job: Job) -> list[str]:
        return [name for name in self.blobs_for(state, job) if name not in self._cached]

    def add(self, state: State, job: Job, assignment: Assignment, texts: Mapping[str, str]) -> None:
        """`texts` has what the agent `lacks`."""
        for name in self.blobs_for(state, job):
            size = state.blobs[name].size
            if self._cached.pop(name, None) is None:
                self._texts[name] = texts[name]
                self._cached_size += size
                self._batch_size += size
            self._cached[name] = size
        self._assignments.append(assignment)
        self._batch_size += assignment_bytes(job) + len(assignment.entry)
        if self._batch_size >= BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._assignments:
            return
        evict = []
        while self._cached_size > MAX_CACHED_BYTES or len(self._cached) > MAX_CACHED_BLOBS:
            evict.append(next(iter(self._cached)))
            self._cached_size -= self._cached.pop(evict[-1])
        work = Work(tuple(self._assignments), self._texts, tuple(evict))
        self._assignments, self._texts, self._batch_size = [], {}, 0
        self.send(work)


def assignment_bytes(job: Job) -> int:
    return ASSIGNMENT_BYTES + sum(map(len, job.spec.command)) + 32 * len(job.attempts[-1].allocation.shares)
