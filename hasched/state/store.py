"""`State`: the replicated tables, and the indexes that follow from them.

Everybody may read it; only `apply` changes it, through `put`, which keeps the indexes in step. A loaded replica has its
rows in another order than one that lived through them, so whatever decides a change walks a sorted index, never a dict
or a set.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from msgspec.structs import replace
from sortedcontainers import SortedList

from hasched.model import idsets, levels
from hasched.model.arrays import Indexes, parse_array
from hasched.model.cluster import (
    AuditEntry,
    Enrollment,
    FairUsage,
    Member,
    Notice,
    PoolHost,
    Reservation,
    Token,
    Worker,
)
from hasched.model.commands import RequestKey, Result
from hasched.model.config import Config, ConfigVersion
from hasched.model.jobs import ENDED, LIVE, WAITING, Dependency, Job, JobState
from hasched.model.letters import Letter
from hasched.model.projects import NamedProjects
from hasched.model.proof import blinded
from hasched.model.schedules import Schedule
from hasched.state.agenda import Agenda
from hasched.state.blobs import Blob, blob_of, blobs_of
from hasched.state.charges import IdsByHost, Used, UsedByHost, millionths, tally
from hasched.state.checksum import Checksum
from hasched.state.elements import compact_counts, compact_element, element_id, last_id
from hasched.state.keys import KeyIndex
from hasched.state.links import Link, Links
from hasched.state.pool import Pool
from hasched.state.rows import TABLES, Changes, Header, KeyPage, SchedulerClaim, Uploaded, Work
from hasched.state.sizes import bulk
from hasched.state.space import Space

KEEP_ENDED = 10_000
"""How many ended jobs stay in memory. The oldest beyond that move to the history."""
ID_BITS = 54

_DEFAULT_CONFIG = Config()


class State:
    """A `Header` and the tables are all that is replicated. Every other attribute can be worked out from them.

    The indexes and the checksum are right between any two calls of `put`. `validate_state` builds the indexes afresh
    and compares, which tests do after every entry.
    """

    def __init__(self, header: Header | None = None) -> None:
        self.header = header or Header()
        self.jobs: dict[int, Job] = {}
        """In no useful order: `ids` has them sorted."""
        self.configs: dict[int, ConfigVersion] = {}
        self.workers: dict[str, Worker] = {}
        self.reservations: dict[str, Reservation] = {}
        self.tokens: dict[str, Token] = {}
        """By id."""
        self.enrollments: dict[str, Enrollment] = {}
        self.members: dict[str, Member] = {}
        self.fair_usage: dict[str, FairUsage] = {}
        self.blobs: dict[str, Blob] = {}
        self.uploads: dict[str, Uploaded] = {}
        """By user."""
        self.audit: dict[int, AuditEntry] = {}
        self.notices: dict[int, Notice] = {}
        self.delivered: dict[str, int] = {}
        """For each receiver, the last notice that it has had."""
        self.letters: dict[int, Letter] = {}
        self.schedules: dict[str, Schedule] = {}
        self.crontabs: dict[str, str] = {}
        """The file that `scrontab` keeps for each user."""
        self.work: dict[int, Work] = {}
        self.key_pages: dict[int, KeyPage] = {}
        self.pool = Pool()
        self._projects = NamedProjects(_DEFAULT_CONFIG)
        self._checksum = Checksum({name: getattr(self, name) for name in TABLES})
        self._clear_indexes()

    def _clear_indexes(self) -> None:
        self.ids: SortedList[int] = SortedList()
        self.array_ids: SortedList[int] = SortedList()
        self.counts: dict[JobState, int] = dict.fromkeys(get_args(JobState), 0) | self.header.archived
        """Jobs and array elements by state, those that have left memory too."""
        self.queue_counts: dict[str, dict[JobState, int]] = {}
        """The same for each queue, but only what has not ended. A zero is absent."""
        self.space = Space()
        self._indexes_in_use: dict[int, Indexes] = {}
        """Those of each array, which keeps `parse_array` from reading them again."""
        self.live: set[int] = set()
        self.attached: set[int] = set()
        """The attached jobs that have not ended."""
        self.on_worker = IdsByHost()
        """The jobs whose live attempt has a share on a host that has not yet reported its exit."""
        self.used = UsedByHost()
        self.shared: dict[str, int] = {}
        """Shared resources in use, in millionths."""
        self.finished: SortedList[tuple[float, bool, int]] = SortedList()
        """Ended jobs in the order of leaving memory: by time, then elements before arrays, then by id."""
        self.waiters = Links()
        """Each awaited job, with a job that waits for it, and that dependency's condition and group."""
        self.followers = Links()
        """Each array, with an array that waits for it element by element."""
        self.agenda = Agenda()
        self.blob_users: dict[str, int] = {}
        self.token_by_hash: dict[str, Token] = {}
        self.notice_ids: SortedList[int] = SortedList()
        self.notices_of: dict[str, SortedList[int]] = {}
        """By the job's user; those about hosts are nobody's."""
        self.letters_of: dict[str, SortedList[int]] = {}
        self.schedule_keys: SortedList[str] = SortedList()
        self.pool_hosts: dict[str, PoolHost] = {}
        """Those of the enrollments, by name."""
        self.keys = KeyIndex(self.key_pages)
        self.namesakes: SortedList[int] = SortedList()
        """Jobs that have not ended, as the hash of user and name above the id, which takes far less room than sets."""

    @property
    def epoch(self) -> int:
        return self.header.epoch

    @property
    def time(self) -> float:
        return self.header.time

    @property
    def next_id(self) -> int:
        return self.header.next_id

    @property
    def claim(self) -> SchedulerClaim:
        return self.header.claim

    @property
    def config_version(self) -> int:
        return self.header.config_version

    @property
    def config(self) -> Config:
        version = self.header.config_version
        return self.configs[version].config if version else _DEFAULT_CONFIG

    @property
    def projects(self) -> NamedProjects:
        if self._projects.config is not self.config:
            self._projects = NamedProjects(self.config)
        return self._projects

    def is_locked(self, user: str) -> bool:
        at = bisect_left(locked := self.header.locked, user)
        return locked[at : at + 1] == (user,)

    @property
    def level(self) -> int:
        """What the log may hold, and which rules apply: see `hasched.model.levels`."""
        return self.header.level

    @property
    def checksum(self) -> int:
        """Equal on replicas that hold the same rows."""
        return self._checksum.value(self.header)

    def settle_checksum(self) -> None:
        """Lets go of the replaced rows that it has yet to subtract."""
        self._checksum.settle()

    @property
    def has_work(self) -> bool:
        """Whether the leader should commit `Continue`."""
        return (
            bool(self.work)
            or self.overdue_job() is not None
            or self.keys.expired_page(self.header.clock) is not None
            or self.spent_notice() is not None
        )

    def overdue_job(self) -> Job | None:
        """The ended job that is next to leave memory, if its time has come."""
        if not self.finished:
            return None
        ended, _, id_ = self.finished[0]
        due = len(self.finished) > KEEP_ENDED or ended < self.header.retention.since
        crowded = self.level >= levels.SHARED_ROOM and self.space.ended_take_too_much(self.config.cluster)
        return self.jobs[id_] if due or crowded else None

    def spent_notice(self) -> int | None:
        """The oldest notice, if every receiver has had it."""
        oldest = self.notice_ids[0] if self.notices else 0
        return oldest if self.notices and oldest <= min(self.delivered.values(), default=oldest) else None

    def token_of(self, secret_hash: str) -> Token | None:
        """A cluster that was restored from a blinded backup has its older tokens under their blinded hashes."""
        return self.token_by_hash.get(secret_hash) or self.token_by_hash.get(blinded(secret_hash))

    def known_result(self, user: str, key: RequestKey) -> Result | None:
        """What a call with this key would be answered without being applied: its first result, or a conflict."""
        return self.keys.find(user, key)

    def job(self, id_: int) -> Job | None:
        """Also makes up the record of an element that has none. None for a job that has left memory."""
        if (job := self.jobs.get(id_)) is not None:
            return job
        parent = self.array_of(id_)
        if parent is None or parent.array is None or (job := compact_element(parent, id_)) is None:
            return None
        waits = [
            Dependency(element_id(self.jobs[each.dependency.job], job.index or 0) or 0, each.dependency.on)
            for each in parent.array.awaits
            if idsets.contains(each.ids, id_)
        ]
        return replace(job, waits_for=(*job.waits_for, *waits)) if waits else job

    def is_compact_waiting(self, id_: int) -> bool:
        """Whether it is an element that waits and has no record. Far quicker than making one up."""
        if id_ in self.jobs or (parent := self.array_of(id_)) is None or parent.array is None:
            return False
        return idsets.contains(parent.array.ready, id_) or idsets.contains(parent.array.blocked, id_)

    def element(self, array_id: int, index: int) -> Job | None:
        parent = self.jobs.get(array_id)
        id_ = element_id(parent, index) if parent else None
        return None if id_ is None else self.job(id_)

    def array_of(self, id_: int) -> Job | None:
        """The array in memory that has an element of this id."""
        at = self.array_ids.bisect_left(id_)
        parent = self.jobs[self.array_ids[at - 1]] if at else None
        return parent if parent and id_ <= last_id(parent) else None

    def jobs_between(self, first: int = 0, last: int | None = None, *, reverse: bool = False) -> Iterator[Job]:
        """The records in order of id, both ends included. The state must not change meanwhile."""
        return map(self.jobs.__getitem__, self.ids.irange(first, last, reverse=reverse))

    def namesake_before(self, job: Job) -> Job | None:
        """The latest earlier job of the same user and name that has not ended."""
        own = _name_key(job)
        for key in self.namesakes.irange(own - job.id, own - 1, reverse=True):
            other = self.jobs[key - own + job.id]
            if (other.user, other.spec.name) == (job.user, job.spec.name):
                return other
        return None

    def capture(self) -> Changes:
        """Every row as it is now, in milliseconds: the changes that lead here from nothing, but for their texts."""
        return Changes(header=self.header, claimed=True, **{name: getattr(self, name).copy() for name in TABLES})

    def load(self, table: str, rows: Iterable[tuple[Any, Any]]) -> None:
        """Fills an empty table with freshly decoded rows, which must come in the order of their keys."""
        if table == "jobs":
            self._load_jobs(job for _, job in rows)
        else:
            for key, row in rows:
                self.put(table, key, blob_of(key, row) if table == "blobs" else row)
        self._checksum.recount(table)

    def _load_jobs(self, jobs: Iterable[Job]) -> None:
        """Jobs that simply wait are most of a large state, so they are indexed by the lot."""
        ids: list[int] = []
        kinds: defaultdict[tuple[str, str, JobState, str, str], int] = defaultdict(int)
        namesakes: defaultdict[int, list[int]] = defaultdict(list)
        before = None
        for job in jobs:
            self.pool.job(job, before)
            before = job
            if not _simply_waits(job):
                self.put("jobs", job.id, job)
                continue
            self.jobs[job.id] = job
            ids.append(job.id)
            kinds[job.user, job.spec.queue, job.state, job.env, job.script] += 1
            key = _name_key(job)
            namesakes[key >> (ID_BITS + 56)].append(key)
        self.ids.update(ids)
        # Sorted in parts, as one sort of a million unordered keys would hold the GIL for too long.
        self.namesakes.update([key for part in sorted(namesakes) for key in sorted(namesakes[part])])
        for kind, number in kinds.items():
            self._count_waiting(*kind, number)

    def _count_waiting(self, user: str, queue: str, state: JobState, env: str, script: str, number: int) -> None:
        """All that new jobs which simply wait add to the sums."""
        self.space.waiting.add(user, number)
        self.counts[state] += number
        tally(self.queue_counts.setdefault(queue, {}), state, number)
        for blob in (env, script):
            if blob:
                tally(self.blob_users, blob, number)
                self.space.use(user, blob, number, self.blobs)

    def rebuild_indexes(self) -> None:
        self._clear_indexes()
        for name in TABLES:
            for key, row in sorted(getattr(self, name).items()):
                self._index(name, key, None, row)

    def set_header(self, header: Header) -> None:
        if header.archived is not self.header.archived:
            for state in ENDED:
                self.counts[state] += header.archived.get(state, 0) - self.header.archived.get(state, 0)
        self.header = header

    def put(self, table: str, key: Any, row: Any) -> None:
        """Sets a row, or with None removes it."""
        rows = getattr(self, table)
        old = rows.get(key)
        self._checksum.replacing(table, key, old)
        if row is None:
            del rows[key]
        else:
            rows[key] = row
        self._index(table, key, old, row)

    def _index(self, table: str, key: Any, old: Any, new: Any) -> None:
        if table == "jobs":
            self._index_job(old, new)
        elif table == "key_pages":
            self.keys.update(key, old, new)
        elif table == "work":
            self.agenda.update(key, old, new)
        elif table == "blobs":
            self.space.all_scripts += (new.size if new else 0) - (old.size if old else 0)
        elif table == "uploads":
            self._index_uploads(key, old.since if old else {}, new.since if new else {})
        elif table == "letters":
            _move_own(self.letters_of, (old or new).user, old and key, new and key)
        elif table == "schedules":
            for schedule, sign in ((old, -1), (new, 1)):
                if schedule:
                    (self.schedule_keys.add if sign > 0 else self.schedule_keys.remove)(key)
                    tally(self.blob_users, schedule.job, sign)
                    self.space.use(schedule.user, schedule.job, sign, self.blobs)
        elif table == "notices":
            _move(self.notice_ids, old and key, new and key)
            _move_own(self.notices_of, (old or new).data.get("user", ""), old and key, new and key)
        elif table == "enrollments":
            if new and new.pooled:
                self.pool_hosts[key] = new.pooled
            else:
                self.pool_hosts.pop(key, None)
        elif table == "tokens":
            if old:
                del self.token_by_hash[old.hash]
            if new:
                self.token_by_hash[new.hash] = new

    def _index_uploads(self, user: str, old: dict[str, float], new: dict[str, float]) -> None:
        for name in old.keys() ^ new.keys():
            tally(self.blob_users, name, step := 1 if name in new else -1)
            self.space.use(user, name, step, self.blobs)

    def _index_job(self, old: Job | None, new: Job | None) -> None:
        if old is None and new is not None and _simply_waits(new):
            self.ids.add(new.id)
            self.namesakes.add(_name_key(new))
            self._count_waiting(new.user, new.spec.queue, new.state, new.env, new.script, 1)
            return
        if old is not None:
            self._count(old, -1)
            if new is None:
                self._enter(old, -1)
        if new is not None:
            self._count(new, 1)
            if old is None:
                self._enter(new, 1)
        if not (old and new and old.spec is new.spec and old.ended == new.ended):
            _move(self.namesakes, _open_name_key(old), _open_name_key(new))
        self.space.change_job(old, new, self.blobs)
        job = new or old
        assert job is not None
        if (was := _awaited(old)) is not (now := _awaited(new)):
            self.waiters.move(job.user, _links(job.id, was), _links(job.id, now))
        if job.array:
            self.followers.move(job.user, _follows(old), _follows(new))

    def _enter(self, job: Job, sign: int) -> None:
        for index in (self.ids, self.array_ids) if job.array else (self.ids,):
            (index.add if sign > 0 else index.remove)(job.id)
        if job.array and sign > 0:
            self._indexes_in_use[job.id] = parse_array(job.spec.array)
        elif job.array:
            del self._indexes_in_use[job.id]
        for name in blobs_of(job):
            tally(self.blob_users, name, sign)

    def _count(self, job: Job, sign: int) -> None:
        for state, number in compact_counts(job.array) if job.array else ((job.state, 1),):
            self.counts[state] += sign * number
            if number and state not in ENDED:
                if state in WAITING:
                    self.space.waiting.add(job.user, sign)
                queue = self.queue_counts.setdefault(job.spec.queue, {})
                tally(queue, state, sign * number)
                if not queue:
                    del self.queue_counts[job.spec.queue]
        if job.attached and job.ended is None:
            (self.attached.add if sign > 0 else self.attached.remove)(job.id)
        if job.ended is not None:
            (self.finished.add if sign > 0 else self.finished.remove)((job.ended, job.array is not None, job.id))
        elif job.state in LIVE and job.array is None:
            self._charge(job, sign)

    def _charge(self, job: Job, sign: int) -> None:
        attempt = job.attempts[-1]
        exited = {each.host for each in attempt.exits}
        (self.live.add if sign > 0 else self.live.remove)(job.id)
        for name, amount in attempt.allocation.shared.items():
            tally(self.shared, name, sign * millionths(amount))
        for share in attempt.allocation.shares:
            used = self.used[share.host] = self.used.get(share.host) or Used()
            used.charge(job, share, sign)
            if not used.attempts:
                del self.used[share.host]
            if share.host not in exited:
                here = self.on_worker.setdefault(share.host, set())
                (here.add if sign > 0 else here.remove)(job.id)
                if not here:
                    del self.on_worker[share.host]


def _simply_waits(job: Job) -> bool:
    return job.state in WAITING and not (job.array or job.parent or job.attached or job.waits_for or bulk(job))


def _name_key(job: Job) -> int:
    # The hash differs between processes, but only narrows a search that then compares the names.
    return (hash((job.user, job.spec.name)) << ID_BITS) + job.id


def _open_name_key(job: Job | None) -> int | None:
    return None if job is None or job.parent or job.ended is not None else _name_key(job)


def _awaited(job: Job | None) -> tuple[Dependency, ...]:
    return job.waits_for if job and job.ended is None else ()


def _links(waiter: int, waits: tuple[Dependency, ...]) -> set[Link]:
    return {(each.job, waiter, each.on, each.group) for each in waits}


def _follows(job: Job | None) -> set[Link]:
    return {(each.dependency.job, job.id) for each in job.array.awaits} if job and job.array else set()


def _move_own(index: "dict[str, SortedList[int]]", user: str, old: int | None, new: int | None) -> None:
    _move(own := index.setdefault(user, SortedList()), old, new)
    if not own:
        del index[user]


def _move(index: "SortedList[int]", old: int | None, new: int | None) -> None:
    if old != new:
        if old is not None:
            index.remove(old)
        if new is not None:
            index.add(new)
