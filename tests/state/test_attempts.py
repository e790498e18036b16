"""From dispatch to the end of an attempt."""

import pytest

from hasched.model import commands as c
from hasched.model.config import Config
from hasched.model.decisions import Capacity, Dispatch, Preempt, Resume
from hasched.model.jobs import Exit, GpuUse
from hasched.state import dispatch, events_of
from hasched.state.usage import decay
from tests.state.harness import START, Machine, on

RESOURCES = {
    "slots": {"total": 1},
    "matlab": {"scope": "shared", "total": 4.35},
    "load": {"kind": "gauge", "total": 1},
}
WHOLE, HALF = GpuUse(0, 100, 8000, True), GpuUse(0, 50, 1000)
GROUP, CARD_GROUP = {"exclusion_group": "g"}, {"exclusion_group": "g", "exclusion_scope": "gpu"}


@pytest.mark.parametrize(
    ("first", "second", "lacking"),
    [
        (on("w1", cpus=3), on("w1", cpus=1), None),
        (on("w1", cpus=3), on("w1", cpus=2), "CPUs"),
        (on("w1", cpus=3), on("w2", "w1", cpus=2), "CPUs"),
        (on("w1"), on("w1", cpus=-1), "CPUs"),
        (on("w1", mem_mb=5000), on("w1", mem_mb=3001), "memory"),
        (on("w1", cores=(0, 1)), on("w1", cores=(1, 2)), "cores"),
        (on("w1", gpus=(HALF,)), on("w1", gpus=(HALF,)), None),
        (on("w1", gpus=(HALF,)), on("w1", gpus=(GpuUse(0, 51, 0),)), "GPUs"),
        (on("w1", gpus=(HALF,)), on("w1", gpus=(GpuUse(0, 1, 7001),)), "GPUs"),
        (on("w1", gpus=(HALF,)), on("w1", gpus=(GpuUse(0, 1, 1, True),)), "GPUs"),
        (on("w1", gpus=(GpuUse(0, 1, 1, True),)), on("w1", gpus=(HALF,)), "GPUs"),
        (on("w1"), on("w1", gpus=(WHOLE, WHOLE)), "GPUs"),
        (on("w1"), on("w1", gpus=(GpuUse(2, 1, 1),)), "GPUs"),
        (on("w1", amounts={"slots": 1}), on("w1", amounts={"slots": 0.5}), "slots"),
        (on("w1", amounts={"io": 6}), on("w1", amounts={"io": 5}), "io"),
        (on("w1", amounts={"load": 9}), on("w1", amounts={"load": 9}), None),
        (on("w1", shared={"matlab": 4}), on("w2", shared={"matlab": 0.35}), None),
        (on("w1", shared={"matlab": 4}), on("w2", shared={"matlab": 0.36}), "matlab"),
        (on("w1"), on("w2", "w2"), "one share"),
        (on("w1"), on("w9"), "w9 takes no work"),
    ],
)
def test_a_dispatch_is_checked_against_capacity(first, second, lacking):
    m = Machine(resources=RESOURCES)
    m.ok(m.batch(Capacity("w1", {"io": 10})))
    m.start(m.submit(), first)
    result = m.call(m.batch(m.dispatch(m.submit(), second)))
    assert m[2].state == ("pending" if lacking else "running")
    assert not lacking or lacking in result.message


@pytest.mark.parametrize(
    ("first", "second", "gpu", "starts"),
    [
        (GROUP, GROUP, 1, False),
        (GROUP, CARD_GROUP, 1, False),
        (CARD_GROUP, GROUP, 1, False),
        (CARD_GROUP, CARD_GROUP, 0, False),
        (CARD_GROUP, CARD_GROUP, 1, True),
        (GROUP, {"exclusion_group": "h"}, 0, True),
    ],
)
def test_exclusion_groups(m, first, second, gpu, starts):
    m.start(m.submit(**first), on("w1", gpus=(HALF,)))
    m.call(m.batch(m.dispatch(m.submit(**second), on("w1", gpus=(GpuUse(gpu, 10, 0),)))))
    assert (m[2].state == "running") == starts


@pytest.mark.parametrize(
    "meanwhile",
    [
        c.Drain(("w1",), "fan"),
        c.Lose("w1"),
        c.Claim("successor"),
        c.ApplyConfig(Config(), "# the same, with a comment"),
    ],
)
def test_a_decision_made_before_a_change_starts_nothing(m, meanwhile):
    batch = m.batch(m.dispatch(m.submit()))
    m.ok(meanwhile)
    assert m.refused(batch).startswith("stale")
    assert not m[1].attempts
    assert m.state.claim.number == 2


@pytest.mark.parametrize(
    "meanwhile",
    [
        [c.Control("hold", c.Selector((1,)))],
        [c.Control("cancel", c.Selector((1,)))],
        [c.Control("cancel", c.Selector((1,))), c.Control("requeue", c.Selector((1,)))],
        [c.Update(1, {"cpus": 2})],
    ],
)
@pytest.mark.parametrize("array", ["", "1-2"])
def test_a_change_of_one_job_voids_no_decision_about_another(m, meanwhile, array):
    changed, other = m.submit(array=array) + bool(array), m.submit(user="bob")
    batch = m.batch(m.dispatch(changed), m.dispatch(other))
    for command in meanwhile[:1] if array else meanwhile:
        m.ok(command)
    assert list(m.ok(batch).skipped) == [changed]
    assert (m[changed].attempts, m[other].state, m.state.claim.number) == ((), "running", 1)


def test_one_refusal_keeps_what_came_before_and_voids_what_comes_after(m):
    one, two, three = m.submit(), m.submit(), m.submit()
    first = m.batch(m.dispatch(one), Dispatch(two, 7, on("w1")), m.dispatch(three))
    m.refused(first)
    claimed = events_of(m.state, m.changes)[-1]
    assert (claimed.claim, claimed.owner, claimed.refusal) == (2, "scheduler", "job 2: attempt 7 is not its next")
    m.refused(c.Decide(first.claim, 1, first.config_version, (m.dispatch(three),)))
    assert (m.states(one, two, three), m.state.claim.number) == (["running", "pending", "pending"], 2)


def test_a_repeated_batch_is_ignored_and_a_gap_voids_the_claim(m):
    m.ok(batch := m.batch())
    m.refused(batch)
    assert m.state.claim.number == 1
    m.refused(c.Decide(1, 5, 1, ()))
    assert m.state.claim.number == 2


def test_a_dispatch_that_raises_fails_only_its_job(m, monkeypatch):
    monkeypatch.setattr(dispatch, "_why_not_fit", lambda state, job, allocation: None if job.id == 1 else 1 / 0)
    m.refused(m.batch(m.dispatch(m.submit()), m.dispatch(m.submit())), faults=True)
    assert m.states(1, 2) == ["running", "failed"]


@pytest.mark.parametrize(
    ("fields", "outcome", "code", "state"),
    [
        ({}, "exited", 0, "done"),
        ({}, "exited", 3, "failed"),
        ({}, "exited", None, "failed"),
        ({}, "memory", 137, "failed"),
        ({}, "launch_failed", 127, "failed"),
        ({"retries": 1}, "timeout", 0, "timeout"),
        ({"retries": 1}, "exited", 3, "pending"),
        ({"retries": 1}, "lost", None, "lost"),
        ({}, "stopped", 143, "lost"),
        ({"on_lost": "requeue"}, "lost", None, "pending"),
        ({"on_lost": "fence"}, "fenced", 137, "pending"),
        ({}, "host_failed", None, "pending"),
    ],
)
def test_how_an_exit_settles_a_job(m, fields, outcome, code, state):
    m.exit(m.start(m.submit(**fields)), code, outcome=outcome)
    assert (m[1].state, m[1].exit_code) == (state, None if state == "pending" else code)
    assert bool(m[1].reason) == (state not in ("done", "pending"))
    assert m.state.used["w1"].cpus == 0


def test_retries_are_spent_by_failures_only_and_capped_by_the_cluster():
    m = Machine(cluster={"max_attempts": 3})
    job = m.submit(retries=1, on_lost="requeue")
    m.exit(m.start(job), None, outcome="lost")
    assert [m[m.run(job, 1)].state for _ in range(2)] == ["pending", "failed"]
    job = m.submit(retries=9)
    assert [m[m.run(job, 1)].state for _ in range(3)] == ["pending", "pending", "failed"]
    assert "max_attempts" in m[job].reason


def test_an_unhealthy_host_is_drained_rather_than_eating_the_queue(m):
    m.exit(m.start(m.submit()), None, outcome="host_failed", reason="the prolog failed")
    assert m.state.workers["w1"].drain == "job 1 could not start: the prolog failed"
    assert "takes no work" in m.refused(m.batch(m.dispatch(1)))


def test_a_host_that_pauses_by_itself_is_not_drained(m):
    m.exit(m.start(m.submit()), None, outcome="host_failed", passing=True)
    assert (m[1].state, m.state.workers["w1"].drain) == ("pending", "")


def fail_prolog(m, job, host):
    m.start(job, on(host))
    m.exit(job, None, host, "host_failed", reason="no scratch", passing=True, fault="prolog")
    return m[job].state


def test_a_job_whose_prolog_fails_on_two_hosts_is_held_and_drains_neither(m):
    job = m.submit()
    assert [fail_prolog(m, job, host) for host in ("w1", "w1", "w2")] == ["pending", "pending", "held"]
    assert "prolog failed on 2 hosts" in m[job].reason and "no scratch" in m[job].reason
    assert not any(worker.drain for worker in m.state.workers.values())
    m.control("release", job)
    assert m[m.run(job)].state == "done"


def test_a_job_whose_prolog_keeps_failing_on_one_host_is_held_in_the_end(m):
    job = m.submit()
    assert [fail_prolog(m, job, "w1") for _ in range(10)] == ["pending"] * 9 + ["held"]
    for name in ("w2", "w3"):
        m.ok(c.RemoveWorker(name))
    job = m.submit()
    assert [fail_prolog(m, job, "w1") for _ in range(3)] == ["pending", "pending", "held"]


def test_a_job_that_hosts_never_start_is_held_at_max_attempts():
    for level, states in ((1, ["pending", "failed"]), (2, ["pending", "held"])):
        m = Machine(level=level, cluster={"max_attempts": 2})
        job, seen = m.submit(), []
        for _ in states:
            m.exit(m.start(job), None, outcome="host_failed", passing=True)
            seen.append(m[job].state)
        assert seen == states and "max_attempts" in m[job].reason
    m.control("release", job)
    m.exit(m.start(job), None, outcome="host_failed", passing=True)
    assert m[job].state == "failed"


def test_a_stale_repeated_or_foreign_report_attaches_to_nothing(m):
    m.start(m.run(m.submit(retries=1), 1))
    exits = {"j-w1": Exit(1, 1, "w1", "exited", 0), "other": Exit(1, 2, "w1", "exited", 0)}
    for journal, exit_ in [*exits.items(), ("j-w2", Exit(1, 2, "w2", "exited", 0)), ("j-w1", Exit(9, 1, "w1", "lost"))]:
        assert m.ok(c.Report(journal, (exit_,))).count == 0
    assert m[1].state == "running"
    assert (m.exit(1, 5).count, m.exit(1, 0).count, m[1].exit_code) == (1, 0, 5)


class TestSeveralHosts:
    @pytest.mark.parametrize("launch", ["once", "mpi"])
    def test_the_first_host_settles_it_and_the_rest_stay_charged_until_they_report(self, m, launch):
        m.start(m.submit(launch=launch), on("w1", "w2"))
        m.exit(1, 0)
        assert (m[1].state, m[1].live_attempt.stop.then, m.state.used["w1"].cpus) == ("running", "finish", 1)
        assert (m.state.on_worker["w1"], m.state.on_worker["w2"]) == (set(), {1})
        m.exit(1, 143, "w2", "stopped")
        assert (m[1].state, m[1].exit_code, m.state.used) == ("done", 0, {})

    def test_each_needs_every_host_and_takes_the_first_failure(self, m):
        m.start(m.submit(launch="each"), on("w1", "w2", "w3"))
        m.exit(1, 0)
        assert m[1].live_attempt.stop is None
        m.exit(1, 7, "w3")
        assert m[1].live_attempt.stop.then == "finish"
        m.exit(1, 143, "w2", "stopped")
        assert (m[1].state, m[1].exit_code, m[1].reason) == ("failed", 7, "exit code 7 on w3")

    def test_a_lost_host_stops_the_rest(self, m):
        m.start(m.submit(), on("w1", "w2"))
        m.ok(c.Lose("w2"))
        assert (m[1].state, m[1].live_attempt.stop.then) == ("running", "lost")
        m.exit(1, 143, outcome="stopped", ran_for=1.0)
        assert (m[1].state, m[1].exit_code) == ("lost", None)

    def test_a_host_lost_after_the_outcome_does_not_change_it(self, m):
        m.exit(m.start(m.submit(on_lost="requeue"), on("w1", "w2")))
        m.ok(c.Lose("w2"))
        assert m[1].state == "done"

    @pytest.mark.parametrize(
        ("other", "code", "state"),
        [
            ("timeout", 0, "done"),
            ("timeout", 3, "failed"),
            ("fenced", 0, "done"),
            ("lost", 0, "done"),
            ("host_failed", 0, "done"),
            ("lost", 3, "pending"),
        ],
    )
    def test_a_command_that_ended_by_itself_keeps_its_code_whoever_reports_first(self, m, other, code, state):
        m.start(m.submit(on_lost="fence"), on("w1", "w2"))
        m.exit(1, None, "w2", other)
        m.exit(1, code, ran_for=5.0)
        assert (m[1].state, m[1].exit_code) == (state, None if state == "pending" else code)

    @pytest.mark.parametrize(
        ("fields", "unhealthy", "ran_for", "state"),
        [
            ({}, "w2", 0.5, "lost"),
            ({}, "w2", None, "pending"),
            ({}, "w1", 0.5, "pending"),
            ({"launch": "each"}, "w1", 0.5, "lost"),
            ({"on_lost": "requeue"}, "w2", 0.5, "pending"),
            ({"retries": 1}, "w2", 0.5, "pending"),
        ],
    )
    def test_an_unhealthy_host_does_not_rerun_a_command_that_started_on_another(
        self, m, fields, unhealthy, ran_for, state
    ):
        m.start(m.submit(**fields), on("w1", "w2"))
        m.exit(1, None, unhealthy, "host_failed")
        m.exit(1, None, "w1" if unhealthy == "w2" else "w2", "stopped", ran_for=ran_for)
        assert m[1].state == state

    @pytest.mark.parametrize(("ran_for", "state"), [(None, "pending"), (1.0, "lost")])
    def test_the_loss_of_another_host_requeues_a_command_that_had_not_started(self, m, ran_for, state):
        m.start(m.submit(), on("w1", "w2"))
        m.exit(1, None, "w2", "lost")
        m.exit(1, None, "w1", "stopped", ran_for=ran_for)
        assert m[1].state == state


class TestLostWorkers:
    @pytest.fixture(autouse=True)
    def one_job_of_each_policy(self, m):
        for policy in ("fail", "requeue", "fence"):
            m.start(m.submit(on_lost=policy))

    def test_silence_spares_a_lease_until_it_expires(self, m):
        m.ok(c.Lose("w1"))
        assert m.states(1, 2, 3) == ["lost", "pending", "running"]
        assert [m.ok(c.Expire("w1", ((3, number),))).count for number in (2, 1, 1)] == [0, 1, 0]
        assert m[3].state == "pending"

    def test_a_worker_that_returns_in_time_keeps_its_leased_attempt(self, m):
        m.ok(c.Lose("w1"))
        m.register("w1")
        m.exit(3)
        assert (m[3].state, len(m[3].attempts), m.state.workers["w1"].state) == ("done", 1, "up")

    def test_reconnecting_loses_nothing(self, m):
        m.register("w1")
        assert (m.states(1, 2, 3), m.changes.workers) == (["running"] * 3, {})

    def test_a_reboot_loses_all_but_the_journalled_exits(self, m):
        m.exit(1)
        m.register("w1", boot="next")
        assert m.states(1, 2, 3) == ["done", "pending", "pending"]

    @pytest.mark.parametrize("boot", ["boot", "perhaps another machine"])
    def test_under_a_new_journal_a_leased_attempt_may_still_run(self, m, boot):
        m.register("w1", journal="new", boot=boot)
        m.ok(c.Report("new", (Exit(3, 1, "w1", "exited", 0),)))
        assert m.states(1, 2, 3) == ["lost", "pending", "running"]
        m.ok(c.Expire("w1", ((3, 1),)))
        assert m[3].state == "pending"

    def test_a_worker_in_use_cannot_be_removed(self, m):
        assert m.refused(c.RemoveWorker("w1")).startswith("conflict")
        m.ok(c.RemoveWorker("w2"))
        assert list(m.state.workers) == ["w1", "w3"]


class TestPreemption:
    @pytest.mark.parametrize(("outcome", "state"), [("stopped", "pending"), ("exited", "done")])
    def test_by_requeue(self, m, outcome, state):
        m.ok(m.batch(m.dispatch(m.submit()), Preempt(1, 1, 9, "requeue", "USR1", 30)))
        stop = m[1].live_attempt.stop
        assert (stop.signal, stop.grace, m.state.used["w1"].cpus) == ("USR1", 30, 1)
        m.exit(1, 0, outcome=outcome)
        assert m[1].state == state

    def test_a_cancel_beats_it(self, m):
        m.ok(m.batch(m.dispatch(m.submit()), Preempt(1, 1, 9, "requeue")))
        m.control("cancel", 1)
        m.exit(1, 143, outcome="stopped")
        assert m[1].state == "cancelled"

    @pytest.mark.parametrize("action", ["suspend", "cancel"])
    def test_a_warning_of_suspension_frees_nothing_and_gives_way_to_a_person(self, m, action):
        m.ok(m.batch(m.dispatch(m.submit()), Preempt(1, 1, 9, "warn", "USR1", 30)))
        assert [signal.name for signal in m[1].live_attempt.signals] == ["USR1"]
        assert (m[1].state, m.state.used["w1"].cpus) == ("running", 1)
        assert events_of(m.state, m.changes)[0].job.warned.until == m.state.time + 30
        m.control(action, 1)
        assert events_of(m.state, m.changes)[0].job.warned is None

    def test_suspension_frees_only_cpus_and_is_not_charged_for_them(self, m):
        m.start(m.submit(), on("w1", cpus=4, mem_mb=100, gpus=(WHOLE,)))
        m.ok(m.batch(Preempt(1, 1, 2, "suspend")), elapsed=10)
        assert (m.state.used["w1"].cpus, m.state.used["w1"].mem_mb) == (0, 100)
        m.start(m.submit())
        assert "CPUs" in m.refused(m.batch(Resume(1, 1)))
        m.exit(2, ran_for=0)
        m.ok(m.batch(Resume(1, 1)), elapsed=96)
        assert events_of(m.state, m.changes)[0].job.started == m[1].attempts[0].started + 100
        m.exit(1, ran_for=115)
        (usage,) = m.state.fair_usage.values()
        assert usage.value == 4 * 15 + 8 * 115


class TestClocks:
    def test_a_late_report_does_not_stretch_the_job(self, m):
        m.start(m.submit())
        m.time += 3600
        m.exit(1, ran_for=2.5)
        assert m[1].ended - m[1].attempts[0].started == 2.5

    def test_a_story_never_runs_backwards_under_a_leader_that_is_behind(self, m):
        m.submit(on_lost="requeue")
        m.time -= 3600
        m.start(1)
        m.ok(c.Lose("w1"))
        m.control("cancel", 1)
        assert m[1].submitted == m[1].attempts[0].started == m[1].ended > START

    @pytest.mark.parametrize("age", [0, 1, 0.3, 86_400, 604_800, 1e7, 1e300])
    def test_decay_is_a_power_of_two(self, age):
        assert decay(age, 604_800) == pytest.approx(2 ** (-age / 604_800), rel=1e-14)

    def test_fair_share_usage_halves(self):
        m = Machine(scheduler={"half_life": 1000})
        m.exit(m.start(m.submit()), ran_for=80)
        m.time += 997
        m.exit(m.start(m.submit()), ran_for=2)
        assert [usage.value for usage in m.state.fair_usage.values()] == [42]
