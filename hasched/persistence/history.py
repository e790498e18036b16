"""Queries over the jobs that have left memory, and over usage.

The snapshot is written a little after the state changes, so what has left memory but is not yet on disk is kept here.
A query takes that first and reads the file second; a write in between then shows a job twice, never not at all. For
the same reason a caller reads memory before it reads the history. A job that was recalled keeps its old row until it
leaves again, so memory, and then what is kept here, have the last word. Methods block unless they say otherwise.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar, get_args

from sqlalchemy import ColumnElement, Select, exists, func, literal_column, or_, select, true

from hasched.model import arrays, idsets, levels
from hasched.model.commands import Submit
from hasched.model.jobs import ENDED, Ending, IdSet, Job, JobState, Ranges, Unrun
from hasched.node.sharing import Turns
from hasched.persistence.snapshots import Snapshots, decode_rows, header_of
from hasched.state import Changes, State
from hasched.state.elements import compact_element, element_id, last_id
from hasched.state.endings import ending
from hasched.state.rows import Span
from hasched.state.usage import spans_until
from hasched_storage import usage
from hasched_storage.snapshot import Reader, among
from hasched_storage.snapshot_schema import history as table

T = TypeVar("T")

MAX_ID = 2**63 - 1
MAX_ROWS_SCANNED = 25_000
"""For one page. Choosing where to look reads as many entries of each index that could serve."""
_ENTRIES_A_ROW = 10
"""So many entries of an index cost no more than one row."""
_IDS_A_MATCH = 4
_MAX_VALUES_WALKED = 32
_STAMPS_AT_ONCE = 1000

Walk = list[ColumnElement[bool]]
"""Sets of rows that together hold every match, each of which an index gives in order of id."""


def whole(job: Job) -> Job:
    return job


class _Outcome(NamedTuple):
    """What a submit needs to know of a job that it depends on."""

    state: JobState
    end: Ending | None
    indexes: str


def _outcome(state: State, followed: set[int], job: Job) -> _Outcome:
    end = None if job.ended is None else ending(state, job)
    return _Outcome(job.state, end, job.spec.array if job.id in followed else "")


class Unfinished(Exception):
    """A page that met the bound on its scan or on its bytes. `jobs` holds every match as far as the id `reach`."""

    def __init__(self, jobs: list[Job], reach: int) -> None:
        super().__init__(f"the scan stopped at job {reach}")
        self.jobs, self.reach = jobs, reach


@dataclass(frozen=True, kw_only=True)
class HistoryFilter:
    """The jobs that meet every condition given."""

    states: Sequence[JobState] = ()
    users: Sequence[str] = ()
    queues: Sequence[str] = ()
    names: Sequence[str] = ()
    projects: Sequence[str] = ()
    ids: Collection[int] = ()
    parent: int | None = None
    """Only the elements of this array."""
    elements: bool = True
    """Whether elements are included. Those cancelled with their array before they started have no record."""
    hosts: frozenset[str] = frozenset()
    """The last attempt had a share on one of them."""
    search: str = ""
    """Part of the name, user, queue or project, or the whole id. Case is ignored in ASCII letters."""
    since: float | None = None
    """Ended at or after."""
    until: float | None = None
    """Submitted at or before."""

    def _lists(self) -> dict[str, Collection[object]]:
        return {
            "state": self.states,
            "user": self.users,
            "queue": self.queues,
            "project": self.projects,
            "name": self.names,
            "key": self.ids,
        }

    def matches(self, job: Job) -> bool:
        spec = job.spec
        own = (job.state, job.user, spec.queue, spec.project, spec.name, job.id)
        shares = job.attempts[-1].allocation.shares if job.attempts else ()
        part = self.search.encode().lower()
        return (
            all(not wanted or value in wanted for value, wanted in zip(own, self._lists().values(), strict=True))
            and (job.parent == self.parent if self.parent is not None else self.elements or not job.parent)
            and (not self.hosts or any(share.host in self.hosts for share in shares))
            and (self.search == str(job.id) or any(part in text.encode().lower() for text in own[1:5]))
            and (self.since is None or job.ended is None or job.ended >= self.since)
            and (self.until is None or job.submitted <= self.until)
        )

    def walks(self) -> list[Walk]:
        c, walks = table.c, list[Walk]()
        if self.ids:
            return [[among(c.key, _storable(self.ids))]]
        if self.parent is not None or not self.elements:
            walks.append([c.parent == (self.parent or 0)])
        states = () if set(self.states) >= ENDED else self.states
        for column, values in ((c.name, self.names), (c.user, self.users), (c.state, states)):
            if 0 < len(set(values)) <= _MAX_VALUES_WALKED:
                walks.append([column == value for value in dict.fromkeys(values)])
        return walks or [[true()]]

    def conditions(self) -> Iterator[ColumnElement[bool]]:
        """Sums and concatenations keep SQLite to the index of the walk, on which the bound rests."""
        c = table.c
        for name, wanted in self._lists().items():
            if wanted:
                yield among(c.key + 0, _storable(self.ids)) if name == "key" else among(c[name].concat(""), [*wanted])
        if self.parent is not None or not self.elements:
            yield c.parent + 0 == (self.parent or 0)
        if self.hosts:
            shares = func.json_each(c.record, "$.attempts[#-1].allocation.shares").table_valued("value")
            yield exists(select(shares).where(among(func.json_extract(shares.c.value, "$.host"), sorted(self.hosts))))
        if self.search:
            part = func.lower(self.search)
            texts = (func.instr(func.lower(c[name]), part) > 0 for name in ("name", "user", "queue", "project"))
            yield or_(func.printf("%d", c.key) == self.search, *texts)
        if self.since is not None:
            yield c.ended + 0 >= self.since
        if self.until is not None:
            yield c.submitted <= self.until


class UsageTotals(NamedTuple):
    edges: list[int]
    """Where the periods were really cut."""
    groups: dict[tuple[str, ...], list[tuple[float, float]]]
    """CPU-seconds and GPU-seconds in each period."""


class _Unwritten(NamedTuple):
    entries: int
    jobs: dict[int, Job]
    spans: list[Span]


class History:
    """Every job that has left memory is either in the file or noted here, from `note` until a write has covered it."""

    def __init__(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots
        self._stamping = Turns(1)
        self._unwritten: deque[_Unwritten] = deque()

    def note(self, changes: Changes) -> None:
        """Call on the loop, after each entry. It does not block."""
        while self._unwritten and self._unwritten[0].entries <= self._snapshots.written:
            self._unwritten.popleft()
        if changes.header and (changes.archived or changes.spans):
            self._unwritten.append(_Unwritten(changes.header.entries, changes.archived, changes.spans))

    def forget(self) -> None:
        """For when the state has been loaded afresh."""
        self._unwritten = deque()

    def _recent(self) -> dict[int, Job]:
        written = self._snapshots.written
        return {id_: job for each in self._unwritten.copy() if each.entries > written for id_, job in each.jobs.items()}

    def job(self, id_: int) -> Job | None:
        """Also an element without a record, of an array that has left memory."""
        return self.jobs([id_], whole).get(id_)

    def jobs(self, ids: Sequence[int], keep: Callable[[Job], T]) -> dict[int, T]:
        """What to `keep` of each that is in the history. Rows may be large, so only some are in memory at a time."""
        ids, recent, found = [id_ for id_ in ids if 0 < id_ <= MAX_ID], self._recent(), dict[int, T]()
        with self._snapshots.file.reading() as reader:
            left, most = sorted(set(ids)), len(ids)
            while left and (chunk := reader.fetch_some(table, [among(table.c.key, left)], most)).keys:
                found |= {job.id: keep(job) for job in decode_rows(reader, "jobs", chunk.records)}
                left, most = left[bisect_right(left, chunk.keys[-1]) :], 2 * len(chunk.keys)
            found |= {id_: keep(recent[id_]) for id_ in ids if id_ in recent}
            unwritten, stored = [job for job in recent.values() if job.array], None
            # Downwards, so that the elements of one array need it read only once.
            for id_ in sorted(set(ids) - found.keys(), reverse=True):
                if stored is None or (stored and stored[0].id >= id_):
                    stored = _array_before(reader, id_)
                parent = next((job for job in (*unwritten, *stored) if job.id < id_ <= last_id(job)), None)
                if parent and (job := compact_element(parent, id_)):
                    found[id_] = keep(job)
        return found

    def element(self, array_id: int, index: int) -> Job | None:
        """Of an array that has left memory. For one that has not, use `job` with the element's id."""
        parent = self.job(array_id)
        id_ = element_id(parent, index) if parent else None
        return None if id_ is None else self.job(id_)

    def page(
        self, wanted: HistoryFilter, after: int | None = None, limit: int = 100, descending: bool = False
    ) -> list[Job]:
        """In order of id, from the first beyond `after`. Raises `Unfinished` rather than scan beyond the bound."""
        first, last = 0, MAX_ID
        if after is not None:
            after = max(0, min(after, MAX_ID - 1))
            first, last = (first, after - 1) if descending else (after + 1, last)
        recent = self._recent()
        found = {id_: job for id_, job in recent.items() if first <= id_ <= last and wanted.matches(job)}
        with self._snapshots.file.reading() as reader:
            records = _dense_page(reader, wanted, after, limit, descending)
            records, reach = (
                (records, None) if records else _sparse_page(reader, wanted, first, last, limit, descending)
            )
            rows = decode_rows(reader, "jobs", records)
        if len(rows) == limit and any(job.id in recent for job in rows):
            reach = rows[-1].id
        if reach is not None:
            found = {id_: job for id_, job in found.items() if (id_ >= reach if descending else id_ <= reach)}
        found |= {job.id: job for job in rows if job.id not in recent}
        jobs = [found[id_] for id_ in sorted(found, reverse=descending)[:limit]]
        if reach is not None and len(jobs) < limit:
            raise Unfinished(jobs, reach)
        return jobs

    async def stamp(self, state: State, command: Submit) -> Submit:
        """Adds what `apply` needs to know of dependencies that have left memory. Call on the loop."""
        wanted = [each for job in command.jobs for each in job.spec.after if each.job < state.next_id]
        ids, followed = sorted({each.job for each in wanted}), {each.job for each in wanted if each.each}
        stamps = Submit(command.jobs, command.blobs)
        for start in range(0, len(ids), _STAMPS_AT_ONCE):
            if start:
                await asyncio.sleep(0)
            await self._stamp_some(state, ids[start : start + _STAMPS_AT_ONCE], followed, stamps)
        picky = {each.job for each in wanted if each.each and each.on != "done"}
        if picky and state.level >= levels.UNRUN_JOBS:
            ended = (state.jobs[id_] for _, _, id_ in state.finished)
            in_memory = [job for job in ended if job.parent in picky]
            in_memory += [state.jobs[id_] for id_ in picky if id_ in state.jobs]
            in_thread = partial(asyncio.get_running_loop().run_in_executor, None, self._unrun, state, picky, in_memory)
            stamps.unrun_elements.update(await self._stamping.run(in_thread))
        return stamps

    async def _stamp_some(self, state: State, ids: list[int], followed: set[int], stamps: Submit) -> None:
        ids = [id_ for id_ in ids if not state.is_compact_waiting(id_)]
        keep = partial(_outcome, state, followed)
        known = {id_: keep(job) for id_ in ids if (job := state.job(id_))}
        # What has ended may leave memory before the command is applied, so it is stamped too.
        done = _done_in_memory(state, [id_ for id_ in ids if id_ in followed])
        if (missing := [id_ for id_ in ids if id_ not in known]) or done:
            in_thread = partial(asyncio.get_running_loop().run_in_executor, None, self._outcomes, missing, keep, done)
            stored, done = await self._stamping.run(in_thread)
            known = stored | known
        for id_, outcome in sorted(known.items()):
            if (end := outcome.end) is not None:
                stamps.archived[id_] = outcome.state
                if end == "unrun" or end == "unmet":
                    stamps.archived_unrun[id_] = end
            if id_ in followed:
                stamps.archived_arrays[id_] = outcome.indexes
                if done[id_]:
                    stamps.archived_done[id_] = idsets.packed(done[id_]) if state.level >= levels.BITMAPS else done[id_]

    def _outcomes(
        self, ids: list[int], keep: Callable[[Job], T], done: dict[int, Ranges]
    ) -> tuple[dict[int, T], dict[int, Ranges]]:
        recent, merged = self._recent().values(), {}
        with self._snapshots.file.reading() as reader:
            for array, in_memory in done.items():
                elements = [job for job in recent if job.parent == array]
                unwritten = arrays.from_ids(job.id for job in elements if job.state == "done")
                stored = arrays.subtract(_done_on_disk(reader, array), arrays.from_ids(job.id for job in elements))
                merged[array] = arrays.union(in_memory, unwritten, stored)
        return self.jobs(ids, keep), merged

    def _unrun(self, state: State, followed: set[int], in_memory: list[Job]) -> dict[Unrun, IdSet]:
        """The elements of these arrays that never ran. Of the state it reads only the level."""
        spans: dict[Ending, list[tuple[int, int]]] = {}
        unwritten = [job for job in self._recent().values() if job.parent in followed]
        for array in (self.jobs(sorted(followed), whole) | {job.id: job for job in in_memory if job.array}).values():
            cancelled = array.array.cancelled if array.array else ()
            if cancelled and (first := compact_element(array, idsets.lowest(cancelled))):
                spans.setdefault(ending(state, first), []).extend(idsets.spans(cancelled))
        with self._snapshots.file.reading() as reader:
            for job in chain(in_memory, unwritten, *(_cancelled_on_disk(reader, array) for array in followed)):
                if job.parent and job.state == "cancelled":
                    spans.setdefault(ending(state, job), []).append((job.id, job.id))
        return {end: idsets.packed(arrays.union(spans[end])) for end in get_args(Unrun) if end in spans}

    async def usage(
        self, state: State, now: float, edges: Sequence[float], by: Sequence[str], only: Mapping[str, Sequence[str]]
    ) -> UsageTotals | None:
        """Between ascending edges, with live attempts counted up to `now`. Call on the loop.

        None where a write overtook the query, and so may hold some of those attempts as ended: ask again.
        """
        live = list(map(state.jobs.__getitem__, state.live))
        unwritten, header = self._unwritten.copy(), state.header

        def query() -> UsageTotals | None:
            with self._snapshots.file.reading() as reader:
                if (written := header_of(reader).entries) > header.entries:
                    return None
                spans = [span for each in unwritten if each.entries > written for span in each.spans]
                spans += (span for job in live for span in spans_until(job, now))
                cuts = usage.exact_edges(edges, header.steady_time)
                return UsageTotals(cuts, usage.totals(reader, cuts, by, only, spans))

        return await asyncio.get_running_loop().run_in_executor(None, query)


def _fetch(reader: Reader, *where: ColumnElement[bool], **options: Any) -> list[Job]:
    return decode_rows(reader, "jobs", reader.fetch(table, *where, **options).records)


def _storable(ids: Collection[int]) -> list[int]:
    return [id_ for id_ in ids if abs(id_) <= MAX_ID]


def _in_order(descending: bool) -> Select[Any]:
    return select(table.c.key).order_by(table.c.key.desc() if descending else table.c.key)


def _dense_page(reader: Reader, wanted: HistoryFilter, after: int | None, limit: int, descending: bool) -> list[bytes]:
    """The records of a full page, if the next ids hold one, as in a long listing. That takes just one query."""
    if after is None or wanted.ids:
        return []
    most = min(_IDS_A_MATCH * limit, MAX_ROWS_SCANNED)
    near = (after - most, after - 1) if descending else (after + 1, min(after + most, MAX_ID))
    records = reader.fetch_some(table, [table.c.key.between(*near), *wanted.conditions()], limit, descending).records
    return records if len(records) == limit else []


def _sparse_page(
    reader: Reader, wanted: HistoryFilter, first: int, last: int, limit: int, descending: bool
) -> tuple[list[bytes], int | None]:
    """The first records that match, and the id at which a bound ended the search, if one did."""
    key, reach = table.c.key, None
    if 0 < len(wanted.ids) <= MAX_ROWS_SCANNED:
        (walk,) = wanted.walks()
    else:
        if wanted.since is not None and wanted.parent is None:
            first = max(first, _lowest_since(reader, wanted.since))
        walk, reach = _furthest(reader, wanted.walks(), key.between(first, last), descending)
    if reach is not None:
        first, last = (reach, last) if descending else (first, reach)
    matches = _in_order(descending).where(key.between(first, last), *wanted.conditions()).limit(limit)
    ids = sorted((id_ for rows in walk for (id_,) in reader.values(matches.where(rows))), reverse=descending)[:limit]
    chunk = reader.fetch_some(table, [among(key, ids)], len(ids), descending=descending)
    return chunk.records, chunk.keys[-1] if len(chunk.keys) < len(ids) else reach


def _lowest_since(reader: Reader, since: float) -> int:
    """No job before this id ended so late. Where few did, that spares a page the walk over all older ids."""
    most = _ENTRIES_A_ROW * MAX_ROWS_SCANNED
    recent = select(table.c.key).where(table.c.ended >= since).order_by(table.c.ended).limit(most).subquery()
    count, lowest = reader.connection.execute(select(func.count(), func.min(recent.c.key))).one()
    return 0 if count == most else lowest or MAX_ID


def _furthest(
    reader: Reader, walks: list[Walk], within: ColumnElement[bool], descending: bool
) -> tuple[Walk, int | None]:
    """The walk that gets furthest within the bound, and the id that it gets to; None where that is the end."""
    nearest, furthest = (max, min) if descending else (min, max)
    by_reach: dict[int, Walk] = {}
    for walk in walks:
        edge = _in_order(descending).where(within).offset(max(MAX_ROWS_SCANNED // len(walk) - 1, 0)).limit(1)
        if not (edges := [id_ for rows in walk for (id_,) in reader.values(edge.where(rows))]):
            return walk, None
        by_reach[nearest(edges)] = walk
    reach = furthest(by_reach)
    return by_reach[reach], reach


def _array_before(reader: Reader, id_: int) -> list[Job]:
    return _fetch(reader, table.c.elements > literal_column("0"), table.c.key < id_, limit=1, descending=True)


def _done_in_memory(state: State, followed: list[int]) -> dict[int, Ranges]:
    done: dict[int, list[int]] = {id_: [] for id_ in followed}
    for _, _, id_ in state.finished if followed else ():
        if (job := state.jobs[id_]).parent in done and job.state == "done":
            done[job.parent].append(id_)
    return {array: arrays.from_ids(ids) for array, ids in done.items()}


def _cancelled_on_disk(reader: Reader, array: int) -> Iterator[Job]:
    wanted, last = [table.c.parent == array, table.c.state.concat("") == "cancelled"], 0
    while (chunk := reader.fetch_some(table, [*wanted, table.c.key > last], _STAMPS_AT_ONCE)).keys:
        yield from decode_rows(reader, "jobs", chunk.records)
        last = chunk.keys[-1]


def _done_on_disk(reader: Reader, array: int) -> Ranges:
    """Consecutive ids are the same distance from their row numbers, so SQLite can do the merging."""
    c = table.c
    numbered = select(c.key, (c.key - func.row_number().over(order_by=c.key)).label("run"))
    rows = numbered.where(c.parent == array, c.state.concat("") == "done").subquery()
    runs = select(func.min(rows.c.key).label("first"), func.max(rows.c.key).label("last")).group_by(rows.c.run)
    return arrays.union((first, last) for first, last in reader.values(runs))
