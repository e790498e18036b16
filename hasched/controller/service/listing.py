"""Pages of jobs, from memory and the history alike, in order of id.

Each source gives its first matches after the cursor and the id up to which it has looked. A page holds what lies within
the nearer of those two reaches, so nothing is skipped or repeated. Memory is read first: a job that moves meanwhile is
then seen twice, not missed. The cursor is the last id that was looked at.
"""

import asyncio
import heapq
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller
from hasched.controller.service.entries import entries_of
from hasched.controller.service.jobs import JobService
from hasched.controller.service.views import row
from hasched.controller.service.workers import hosts_meant
from hasched.model import idsets
from hasched.model.api import MAX_PAGE
from hasched.model.api.jobs import JobPage, JobsQuery
from hasched.model.errors import Invalid
from hasched.model.jobs import ENDED, LIVE, TRANSITIONS, WAITING, IdSet, Job, JobState
from hasched.persistence.history import History, HistoryFilter, Unfinished, whole
from hasched.state import State
from hasched.state.elements import compact_element, last_id, waiting_state
from hasched.state.sizes import bulk

MAX_SCANNED = 25_000
MAX_PAGE_BYTES = 2 * 2**20
MAX_READ_BYTES = 4 * 2**20
"""Of the large jobs in the history that one page names."""
_SHARE_BYTES = 100
# Making up the record of an element costs about as much as looking at this many.
_ELEMENT_COST = 10
_ALL = frozenset(TRANSITIONS)
_SHORTHANDS = {"active": _ALL - ENDED, "ended": ENDED}
_by_id = attrgetter("id")


class _Found(NamedTuple):
    jobs: list[Job]
    reach: int | None
    """The last id that was looked at; None where the source has no more."""


class _Named(NamedTuple):
    id: int
    parent: int
    last: int
    """The id of its last element, or its own."""
    job: Job | None
    """None for a large one in the history, which is read again if the page gets that far."""


def parse_cursor(cursor: str) -> int | None:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) <= 16):
        raise Invalid("cursor: give the `next` of the page before, as it came")
    return int(cursor) if cursor else None


class _Search:
    """One query: which jobs match, where the page starts, and how the finds of several sources join into it."""

    def __init__(self, query: JobsQuery, within: frozenset[JobState], hosts: frozenset[str]) -> None:
        self.query, self.hosts = query, hosts
        self.limit = min(query.limit, MAX_PAGE)
        self.after = parse_cursor(query.cursor)
        self.descending = query.order == "desc"
        self.states = within
        if query.state:
            self.states &= {state for word in query.state for state in _SHORTHANDS.get(word, (word,))}
        self._tests = list(_tests(query, hosts))

    def matches(self, job: Job) -> bool:
        # An array is listed under each state in which it still has work, and under the one in which it ended.
        if job.state not in self.states and not (
            job.array and not self.query.expand and any(job.array.counts.get(each) for each in self.states - ENDED)
        ):
            return False
        for test in self._tests:  # noqa: SIM110 (a generator doubles the cost of a scan)
            if not test(job):
                return False
        return True

    def lists(self, job: Job) -> bool:
        """An array and its elements stand for each other, so only one of the two kinds is listed."""
        return not (job.array if self.query.expand else job.parent) and self.matches(job)

    def rest(self, first: int, last: int) -> tuple[int, int]:
        """The part of a range of ids that is beyond the cursor."""
        if self.after is None:
            return first, last
        return (first, min(last, self.after - 1)) if self.descending else (max(first, self.after + 1), last)

    def take(self, candidates: Iterable[Job], state: State) -> _Found:
        """An array and its elements stand for each other, so only one of the two kinds is listed."""
        found, budget, expand = [], MAX_SCANNED, self.query.expand
        for job in candidates:
            if not (job.array if expand else job.parent) and self.matches(job):
                found.append(job)
            budget -= _ELEMENT_COST if expand and job.parent and job.id not in state.jobs else 1
            if len(found) > self.limit or budget <= 0:
                return _Found(found, job.id)
        return _Found(found, None)

    def join(self, sources: list[_Found]) -> _Found:
        """Where two sources have a job, the earlier one's record is kept."""
        reaches = [source.reach for source in sources if source.reach is not None]
        reach = (max if self.descending else min)(reaches, default=None)
        jobs = {job.id: job for source in reversed(sources) for job in source.jobs}
        ids = sorted(jobs, reverse=self.descending)
        if reach is not None:
            ids = [id_ for id_ in ids if (id_ >= reach if self.descending else id_ <= reach)]
        if len(ids) > self.limit:
            ids, reach = ids[: self.limit], ids[self.limit - 1]
        return _Found([jobs[id_] for id_ in ids], reach)


def _tests(query: JobsQuery, hosts: frozenset[str]) -> Iterator[Callable[[Job], bool]]:
    users, queues, names, projects = map(frozenset, (query.user, query.queue, query.name, query.project))
    since, until, word = query.since, query.until, query.search.lower()
    if users:
        yield lambda job: job.user in users
    if queues:
        yield lambda job: job.spec.queue in queues
    if names:
        yield lambda job: job.spec.name in names
    if projects:
        yield lambda job: job.spec.project in projects
    if since is not None:
        yield lambda job: job.ended is None or job.ended >= since
    if until is not None:
        yield lambda job: job.submitted <= until
    if hosts:
        yield lambda job: _ran_on(job, hosts)
    if word:
        yield (
            lambda job: (
                word in f"{job.spec.name}\0{job.user}\0{job.spec.queue}\0{job.spec.project}".lower()
                or word == str(job.id)
            )
        )


def _ran_on(job: Job, hosts: frozenset[str]) -> bool:
    ran = bool(job.attempts) and job.state not in WAITING
    return ran and any(share.host in hosts for share in job.attempts[-1].allocation.shares)


class Listing:
    """Runs a search over memory and then the history. Each piece of its work on the loop is bounded."""

    def __init__(self, replica: Replica, jobs: JobService) -> None:
        self._replica = replica
        self._jobs = jobs

    async def page(self, caller: Caller, query: JobsQuery, within: frozenset[JobState] = _ALL) -> JobPage:
        search = _Search(query, within, hosts_meant(self._replica.state, query.host) if query.host else frozenset())
        found = await (self._named(search) if query.ids else self._range(search))
        found = _within_bytes(found)
        reasons = await self._jobs.reasons(found.jobs) if query.reasons else {}
        entries = await entries_of(self._replica, caller, found.jobs)
        await asyncio.sleep(0)
        now = self._replica.wall()
        rows = tuple(row(job, caller, now, reasons.get(job.id), entries.get(job.id, "")) for job in found.jobs)
        return JobPage(jobs=rows, next=None if found.reach is None else str(found.reach))

    async def _range(self, search: _Search, array: Job | None = None) -> _Found:
        """Among all jobs, or among the elements of one array."""
        await asyncio.sleep(0)
        state = self._replica.state
        first, last = search.rest(array.id + 1, last_id(array)) if array else search.rest(1, state.next_id)
        sources = _in_memory(state, search, array, first, last)
        if search.states & ENDED and state.header.archived and first <= last:
            sources.append(await self._from_history(search, array))
        return search.join(sources)

    async def _from_history(self, search: _Search, array: Job | None, ids: Collection[int] = ()) -> _Found:
        """The row of a job that has been recalled is out of date."""
        rows, reach = await self._jobs.from_history(lambda history: _archived(history, search, array, ids))
        in_memory = self._replica.state.jobs
        jobs = (
            in_memory.get(job.id, job) for job in rows if job.id not in in_memory or search.lists(in_memory[job.id])
        )
        return _Found(list(jobs), reach)

    async def _named(self, search: _Search) -> _Found:
        in_memory = self._replica.state.jobs

        def keep(job: Job) -> _Named:
            free = job.id in in_memory or (job.parent in in_memory and job.ended is None)
            return _Named(job.id, job.parent, last_id(job), job if free or not bulk(job) else None)

        named = {each.id: each for each in await self._jobs.look_up(search.query.ids, keep) if each}
        plain, sources, count, archived, room = [], [], 0, set[int](), MAX_READ_BYTES
        for each in sorted(named.values(), key=_by_id, reverse=search.descending):
            spread = each.last > each.id and search.query.expand
            first, last = search.rest(each.id + 1, each.last) if spread else search.rest(each.id, each.id)
            # An element that comes with its array is left to it, so that the ranges do not overlap.
            if first > last or (search.query.expand and each.parent in named):
                continue
            if (job := each.job or (await self._jobs.look_up([each.id], whole))[0]) is None:
                continue
            room -= 0 if each.job else bulk(job)
            if spread and last - first < search.limit and job.id not in self._replica.state.jobs:
                # One query of the history serves all the short arrays of a page, since it costs as much as 200 rows.
                await asyncio.sleep(0)
                if job.array and any(map(job.array.counts.get, search.states)):
                    sources += _in_memory(self._replica.state, search, job, first, last)
                    archived.update(range(first, last + 1))
                    count += last - first + 1
            elif spread:
                sources.append(await self._range(search, job))
                count += len(sources[-1].jobs)
                if sources[-1].reach is not None:
                    break
            elif search.matches(job):
                plain.append(job)
            if count + len(plain) > search.limit or room <= 0:
                sources.append(_Found([], first if search.descending else last))
                break
        if archived:
            sources.append(await self._from_history(search, None, archived))
        return search.join([*sources, _Found(plain, None)])


def _in_memory(state: State, search: _Search, array: Job | None, first: int, last: int) -> list[_Found]:
    """With the elements that only an array which has left memory stands for."""
    sources = [search.take(_candidates(state, search, first, last), state)]
    if array and array.array and array.id not in state.jobs:
        ids = _ids(array.array.cancelled, first, last, search.descending)
        sources.append(search.take(filter(None, (compact_element(array, id_) for id_ in ids)), state))
    return sources


def _within_bytes(found: _Found) -> _Found:
    """By the parts of a row that can be long."""
    left = MAX_PAGE_BYTES
    for count, job in enumerate(found.jobs[:-1], 1):
        spec, hosts = job.spec, len(job.attempts[-1].allocation.shares) if job.attempts else 0
        left -= len(spec.array) + len(spec.comment) + len(spec.cwd) + _SHARE_BYTES * hosts
        if left <= 0:
            return _Found(found.jobs[:count], job.id)
    return found


def _candidates(state: State, search: _Search, first: int, last: int) -> Iterator[Job]:
    """The jobs in memory that could match, in order. Running and ended ones are few, and are found without a scan."""
    down = search.descending
    arrays = state.array_ids.irange(first, last, reverse=down)
    few = len(state.finished) + len(state.live) <= MAX_SCANNED
    if search.states & WAITING or not few:
        records = state.jobs_between(first, last, reverse=down)
    else:
        ids = {id_ for _, _, id_ in state.finished} if search.states & ENDED else set()
        ids |= state.live if search.states & LIVE else set()
        ids = {id_ for id_ in ids if first <= id_ <= last and state.jobs[id_].array is None}
        records = map(state.jobs.__getitem__, heapq.merge(sorted(ids, reverse=down), arrays, reverse=down))
    if not search.query.expand or not state.array_ids:
        return records
    return heapq.merge(records, _compact(state, search, first, last), key=_by_id, reverse=down)


def _compact(state: State, search: _Search, first: int, last: int) -> Iterator[Job]:
    """The elements that have no record of their own. Each array comes too, so that passing over it counts as work."""
    query, down = search.query, search.descending
    around = state.array_of(first)
    # The elements share all that is searched for but their ids, and have no host.
    fixed = list(_tests(replace(query, search="" if query.search.isdigit() else query.search), search.hosts))
    for id_ in state.array_ids.irange(around.id if around else first, last, reverse=down):
        parent = state.jobs[id_]
        assert parent.array
        if not down and id_ >= first:
            yield parent
        if all(test(parent) for test in fixed):
            groups = [parent.array.cancelled] if "cancelled" in search.states else []
            if waiting_state(parent.array) in search.states:
                groups += [parent.array.ready, parent.array.blocked]
            ids = heapq.merge(*(_ids(ranges, first, last, down) for ranges in groups), reverse=down)
            yield from filter(None, map(state.job, ids))
        if down and id_ >= first:
            yield parent


def _ids(among: IdSet, first: int, last: int, down: bool) -> Iterator[int]:
    for low, high in idsets.spans(among, first, last, reverse=down):
        ids = range(low, high + 1)
        yield from reversed(ids) if down else ids


def _archived(history: History, search: _Search, array: Job | None, ids: Collection[int] = ()) -> _Found:
    query = search.query
    wanted = HistoryFilter(
        states=tuple(sorted(search.states & ENDED)),
        users=query.user,
        queues=query.queue,
        names=query.name,
        projects=query.project,
        ids=ids,
        parent=array.id if array else None,
        hosts=search.hosts,
        search=query.search,
        since=query.since,
        until=query.until,
        elements=query.expand,
    )
    try:
        rows = history.page(wanted, after=search.after, limit=search.limit + 1, descending=search.descending)
        reach = rows[-1].id if len(rows) > search.limit else None
    except Unfinished as part:
        # A scan by user, name or state may stop beyond the array, where other jobs that were named are still to come.
        rows, reach = part.jobs, part.reach if array is None or array.id < part.reach <= last_id(array) else None
    # Elements that were cancelled together have no rows there, so their array stands for them.
    jobs = [job for job in rows if not (query.expand and job.array and not job.array.cancelled)]
    return _Found(jobs, reach)
