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
from sqlalchemy import ColumnElement, exists, func, literal_column, or_, select

from hasched.controller.snapshots import Snapshots, decode_rows, header_of
from hasched.model import arrays
from hasched.model.commands import Submit
from hasched.model.jobs import Job, JobState, Ranges
from hasched.state import Changes, State
from hasched.state.elements import compact_element, element_id, last_id
from hasched.state.rows import Span
from hasched.state.usage import spans_until
from hasched_storage import usage
from hasched_storage.snapshot import Reader, among
from hasched_storage.snapshot_schema import history as table

MAX_ID = 2**63 - 1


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

    def conditions(self) -> Iterator[ColumnElement[bool]]:
        c = table.c
        for name, wanted in self._lists().items():
            if wanted:
                yield among(c[name], [each for each in wanted if not isinstance(each, int) or abs(each) <= MAX_ID])
        if self.parent is not None:
            yield c.parent == self.parent
        elif not self.elements:
            # The sum keeps SQLite from preferring this index to a narrower one.
            yield (c.parent + 0 if self.users or self.names or self.ids else c.parent) == 0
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


class Usage(NamedTuple):
    edges: list[int]
    """Where the periods were really cut."""
    groups: dict[tuple[str, ...], list[tuple[float, float]]]
    """CPU-seconds and GPU-seconds in each period."""


class _Unwritten(NamedTuple):
    entries: int
    jobs: dict[int, Job]
    spans: list[Span]


class History:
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
        """In order of id, from the first beyond `after`."""
        key, where = table.c.key, list(wanted.conditions())
        found = {id_: job for id_, job in self._recent().items() if wanted.matches(job)}
        if after is not None:
            after = max(0, min(after, MAX_ID))
            where.append(key < after if descending else key > after)
            found = {id_: job for id_, job in found.items() if (id_ < after if descending else id_ > after)}
        with self._snapshots.file.reading() as reader:
            if wanted.since is not None:
                # Walks only the recent end of the index on `ended`, and spares the page a walk over all older ids.
                lowest = select(func.min(key + 0)).where(table.c.ended >= wanted.since)
                where.append(key >= (reader.connection.execute(lowest).scalar() or MAX_ID))
            found |= {job.id: job for job in _fetch(reader, *where, limit=limit, descending=descending)}
        return [found[id_] for id_ in sorted(found, reverse=descending)[:limit]]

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
    ) -> Usage | None:
        """Between ascending edges, with live attempts counted up to `now`. Call on the loop.

        None where a write overtook the query, and so may hold some of those attempts as ended: ask again.
        """
        live = list(map(state.jobs.__getitem__, state.live))
        unwritten, header = self._unwritten.copy(), state.header

        def query() -> Usage | None:
            with self._snapshots.file.reading() as reader:
                if (written := header_of(reader).entries) > header.entries:
                    return None
                spans = [span for each in unwritten if each.entries > written for span in each.spans]
                spans += (span for job in live for span in spans_until(job, now))
                cuts = usage.exact_edges(edges, header.steady_time)
                return Usage(cuts, usage.totals(reader, cuts, by, only, spans))

        return await asyncio.get_running_loop().run_in_executor(None, query)


def _fetch(reader: Reader, *where: ColumnElement[bool], **options: Any) -> list[Job]:
    return decode_rows(reader, "jobs", reader.fetch(table, *where, **options).records)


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
