import random
from contextlib import closing, contextmanager
from itertools import pairwise, product
from types import SimpleNamespace

import pytest

from hasched.controller.service.base import Caller
from hasched.controller.service.jobs import JobService
from hasched.controller.service.listing import Listing
from hasched.model import commands as c
from hasched.model.api.jobs import JobsQuery
from hasched.model.decisions import Preempt, Resume
from hasched.model.jobs import Dependency, GpuUse
from hasched.persistence.history import HistoryFilter
from tests.state.harness import START, on, spec, submission
from tests.state.stored import Stored

DAY = 86_400


@pytest.fixture
def m(tmp_path, monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
    with closing(Stored(tmp_path / "snapshot.db")) as m:
        yield m


@pytest.fixture(params=["unwritten", "written"])
def save(request, m):
    """Every query must answer the same before and after the snapshot is written."""
    return m.save if request.param == "written" else lambda: None


def test_filters_and_paging(m, save):
    m.run(m.submit(name="Alpha", project="p"))
    m.exit(m.start(m.submit("bob", name="50%_'"), on("w2")), 1, "w2")
    middle = m.time
    m.run(m.submit(array="1-3") + 1)
    m.control("cancel", 3)
    save()

    def ids(after=None, limit=100, descending=False, **wanted):
        return [job.id for job in m.history.page(HistoryFilter(**wanted), after, limit, descending)]

    assert (ids(), ids(1, 2), ids(4, 2, True), ids(2**70)) == ([1, 2, 3, 4], [2, 3], [3, 2], [])
    assert (ids(elements=False), ids(parent=3), ids(ids=[2, 4, 2**70])) == ([1, 2, 3], [4], [2, 4])
    assert (ids(states=["failed", "cancelled"]), ids(users=["bob"], elements=False)) == ([2, 3], [2])
    assert (ids(projects=["p"]), ids(queues=["other"]), ids(names=["Alpha"]), ids(hosts={"w2", "w9"})) == (
        [1],
        [],
        [1],
        [2],
    )
    assert (ids(search="aLP"), ids(search="%_'"), ids(search="4")) == ([1], [2], [4])
    assert (ids(since=middle), ids(until=middle), ids(since=m.time + 1)) == ([2, 3, 4], [1, 2], [])
    assert (m.history.element(3, 3).state, m.history.job(5).index, m.history.job(7)) == ("cancelled", 2, None)


async def test_dependencies_hold_on_jobs_in_the_history(m, save):
    async def submit(**fields):
        command = await m.history.stamp(m.state, submission(spec(**fields)))
        return m.ok(command, "ann").ids[0]

    m.run(m.submit())
    array = m.submit(array="1-4")
    m.run(3), m.run(4, 1), m.run(5)
    save()
    assert m[await submit(after=(Dependency(1), Dependency(4, "failed")))].waits_for == ()
    early = await submit(array="1-4", after=(Dependency(array, each=True),))
    assert m.states(early + 1, early + 2, early + 3) == ["pending", "cancelled", "pending"]
    assert m[early + 4].waits_for == (Dependency(6),)
    m.run(6)
    save()
    late = await submit(array="2-4", after=(Dependency(array, each=True),))
    assert (m[array], m[late].array.ready) == (None, ((late + 2, late + 3),))


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("on", "flavor", "ready"),
    [("failed", "", [1]), ("failed", "slurm", [1, 3, 4]), ("started", "", [1, 3, 4]), ("ended", "", [1, 2, 3, 4])],
)
async def test_elements_that_never_ran_set_off_no_more_from_the_history(m, save, whole, on, flavor, ready):
    async def follow(array, on, **fields):
        command = submission(spec(array="1-5", after=(Dependency(array, on, each=True),), **fields))
        return m.ok(await m.history.stamp(m.state, command), "ann").ids[0]

    first = m.submit(array="1-5")
    array = await follow(first, "done")
    m.run(first + 1), m.run(first + 2, 1), m.run(first + 5), m.run(array + 1, 1)
    m.control("cancel", array + 3)
    m.start(array + 5)
    m.control("cancel", array, states=("pending",))
    if whole:
        m.exit(array + 5)
    m.settle()
    save()
    assert (m[array] is None, m[array + 2], m[array + 3]) == (whole, None, None)
    last = await follow(array, on, flavor=flavor)
    assert [index for index in range(1, 5) if m[last + index].state == "pending"] == ready


async def test_a_stamp_covers_what_leaves_memory_before_it_is_applied(m, monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 5)
    m.run(m.submit(array="1") + 1)
    command = await m.history.stamp(m.state, submission(spec(array="1", after=(Dependency(1, each=True),))))
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
    m.settle()
    assert m[m.ok(command, "ann").ids[0]].array.ready == ((4, 4),)


async def usage(m, *edges, by=("user",), **only):
    return (await m.history.usage(m.state, m.time, edges, by, only)).groups


async def test_retention_drops_jobs_but_not_their_usage(m):
    m.configure(cluster={"retention": 1000, "max_history": 2})
    for _ in range(3):
        m.exit(m.start(m.submit()), ran_for=1)
    for elapsed, left in ((60, [2, 3]), (1000, [])):
        m.ok(c.Continue(), elapsed=elapsed)
        m.save()
        assert [job.id for job in m.history.page(HistoryFilter())] == left
    assert await usage(m, 0, m.time) == {("ann",): [(3, 0)]}
    m.snapshots.load()


async def test_usage_counts_running_attempts_and_gpu_shares_but_no_suspended_cpus(m, save):
    m.start(m.submit(project="p"), on("w1", "w2", cpus=2, gpus=(GpuUse(0, 25, 1),)))
    start = m.time
    m.ok(m.batch(Preempt(1, 1, 0, "suspend")), elapsed=10)
    m.ok(c.Continue(), elapsed=10)
    save()
    assert await usage(m, start, start + 999, by=("project", "queue")) == {("p", "normal"): [(40, 10)]}
    m.ok(m.batch(Resume(1, 1)), elapsed=10)
    m.ok(c.Continue(), elapsed=10)
    save()
    assert await usage(m, start + 5, start + 35, start + 999, by=()) == {(): [(40, 15), (20, 2.5)]}
    assert await usage(m, start, start + 999, user=["bob"]) == {}


async def test_usage_equals_the_overlap_of_each_attempt_with_each_period(m):
    rng, attempts = random.Random(3), []
    for _ in range(40):
        user, cpus, length = rng.choice(("ann", "bob")), rng.randint(1, 4), rng.choice((0.25, 7, 1234.5, DAY / 2))
        job = m.start(m.submit(user), on("w1", cpus=cpus))
        attempts.append((user, cpus, m.time, m.time + length))
        m.ok(c.Continue(), elapsed=length)
        m.exit(job, ran_for=length)
        if rng.random() < 0.3:
            m.save()
    edges = sorted({int(rng.choice(attempts)[2]) + rng.randint(-2, 900) for _ in range(30)})
    assert await usage(m, *edges) == {
        (name,): [
            (sum(n * max(0, min(b, end) - max(a, start)) for user, n, start, end in attempts if user == name), 0)
            for a, b in pairwise(edges)
        ]
        for name in ("ann", "bob")
    }


async def test_old_edges_move_to_the_quarter_hour(m):
    m.exit(m.start(m.submit()), ran_for=DAY)
    m.ok(c.Continue(), elapsed=60 * DAY)
    m.save()
    quarter = int(START) // 900 * 900 + 900
    found = await m.history.usage(m.state, m.time, [quarter + 5, quarter + 1805], (), {})
    assert found == ([quarter, quarter + 1800], {(): [(1800, 0)]})


def listing_of(m):
    replica = SimpleNamespace(state=m.state, history=m.history, listen=lambda _: None, wall=lambda: m.time)
    return Listing(replica, JobService(replica, None))


async def pages(m, **query):
    found, cursor = [], ""
    while cursor is not None:
        page = await listing_of(m).page(Caller("root", "admin"), JobsQuery(**query, cursor=cursor))
        found, cursor = [*found, [job.id for job in page.jobs]], page.next
    return found


@pytest.mark.parametrize("order", ["asc", "desc"])
@pytest.mark.parametrize("bound", [1, 4, 1000])
async def test_bounded_pages_hold_each_job_of_the_history_once(m, monkeypatch, order, bound):
    monkeypatch.setattr("hasched.persistence.history.MAX_ROWS_SCANNED", bound)
    rng, jobs = random.Random(5), {}
    for number in range(30):
        user, name, code = rng.choice(("ann", "bob", "cy")), rng.choice("xxy"), rng.choice((0, 0, 1))
        job = m.run(m.submit(user, name=name), code)
        jobs[job] = (user, name, code, m.time)
        if number == 25:
            m.save()
    middle = jobs[8][3]
    for query, test in (
        ({}, lambda *_: True),
        ({"expand": True}, lambda *_: True),
        ({"user": ("bob", "cy", "bob")}, lambda user, *_: user != "ann"),
        ({"user": ("ann",), "name": ("y",)}, lambda user, name, *_: (user, name) == ("ann", "y")),
        ({"state": ("failed", "lost"), "search": "x"}, lambda _, name, code, __: code and name == "x"),
        ({"since": middle}, lambda *job: job[3] >= middle),
        ({"queue": ("other",)}, lambda *_: False),
    ):
        expected = sorted((id_ for id_, job in jobs.items() if test(*job)), reverse=order == "desc")
        assert [id_ for page in await pages(m, **query, order=order, limit=3) for id_ in page] == expected, query


@pytest.mark.parametrize(
    "query",
    [
        {"search": "absent"},
        {"host": "w9", "expand": True},
        {"project": ("absent",), "user": ("ann", "bob"), "order": "desc"},
        {"queue": ("absent",), "state": ("cancelled",), "name": ("true",), "since": 1.0},
    ],
    ids=str,
)
async def test_the_work_of_a_page_does_not_grow_with_the_history(m, monkeypatch, query):
    async def steps_with(more):
        m.ok(submission(*[spec()] * more), "ann")
        m.control("cancel", user="ann")
        m.settle(), m.save()
        steps.clear()
        page = await listing_of(m).page(Caller("root", "admin"), JobsQuery(**query))
        assert not page.jobs
        return len(steps)

    @contextmanager
    def counted():
        with reading() as reader:
            reader.connection.connection.set_progress_handler(lambda: steps.append(1), 10)
            yield reader

    m.check, steps, reading = False, [], m.snapshots.file.reading
    monkeypatch.setattr("hasched.persistence.history.MAX_ROWS_SCANNED", 20)
    monkeypatch.setattr(m.snapshots.file, "reading", counted)
    assert 1.2 * await steps_with(250) > await steps_with(1000) > 0


async def test_a_rare_user_name_or_state_or_a_recent_time_takes_one_page(m, monkeypatch):
    monkeypatch.setattr("hasched.persistence.history.MAX_ROWS_SCANNED", 4)
    for _ in range(20):
        m.run(m.submit())
    rare = m.run(m.submit("bob", name="rare"), 1)
    ended = m.time
    m.save()
    for query in ({"user": ("bob", "cy")}, {"name": ("rare",)}, {"state": ("failed",)}, {"since": ended}):
        assert await pages(m, **query) == [[rare]]


@pytest.mark.parametrize("order", ["asc", "desc"])
async def test_a_scan_for_the_elements_of_one_array_does_not_pass_over_other_named_jobs(m, monkeypatch, order):
    monkeypatch.setattr("hasched.persistence.history.MAX_ROWS_SCANNED", 4)
    arrays = [m.submit(array="1-6") for _ in range(5)]
    for array in arrays:
        for index in range(1, 7):
            m.run(array + index, int(index == 3))
    m.save()
    found = await pages(m, ids=tuple(arrays), expand=True, state=("failed",), order=order)
    assert [id_ for page in found for id_ in page] == sorted((each + 3 for each in arrays), reverse=order == "desc")


@pytest.mark.parametrize("order", ["asc", "desc"])
async def test_the_elements_of_many_short_arrays_share_their_queries(m, monkeypatch, order):
    rng, states = random.Random(3), {}
    arrays = [m.submit(array=f"1-{size}") for size in (2, 1, 9, 3, 3, 2, 1, 4)]
    for array in arrays:
        ids = range(array + 1, array + m.state.jobs[array].array.size + 1)
        for id_ in ids[: rng.randint(len(ids) - 1, len(ids))]:
            m.run(id_, code := rng.choice((0, 0, 1)))
            states[id_] = "failed" if code else "done"
        if rest := [id_ for id_ in ids if id_ not in states]:
            m.control("cancel", array)
            states[rest[0]] = "cancelled"
        if array == arrays[-3]:
            m.save()
    for _ in range(8):
        m.run(m.submit())
    assert not m.state.jobs.keys() & arrays
    for state, limit in product([(), ("failed",), ("cancelled", "done"), ("running",)], (1, 4, 7)):
        found = await pages(m, ids=tuple(arrays), expand=True, order=order, state=state, limit=limit)
        expected = sorted((id_ for id_ in states if states[id_] in (state or states.values())), reverse=order == "desc")
        assert [id_ for page in found for id_ in page] == expected

    asked, page = [], m.history.page
    monkeypatch.setattr(m.history, "page", lambda *query, **more: asked.append(1) or page(*query, **more))
    assert len((await pages(m, ids=tuple(arrays), expand=True, order=order))[0]) == len(states)
    assert len(asked) == 1


async def test_a_later_page_of_a_long_listing_costs_the_same_however_many_jobs_follow(m, monkeypatch):
    async def steps_with(more):
        m.ok(submission(*[spec()] * more), "ann")
        m.control("cancel", user="ann")
        m.settle(), m.save()
        steps.clear()
        page = await listing_of(m).page(Caller("root", "admin"), JobsQuery(since=1.0, limit=20, cursor="20"))
        assert [job.id for job in page.jobs] == list(range(21, 41))
        return len(steps)

    @contextmanager
    def counted():
        with reading() as reader:
            reader.connection.connection.set_progress_handler(lambda: steps.append(1), 10)
            yield reader

    m.check, steps, reading = False, [], m.snapshots.file.reading
    monkeypatch.setattr(m.snapshots.file, "reading", counted)
    assert 1.2 * await steps_with(100) > await steps_with(900) > 0
