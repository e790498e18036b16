"""Pickers, backfill, maintenance reservations and preemption."""

import pytest

from hasched.core.rounds import backfill
from hasched.core.rounds import round as rounds
from hasched.model.cluster import FairUsage, Reservation
from hasched.model.decisions import Dispatch, Preempt, Reserve, Resume
from hasched.model.events import Claimed, FairUsageChanged, ReservationChanged, ReservationRemoved, WorkerSilence
from tests.core.rig import Rig, gpus


def scheduler(**settings):
    return "[scheduler]\n" + "".join(f"{name} = {value!r}\n" for name, value in settings.items())


@pytest.mark.parametrize(("picker", "order"), [("fcfs", [4, 1, 2, 3]), ("priority", [4, 3, 1, 2])])
def test_queue_priority_comes_first_and_then_the_picker(picker, order):
    rig = Rig(scheduler(picker=picker) + "[queues.normal]\n[queues.high]\npriority = 1")
    for fields in ({}, {}, {"priority": 5}, {"queue": "high", "priority": -9}):
        rig.submit(**fields)
    rig.round()
    assert [rig.core.why(job, rig.now).position for job in order] == [1, 1, 2, 3]
    rig.host()
    assert rig.round() == order


def test_fairshare_divides_by_project_and_then_by_user():
    rig = Rig(scheduler(picker="fairshare") + "[projects.big]\nshares = 3\n[users.ann]\nshares = 2", hosts=3)
    for project, user in (("small", "cy"), ("big", "bob"), ("big", "ann")):
        rig.submit(size=20, project=project, user=user)
    users = [rig.jobs[job].user for job in rig.round()]
    assert [users.count(user) for user in ("ann", "bob", "cy")] == [6, 3, 3]


def test_fairshare_usage_decays():
    rig = Rig(scheduler(picker="fairshare", half_life="1h"), hosts=1, cpus=1)
    rig.now = 100_000
    old, recent = FairUsage("", "ann", 8000, rig.now - 4 * 3600), FairUsage("", "bob", 1000, rig.now)
    rig.push(FairUsageChanged(0, old), FairUsageChanged(0, recent))
    rig.submit(user="bob")
    rig.start(user="ann")


def blocked(mode):
    """Eight CPUs, five of them taken for 100 s, and job 2 waiting for seven."""
    rig = Rig(scheduler(backfill=mode), hosts=1, cpus=8)
    rig.start(cpus=5, time_limit=100)
    rig.pend(cpus=7, time_limit=100)
    return rig


def test_easy_lets_a_job_pass_only_if_it_ends_in_time_or_takes_what_is_spare():
    rig = blocked("easy")
    reason = rig.pend(cpus=2, time_limit=101)
    assert (reason.code, reason.details) == ("behind_reservation", {"job": 2, "until": 1100})
    assert rig.of(Reserve) == [Reserve(2, 1100, ("w1",))]
    rig.start(time_limit=5000)
    rig.pend(time_limit=5000)
    rig.start(cpus=2, time_limit=100)
    assert rig.core.why(2, rig.now).estimated_start == 1100


@pytest.mark.parametrize(("mode", "started"), [("none", []), ("easy", [3]), ("sjbf", [4])])
def test_which_job_fills_the_gap(mode, started):
    rig = blocked(mode)
    rig.submit(cpus=3, time_limit=90)
    rig.submit(cpus=3, time_limit=30)
    assert rig.round() == started
    assert rig.why(3 if started != [3] else 4).code == ("behind_reservation" if mode == "none" else "resources")


def test_on_hosts_of_the_first_release_only_so_many_jobs_are_tried_behind_a_blocked_one():
    rig = Rig(scheduler(backfill_depth=2), hosts=1, level=1)
    rig.start(cpus=3)
    for limit in (10, 20, 30):
        rig.submit(cpus=4, time_limit=limit)
    assert rig.pend(time_limit=5).code == "not_examined"


def test_without_time_limits_a_small_job_starts_where_it_delays_nobody():
    rig = Rig(scheduler(backfill="easy"), hosts=2)
    rig.start(cpus=3)
    rig.start(cpus=3)
    rig.pend(cpus=4)
    assert rig.hosts(rig.start()) == ["w2"]
    assert rig.pend().code == "behind_reservation"
    assert rig.hosts(rig.start(time_limit=60)) == ["w1"]


@pytest.mark.parametrize("mode", ["none", "easy", "sjbf"])
@pytest.mark.parametrize("time_limit", [None, 50])
@pytest.mark.parametrize("horizon", [2, backfill.HORIZON])
def test_a_wide_job_starts_despite_an_endless_stream_of_small_ones(mode, time_limit, horizon, monkeypatch):
    monkeypatch.setattr(backfill, "HORIZON", horizon)
    rig = Rig(scheduler(backfill=mode), hosts=2)
    running = [rig.start(time_limit=time_limit) for _ in range(8)]
    wide = rig.submit(tasks=8)
    rig.submit(size=1000, time_limit=time_limit)
    for _ in range(20):
        rig.now += 5
        rig.end(running.pop(0))
        running += rig.round()
        if wide in running:
            return
    raise AssertionError("the wide job starved")


@pytest.mark.parametrize(("picker", "pause"), [("fcfs", 100), ("adaptive", 600)])
def test_a_wide_job_does_not_wait_for_ever_on_a_job_that_never_ends(picker, pause):
    rig = Rig(scheduler(picker=picker), hosts=2)
    rig.start()
    rig.now += 1
    running = [rig.start(only_hosts=("w2",)) for _ in range(4)]
    wide = rig.submit(cpus=4)
    rig.submit(size=1000)
    for _ in range(30):
        rig.now += pause
        rig.end(running.pop(0))
        running += rig.round()
        if wide in running:
            return
    raise AssertionError("the wide job starved")


@pytest.mark.parametrize("mode", ["none", "easy"])
def test_a_blocked_job_holds_up_no_host_that_it_could_never_use(mode):
    rig = Rig(scheduler(backfill=mode))
    rig.host("gpu", gpus=gpus(1))
    rig.host("plain")
    rig.start(gpus=1)
    rig.pend(gpus=1, cpus=4)
    assert rig.hosts(rig.start()) == ["plain"]
    # The first job blocked on those other hosts is protected in its turn.
    rig.pend(cpus=4, only_hosts=("plain",))
    assert rig.pend().code == "behind_reservation"


def test_a_job_waiting_for_a_gpu_lets_others_have_the_cpus():
    rig = Rig(hosts=1, cpus=8, gpus=gpus(1))
    rig.start(gpus=1)
    rig.pend(gpus=1)
    rig.start(cpus=7)


def test_a_licence_is_held_for_the_job_that_waits_for_it():
    rig = Rig('[resources.lic]\nscope = "shared"\ntotal = 2', hosts=2)
    rig.start("rusage[lic=1]")
    rig.now += 1
    rig.pend("rusage[lic=2]")
    assert rig.pend("rusage[lic=1]").code == "behind_reservation"
    rig.start()


def reserve(rig, hosts, users=(), start=2000, end=3000):
    rig.push(ReservationChanged(0, Reservation("fix", start, end, hosts, users)))


def test_before_maintenance_only_jobs_that_end_in_time_start():
    rig = Rig(scheduler(backfill="none"), hosts=1)
    reserve(rig, ("w*",))
    for limit in (None, 1001):
        reason = rig.pend(time_limit=limit)
        assert (reason.code, reason.details["reservation"]) == ("reserved_hosts", "fix")
        assert "fix" in reason.text
    rig.end(rig.start(time_limit=1000))
    assert rig.core.why(1, rig.now).estimated_start == 3000
    while not rig.round():
        rig.now = rig.last.next_due
    assert rig.now == 3000


def test_other_hosts_go_on_and_a_deleted_reservation_frees_its_own():
    rig = Rig(hosts=2)
    reserve(rig, ("w1",))
    assert rig.hosts(rig.start(cpus=4)) == ["w2"]
    assert rig.pend().code == "reserved_hosts"
    rig.push(ReservationRemoved(0, "fix"))
    assert rig.round() == [2]


def test_a_reservation_is_for_its_users_jobs_that_name_it():
    rig = Rig(hosts=2)
    reserve(rig, ("w2",), users=("ann",))
    assert "starts in" in rig.pend(reservation="fix").text
    assert "not for bob" in rig.pend(reservation="fix", user="bob").text
    assert "does not exist" in rig.pend(reservation="other").text
    rig.now = rig.last.next_due
    assert rig.round() == [1]
    assert rig.hosts(1) == ["w2"]


def test_the_estimated_start_passes_over_gaps_between_reservations_that_are_too_short():
    rig = Rig(hosts=1)
    reserve(rig, ("w1",))
    rig.push(ReservationChanged(0, Reservation("more", 3100, 4000, ("w1",))))
    rig.pend(time_limit=1500)
    assert rig.core.why(1, rig.now).estimated_start == 4000
    while not rig.round():
        rig.now = rig.last.next_due
    assert rig.now == 4000


@pytest.mark.parametrize(("tasks", "closed_until", "start"), [(4, 2500, 2500), (4, 3000, None), (5, 2001, None)])
def test_a_job_is_promised_no_start_that_its_own_reservation_cannot_give(tasks, closed_until, start):
    rig = Rig(hosts=2)
    reserve(rig, ("w2",), users=("ann",))
    rig.push(ReservationChanged(0, Reservation("other", 2000, closed_until, ("w2",))))
    assert ("cannot hold it" in rig.pend(reservation="fix", tasks=tasks).text) == (start is None)
    assert rig.core.why(1, rig.now).estimated_start == start


def preempting(mode="requeue", extra="", warning='preempt_signal = "USR1"\npreempt_grace = 7', **cluster):
    queues = f"""
        [queues.normal]
        [queues.mid]
        priority = 1
        [queues.high]
        priority = 2
        preempts = ["normal", "mid"]
        preempt_mode = "{mode}"
        {warning}
    """
    return Rig(extra + queues, **({"hosts": 1} | cluster))


@pytest.mark.parametrize(
    ("running", "needed", "victims"),
    [([1, 1, 6], 1, [2]), ([1, 1, 6], 2, [1, 2]), ([1, 1, 6], 3, [3]), ([3, 3, 4], 4, [3]), ([2, 3, 3], 5, [1, 3])],
)
def test_the_least_that_makes_room_is_preempted(running, needed, victims):
    rig = preempting(cpus=sum(running))
    for cpus in running:
        rig.start(cpus=cpus)
    rig.pend(cpus=needed, queue="high")
    assert sorted(each.job for each in rig.of(Preempt)) == victims


def test_the_lowest_queue_goes_first_and_equals_are_safe():
    rig = preempting(cpus=3)
    for queue in ("normal", "mid", "high"):
        rig.start(queue=queue)
    rig.submit(size=3, queue="high")
    rig.round()
    assert [each.job for each in rig.of(Preempt)] == [1, 2]


def test_one_need_preempts_once_and_the_room_goes_to_the_preemptor():
    rig = preempting()
    rig.start(cpus=2)
    rig.start(cpus=2)
    rig.submit(cpus=2, queue="high")
    assert rig.decide()[0] == Preempt(2, 1, 3, "requeue", "USR1", 7)
    for confirmed in (False, True):
        rig.put(2, stopping=confirmed)
        rig.submit()
        assert rig.round() == rig.of(Preempt) == []
        assert rig.why(3).code == "preempting"
    rig.requeue(2)
    assert rig.round() == [3]


def test_room_already_freed_is_kept_while_other_victims_stop():
    rig = preempting()
    rig.start(cpus=2)
    rig.start(cpus=2)
    rig.pend(cpus=4, queue="high")
    rig.requeue(1)
    assert rig.round() == []
    assert rig.why(1).details == {"job": 3}


def test_a_void_preemption_is_decided_again():
    rig = preempting()
    rig.start(cpus=4)
    rig.submit(queue="high")
    first = rig.decide()[0]
    rig.push(Claimed(0, 2, "c1"))
    assert rig.decide() == (first,)


def test_more_victims_than_a_round_may_name_take_several_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "MAX_BINDINGS", 5)
    rig = preempting(hosts=2)
    for _ in range(8):
        rig.start()
    rig.submit(tasks=8, queue="high")
    assert [sum(isinstance(each, Preempt) for each in rig.decide()) for _ in range(3)] == [5, 3, 0]


def test_nothing_is_preempted_in_vain():
    rig = preempting(extra='[limits.few]\nqueues = ["high"]\njobs = 1\n')
    for _ in range(4):
        rig.start()
    rig.submit(cpus=5, queue="high")
    rig.submit(size=2, queue="high")
    rig.submit(queue="high", user="bob")
    rig.round()
    assert len(rig.of(Preempt)) == 1


@pytest.mark.parametrize("mode", ["none", "easy", "sjbf"])
def test_a_suspended_job_keeps_its_memory_and_comes_back_before_new_ones(mode):
    rig = preempting("suspend", scheduler(backfill=mode), warning="", mem_mb=1000)
    rig.start(cpus=4, mem_mb=600)
    rig.pend(queue="high", mem_mb=600)
    assert rig.of(Preempt) == []
    rig.end(2)
    rig.pend(cpus=2, queue="high", mem_mb=300)
    assert rig.round() == [3]
    assert (rig.core.hosts()[0].cpus_used, rig.core.hosts()[0].mem_used_mb) == (2, 900)
    rig.pend(mem_mb=100)
    rig.end(3)
    assert rig.round() == []
    assert rig.of(Resume) == [Resume(1, 1)]


@pytest.mark.parametrize(
    ("warning", "signal", "grace"), [("preempt_grace = 7", "CONT", 7), ('preempt_signal = "USR1"', "USR1", 30)]
)
def test_a_victim_of_suspension_is_warned_and_keeps_its_cpus_for_the_grace_period(warning, signal, grace):
    rig = preempting("suspend", warning=warning)
    rig.start(cpus=2)
    rig.start(cpus=2)
    assert rig.pend(cpus=2, queue="high").code == "preempting"
    assert rig.of(Preempt) == [Preempt(2, 1, 3, "warn", signal, grace)]
    rig.push(Claimed(0, 2, "c2"))
    assert rig.round() == rig.of(Preempt) == []
    assert rig.last.next_due == rig.now + grace
    rig.now += grace
    assert rig.decide() == (Preempt(2, 1, 3, "suspend"),)
    rig.push(Claimed(0, 3, "c3"))
    assert (rig.round(), rig.of(Preempt)) == ([], [Preempt(2, 1, 3, "suspend")])
    assert rig.round() == [3]


def test_a_job_suspended_by_its_user_resumes_only_when_asked_and_its_host_answers():
    rig = Rig(hosts=1)
    rig.put(rig.start(cpus=4), state="suspended", suspension="user")
    rig.end(rig.start(cpus=4))
    assert rig.decide() == ()
    rig.put(1, suspension="resuming")
    rig.push(WorkerSilence(0, "w1", True))
    assert rig.decide() == ()
    rig.push(WorkerSilence(0, "w1", False))
    assert rig.decide() == (Resume(1, 1),)
    assert rig.decide() == ()


def one_by_one(rig):
    """The jobs in the order in which one CPU takes them."""
    rig.host(cpus=1)
    order = []
    while rig.jobs:
        rig.decide()
        (started,) = rig.of(Dispatch)
        order.append(started.job)
        rig.end(started.job)
    return order


@pytest.mark.parametrize("picker", ["priority", "fairshare"])
def test_a_users_preference_orders_only_their_own_jobs(picker):
    rig = Rig(scheduler(picker=picker))
    for user, fields in (
        ("ann", {}),
        ("bob", {}),
        ("ann", {"preference": 10**6}),
        ("cy", {}),
        ("dee", {"priority": 1}),
    ):
        rig.submit(user=user, **fields)
    assert rig.core.why(2, rig.now).position < rig.core.why(3, rig.now).position < rig.core.why(1, rig.now).position
    assert one_by_one(rig) == [5, 2, 3, 1, 4]


@pytest.mark.parametrize(("named", "order"), [("", [2, 1]), ("[projects.new]", [1, 2])])
def test_a_made_up_project_gets_no_fresh_fair_share(named, order):
    rig = Rig(scheduler(picker="fairshare") + named)
    rig.push(FairUsageChanged(rig.now, FairUsage("", "ann", 10**6, rig.now)))
    rig.submit(user="ann", project="new", loose_project=True)
    rig.submit(user="bob")
    assert one_by_one(rig) == order


@pytest.mark.parametrize(
    "limit",
    ['per = ["project"]', 'per = ["project"]\nprojects = ["p*"]', 'projects = ["lab"]\n[users.ann]\nproject = "lab"'],
)
def test_a_made_up_project_escapes_no_limit(limit):
    rig = Rig(f"[limits.few]\njobs = 2\n{limit}", hosts=1)
    for number in range(4):
        rig.submit(project=f"p{number}", loose_project=True)
    rig.decide()
    assert len(rig.of(Dispatch)) == 2
