"""Events, rounds, tentative decisions, reasons, traces and snapshots."""

import json

import pytest

from hasched.core import Busy, Core
from hasched.core.pickers import Fcfs
from hasched.core.plugins import Plugins
from hasched.core.rounds import round as rounds
from hasched.core.views import Check
from hasched.model.decisions import Dispatch, Pend
from hasched.model.errors import Invalid
from hasched.model.events import Claimed, JobChanged, ResourceValues, SlimJob, WorkerRemoved, WorkerSilence
from tests.core.rig import Rig, gpus


def test_a_push_a_save_or_a_round_during_a_round_is_refused():
    refused = []

    class Meddler(Fcfs):
        def begin_round(self, now):
            super().begin_round(now)
            for action in (lambda: rig.submit(), rig.core.save, lambda: rig.core.run_round(now)):
                with pytest.raises(Busy):
                    action()
                refused.append(action)

    rig = Rig('[scheduler]\npicker = "meddler"', hosts=1, core=Core(plugins=Plugins(pickers={"meddler": Meddler})))
    rig.start()
    assert (len(refused), rig.core.job_ids()) == (3, [1])


def test_a_bad_event_is_reported_and_the_rest_of_its_batch_is_taken():
    rig = Rig(hosts=1)
    bad = [
        JobChanged(0, SlimJob(7, "ann", "normal", 0, state="running")),
        ResourceValues(0, "w1", {"ut": float("nan")}),
        5,
    ]
    problems = rig.core.push([*bad, JobChanged(0, SlimJob(8, "ann", "normal", 0))])
    assert len(problems) == 3
    assert "job 7 is running without an allocation" in problems[0]
    assert [each.job for each in rig.decide()] == [8]


def test_one_pend_covers_alike_jobs_and_comes_only_when_the_reason_changes():
    rig = Rig(hosts=1)
    rig.start(cpus=4)
    for _ in range(50):
        rig.submit()
    assert [(each.job, each.count, each.reason.code) for each in rig.decide()] == [(2, 50, "resources")]
    rig.submit()
    assert rig.decide() == ()
    rig.configure("[queues.normal]\nopen = false")
    assert [(each.count, each.reason.code) for each in rig.decide()] == [(51, "queue_closed")]


def test_jobs_that_differ_only_in_task_count_get_their_own_verdicts():
    rig = Rig(hosts=1)
    rig.pend(tasks=5)
    rig.start(tasks=4)
    assert rig.core.job(1).fingerprint != rig.core.job(2).fingerprint


def test_a_round_is_bounded_and_asks_for_the_next_at_once():
    rig = Rig(hosts=1, cpus=1500, core=Core())
    rig.submit(size=1_000_000)
    assert (len(rig.decide()), rig.last.next_due) == (rounds.MAX_BINDINGS, rig.now)
    rig.decide()
    assert (len(rig.of(Dispatch)), rig.of(Pend)[0].count, rig.last.next_due) == (500, 998_500, None)


def test_any_number_of_jobs_at_a_limit_hides_none_behind_them(monkeypatch):
    monkeypatch.setattr(rounds, "MAX_PARKED", 10)
    rig = Rig('[scheduler]\nbackfill_depth = 2\n[limits.none]\nusers = ["ann"]\njobs = 0', hosts=1)
    for limit in range(1, 36):
        rig.submit(time_limit=limit)
    job = rig.submit(user="bob")
    assert [rig.round() for _ in range(4)] == [[], [], [], [job]]


def test_a_tentative_dispatch_is_charged_until_a_claim_voids_it():
    rig = Rig(hosts=1)
    rig.submit(cpus=2)
    rig.submit(size=5)
    first = rig.decide()[:3]
    assert (rig.core.summary().tentative, rig.core.summary().cpus_used, rig.decide()) == (3, 4, ())
    rig.core = Core.load(rig.core.save())
    rig.confirm(first[1])
    rig.push(Claimed(0, 2, "c1"))
    assert rig.decide()[:2] == (first[0], first[2])


def test_a_change_that_overtakes_a_dispatch_is_what_remains_when_it_is_refused():
    rig = Rig(hosts=1)
    rig.submit()
    rig.decide()
    rig.put(1, priority=3)
    rig.put(1, state="held")
    assert (rig.decide(), rig.core.summary().cpus_used) == ((), 1)
    rig.push(Claimed(0, 2, "c1"))
    assert (rig.decide(), rig.core.summary().cpus_used, rig.why(1).code) == ((), 0, "held")


def test_an_end_that_overtakes_a_dispatch_leaves_nothing_behind():
    rig = Rig(hosts=1)
    rig.submit()
    array = rig.submit(size=2)
    rig.decide()
    rig.end(1, array)
    rig.push(Claimed(0, 2, "c1"))
    assert (rig.decide(), rig.core.job_ids(), rig.core.summary().cpus_used) == ((), [], 0)


def test_a_changed_array_does_not_offer_its_tentative_elements_again():
    rig = Rig(hosts=1, cpus=2)
    rig.submit(size=5)
    rig.decide()
    rig.put(1, elements=((2, 3), (5, 6)))
    rig.host(cpus=8)
    rig.decide()
    assert [each.job for each in rig.of(Dispatch)] == [5, 6]


def test_a_stopping_job_stays_charged_and_a_requeued_one_gets_its_next_attempt():
    rig = Rig(hosts=1)
    rig.put(rig.start(cpus=4), stopping=True)
    rig.pend()
    rig.requeue(1)
    assert (rig.round(), rig.jobs[1].attempt) == ([1], 2)


def test_jobs_that_are_not_ready_say_why_and_block_nobody():
    rig = Rig('[scheduler]\nbackfill = "none"', hosts=1)
    assert rig.pend(cpus=4, state="held").code == "held"
    assert rig.pend(cpus=4, waits_for=(1,)).details == {"job": 1}
    assert rig.pend(cpus=4, begin=rig.now + 90).text == "it may begin in 1m30s"
    array = rig.submit(size=5, throttle=2)
    assert (len(rig.round()), rig.last.next_due) == (2, rig.now + 90)
    assert rig.why(array + 5).details == {"running": 2, "throttle": 2}
    assert rig.core.why(array + 5, rig.now).position == 3
    rig.end(array + 1)
    assert rig.round() == [array + 3]
    rig.end(array + 2, array + 3)
    rig.now += 90
    assert rig.round() == [3]


def test_a_cluster_without_usable_workers_gives_the_true_reason():
    rig = Rig()
    assert rig.pend().text == "no worker has joined the cluster yet"
    for _ in range(3):
        rig.host()
    rig.set_worker("w1", drain="repair")
    rig.set_worker("w2", state="lost")
    rig.push(WorkerSilence(0, "w3", True))
    assert rig.round() == []
    assert rig.why(1).text == "waiting for 1 CPU: of 3 hosts, 3 are out of use (1 drained, 1 lost, 1 silent)"
    rig.push(WorkerRemoved(0, "w2"), WorkerSilence(0, "w3", False))
    assert (rig.round(), rig.hosts(1)) == ([1], ["w3"])


def test_a_job_that_needs_a_drained_host_blocks_nobody():
    rig = Rig(hosts=2)
    rig.set_worker("w1", drain="repair")
    assert "drained" in rig.pend(tasks=8).text
    rig.start()


def test_lack_of_room_counts_the_hosts_by_check_and_tells_fragmentation_apart():
    rig = Rig(hosts=3, mem_mb=1000)
    rig.start(cpus=3, only_hosts=("w1",))
    rig.start(cpus=3, only_hosts=("w2",))
    rig.start(mem_mb=1000, only_hosts=("w3",))
    reason = rig.pend(cpus=2, mem_mb=100)
    assert (reason.code, reason.details) == ("fragmented", {"hosts": 3, "turned_away.cpus": 2, "turned_away.mem": 1})
    assert rig.pend(tasks=6).code == "resources"


def test_a_trace_has_the_checks_the_candidates_and_the_key_that_chose():
    rig = Rig('[limits.each]\nper = ["user"]\ncpus = 9\n[resources.lic]\nscope = "shared"\ntotal = 2', hosts=3)
    rig.start(cpus=4)
    assert rig.last.traces[0].chosen_by == "name"
    rig.start(only_hosts=("w3",))
    assert rig.last.traces[0].chosen_by == "only candidate"
    rig.start("rusage[lic=1]", cpus=2)
    (trace,) = rig.last.traces
    assert trace.checks == (
        Check("limit", "limit each for user ann", "cpus", 2, 5, 9),
        Check("shared", "cluster", "lic", 1, 0, 2),
        Check("host", "w3", "cpus", 2, 1, 4),
        Check("host", "w3", "mem", 8192, 4096, 16384),
    )
    assert ([each.host for each in trace.candidates], trace.chosen_by) == (["w3", "w2"], "balance")
    assert trace.turned_away == {"cpus": 1}


def test_a_snapshot_that_is_newer_or_damaged_is_refused():
    data = Rig(hosts=1).core.save()
    with pytest.raises(Invalid, match="format 2"):
        Core.load(json.dumps(json.loads(data) | {"format": 2}).encode())
    with pytest.raises(Invalid, match="damaged"):
        Core.load(data[:-20])


def test_a_trace_turns_away_no_host_that_the_job_got():
    rig = Rig(hosts=3)
    rig.start("1*{hname==w3} + 1*{hname==w1}")
    assert (rig.last.traces[0].turned_away, rig.last.traces[0].eligible) == ({"select[hname==w3]": 1}, 2)


def test_a_trace_scores_each_host_for_the_tasks_that_it_could_take():
    rig = Rig('[scheduler]\nhost_policy = "numa,binpack"')
    rig.host(gpus=gpus(4))
    rig.host(cpus=1, gpus=gpus(1))
    rig.start(tasks=2, max_tasks=9, gpus=1)
    assert rig.last.problems == ()
    assert [each.scores["binpack"] for each in rig.last.traces[0].candidates] == [0, 0]
