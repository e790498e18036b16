import pytest

from hasched.model import commands as c
from hasched.model.jobs import Dependency, Exit
from hasched.state import followers, validate_state
from tests.state.harness import Machine, on, spec, submission


def verdict(job):
    if job.state == "cancelled":
        assert "can never be met" in job.reason
        return "never"
    return "waits" if job.waits_for else "met"


@pytest.mark.parametrize(
    ("kind", "while_running", "after_success", "after_failure"),
    [
        ("done", "waits", "met", "never"),
        ("failed", "waits", "never", "met"),
        ("ended", "waits", "met", "met"),
        ("started", "met", "met", "met"),
    ],
)
@pytest.mark.parametrize("target", ["job", "array", "element", "each"])
def test_each_kind_on_each_target(target, kind, while_running, after_success, after_failure):
    for code, expected in ((0, after_success), (1, after_failure)):
        m = Machine()
        first = m.submit(array="" if target == "job" else "5")
        runner = first + (target != "job")
        after = (Dependency(runner if target == "element" else first, kind, target == "each"),)

        def waiter(m=m, after=after):
            return m.submit(after=after, array="5") + 1 if target == "each" else m.submit(after=after)

        early = waiter()
        assert verdict(m[early]) == "waits"
        assert "waits for" in m.ok(m.batch(m.dispatch(early))).skipped[early]
        m.start(runner)
        middle = waiter()
        assert {verdict(m[early]), verdict(m[middle])} == {while_running}
        m.exit(runner, code)
        late = waiter()
        assert {verdict(m[early]), verdict(m[middle]), verdict(m[late])} == {expected}


def test_a_retry_is_not_an_end(m):
    m.submit(retries=1)
    m.submit(after=(Dependency(1),))
    m.run(1, 1)
    assert verdict(m[2]) == "waits"
    m.run(1)
    assert verdict(m[2]) == "met"


def test_all_must_be_met(m):
    m.submit(), m.submit(), m.submit(after=(Dependency(1), Dependency(2), Dependency(1)))
    m.run(2)
    assert m[3].waits_for == (Dependency(1),)


def test_jobs_that_have_left_memory_are_judged_by_their_stamp(m, monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
    m.run(m.submit())
    after = spec(after=(Dependency(1),))
    assert m.refused(submission(after), "ann").startswith("stale")
    assert m.refused(submission(spec(after=(Dependency(2),))), "ann").startswith("not_found")
    assert verdict(m[m.ok(submission(after, archived={1: "done"}), "ann").ids[0]]) == "met"
    m.ok(submission(after, archived={1: "timeout"}), "ann")
    assert verdict(m.changes.archived[3]) == "never"


def test_a_long_chain_is_cancelled_in_bounded_steps(monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 10)
    m = Machine(check=False)
    m.ok(submission(spec(), *(spec(after=(Dependency(id_),)) for id_ in range(1, 1500))), "ann")
    m.run(1, 1)
    assert len(m.changes.jobs) <= 1000
    assert m.settle() > 1
    assert m.state.counts["cancelled"] == 1499
    validate_state(m.state)


def test_cancelling_an_array_tells_those_that_wait_for_its_elements(m):
    m.submit(array="1-1000000")
    plain = m.submit(after=(Dependency(777),))
    follower = m.submit(array="1-1000000", after=(Dependency(1, each=True),))
    cleanup = m.submit(array="1-1000000", after=(Dependency(1, "ended", each=True),))
    m.run(2)
    m.control("cancel", 1)
    assert verdict(m[plain]) == "never"
    assert m[follower].array.counts == {"pending": 1, "cancelled": 999_999}
    assert m[cleanup].array.ready == ((cleanup + 1, cleanup + 10**6),)
    assert len(m.state.jobs) == 5


def test_elements_follow_by_index_across_several_arrays(m):
    wide, narrow = m.submit(array="1-6"), m.submit(array="2-6:2")
    both = m.submit(array="4,6", after=(Dependency(wide, each=True), Dependency(narrow, each=True)))
    m.run(m.state.element(wide, 4).id)
    assert m.state.element(both, 4).waits_for == (Dependency(m.state.element(narrow, 4).id),)
    m.run(m.state.element(narrow, 4).id)
    m.run(m.state.element(narrow, 6).id, 1)
    assert [verdict(m.state.element(both, index)) for index in (4, 6)] == ["met", "never"]


def test_before_bitmaps_scattered_ready_elements_get_records_instead_of_ranges(monkeypatch):
    monkeypatch.setattr(followers, "MAX_RANGES", 2)
    m = Machine(level=2)
    m.submit(array="1-10")
    follower = m.submit(array="1-10", after=(Dependency(1, each=True),))
    for id_ in (2, 4, 6, 8):
        m.run(id_)
    assert len(m[follower].array.ready) == 2
    assert [verdict(m[follower + step]) for step in (1, 3, 5, 7, 9)] == ["met"] * 4 + ["waits"]


@pytest.mark.parametrize(
    ("array", "target", "words"),
    [("", 1, "only an array"), ("1-2", 4, "not an array"), ("2-3", 1, "has no element 3")],
)
def test_what_cannot_go_element_by_element(m, array, target, words):
    m.submit(array="1-2"), m.submit()
    assert words in m.refused(submission(spec(array=array, after=(Dependency(target, each=True),))), "ann")


def test_a_singleton_waits_for_every_earlier_namesake(m):
    m.submit(name="x"), m.submit(name="x"), m.submit("bob", name="x"), m.submit(name="y")
    single = m.submit(name="x", singleton=True)
    m.submit(name="x")
    m.run(2, 1)
    assert m[single].waits_for == (Dependency(1, "ended"),)
    m.run(1)
    m.start(single, on("w2"))


def test_a_requeued_job_waits_again_for_what_it_never_got(m):
    m.submit(), m.submit(after=(Dependency(1),))
    m.run(1, 1)
    assert "can never be met" in m.control("requeue", 2).skipped[2]
    assert m.control("requeue", 1, 2).count == 2
    assert verdict(m[2]) == "waits"
    m.ok(c.Update(2, {"after": []}), "ann")
    assert verdict(m[2]) == "met"


def test_an_element_that_gets_a_record_just_as_its_dependency_ends_is_still_told(m):
    m.start(m.submit(array="1-2") + 1)
    element = m.submit(array="1-2", after=(Dependency(1, each=True),)) + 1
    report = c.Report("j-w1", (Exit(2, 1, "w1", "exited", 0),))
    m.apply(c.Call(report), c.Call(c.Control("hold", c.Selector((element,)))))
    assert (m[element].state, verdict(m[element])) == ("held", "met")


def test_an_array_that_outlives_its_failed_dependency_holds_up_no_other_waiter(m, monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
    m.submit(array="1-2")
    array, plain = m.submit(array="1-2", after=(Dependency(2),)), m.submit(after=(Dependency(3, "ended"),))
    m.ok(c.Update(array + 1, {"after": []}))
    m.run(2, 1)
    m.control("cancel", 1)
    assert (verdict(m[array + 1]), verdict(m[array + 2]), verdict(m[plain])) == ("met", "never", "met")
