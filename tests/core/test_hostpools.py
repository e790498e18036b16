"""Which hosts of a pool the waiting jobs need, and what `why` and a submit say before there is any."""

import pytest

from hasched.core import Core
from hasched.core.admission import Admission
from hasched.model.cluster import Reservation
from hasched.model.errors import Invalid
from hasched.model.events import ReservationChanged, WorkerSilence
from hasched.model.hostpools import HostQuestion, possible_workers
from hasched.model.jobs import JobSpec
from tests.core.rig import Rig, config_of

COMMANDS = 'start = ["start"]\nstop = ["stop"]\n'
POOL = f'[pools.burst]\ncpus = 4\nmem = "16G"\nmax = 4\ntags = ["cloud"]\n{COMMANDS}'
GPU_POOL = f'[pools.a100]\ncpus = 2\ngpus = 2\ngpu_model = "A100"\nmax = 2\n{COMMANDS}'


def plan(rig, coming=(), **more):
    rig.round()
    startable = tuple(each.name for each in possible_workers(rig.core.config, {*rig.workers, *coming}))
    before = rig.core.save()
    answer = rig.core.plan_hosts(HostQuestion(coming, startable, **more), rig.now)
    assert rig.core.save() == before
    return answer


def burst(count):
    return tuple(f"burst-{number}" for number in range(1, count + 1))


@pytest.mark.parametrize("policy", ["binpack", "spread"])
@pytest.mark.parametrize(
    ("copies", "job", "hosts"),
    [
        (1, {}, 1),
        (4, {}, 1),
        (5, {}, 2),
        (100, {}, 4),
        (3, {"cpus": 3}, 3),
        (3, {"mem_mb": 8192}, 2),
        (2, {"exclusive": True}, 2),
        (1, {"size": 9}, 3),
        (1, {"size": 100, "throttle": 5}, 2),
        (1, {"tasks": 3, "hosts": 3}, 3),
        (1, {"tasks": 10}, 3),
        (1, {"tasks": 2, "max_tasks": 16}, 1),
        (1, {"request": "select[cloud && r1m < 1]"}, 1),
        (1, {"tasks": 5, "hosts": 5}, 0),
        (1, {"cpus": 5}, 0),
        (1, {"gpus": 1}, 0),
        (1, {"state": "held"}, 0),
        (1, {"waits_for": (99,)}, 0),
        (1, {"begin": 2000.0}, 0),
        (1, {"queue": "closed"}, 0),
        (1, {"queue": "local"}, 0),
        (9, {"user": "capped"}, 2),
        (9, {"cpus": 4, "request": "rusage[lic=1]"}, 2),
    ],
)
def test_as_many_hosts_are_started_as_the_jobs_can_use(policy, copies, job, hosts):
    rig = Rig(
        f'[scheduler]\nhost_policy = "{policy}"\n{POOL}[queues.normal]\n[queues.closed]\nopen = false\n'
        '[queues.local]\nhosts = ["w*"]\n[limits.few]\nusers = ["capped"]\ncpus = 5\n'
        '[resources.lic]\nscope = "shared"\ntotal = 2\n'
    )
    for _ in range(copies):
        rig.submit(**job)
    assert plan(rig).start == burst(hosts)
    assert plan(rig, coming=burst(hosts)).start == ()


def test_running_jobs_count_against_limits_and_take_their_room():
    rig = Rig(f"{POOL}[limits.all]\ncpus = 10\n", hosts=1)
    rig.submit(size=50)
    assert plan(rig).start == burst(2)


def test_a_worker_that_is_reconnecting_is_counted_on_and_an_absent_one_is_not():
    rig = Rig(POOL, hosts=1)
    rig.push(WorkerSilence(rig.now, "w1", True))
    rig.submit()
    assert plan(rig).start == ()
    assert plan(rig, absent=("w1",)).start == burst(1)


def test_reserved_hosts_are_not_started_for_others():
    rig = Rig(POOL)
    rig.push(ReservationChanged(rig.now, Reservation("repairs", 0, 9999, ("burst-1",))))
    rig.submit()
    assert plan(rig).start == ("burst-2",)


def test_gpu_hosts_are_for_the_jobs_that_need_them():
    rig = Rig(POOL + GPU_POOL)
    rig.submit()
    assert plan(rig).start == burst(1)
    rig.submit(gpus=1, gpu_models=("a100",))
    assert plan(rig).start == ("burst-1", "a100-1")


def test_a_job_for_several_hosts_keeps_the_first_while_the_others_come():
    rig = Rig(POOL)
    rig.host("burst-1")
    rig.submit(tasks=3, hosts=3)
    answer = plan(rig, coming=("burst-2",))
    assert answer.start == ("burst-3",) and "burst-1" in answer.keep


def test_a_job_for_all_hosts_gathers_them_though_one_is_busy():
    rig = Rig(POOL)
    rig.host("burst-1")
    rig.start()
    rig.submit(tasks=4, cpus=4)
    answer = plan(rig)
    assert (answer.start, answer.keep) == (burst(4)[1:], burst(4))


def test_no_more_hosts_are_started_for_a_job_that_the_first_cannot_run():
    rig = Rig(POOL)
    rig.host("burst-1", refuses_root=True, tags=("cloud",))
    job = rig.submit(user="root")
    assert plan(rig, samples={"burst": "burst-1"}).start == ()
    assert rig.why(job).code == "never_fits"


def test_why_knows_of_hosts_that_do_not_exist_yet():
    rig = Rig(f'{POOL}[limits.none]\nusers = ["capped"]\ncpus = 1\n')
    reason = rig.pend("select[cloud]")
    assert (reason.code, reason.details) == ("host_starting", {"pools": "burst"})
    assert rig.pend(cpus=2, user="capped").code == "limit"
    assert rig.pend(cpus=5).code == "never_fits"
    rig.host()
    rig.start(cpus=4)
    assert (reason := rig.pend()).code == "resources" and reason.details["pools"] == "burst"


def test_a_job_that_only_a_pools_host_fits_is_accepted_without_a_warning():
    admission = Admission(config_of(POOL + GPU_POOL), {})
    for job in ({"requests": ("select[cloud]",)}, {"gpus": 2}, {"tasks": 4, "cpus": 4}, {"mem_mb": 16384}):
        assert admission.check(JobSpec(command=("true",), **job)) is None
    assert admission.check(JobSpec(command=("true",), cpus=5))


def test_a_cluster_without_pools_makes_no_sketch(monkeypatch):
    monkeypatch.setattr("hasched.core.hostpools.Sketch", None)
    assert Rig(hosts=1, core=Core()).pend(cpus=9).code == "never_fits"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[pools.p]\ncpus = 1\nmax = 1\nstart = ['a']", "stop ="),
        (f"[pools.p]\ncpus = 1\n{COMMANDS}", "needs the key 'max'"),
        (f"[pools.'a b']\ncpus = 1\nmax = 1\n{COMMANDS}", "named after it"),
        (f"[pools.p]\ncpus = 1\nmax = 5001\n{COMMANDS}", "5,000 hosts"),
        (f"[pools.p]\ncpus = 1\nmax = 1\njoin_timeout = 0\n{COMMANDS}", "from 1s to 7d"),
        (f"[pools.p]\ncpus = 1\nmax = 1\ngpu_model = 'x'\n{COMMANDS}", "add gpus"),
        (f"[pools.p]\ncpus = 1\nmax = 1\nidle = 1\n{COMMANDS}", "unknown key"),
    ],
)
def test_a_bad_pool_is_refused(text, message):
    with pytest.raises(Invalid, match=message):
        config_of(text)
