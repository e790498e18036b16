"""What each user's jobs take of the controllers: places among the waiting, memory, and disk for their texts.

A job that has ended is charged to nobody, since its owner cannot give it back. Those have a part of their own, and
beyond it some move to the history early: `hasched.state.leaving` says which.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from hasched.model.config import Cluster
from hasched.model.jobs import Job
from hasched.state.blobs import Blob, blobs_of
from hasched.state.charges import tally
from hasched.state.holdings import Holdings
from hasched.state.sizes import bulk

ENDED_PART = 4
"""Ended jobs may take a quarter as much again as the others."""


@dataclass(slots=True)
class Space:
    waiting: Holdings = field(default_factory=Holdings)
    """Pending and held records; the compact part of an array counts as one."""
    specs: Holdings = field(default_factory=Holdings)
    """The `bulk` of the jobs that have not ended."""
    scripts: Holdings = field(default_factory=Holdings)
    """The bytes of those jobs' blobs. Each counts once for each user who has it."""
    ended_specs: Holdings = field(default_factory=Holdings)
    ended_scripts: Holdings = field(default_factory=Holdings)
    ended: dict[str, SortedList[tuple[float, bool, int]]] = field(default_factory=dict)
    """Each user's part of `State.finished`."""
    all_scripts: int = 0
    uses: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each user and blob, how many of those jobs have it."""
    ended_uses: dict[str, dict[str, int]] = field(default_factory=dict)

    def change_job(self, old: Job | None, new: Job | None, blobs: Mapping[str, Blob]) -> None:
        if old and (size := bulk(old)):
            self.add_bulk(old, -size)
        if new and (size := bulk(new)):
            self.add_bulk(new, size)
        step = (new is not None and new.ended is None) - (old is not None and old.ended is None)
        if step and (job := new or old):
            for name in blobs_of(job):
                self.use(job.user, name, step, blobs)
        if old and old.ended is not None:
            self._count_ended(old, old.ended, -1, blobs)
        if new and new.ended is not None:
            self._count_ended(new, new.ended, 1, blobs)

    def _count_ended(self, job: Job, ended: float, step: int, blobs: Mapping[str, Blob]) -> None:
        if (own := self.ended.get(job.user)) is None:
            own = self.ended[job.user] = SortedList()
        (own.add if step > 0 else own.remove)((ended, job.array is not None, job.id))
        if not own:
            del self.ended[job.user]
        for name in blobs_of(job):
            _use(self.ended_uses, self.ended_scripts, job.user, name, step, blobs)

    def add_bulk(self, job: Job, size: int) -> None:
        (self.specs if job.ended is None else self.ended_specs).add(job.user, size)

    def use(self, user: str, name: str, step: int, blobs: Mapping[str, Blob]) -> None:
        _use(self.uses, self.scripts, user, name, step, blobs)

    def overfull(self, cluster: Cluster) -> Holdings | None:
        """What the ended jobs take too much of."""
        if self.ended_specs.total * ENDED_PART > cluster.spec_space << 20:
            return self.ended_specs
        if (self.all_scripts - self.scripts.total) * ENDED_PART > cluster.script_space << 20:
            return self.ended_scripts
        return None

    def ended_take_too_much(self, cluster: Cluster) -> bool:
        return self.overfull(cluster) is not None


def _use(
    by_user: dict[str, dict[str, int]], held: Holdings, user: str, name: str, step: int, blobs: Mapping[str, Blob]
) -> None:
    uses = by_user.setdefault(user, {})
    before = name in uses
    tally(uses, name, step)
    if before != (name in uses) and name in blobs:
        held.add(user, -blobs[name].size if before else blobs[name].size)
    if not uses:
        del by_user[user]
