"""Whether a fault explains that an attempt was given up. It must have met that host while the attempt was live, and a
silence must by then have been long enough.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import pairwise

from hasched_soak.checks.dossier import Dossier, SeenTask, Span, merged
from hasched_soak.evidence import Fault, Final
from hasched_soak.workload import PREEMPTED_QUEUE

UNHEALTHY = ("disk-full", "unhealthy")
"""The kinds of fault under which a host hands attempts back."""


def _overlaps(spans: Iterable[Span], span: Span) -> bool:
    return any(start <= span[1] and span[0] <= end for start, end in spans)


class Excuses:
    """For each host, the periods in which the injected faults allow an attempt to be lost, fenced or handed back.

    They come from the harness's own record of its faults. A loss outside all of them is a violation.
    """

    def __init__(self, dossier: Dossier) -> None:
        self._dossier, self._site = dossier, dossier.site
        self._answers = sorted(call.ended for call in dossier.evidence.calls if call.acknowledged)
        faults, site = dossier.evidence.faults, dossier.site
        outages = [fault for fault in faults if fault.control and not self._leader_carried_on(fault)]
        self._destructions: dict[str, list[Span]] = {}
        self._unhealthy: dict[str, list[Span]] = {}
        self._silences: dict[str, list[Span]] = {}
        self._lapses: dict[str, list[Span]] = {}
        for host in site.workers:
            absences = [fault for fault in faults if host in fault.cuts + fault.destroys]
            unhealthy = (fault for fault in faults if fault.kind in UNHEALTHY and fault.target == host)
            self._destructions[host] = merged((fault for fault in absences if host in fault.destroys), site.slack)
            self._unhealthy[host] = merged(unhealthy, site.slack)
            self._silences[host] = self._overdue(absences, absences, site.lost_after)
            # A controller that is away may draw out a worker's search for the leader, though it cannot set one off.
            prolonging = absences + [fault for fault in faults if fault.control]
            self._lapses[host] = self._overdue(absences + outages, prolonging, site.lease)

    def _leader_carried_on(self, fault: Fault) -> bool:
        """Whether the fault spared the leader, which kept its term and answered clients throughout."""
        leaders, start, end = self._dossier.evidence.leaders, fault.start, fault.end + self._site.slack
        at = bisect_right(leaders, start, key=lambda each: each.time)
        leader = leaders[at - 1].leader if at else None
        # A change shortly before may have left workers looking for the winner.
        changed = any(start - self._site.slack <= each.time <= end for each in leaders[max(at - 1, 1) : at + 1])
        if leader is None or changed or leader in re.split(r"[ ,]", fault.target):
            return False
        answers = self._answers[bisect_left(self._answers, start) : bisect_right(self._answers, end)]
        return all(later - earlier < self._site.silent_after for earlier, later in pairwise([start, *answers, end]))

    def _overdue(self, causes: list[Fault], prolonging: list[Fault], length: float) -> list[Span]:
        """The periods in which the leader may already have gone without word from a host for `length`."""
        # The silence counts from the last heartbeat before the fault.
        least, spans = length - self._site.silent_after, []
        starts = sorted(fault.start for fault in causes)
        for start, end in merged(prolonging, self._site.slack):
            at = bisect_left(starts, start)
            if at < len(starts) and starts[at] <= end and starts[at] + least <= end:
                spans.append((starts[at] + least, end))
        return spans

    def may_lose(self, final: Final, number: int, host: str) -> bool:
        spans = self._destructions.get(host, []) + self._silences.get(host, [])
        if self._dossier.plans[final.name].on_lost == "fence":
            spans += self._lapses.get(host, [])
        return _overlaps(spans, self._lifetime(final, number, host))

    def may_hand_back(self, final: Final, number: int, host: str) -> bool:
        """A host whose folder is deleted under it cannot start a job either."""
        spans = self._unhealthy.get(host, []) + self._destructions.get(host, [])
        return _overlaps(spans, self._lifetime(final, number, host))

    def _lifetime(self, final: Final, number: int, host: str) -> Span:
        """When a fault can have cost the attempt its allocation, as bounded by what jobs and clients saw."""
        dossier = self._dossier
        tasks = dossier.attempts.get(final.id, {}).get(number, [])
        own = [task for task in tasks if task.first.host == host]
        end = min(dossier.closed_by(final.id, number), self._over_by(final, host, own, tasks))
        # The other hosts may start long after this one was given its allocation, as they wait for its port.
        return min(task.first.time for task in tasks) if own else dossier.submitted(final.name), end

    def _over_by(self, final: Final, host: str, own: list[SeenTask], tasks: list[SeenTask]) -> float:
        """A result reaches the log in the first calm after the last sign of life, if that was not only a suspension."""
        dossier = self._dossier
        if not tasks:
            return math.inf
        if own:
            over = dossier.in_touch_by(host, max(task.last.time for task in own))
        else:
            over = dossier.in_touch_by(
                host, max(dossier.in_touch_by(task.first.host, task.last.time) for task in tasks)
            )
        if own and all(task.code is not None for task in own):
            return over
        if any(order.may_have_acted and order.begun <= over for order in dossier.orders("suspend", final.id)):
            return math.inf
        # A death that nobody ordered is the loss itself, so a fault that came later does not explain it.
        return own[0].last.time + self._site.blur if own and not self._may_have_been_stopped(final, own[0]) else over

    def _may_have_been_stopped(self, final: Final, task: SeenTask) -> bool:
        plan, dossier = task.plan, self._dossier
        timed_out = plan.time_limit is not None and task.lived + self._site.blur >= plan.time_limit
        asked = dossier.asked("cancel", final) + dossier.asked("requeue", final)
        return bool(asked) or timed_out or plan.tasks > 1 or plan.queue == PREEMPTED_QUEUE
