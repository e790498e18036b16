"""Request logic against the real state machine, with no network and no raft."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hasched.controller.api import usage
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service import access as service_access
from hasched.controller.service import config as service_config
from hasched.controller.service import events as service_events
from hasched.controller.service import listing as service_listing
from hasched.controller.service.base import Caller, Refused
from hasched.controller.service.events import EventFeed
from hasched.controller.service.jobs import HISTORY_THREADS, JobService
from hasched.controller.service.listing import Listing
from hasched.controller.service.submit import Submitter
from hasched.core import plugins
from hasched.model.api.config import ConfigRequest
from hasched.model.api.jobs import ControlRequest, JobsQuery, SubmitRequest
from hasched.model.cluster import Facts
from hasched.model.commands import ApplyConfig, Call, Claim, Continue, Control, Decide, Done, Register, Selector
from hasched.model.config import Config
from hasched.model.decisions import Dispatch
from hasched.model.errors import Invalid
from hasched.model.jobs import Allocation, JobSpec, Share
from hasched.model.levels import LEVEL
from hasched.node.sharing import current_user
from hasched.persistence.history import UsageTotals
from hasched.state import State, apply_calls, store

ADMIN = Caller("root", "admin")


class ListedHistory(dict):
    def page(self, wanted, after, limit, descending):
        ids = [id_ for id_ in sorted(self, reverse=descending) if wanted.matches(self[id_])]
        return [self[id_] for id_ in ids if after is None or (id_ < after if descending else id_ > after)][:limit]

    def jobs(self, ids, keep):
        return {id_: keep(self[id_]) for id_ in ids if id_ in self}


class LoneReplica:
    """Applies each call at once."""

    def __init__(self, level=1):
        self.level = level
        self.state, self.history, self.listeners = State(), ListedHistory(), []
        self.applied, self.now, self.leading = 0, 1000.0, True
        self.before_commit, self.stored = lambda: None, {}
        self.listen = self.listeners.append

    def wall(self):
        return self.now

    def why_not_leading(self):
        return "deposed"

    def apply(self, command, user="", admin=False, key=None):
        (result,), changes = apply_calls(self.state, self.now, 0.0, [Call(command, user, admin, key)], self.level)
        self.history.update(changes.archived)
        self.stored |= changes.texts
        self.applied += 1
        for listener in self.listeners:
            listener.applied(self.applied, changes)
        return result

    async def texts(self, names):
        return {name: self.stored[name] for name in names}

    async def commit(self, *call, **options):
        self.before_commit()
        return self.apply(*call, **options)

    async def submit(self, user="alice", count=1, **fields):
        request = SubmitRequest(jobs=(JobSpec(command=("true",), **fields),) * count)
        return (await Submitter(self).submit(Caller(user, "user"), request)).ids

    def start(self, job, host="w1"):
        self.apply(Register(host, Facts(1000, 1000), "journal", "boot"))
        claim = self.apply(Claim("c1")).version
        dispatch = Dispatch(job, 1, Allocation((Share(host, 1, 1),)))
        return self.apply(Decide(claim, 0, self.state.config_version, (dispatch,)))

    def everything(self):
        return [job for id_ in range(1, self.state.next_id) if (job := self.state.job(id_) or self.history.get(id_))]


@pytest.fixture
def keep_three(monkeypatch):
    monkeypatch.setattr(store, "KEEP_ENDED", 3)


submissions = st.tuples(st.sampled_from(["alice", "bob"]), st.sampled_from(["", "", "1-4"]), st.booleans())
queries = st.builds(
    JobsQuery,
    state=st.lists(st.sampled_from(["pending", "held", "running", "cancelled"]), max_size=2).map(tuple),
    user=st.sampled_from([(), ("bob",)]),
    ids=st.just(()) | st.lists(st.integers(1, 30), max_size=6).map(tuple),
    expand=st.booleans(),
    order=st.sampled_from(["asc", "desc"]),
    limit=st.integers(1, 6),
)


def expected_ids(replica, query):
    def in_state(job):
        working = job.array and any(job.array.counts.get(state) for state in query.state if state != "cancelled")
        return not query.state or job.state in query.state or working

    def listed(job):
        if query.ids:
            return (job.id in query.ids or (query.expand and job.parent in query.ids)) and not (
                query.expand and job.array
            )
        return not (job.array if query.expand else job.parent)

    jobs = [
        job for job in replica.everything() if listed(job) and in_state(job) and job.user in (query.user or job.user)
    ]
    return sorted((job.id for job in jobs), reverse=query.order == "desc")


@settings(max_examples=300)
@given(
    st.lists(submissions, min_size=4, max_size=12),
    st.lists(st.tuples(st.booleans(), st.integers(1, 30)), max_size=20),
    queries,
    st.sampled_from([1, 3, 25, 1000]),
)
async def test_pages_hold_each_matching_job_once_and_in_order(keep_three, monkeypatch, jobs, acts, query, scanned):
    monkeypatch.setattr(service_listing, "MAX_SCANNED", scanned)
    replica = LoneReplica()
    for user, array, hold in jobs:
        await replica.submit(user, array=array, hold=hold)
    for start, id_ in acts:
        if (job := replica.state.job(id_)) and not job.array:
            replica.start(id_) if start else replica.apply(Control("cancel", Selector((id_,))))
    # An array that has left memory is listed otherwise; a test on a live cluster covers that.
    if query.expand and any(job.array for job in replica.history.values()):
        return

    listing, seen, cursor = Listing(replica, JobService(replica, None)), [], ""
    for _ in range(200):
        page = await listing.page(ADMIN, msgspec.structs.replace(query, cursor=cursor))
        assert len(page.jobs) <= query.limit
        seen += [job.id for job in page.jobs]
        if (cursor := page.next) is None:
            break
    assert (seen, cursor) == (expected_ids(replica, query), None)


async def test_a_page_that_finds_nothing_stops_at_its_bound(monkeypatch):
    monkeypatch.setattr(service_listing, "MAX_SCANNED", 10)
    replica = LoneReplica()
    await replica.submit(count=25)
    page = await Listing(replica, JobService(replica, None)).page(ADMIN, JobsQuery(search="absent"))
    assert (page.jobs, page.next) == ((), "10")


async def test_a_blob_that_leaves_memory_just_before_the_commit_is_sent_again(keep_three):
    replica = LoneReplica()
    await replica.submit(script="shared")
    await replica.submit(count=5)

    def end_the_others():
        replica.before_commit = lambda: None
        replica.apply(Control("cancel", Selector(user="alice")))
        assert not replica.state.blobs

    replica.before_commit = end_the_others
    (job,) = await replica.submit(script="shared")
    assert (await JobService(replica, None).script(replica.state.jobs[job])).script == "shared"


async def test_a_bulk_command_that_outlives_its_leader_says_that_it_may_have_applied():
    replica = LoneReplica()
    for _ in range(5):
        await replica.submit(count=1000)
    jobs = JobService(replica, None)
    cancelling = asyncio.create_task(jobs.control(ADMIN, "cancel", ControlRequest(all=True)))
    await asyncio.sleep(0)
    replica.apply(Continue())
    await asyncio.sleep(0)
    assert replica.state.work and not cancelling.done()

    replica.leading = False
    jobs.leadership(False)
    with pytest.raises(Unavailable) as raised:
        await cancelling
    assert raised.value.maybe_applied


async def test_an_array_may_be_long_or_have_a_long_command_but_not_both():
    replica = LoneReplica()

    async def submit(array, words):
        spec = JobSpec(command=("wc", *["some-input.dat"] * words), array=array)
        return await Submitter(replica).submit(Caller("alice", "user"), SubmitRequest(jobs=(spec,)))

    assert (await submit("1-100", 50_000)).ids and (await submit("1-1000000", 500)).ids
    with pytest.raises(Invalid, match="each of the 10,000 elements"):
        await submit("1-10000", 50_000)


async def test_usage_reports_leave_threads_for_the_snapshot():
    replica, running, free = LoneReplica(), [], asyncio.Event()

    async def slow_usage(*_):
        running.append(1)
        await free.wait()
        return UsageTotals([0, 1], {})

    replica.history.usage = slow_usage
    parts, services = SimpleNamespace(replica=replica), SimpleNamespace(jobs=JobService(replica, None))
    context = SimpleNamespace(parts=parts, services=services, query=usage.UsageQuery())

    async def report(user):
        current_user.set(user)
        return await usage.usage(context)

    reports = [asyncio.create_task(report(f"u{number}")) for number in range(10)]
    for _ in range(10):
        await asyncio.sleep(0)
    assert len(running) == HISTORY_THREADS
    free.set()
    assert len(await asyncio.gather(*reports)) == len(running) == 10


async def test_a_plain_worker_relays_only_for_the_owners_of_its_own_jobs():
    replica = LoneReplica()
    (here,), (elsewhere,), (waiting,) = [await replica.submit(user) for user in ("ann", "bob", "cy")]
    assert isinstance(replica.start(here, "w1"), Done) and isinstance(replica.start(elsewhere, "w2"), Done)

    for job in (str(here), str(elsewhere), None):
        assert service_access.relayed(replica.state, "w1", "ann", job, 0) == Caller("ann", "user", None, "w1", True)
    for user, job in (("bob", here), ("bob", elsewhere), ("cy", waiting), ("bob", None), ("bob", f"{here}_1")):
        with pytest.raises(Refused, match="not enrolled to vouch"):
            service_access.relayed(replica.state, "w1", user, job and str(job), 0)


async def test_the_feed_says_when_it_no_longer_reaches_back(monkeypatch):
    monkeypatch.setattr(service_events, "KEPT_EVENTS", 4)
    replica = LoneReplica()
    feed = EventFeed(replica)
    start = feed.end
    await replica.submit(count=4)
    (first, _), (second, _) = feed.after(start, 2)
    assert feed.covers(start)

    await replica.submit(count=2)
    assert [feed.covers(each) for each in (start, first, second)] == [False, False, True]
    assert [job.id for _, job in feed.after(second, 10)] == [3, 4, 5, 6]
    feed.reloaded()
    assert not feed.covers(second) and feed.covers(feed.end)


async def test_throughput_counts_elements_in_the_steps_that_have_closed():
    replica = LoneReplica()
    feed = EventFeed(replica)
    await replica.submit(array="1-10")
    replica.now += 10
    replica.apply(Control("cancel", Selector((2, 3))))
    replica.now += 5
    await replica.submit()
    chart = feed.throughput()
    assert (chart.submitted[-4:], chart.ended[-4:]) == ((0, 10, 0, 0), (0, 0, 0, 2))
    assert chart.start + chart.step * len(chart.ended) == replica.now


async def test_a_config_needs_its_plugins_on_every_reachable_controller():
    def parts(c2):
        views = [
            SimpleNamespace(name=name, reachable=bool(has), info=SimpleNamespace(plugins=has))
            for name, has in (("c1", plugins.available()), ("c2", c2))
        ]
        return SimpleNamespace(replica=LoneReplica(), members=SimpleNamespace(views=lambda: views))

    request = ConfigRequest(text="[scheduler]\npicker = 'fairshare'")
    with pytest.raises(Invalid, match="c2 lacks the plugin 'fairshare'"):
        await service_config.check(parts(plugins.available() | {"pickers": ["fcfs"]}), request)
    assert (await service_config.check(parts(None), request)).warnings == (
        "c2 could not be asked whether it has fairshare",
    )


async def test_elements_that_are_named_beside_their_array_hide_none_of_the_others():
    replica = LoneReplica()
    await replica.submit(array="1-4")
    query = JobsQuery(ids=(1, 2, 3), expand=True, order="desc", limit=1)
    page = await Listing(replica, JobService(replica, None)).page(ADMIN, query)
    assert ([job.id for job in page.jobs], page.next) == ([5], "5")


async def test_a_request_may_name_a_sensor_as_soon_as_a_worker_reports_it():
    gauges = set()
    submitter = Submitter(LoneReplica(), gauges.copy)
    request = SubmitRequest(jobs=(JobSpec(command=("true",), requests=("select[heat<70]",)),))
    with pytest.raises(Invalid, match="heat"):
        await submitter.submit(ADMIN, request)
    gauges.add("heat")
    assert (await submitter.submit(ADMIN, request)).ids == (1,)


@pytest.mark.parametrize("order", ["asc", "desc"])
async def test_named_large_jobs_of_the_history_come_a_few_to_a_page(keep_three, monkeypatch, order):
    monkeypatch.setattr(service_listing, "MAX_READ_BYTES", 20_000)
    replica = LoneReplica(LEVEL)
    ids = await replica.submit(count=12, exclude_hosts=tuple(f"host{n}" for n in range(200)))
    replica.apply(Control("cancel", Selector(ids)), "alice")
    listing, pages, cursor = Listing(replica, JobService(replica, None)), [], ""
    while cursor is not None:
        page = await listing.page(ADMIN, JobsQuery(ids=ids[:9], order=order, cursor=cursor))
        pages, cursor = [*pages, [job.id for job in page.jobs]], page.next
    assert max(map(len, pages)) == 2
    assert [id_ for page in pages for id_ in page] == sorted(ids[:9], reverse=order == "desc")


async def test_a_job_goes_to_the_first_queue_that_takes_its_compound_request():
    replica = LoneReplica()
    queues = {"short": {"max_tasks": 2}, "normal": {"default": True, "max_tasks": 8}}
    replica.apply(ApplyConfig(msgspec.convert({"queues": queues}, Config)))

    async def submit(request):
        return replica.state.jobs[(await replica.submit(queue="short,normal", requests=(request,)))[0]]

    assert (await submit("1*{mem>1} + 1*{}")).spec.queue == "short"
    wide = await submit("1*{mem>1} + 3*{}")
    assert wide.spec.queue == "normal"
    with pytest.raises(Invalid, match=r"short takes jobs of at most 2 .*; the queue normal takes jobs of at most 8"):
        await submit("1*{mem>1} + 8*{}")
    await Submitter(replica).update(ADMIN, wide, {"queue": "short,normal"}, None)
    assert replica.state.jobs[wide.id].spec.queue == "normal"
