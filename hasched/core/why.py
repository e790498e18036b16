"""Answers to `why`. They are worked out afresh from the world, by the checks that a round makes, and change nothing.

One `Oracle` serves until the next push or round, so a page of jobs costs one answer for each group in it.
"""

import bisect
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hasched.core.forecast import Forecast
from hasched.core.hostpools import Prospects
from hasched.core.placement.place import fits
from hasched.core.placement.search import Search
from hasched.core.plugins import Plugins
from hasched.core.rounds import backfill, pending
from hasched.core.rounds.round import behind, preempting
from hasched.core.rounds.shortlist import is_long
from hasched.core.world.backlog import SET_ASIDE, Group
from hasched.core.world.intake import first_effort
from hasched.core.world.world import World
from hasched.model import arrays, guesses
from hasched.model.decisions import Reason, Why
from hasched.model.events import SlimJob
from hasched.model.units import format_duration

Rank = tuple[float, ...]
COSTLY = 100
"""In looks at a plain job."""
MAX_MOMENTS = 64
"""How many ends of reservations are tried for an estimated start."""
_IN_TURN = ("resources", "fragmented", "behind_reservation", "preempting", "not_examined")
_ORDERS = {
    "fcfs": "the order of submission",
    "priority": "job priority, then the order of submission",
    "fairshare": "the usage of its project and its user for their shares, then job priority",
}


class _Places:
    """The jobs of one queue that are in groups, in the picker's order."""

    def __init__(self, world: World, queue: str) -> None:
        self._world = world
        ids, self._arrays = defaultdict[Rank, list[bytes]](list), defaultdict[Rank, list[tuple[int, int]]](list)
        counts = defaultdict[Rank, int](int)
        for group in world.backlog.groups.values():
            if group.lead.queue == queue:
                rank, waiting = self._rank(group.lead), world.backlog.waiting(group)
                counts[rank] += waiting
                if group.lead.elements is None:
                    ids[rank].append(group.ids().tobytes())
                else:
                    self._arrays[rank].append((group.lead.id, waiting))
        self._ids: dict[Rank, NDArray[np.int64]] = {
            rank: np.sort(np.frombuffer(b"".join(chunks), dtype=np.int64)) for rank, chunks in ids.items()
        }
        self._ahead, total = {}, 0
        for rank in sorted(counts):
            self._ahead[rank], total = total, total + counts[rank]

    def _rank(self, job: SlimJob) -> Rank:
        return self._world.lineup.rank(job, self._world.pace.stirred)

    def of(self, group: Group, job_id: int) -> int:
        rank = self._rank(group.lead)
        jobs = int(self._ids[rank].searchsorted(job_id)) if rank in self._ids else 0
        elements = sum(waiting for array_id, waiting in self._arrays.get(rank, ()) if array_id < job_id)
        return self._ahead.get(rank, 0) + jobs + elements + 1


class Oracle:
    """Answers for one unchanging view of the world, and so may remember what it has worked out."""

    def __init__(self, world: World, plugins: Plugins) -> None:
        world.build()  # Places in a queue follow from fair-share usage, which the ledger keeps.
        self._world = world
        self._places: dict[str, _Places] = {}
        self._arrays: list[int] | None = None
        self._now = 0.0
        self._verdicts: dict[Group, tuple[Reason, float | None]] = {}
        self._forecast: Forecast | None = None
        self._prospects = Prospects(world, plugins) if world.config.pools else None

    def why(self, job_id: int, now: float, brief: bool = False) -> Why:
        """With `brief`, as for a listing, a job that is costly to try is not tried."""
        backlog = self._world.backlog
        if now != self._now:
            self._now, self._verdicts, self._forecast = now, {}, None
        job = backlog.jobs.get(job_id) or self._array_of(job_id)
        if job is None:
            return Why(job_id, self._suspension(job_id))
        if (group := backlog.group_of(job)) is None:
            reason = self._aside(job)
            return Why(job_id, reason, None, job.begin if reason.code == "begin_time" else None)
        if group.parked == SET_ASIDE and (culprit := backlog.culprit_for(job)):
            return Why(job_id, Reason("set_aside", culprit.reason))
        if brief and first_effort(job.needs, self._world.ledger.fleet.size) > COSTLY:
            return Why(job_id, Reason("not_examined", "its request is costly to try; `hasched why` gives its reason"))
        if job.queue not in self._places:
            self._places[job.queue] = _Places(self._world, job.queue)
        position = self._places[job.queue].of(group, job.id)
        earlier = 0
        if job_id != job.id:
            earlier = arrays.count(arrays.intersect(backlog.ready[job.id], ((job.id, job_id - 1),)))
        if group not in self._verdicts:
            self._world.attention.turn_to(job.id)
            try:
                self._verdicts[group] = self._verdict(group)
            finally:
                self._world.attention.turn_to(0)
        reason, start = self._verdicts[group]
        leads = job.id == group.lead.id and not earlier
        if reason.code in _IN_TURN and not (group.parked or (leads and start)):
            own = backlog.ready[job.id][0][0] if job.elements and job_id == job.id else job_id
            blocked = reason.code != "not_examined"
            likely = self._ahead().start(group, own, position + earlier, blocked=blocked)
            start = likely and max(likely, start or 0.0)
        elif not leads and reason.code != "reserved_hosts":
            start = None
        why = Why(job_id, reason, position + earlier, start, self._order(job))
        return self._prospects.amend(why, group, now) if self._prospects else why

    def _ahead(self) -> Forecast:
        self._forecast = self._forecast or Forecast(self._world, self._now)
        return self._forecast

    def _order(self, job: SlimJob) -> str:
        world, crowd = self._world, self._world.lineup.crowd
        if not world.outlook.guessing:
            picker = "fcfs" if world.lineup.broken else world.config.scheduler.picker
            return _ORDERS.get(picker, f"the picker {picker}")
        seconds = guesses.likely(job, job.guess, job.soft_limit)
        sources = [(job.estimate, "its estimate"), (job.guess, "its user's last runs"), (job.time_limit, "its limit")]
        source = next((words for value, words in sources if value == seconds), "too few runs to go by")
        text = f"its age, its size, and a run time of about {format_duration(seconds)} ({source})"
        account = crowd.account(job)
        if crowd.waiting[account] > 1 and crowd.is_over(account, world.pace.stirred):
            text += f"; {job.user} is over their share with {crowd.waiting[account]:,} jobs waiting, so others go first"
        return text

    def _array_of(self, element: int) -> SlimJob | None:
        backlog = self._world.backlog
        if self._arrays is None:
            self._arrays = sorted(backlog.ready)
        at = bisect.bisect(self._arrays, element) - 1
        found = at >= 0 and arrays.contains(backlog.ready[self._arrays[at]], element)
        return backlog.jobs[self._arrays[at]] if found else None

    def _suspension(self, job_id: int) -> Reason | None:
        run = self._world.runs.by_id.get(job_id)
        if run is None or not run.suspended or run.job.suspension == "user" or run.stopping:
            return None
        cause = "it was preempted" if run.job.suspension == "preempted" else "it was suspended"
        memory = " and their part of the memory" if any(share.assured_mb for share in run.allocation.shares) else ""
        return Reason("resources", f"{cause}, and resumes when its CPUs{memory} are free")

    def _aside(self, job: SlimJob) -> Reason:
        if job.state == "held":
            return Reason("held", "it is held; `hasched release` lets it go")
        if job.waits_for:
            ids = ", ".join(map(str, job.waits_for[:10])) + (", ..." if len(job.waits_for) > 10 else "")
            noun = "job" if len(job.waits_for) == 1 else "jobs"
            return Reason("dependency", f"it depends on {noun} {ids}", {"job": job.waits_for[0]})
        if job.begin and job.begin > self._now:
            return Reason(
                "begin_time", f"it may begin in {format_duration(job.begin - self._now)}", {"begin": job.begin}
            )
        if job.elements is not None and not self._world.backlog.ready[job.id]:
            return Reason("dependency", "its elements have started, or wait for those of another array")
        return Reason("not_examined", "its begin time has just come, and the scheduler has yet to look at it")

    def _verdict(self, group: Group) -> tuple[Reason, float | None]:
        world, now = self._world, self._now
        world.ledger.bind(group)
        search = pending.search_for(world, group, now)
        wait = pending.by_rule(world, group, now)
        fitting = wait is None and fits(group.shape, search)
        if not fitting and (wait := wait or pending.by_prospect(world, group, search, now)):
            reason = wait.reason
            return self._past_reservations(group, reason) if reason.code == "reserved_hosts" else (reason, None)
        if group.said == "preempting":
            return preempting(), None
        if fitting:
            return self._passed_over(group), None
        guessing, first = world.outlook.guessing, world.pace.blocked[:1] == (group.lead.id,)
        ends = self._ahead().ends.__iter__ if guessing and first else None
        reserved = backfill.plan(world, group, now, ends=ends) if first else []
        announced = None if guessing else world.pace.announced.get(group.lead.id, (None,))[0]
        start = reserved[0].start(now) if reserved else announced
        return self._lack(group), start and max(start, now)

    def _past_reservations(self, group: Group, reason: Reason) -> tuple[Reason, float | None]:
        """The first moment at which reservations leave the job enough hosts, if those are idle then."""
        world, job, calendar = self._world, group.lead, self._world.calendar
        own = calendar.reservations.get(job.needs.reservation)
        first, last = (max(own.start, self._now), own.end) if own else (self._now, math.inf)
        ends = sorted({first, *(each.end for each in calendar.reservations.values() if first < each.end < last)})
        for moment in ends[:MAX_MOMENTS]:
            allowed = world.allowed(job, moment)
            if fits(
                group.shape, Search(world.ledger.catalog, world.ledger.fleet.empty, allowed, {}, least=True, ever=True)
            ):
                return reason, moment if moment > self._now else None
        if own and reason.details["reservation"] == own.name and len(ends) <= MAX_MOMENTS:
            text = f"its reservation {own.name} cannot hold it: too few of its hosts are open and under no other"
            return Reason("reserved_hosts", text, {"reservation": own.name}), None
        return reason, None

    def _lack(self, group: Group) -> Reason:
        """Where only a reservation keeps the job from hosts that are free now, that is the reason to give."""
        world, now = self._world, self._now
        search = pending.search_for(world, group, now)
        unreserved = world.open_to(group.lead.user)
        barring = search.allowed is not unreserved and pending.barring_reservation(world, group, now)
        if barring and fits(group.shape, replace(search, allowed=unreserved)):
            return pending.reserved_by(barring, group.lead, now)
        return pending.lack(world, group, search)

    def _passed_over(self, group: Group) -> Reason:
        world, blocked = self._world, self._world.pace.blocked
        if blocked and blocked[0] != group.lead.id and world.config.scheduler.backfill == "none":
            text = f"it fits now, but job {blocked[0]} is ahead of it and backfill is off"
            return Reason("behind_reservation", text, {"job": blocked[0]})
        if group.said and is_long(world) and not world.pace.cut_short:
            # What the group last said may be old, since rounds do not examine it while it cannot start.
            ahead = {job: start for job, (start, _) in world.pace.announced.items() if job != group.lead.id}
            if ahead:
                job = group.behind[0] if group.behind and group.behind[0] in ahead else next(iter(ahead))
                return behind(job, ahead[job], self._now)
        if group.said == "behind_reservation" and group.behind:
            return behind(*group.behind, self._now)
        depth = world.config.scheduler.backfill_depth
        further = (
            f"; a round tries only {depth} kinds of job behind a blocked one"
            if len(world.backlog.groups) > depth and not is_long(world)
            else ""
        )
        return Reason("not_examined", f"the scheduler has yet to look at it{further}")
