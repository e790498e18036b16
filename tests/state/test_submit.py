import pytest

from hasched.model import commands as c
from hasched.model.cluster import Reservation
from hasched.model.jobs import Dependency
from hasched.state import keys
from tests.state.harness import START, Machine, spec, submission

QUEUES = {
    "short": {"default": True, "max_time": 600, "default_mem": 500, "max_tasks": 4, "cpus_per_gpu": 3},
    "long": {"default_time": 7200, "min_tasks": 2},
    "staff": {"users": ["admins"]},
}
CONFIG = {
    "queues": QUEUES,
    "groups": {"users": {"admins": ["root"]}},
    "users": {"ann": {"project": "stars"}},
    "projects": {"secret": {"users": ["bob"]}},
    "qos": {"patient": {"queue": "long", "priority": -5}},
}


@pytest.mark.parametrize(
    ("asked", "stored"),
    [
        ({}, {"queue": "short", "name": "true", "project": "stars", "time_limit": 600, "mem_mb": 500, "cpus": None}),
        ({"command": ("/bin/ls", "-l")}, {"name": "ls"}),
        ({"queue": "short,long", "time_limit": 601, "tasks": 2}, {"queue": "long", "time_limit": 601, "mem_mb": None}),
        ({"qos": "patient", "tasks": 2, "priority": 1}, {"queue": "long", "priority": -4, "time_limit": 7200}),
        ({"gpus": 2}, {"cpus": 6}),
        ({"gpus": 2, "cpus": 1}, {"cpus": 1}),
        ({"gpus_per_host": 2, "tasks_per_host": 2}, {"cpus": 3}),
        ({"mem_per_host_mb": 0}, {"mem_mb": None}),
        ({"requests": ("rusage[matlab=1:mem=4GB]",)}, {"mem_mb": None}),
        ({"requests": ("rusage[gpumem=4]",)}, {"mem_mb": 500}),
    ],
)
def test_admission_fills_in_the_defaults(asked, stored):
    m = Machine(**CONFIG)
    job = m[m.submit(**asked)]
    assert {name: getattr(job.spec, name) for name in stored} == stored


@pytest.mark.parametrize(
    ("asked", "changes", "stored"),
    [
        ({}, {"requests": ["rusage[mem=200]"]}, {"mem_mb": None}),
        ({}, {"requests": ["ssd"]}, {"mem_mb": 500}),
        ({"mem_mb": 600}, {"requests": ["rusage[mem=200]"]}, {"mem_mb": 600}),
        ({}, {"requests": ["rusage[mem=200]"], "mem_mb": 500}, {"mem_mb": 500}),
        ({"gpus": 1}, {"gpus": 2}, {"cpus": 6}),
        ({"gpus": 1, "cpus": 1}, {"gpus": 2}, {"cpus": 1}),
        ({"gpus": 1}, {"gpus": 2, "cpus": 3}, {"cpus": 3}),
    ],
)
def test_a_default_gives_way_to_an_update(asked, changes, stored):
    m = Machine(**CONFIG)
    m.ok(c.Update(m.submit(**asked), changes))
    assert {name: getattr(m[1].spec, name) for name in stored} == stored


@pytest.mark.parametrize(
    ("asked", "refusal"),
    [
        ({"queue": "shrot"}, "invalid: job 2 of 2: there is no queue 'shrot'; did you mean 'short'?"),
        ({"queue": "staff"}, "forbidden: job 2 of 2: ann may not use queue 'staff'"),
        ({"project": "secret"}, "may not use project 'secret'"),
        ({"qos": "rush"}, "there is no qos 'rush'"),
        ({"time_limit": 601}, "that queue 'short' allows"),
        ({"hosts": 3, "tasks_per_host": 2}, "at most 4 tasks, not 6"),
        ({"tasks": 2, "max_tasks": 5}, "at most 4 tasks, not 5"),
        ({"queue": "long"}, "at least 2 tasks"),
        ({"tasks": 3, "max_tasks": 2}, "is above the most"),
        ({"array": "5-1"}, "runs backwards"),
        ({"command": ("a\0b",)}, "NUL"),
        ({"reservation": "none"}, "there is no reservation"),
        ({"gpus": 2**39}, "the job is not valid"),
    ],
)
def test_one_bad_job_refuses_its_whole_batch(asked, refusal):
    m = Machine(**CONFIG)
    assert refusal in m.refused(submission(spec(), spec(**asked)), "ann")
    assert (m.state.jobs, m.state.next_id, m.changes.jobs) == ({}, 1, {})


def test_a_batch_is_stored_as_its_jobs_would_be_one_by_one():
    commands = [("ls", "a"), ("ls", "b"), ("ls", "b"), ("ls",), ("cat", "b")]
    specs = [spec(command=command, **more) for more in ({}, {"gpus": 1}) for command in commands]
    together, singly = Machine(**CONFIG), Machine(**CONFIG)
    ids = together.ok(submission(*specs), "ann").ids
    assert [together[id_].spec for id_ in ids] == [singly[singly.ok(submission(s), "ann").ids[0]].spec for s in specs]
    assert "job 2 of 2: the command holds a NUL" in together.refused(submission(specs[0], spec(command=("ls", "\0"))))


def test_alike_jobs_in_one_entry_are_each_judged_for_their_own_user():
    m, staff = Machine(**CONFIG), submission(spec(queue="staff"))
    allowed, refused = m.apply(c.Call(staff, "root"), c.Call(staff, "ann"))
    assert (allowed.ids, refused.code) == ((1,), "forbidden")


def test_max_pending_counts_an_array_once():
    m = Machine(cluster={"max_pending": 3})
    m.submit(array="1-1000")
    last = m.submit()
    assert m.refused(submission(spec()), "ann").startswith("too_many")
    m.start(last)
    assert m.submit() == 1003


def test_a_reservation_admits_only_its_users(m):
    m.ok(c.CreateReservation(Reservation("demo", START, START + 999, ("w1",), ("ann",))))
    m.submit(reservation="demo")
    assert m.refused(submission(spec(reservation="demo")), "bob").startswith("forbidden")


def test_blobs_are_stored_once_and_go_with_their_last_job(m, monkeypatch):
    monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
    job = c.Submission(spec(), env="e", script="s")
    assert m.refused(c.Submit((job,)), "ann").startswith("stale")
    m.ok(c.Submit((job,), blobs={"e": "{}", "s": "ls", "unused": "x"}), "ann")
    m.ok(c.Submit((c.Submission(spec(), env="e"),)), "ann")
    m.run(1)
    assert (list(m.state.blobs), m.unsaved.texts) == (["e"], {"e": "{}", "s": "ls"})
    m.run(2)
    assert (m.state.blobs, m.state.jobs, m.state.counts["done"]) == ({}, {}, 2)


def test_alike_jobs_share_their_values(m):
    first, second, third = (m[m.submit(cwd="/home/ann", command=("work", word))] for word in ("aa", "aa", "bb"))
    assert first.spec is second.spec
    assert first.spec.cwd is third.spec.cwd
    assert first.user is third.user


class TestRequestKeys:
    KEY = c.RequestKey("k", "digest")

    def test_a_retry_takes_effect_once_for_each_user(self, m):
        jobs = submission(spec(), spec(array="1-5"), spec())
        first = m.ok(jobs, "ann", key=self.KEY)
        assert m.ok(jobs, "ann", key=self.KEY) == m.state.known_result("ann", self.KEY) == first
        assert (first.ids, m.ok(jobs, "bob", key=self.KEY).ids) == ((1, 2, 8), (9, 10, 16))

    def test_a_retry_in_the_same_entry(self, m):
        call = c.Call(submission(spec(), spec()), "ann", key=self.KEY)
        assert [result.ids for result in m.apply(call, call)] == [(1, 2), (1, 2)]

    def test_another_request_under_the_key_conflicts(self, m):
        m.ok(submission(spec()), "ann", key=self.KEY)
        assert m.refused(submission(spec()), "ann", key=c.RequestKey("k", "other")).startswith("conflict")

    def test_a_refusal_does_not_spend_the_key(self, m):
        m.refused(submission(spec(queue="none")), "ann", key=self.KEY)
        assert m.state.known_result("ann", self.KEY) is None

    @pytest.mark.parametrize(("lasting", "lifetime"), [(False, 600), (True, 86_400)])
    def test_age_is_summed_elapsed_time_not_the_wall_clock(self, m, lasting, lifetime):
        key = c.RequestKey("k", "digest", lasting)
        m.ok(submission(spec()), "ann", key=key)
        m.time += 10**7
        assert m.ok(submission(spec()), "ann", key=key, elapsed=lifetime).ids == (1,)
        assert m.ok(submission(spec()), "ann", key=key, elapsed=keys.PAGE_SECONDS).ids == (2,)

    def test_at_the_cap_calls_are_refused_rather_than_young_keys_dropped(self, m, monkeypatch):
        monkeypatch.setattr(keys, "MAX_BYTES", 600)
        monkeypatch.setattr(keys, "MAX_LASTING_BYTES", 300)
        one, two, three = (c.RequestKey(name, "digest", True) for name in "abc")
        m.ok(submission(spec()), "ann", key=one)
        m.ok(submission(spec()), "ann", key=two, elapsed=10)
        assert m.refused(submission(spec()), "ann", key=three).startswith("too_many")
        assert m.ok(submission(spec()), "ann", key=one).ids == (1,)
        m.ok(submission(spec()), "ann", key=three, elapsed=700)
        assert m.state.known_result("ann", one) is None
        assert m.state.known_result("ann", two).ids == (2,)

    def test_long_answers_cannot_take_the_room_of_other_users_keys(self, m, monkeypatch):
        monkeypatch.setattr(keys, "MAX_BYTES", 200_000)
        cancel = c.Control("cancel", c.Selector(ids=tuple(range(5001, 6001))))
        tries = [c.RequestKey(f"k{number}", "digest") for number in range(50)]
        answers = [m.ok(cancel, "ann", key=key) for key in tries]
        assert {len(answer.skipped) for answer in answers} == {1000}
        assert m.ok(cancel, "ann", key=tries[0]) == answers[0]
        assert m.ok(cancel, "ann", key=tries[-1]) == c.Done(skipped={5001: "there is no such job"})
        jobs = submission(spec(array="1-5"), spec(), spec())
        assert m.ok(jobs, "bob", key=self.KEY).ids == m.ok(jobs, "bob", key=self.KEY).ids == (1, 7, 8)

    def test_an_abridged_answer_keeps_each_reason_for_skipping_a_job(self, m, monkeypatch):
        """The commands choose their exit code by the reasons."""
        monkeypatch.setattr(keys.KeyIndex, "is_crowded", lambda *_: True)
        ended = [m.run(m.submit()) for _ in range(3)]
        monkeypatch.setattr("hasched.state.store.KEEP_ENDED", 0)
        m.submit(), m.settle()
        cancel = c.Control("cancel", c.Selector(ids=(*ended, 98, 99)))
        assert len(m.ok(cancel, "ann", key=self.KEY).skipped) == 5
        again = m.ok(cancel, "ann", key=self.KEY)
        assert again.skipped == {1: "it has ended and moved to the history", 98: "there is no such job"}


def test_a_batch_too_costly_for_one_entry_is_refused(m):
    m.submit()
    assert "split it" in m.refused(submission(*[spec(after=(Dependency(1),) * 1000)] * 26), "ann")
