"""Each rule of the checker, with the nearest run that it must let pass."""

import pytest
from msgspec.structs import replace

from hasched_soak.checks import MOST_PER_RULE, check
from hasched_soak.evidence import Demands, FinalAttempt, LeaderSighting, Plan, ReplicaDigest, Reply, Site
from tests.soak.sample_runs import SampleRun


@pytest.fixture
def run():
    return SampleRun()


def only(rule, when=True):
    return {rule} if when else set()


def test_a_sound_run_passes(run):
    job = run.job(1, 2)
    run.read(job, 1.5)
    run.read(job, 3, "done")
    assert run.broken() == set()


def test_an_acknowledged_submit_must_be_listed(run):
    run.submit()
    assert run.broken() == {"P1 lost_submit"}


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("outcome", ["unknown", "refused"])
def test_an_unknown_submit_may_exist_and_a_refused_one_may_not(run, outcome, listed):
    run.plans[1] = plan = Plan(name="j1", runnable=False)
    run.call("submit", 0, Reply(outcome, 503), plans=(plan,))
    if listed:
        run.listed(1, "held", None, ())
    assert run.broken() == only("P2 refused_applied", listed and outcome == "refused")


def test_a_batch_is_all_or_nothing(run):
    run.plans[1] = Plan(name="a", runnable=False)
    run.call("submit", 0, Reply("unknown"), plans=(run.plans[1], Plan(name="b")))
    run.listed(1, "held", None, ())
    assert run.broken() == {"P2 partial_submit"}


@pytest.mark.parametrize("kept", [4, 5, 6])
def test_the_last_acknowledged_write_is_kept(run, kept):
    job = run.submit(hold=True, runnable=False)
    run.call("write", 1, job=job, value=5)
    run.call("write", 2, Reply("unknown"), job=job, value=6)
    run.listed(job, "held", None, (), priority=kept)
    assert run.broken() == only("P1 lost_update", kept < 5)


@pytest.mark.parametrize("acted", [False, True])
def test_a_cancel_that_took_hold_is_kept(run, acted):
    job = run.job(1, 5)
    run.call("cancel", 2, Reply("acknowledged", 200, (job,) * acted), job=job)
    assert run.broken() == only("P1 lost_cancel", acted)


def test_an_acknowledged_config_is_kept(run):
    run.call("configure", 1, Reply("acknowledged", 200, version=3), value=9)
    run.evidence.config_version = 2
    assert run.broken() == {"P1 lost_config"}


def test_one_key_makes_one_job(run):
    job = run.job(1, 2)
    run.plans[7] = run.plans[job]
    run.ran(7, 3, 4)
    run.listed(7)
    assert run.broken() == {"P2 duplicate_job"}


def test_an_id_is_issued_once(run):
    job = run.job(1, 2)
    run.call("submit", 5, Reply("acknowledged", 200, (job,)), plans=(Plan(name="other"),))
    assert run.broken() == {"P2 id_reused", "P1 lost_submit"}


@pytest.mark.parametrize("host", ["w1", "w2"])
def test_an_attempt_starts_once(run, host):
    run.ran(run.job(1, 2), 3, 4, host=host)
    assert "P3 started_twice" in run.broken()


def test_every_attempt_that_ran_is_on_record(run):
    run.ran(run.job(1, 2), 3, 4, attempt=2)
    assert run.broken() == {"P3 unknown_attempt"}


@pytest.mark.parametrize("released", [None, 2, 5])
def test_a_held_job_waits_for_its_release(run, released):
    job = run.job(3, 4, hold=True)
    if released:
        run.call("release", released, job=job)
    assert run.broken() == only("P3 ran_while_held", released != 2)


@pytest.mark.parametrize("start", [2, 4])
def test_a_job_waits_for_the_first_of_its_alternatives(run, start):
    run.job(start, 7, after=run.job(1, 5), or_after=run.job(1, 3))
    assert run.broken() == only("P3 ran_too_early", start < 3)


@pytest.mark.parametrize("start", [4, 6])
def test_a_job_waits_for_its_dependency(run, start):
    run.job(start, 7, after=run.job(1, 5))
    assert run.broken() == only("P3 ran_too_early", start < 5)


@pytest.mark.parametrize(
    ("fields", "code", "requeued", "stop_reason", "allowed"),
    [
        ({}, 0, False, "", False),
        ({}, 0, True, "", True),
        ({}, 1, False, "", False),
        ({"retries": 1}, 1, False, "", True),
        ({"retries": 1}, 0, False, "", False),
        ({"on_lost": "requeue"}, 0, False, "", False),
        ({"queue": "spare"}, None, False, "preempted by job 1", True),
        ({"queue": "spare"}, None, False, "preempted by job 2", False),
        ({"queue": "normal"}, None, False, "preempted by job 1", False),
    ],
)
def test_a_further_attempt_needs_a_cause(run, fields, code, requeued, stop_reason, allowed):
    run.job(2, 3, queue="urgent")
    job = run.submit(**fields)
    run.ran(job, 1, 2, code)
    run.ran(job, 4, 5, attempt=2)
    if requeued:
        run.order("requeue", job, 3)
    run.listed(job, outcomes=["w1:exited"] * 2, stop_reason=stop_reason)
    assert run.broken() == only("P3 needless_attempt", not allowed)


@pytest.mark.parametrize(
    ("on_lost", "old_lives_until", "keeper_runs", "broken"),
    [
        ("requeue", 30, True, set()),
        ("fence", 15, True, set()),
        ("fence", 30, True, {"P3 fence_overlap"}),
        ("fence", 30, False, set()),
        ("fail", 15, True, {"P3 needless_attempt"}),
    ],
)
def test_what_follows_a_loss(run, on_lost, old_lives_until, keeper_runs, broken):
    job = run.submit(on_lost=on_lost)
    run.fault(5, 30, cuts=("w1",), unfences=() if keeper_runs else ("w1",))
    run.ran(job, 1, old_lives_until, None)
    run.ran(job, 22, 40, attempt=2, host="w2")
    run.listed(job, outcomes=["w1:lost", "w2:exited"])
    assert run.broken() == broken


@pytest.mark.parametrize(
    ("faults", "excused"),
    [
        ([], False),
        ([(22, 60, {"control": True})], False),
        ([(22, 24, {"cuts": ("w1",)})], False),
        ([(22, 26, {"cuts": ("w1",)}), (28, 33, {"cuts": ("w1",)})], True),
        ([(22, 60, {"cuts": ("w2",)})], False),
        ([(22, 23, {"destroys": ("w1",)})], True),
        ([(2, 3, {"destroys": ("w1",)})], False),
        ([(70, 71, {"destroys": ("w1",)})], False),
        ([(21, 72, {"control": True}), (70, 71, {"destroys": ("w1",)})], True),
        ([(21, 72, {"cuts": ("w2",)}), (70, 71, {"destroys": ("w1",)})], False),
        ([(21, 72, {}), (70, 71, {"destroys": ("w1",)})], False),
    ],
)
def test_a_loss_needs_a_fault_that_can_cause_it(run, faults, excused):
    job = run.submit()
    run.ran(job, 20, 22)
    run.listed(job, "lost", None, ["w1:lost"])
    for start, end, harm in faults:
        run.fault(start, end, **harm)
    assert run.broken() == only("P4 needless_loss", not excused)


@pytest.mark.parametrize(("seen_lost", "excused"), [(12, False), (25, True)])
def test_a_long_silence_does_not_excuse_a_loss_at_its_start(run, seen_lost, excused):
    job = run.submit()
    run.ran(job, 1, 41, None)
    run.fault(10, 40, cuts=("w1",))
    run.read(job, seen_lost, "lost")
    run.listed(job, "lost", None, ["w1:lost"])
    assert run.broken() == only("P4 needless_loss", not excused)


def fenced(run, at):
    job = run.submit(on_lost="fence")
    run.ran(job, 1, at, None)
    run.ran(job, 50, 51, attempt=2)
    run.listed(job, outcomes=["w1:fenced", "w1:exited"])
    return job


@pytest.mark.parametrize(("killed", "cancelled", "excused"), [(11, False, False), (11, True, True), (19, False, True)])
def test_a_job_is_not_fenced_before_its_lease_can_have_run_out(run, killed, cancelled, excused):
    job = fenced(run, killed)
    run.fault(10, 40, control=True)
    if cancelled:
        run.call("cancel", 9, Reply("unknown"), job=job)
    assert run.broken() == only("P4 needless_loss", not excused)


@pytest.mark.parametrize(
    ("target", "elected", "unanswered", "excused"),
    [
        ("c2", None, (), False),
        ("c1", None, (), True),
        ("several c2,c1", None, (), True),
        ("c2", 8, (), True),
        ("c2", 15, (), True),
        ("c2", 45, (), False),
        ("c2", None, range(12, 18), True),
    ],
)
def test_the_loss_of_a_follower_costs_no_lease(run, target, elected, unanswered, excused):
    fenced(run, 20)
    run.fault(10, 30, control=True, target=target)
    run.evidence.leaders = [LeaderSighting(0, "c1", 1), *([LeaderSighting(elected, "c3", 2)] if elected else [])]
    for time in set(range(50)).difference(unanswered):
        run.read(99, time, None)
    assert run.broken() == only("P4 needless_loss", not excused)


@pytest.mark.parametrize("kind", ["disk-full", "unhealthy", "skew"])
def test_only_an_unfit_host_hands_a_job_back(run, kind):
    job = run.submit()
    run.fault(0, 2, kind)
    run.ran(job, 3, 4, attempt=2, host="w2")
    run.listed(job, outcomes=["w1:host_failed", "w2:exited"])
    assert run.broken() == only("P3 needless_attempt", kind == "skew")


def test_a_requeue_that_met_no_job_is_no_cause(run):
    job = run.submit()
    run.ran(job, 1, 2)
    run.order("requeue", job, 0.5, acted=False)
    run.ran(job, 4, 5, attempt=2)
    run.listed(job, outcomes=["w1:exited"] * 2)
    assert run.broken() == {"P3 needless_attempt"}


@pytest.mark.parametrize("start", [4, 6])
def test_a_job_waits_for_every_element_of_its_dependency(run, start):
    array = run.submit(array=1)
    run.listed(array, outcomes=(), is_array=True)
    id_, place = run.element(array, 1)
    run.ran(id_, 1, 5, index=1)
    run.listed(id_, **place)
    run.job(start, 7, after=array)
    assert run.broken() == only("P3 ran_too_early", start < 5)


@pytest.mark.parametrize("lived", [0.5, 2])
def test_where_lifetimes_are_exact_even_a_short_time_limit_is_held_to(run, lived):
    run.evidence.site = replace(run.site, blur=0.1)
    job = run.submit(time_limit=2.0)
    run.ran(job, 1, 1 + lived, None)
    run.listed(job, "timeout", 143, ["w1:timeout"])
    assert run.broken() == only("P4 wrong_outcome", lived < 2)


@pytest.mark.parametrize(("hosts", "exit_code", "true"), [(1, 143, True), (1, 0, False), (2, 143, False), (2, 7, True)])
def test_only_a_sibling_on_the_same_host_may_give_the_code_of_a_failed_job(run, hosts, exit_code, true):
    job, names = run.submit(tasks=2, hosts=hosts), ("w1", "w2")[:hosts]
    run.ran(job, 1, 2, 7)
    run.listed(job, "failed", exit_code, attempts=(FinalAttempt(1, {"w2": "stopped", "w1": "exited"}, names),))
    assert run.broken() == only("P4 wrong_outcome", not true)


@pytest.mark.parametrize(
    ("written", "state", "exit_code", "true"),
    [
        (7, "failed", 7, True),
        (7, "failed", 1, False),
        (7, "done", 0, False),
        (0, "failed", 0, False),
        (None, "done", 0, False),
        (None, "failed", 137, False),
        (None, "cancelled", 143, False),
        (None, "timeout", 143, False),
    ],
)
def test_the_outcome_is_what_the_job_wrote(run, written, state, exit_code, true):
    job = run.submit(time_limit=600.0)
    run.ran(job, 1, 2, written)
    run.listed(job, state, exit_code)
    assert run.broken() == only("P4 wrong_outcome", not true)


@pytest.mark.parametrize(
    ("kind", "start", "on_lost", "true"),
    [
        ("disk-full", 0, "fail", True),
        ("disk-full", 50, "fail", False),
        ("disk-full", 0, "requeue", False),
        ("pause", 0, "fail", False),
    ],
)
def test_a_job_that_started_on_only_some_hosts_may_fail_for_a_full_disk(run, kind, start, on_lost, true):
    job = run.submit(tasks=2, hosts=2, on_lost=on_lost)
    run.ran(job, 1, 2, None, host="w2", rank=1)
    attempt = FinalAttempt(1, {"w1": "host_failed", "w2": "stopped"}, ("w1", "w2"))
    run.listed(job, "failed", None, attempts=(attempt,))
    run.fault(start, start + 3, kind)
    assert run.broken() == only("P4 wrong_outcome", not true)


@pytest.mark.parametrize("started_there", [False, True])
def test_a_share_that_never_started_may_be_lost_before_the_others_start(run, started_there):
    job = run.submit(tasks=2, hosts=2)
    run.fault(1, 2, destroys=("w1",))
    run.ran(job, 31, 32, None, host="w2", rank=1)
    if started_there:
        run.ran(job, 31, 32, None)
    run.listed(job, "lost", None, attempts=(FinalAttempt(1, {"w1": "lost", "w2": "stopped"}, ("w1", "w2")),))
    assert run.broken() == only("P4 needless_loss", started_there)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("fields", "other_host", "rule"),
    [
        ({"cpus": 5}, "w1", "host_overused"),
        ({"gpus": 1, "devices": (2,)}, "w1", "gpu_overused"),
        ({"gpus": 1, "devices": (2,), "gpu_percent": 70}, "w1", "gpu_overused"),
        ({"licences": 2}, "w2", "shared_overused"),
        ({"cpus": 6, "user": "capped"}, "w2", "limit_exceeded"),
    ],
)
def test_capacity(run, fields, other_host, rule, overlap):
    run.job(1, 5, **fields)
    run.job(4.99 if overlap else 5, 9, other_host, **fields)
    assert run.broken() == only(f"P5 {rule}", overlap)


@pytest.mark.parametrize("named", [7000, 7001])
def test_a_job_that_names_no_memory_counts_for_its_cpus_part(run, named):
    run.evidence.site = Site(cpus=8, mem_mb=8000)
    run.job(1, 5, mem_mb=named)
    run.job(2, 6)
    assert run.broken() == only("P5 host_overused", named > 7000)


def test_shares_of_a_gpu_may_add_up_to_the_whole(run):
    for percent in (30, 70):
        run.job(1, 5, devices=(0,), gpus=1, gpu_percent=percent)
    assert run.broken() == set()


def test_a_job_gets_the_gpus_that_it_asked_for(run):
    run.job(1, 2, devices=(1,), gpus=2)
    assert run.broken() == {"P5 wrong_gpus"}


@pytest.mark.parametrize("throttle", [1, 2])
def test_an_array_keeps_to_its_throttle(run, throttle):
    array = run.submit(array=2, throttle=throttle)
    run.listed(array, outcomes=(), is_array=True)
    for index in (1, 2):
        id_, place = run.element(array, index)
        run.ran(id_, index, 5, index=index)
        run.listed(id_, **place)
    assert run.broken() == only("P5 throttle_exceeded", throttle == 1)


@pytest.mark.parametrize(("host", "broken"), [("w2", set()), ("w1", {"P5 host_overused"})])
def test_a_lost_attempt_counts_on_its_host_but_not_against_shared_resources(run, host, broken):
    lost = run.submit(cpus=5, licences=3)
    run.fault(2, 20, cuts=("w1",))
    run.ran(lost, 1, 30, None)
    run.listed(lost, "lost", None, ["w1:lost"])
    run.job(25, 35, host, cpus=5, licences=3)
    assert run.broken() == broken


@pytest.mark.parametrize(("submitted", "broken"), [(1.5, set()), (3, {"P5 limit_exceeded"})])
def test_a_lowered_limit_binds_only_what_came_later(run, submitted, broken):
    run.call("configure", 2, value=8)
    for host in ("w1", "w2"):
        run.job(5, 9, host, at=submitted, cpus=5, user="capped")
    assert run.broken() == broken


def test_no_process_outlives_the_end_of_its_job(run):
    run.read(run.job(1, 5), 3, "done")
    assert run.broken() == {"P5 orphan"}


def test_replicas_are_compared_at_one_index(run):
    run.evidence.digests += [ReplicaDigest("c1", 3, "a"), ReplicaDigest("c2", 4, "b")]
    assert run.broken() == set()
    run.evidence.digests.append(ReplicaDigest("c3", 4, "c"))
    assert run.broken() == {"P6 replicas_differ"}
    run.evidence.digests = [ReplicaDigest("c1", 3, "a"), ReplicaDigest("c2", 3, "a")]
    assert run.broken() == {"P6 never_compared"}


@pytest.mark.parametrize(("at", "stale"), [(5.05, False), (5.2, True)])
def test_a_read_may_miss_only_a_write_that_it_overlaps(run, at, stale):
    job = run.submit(hold=True, runnable=False)
    run.call("write", 5, job=job, value=2)
    run.read(job, at, "held", 0, priority=1)
    run.listed(job, "held", None, (), priority=2)
    assert run.broken() == only("P7 stale_read", stale)


@pytest.mark.parametrize(("state", "attempt"), [(None, 0), ("pending", 0), ("running", 1)])
def test_reads_never_go_back(run, state, attempt):
    job = run.job(1, 2)
    run.read(job, 3, "done")
    run.read(job, 4, state, attempt)
    assert run.broken() == {"P7 stale_read"}


def test_every_runnable_job_ends(run):
    run.listed(run.submit(runnable=False), "pending", None, ())
    assert run.broken() == set()
    run.listed(run.submit(), "pending", None, ())
    assert run.broken() == {"P8 stalled"}


def test_too_little_is_no_pass(run):
    run.job(1, 2)
    run.evidence.demands = Demands(faults=1, jobs=2)
    assert run.broken() == {"run too_few_faults", "run too_little_load"}


def test_an_internal_error_fails_the_run(run):
    run.call("read", 1, Reply("unknown", 500), job=1)
    assert run.broken() == {"run bad_answer"}


def test_a_rejected_request_is_load_that_the_run_did_not_have(run):
    run.call("signal", 1, Reply("refused", 400), job=1)
    assert run.broken() == {"run bad_answer"}


def test_violations_of_one_kind_are_bounded(run):
    for _ in range(MOST_PER_RULE + 5):
        run.submit()
    assert len(check(run.evidence)) == MOST_PER_RULE
