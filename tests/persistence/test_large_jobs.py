"""What very large jobs cost the history, and those who read it."""

import tracemalloc
from contextlib import closing

import pytest

from hasched.model.commands import Continue
from hasched.model.jobs import Bitmap, Dependency
from hasched.persistence import abridging
from hasched.persistence.history import HistoryFilter, Unfinished, whole
from hasched_storage import snapshot
from tests.state.harness import spec, submission
from tests.state.stored import Stored


@pytest.fixture
def m(tmp_path, monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
    with closing(Stored(tmp_path / "s.db", check=False)) as m:
        yield m


def test_the_history_keeps_the_start_of_a_long_command_and_a_usual_one_whole(m):
    words = tuple(f"file-{number}" for number in range(50_000))
    long, usual = m.submit(command=words, exclude_hosts=words[:5000]), m.submit(command=words[:2000])
    m.control("cancel", long, usual)
    m.settle(), m.save()
    kept = m.history.job(long).spec
    assert kept.command[:-1] == words[: len(kept.command) - 1] and kept.command[-1].endswith("...")
    assert sum(map(len, kept.command)) < abridging.COMMAND_BYTES and len(kept.exclude_hosts) == abridging.LIST_ITEMS
    assert m.history.job(usual).spec.command == words[:2000]


@pytest.mark.parametrize("descending", [False, True])
def test_a_page_of_large_jobs_is_cut_short_and_the_next_goes_on(m, monkeypatch, descending):
    monkeypatch.setattr(snapshot, "MAX_SCAN_BYTES", 50_000)
    m.ok(submission(*[spec(command=("x" * 10_000,))] * 20), "ann")
    m.control("cancel", user="ann")
    m.settle(), m.save()
    pages, after = [], None
    while True:
        try:
            pages.append(m.history.page(HistoryFilter(), after, 100, descending))
            break
        except Unfinished as part:
            pages.append(part.jobs)
            after = part.reach
    assert max(map(len, pages)) <= 5
    assert [job.id for page in pages for job in page] == sorted(range(1, 21), reverse=descending)


async def test_a_scattered_array_in_the_history_can_be_read_and_followed(m):
    array = m.submit(array="1-200")
    m.control("cancel", *range(2, 202, 2))
    for id_ in range(3, 202, 2):
        m.run(id_)
    m.settle(), m.save()
    assert [job.state for _, job in sorted(m.history.jobs([2, 3, 200], whole).items())] == [
        "cancelled",
        "done",
        "cancelled",
    ]
    command = await m.history.stamp(m.state, submission(spec(array="1-200", after=(Dependency(array, each=True),))))
    assert isinstance(command.archived_done[array], Bitmap)
    follower = m.ok(command, "ann").ids[0]
    assert m.states(follower + 1, follower + 2) == ["cancelled", "pending"]


def test_a_flood_pushes_only_its_own_jobs_out_of_the_history_and_an_array_outlasts_its_elements(m):
    m.configure(cluster={"max_history": 10})
    m.ok(Continue(), elapsed=60)
    bobs, array = [m.run(m.submit("bob")) for _ in range(3)], m.submit(array="1-30")
    for id_ in range(array + 1, array + 31):
        m.run(id_)
    m.settle(), m.save()
    assert [job.id for job in m.history.page(HistoryFilter())] == [*bobs, array, *range(array + 25, array + 31)]
    flood = [(m.run(m.submit()), m.settle(), m.save())[0] for _ in range(9)]
    assert [job.id for job in m.history.page(HistoryFilter())] == bobs + flood[-7:]
    m.snapshots.load()


def test_a_look_up_of_many_large_jobs_has_few_in_memory_at_a_time(m, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_SCAN_BYTES", 100_000)
    m.ok(submission(*[spec(command=("x" * 20_000,))] * 300), "ann")
    m.control("cancel", user="ann")
    m.settle(), m.save(), m.history.job(1)
    tracemalloc.start()
    try:
        states = m.history.jobs(range(1, 400), lambda job: job.state)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert states == dict.fromkeys(range(1, 301), "cancelled")
