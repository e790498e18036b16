"""Queries over the jobs that have left memory, and over usage.

The snapshot is written a little after the state changes, so what has left memory but is not yet on disk is kept here.
A query takes that first and reads the file second; a write in between then shows a job twice, never not at all. For
the same reason a caller reads memory before it reads the history. Methods block unless they say otherwise.
"""

import asyncio
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import ColumnElement, Select, exists, func, literal_column, or_, select, true

from hasched.model import arrays
from hasched.model.commands import Submit
from hasched.model.jobs import ENDED, Job, JobState, Ranges
from hasched.persistence.snapshots import Snapshots, decode_rows, header_of
from hasched.state import Changes, State
from hasched.state.elements import compact_element, element_id, last_id
from hasched.state.rows import Span
from hasched.state.usage import spans_until
from hasched_storage import usage
from hasched_storage.snapshot import Reader, among
from hasched_storage.snapshot_schema import history as table

MAX_ID = 2**63 - 1
MAX_ROWS_SCANNED = 25_000
"""For one page. Choosing where to look reads as many entries of each index that could serve."""
_ENTRIES_A_ROW = 10
"""So many entries of an index cost no more than one row."""
_MAX_VALUES_WALKED = 32

Walk = list[ColumnElement[bool]]
"""Sets of rows that together hold every match, each of which an index gives in order of id."""


class Unfinished(Exception):
    """A page that met the bound on its scan. `jobs` holds every match as far as the id `reach`."""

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
    ids: Sequence[int] = ()
    parent: int | None = None
    """Only the elements of this array."""
    elements: bool = True
    """Whether elements are included. Those cancelled with their array before they started have no record."""
    host: str = ""
    """The last attempt had a share there."""
    search: str = ""
    """Part of the name, user, queue or project, or the whole id. Case is ignored in ASCII letters."""
    since: float | None = None
    """Ended at or after."""
    until: float | None = None
    """Submitted at or before."""

    def _lists(self) -> dict[str, Sequence[object]]:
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
            and (not self.host or any(share.host == self.host for share in shares))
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
                yield among(c.key + 0, _storable(self.ids)) if name == "key" else among(c[name].concat(""), wanted)
        if self.parent is not None or not self.elements:
            yield c.parent + 0 == (self.parent or 0)
        if self.host:
            shares = func.json_each(c.record, "$.attempts[#-1].allocation.shares").table_valued("value")
            yield exists(select(shares).where(func.json_extract(shares.c.value, "$.host") == self.host))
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
        return self.jobs([id_]).get(id_)

    def jobs(self, ids: Sequence[int]) -> dict[int, Job]:
        """Those of them that are in the history."""
        ids, recent = [id_ for id_ in ids if 0 < id_ <= MAX_ID], self._recent()
        with self._snapshots.file.reading() as reader:
            found = {job.id: job for job in _fetch(reader, among(table.c.key, ids))}
            for id_ in set(ids) - found.keys():
                if job := recent.get(id_) or _compact(reader, recent, id_):
                    found[id_] = job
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
        key, first, last = table.c.key, 0, MAX_ID
        if after is not None:
            after = max(0, min(after, MAX_ID - 1))
            first, last = (first, after - 1) if descending else (after + 1, last)
        found = {id_: job for id_, job in self._recent().items() if first <= id_ <= last and wanted.matches(job)}
        with self._snapshots.file.reading() as reader:
            if wanted.since is not None:
                first = max(first, _lowest_since(reader, wanted.since))
            walk, reach = _furthest(reader, wanted.walks(), key.between(first, last), descending)
            if reach is not None:
                first, last = (reach, last) if descending else (first, reach)
                found = {id_: job for id_, job in found.items() if (id_ >= reach if descending else id_ <= reach)}
            matches = _in_order(descending).where(key.between(first, last), *wanted.conditions()).limit(limit)
            ids = [id_ for rows in walk for (id_,) in reader.values(matches.where(rows))]
            found |= {job.id: job for job in _fetch(reader, among(key, sorted(ids, reverse=descending)[:limit]))}
        jobs = [found[id_] for id_ in sorted(found, reverse=descending)[:limit]]
        if reach is not None and len(jobs) < limit:
            raise Unfinished(jobs, reach)
        return jobs

    async def stamp(self, state: State, command: Submit) -> Submit:
        """Adds what `apply` needs to know of dependencies that have left memory. Call on the loop."""
        wanted = {each for job in command.jobs for each in job.spec.after if each.job < state.next_id}
        known = {each.job: job for each in wanted if (job := state.job(each.job))}
        followed = {each.job for each in wanted if each.each}
        # What has ended may leave memory before the command is applied, so it is stamped too.
        done = {id_: _done_in_memory(state, known[id_]) if id_ in known else () for id_ in followed}
        if (missing := [each.job for each in wanted if each.job not in known]) or followed:
            stored, done = await asyncio.get_running_loop().run_in_executor(None, self._outcomes, missing, done)
            known = stored | known
        return replace(
            command,
            archived={id_: job.state for id_, job in sorted(known.items()) if job.ended is not None},
            archived_done={id_: ids for id_, ids in sorted(done.items()) if ids},
            archived_arrays={id_: known[id_].spec.array for id_ in sorted(followed) if id_ in known},
        )

    def _outcomes(self, ids: list[int], done: dict[int, Ranges]) -> tuple[dict[int, Job], dict[int, Ranges]]:
        recent, merged = [job for job in self._recent().values() if job.state == "done"], {}
        with self._snapshots.file.reading() as reader:
            for array, in_memory in done.items():
                unwritten = arrays.from_ids(job.id for job in recent if job.parent == array)
                merged[array] = arrays.union(in_memory, unwritten, _done_on_disk(reader, array))
        return self.jobs(ids), merged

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


def _storable(ids: Sequence[int]) -> list[int]:
    return [id_ for id_ in ids if abs(id_) <= MAX_ID]


def _in_order(descending: bool) -> Select[Any]:
    return select(table.c.key).order_by(table.c.key.desc() if descending else table.c.key)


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


def _compact(reader: Reader, recent: dict[int, Job], id_: int) -> Job | None:
    before = _fetch(reader, table.c.elements > literal_column("0"), table.c.key < id_, limit=1, descending=True)
    parent = next((job for job in (*before, *recent.values()) if job.id < id_ <= last_id(job)), None)
    return compact_element(parent, id_) if parent else None


def _done_in_memory(state: State, array: Job) -> Ranges:
    return arrays.from_ids(job.id for job in state.jobs_between(array.id + 1, last_id(array)) if job.state == "done")


def _done_on_disk(reader: Reader, array: int) -> Ranges:
    """Consecutive ids are the same distance from their row numbers, so SQLite can do the merging."""
    c = table.c
    numbered = select(c.key, (c.key - func.row_number().over(order_by=c.key)).label("run"))
    rows = numbered.where(c.parent == array, c.state.concat("") == "done").subquery()
    runs = select(func.min(rows.c.key).label("first"), func.max(rows.c.key).label("last")).group_by(rows.c.run)
    return arrays.union((first, last) for first, last in reader.values(runs))
