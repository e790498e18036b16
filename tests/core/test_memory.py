"""A job that names no memory is assured its CPUs' part of the host's, and may borrow more."""

import pytest

from hasched.model.decisions import Preempt, Resume
from hasched.model.events import PARKED, JobUsage
from tests.core.rig import Rig

SUSPENDING = '[queues.normal]\n[queues.high]\npriority = 9\npreempts = ["normal"]\npreempt_mode = "suspend"'


def memory(rig, job):
    return [(share.mem_mb, share.assured_mb) for share in rig.shares(job)]


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ({}, [(0, 250)]),
        ({"cpus": 3}, [(0, 750)]),
        ({"tasks": 6}, [(0, 1000), (0, 500)]),
        ({"exclusive": True}, [(0, 1000)]),
        ({"mem_mb": 10}, [(10, 0)]),
        ({"mem_mb": 0}, [(0, 250)]),
        ({"request": "rusage[mem=0]"}, [(0, 250)]),
        ({"request": "rusage[mem=0/task]"}, [(0, 250)]),
        ({"mem_per_host_mb": 0}, [(1000, 0)]),
        ({"request": "rusage[mem=10/job]"}, [(10, 0)]),
        ({"request": "rusage[mem=10/job]", "hosts": 2}, [(10, 0), (0, 250)]),
        ({"request": "1*{rusage[mem=10]} + 2*{}"}, [(510, 0)]),
    ],
)
def test_every_host_of_a_job_is_charged_some_memory(asked, given):
    rig = Rig(hosts=2, mem_mb=1000)
    assert memory(rig, rig.start(**asked)) == given
    assert sum(host.mem_used_mb for host in rig.core.hosts()) == sum(map(sum, given))


@pytest.mark.parametrize(("cpus", "mem_mb"), [(3, 1000), (7, 15_933), (64, 257_555), (8, 5)])
def test_jobs_of_one_cpu_fill_a_host(cpus, mem_mb):
    rig = Rig(hosts=1, cpus=cpus, mem_mb=mem_mb)
    rig.submit(size=cpus + 1)
    assert len(rig.round()) == cpus


def test_it_waits_for_its_part_of_the_memory_and_why_says_so():
    rig = Rig(hosts=1, mem_mb=1000)
    first = rig.start(mem_mb=600)
    rig.start()
    reason = rig.pend()
    assert (reason.code, reason.text) == (
        "resources",
        "waiting for 1 CPU: of 1 host, 1 lacks enough free memory; "
        "it names no memory, so it needs its CPUs' part of the host's, 250M (--mem asks for less)",
    )
    rig.end(first)
    assert rig.round() == [3]


def test_the_part_is_that_of_the_host_that_it_gets():
    rig = Rig()
    rig.host(cpus=2, mem_mb=1000)
    rig.host(cpus=4, mem_mb=8000)
    rig.submit(size=6)
    assert [memory(rig, job) for job in rig.round()] == [[(0, 500)]] * 2 + [[(0, 2000)]] * 4


def test_a_host_of_the_last_release_assures_nothing():
    rig = Rig(hosts=1, mem_mb=1000)
    rig.host("old", mem_mb=1000, level=1)
    for host in ("w1", "old"):
        full = rig.start(mem_per_host_mb=0, only_hosts=(host,))
    rig.push(JobUsage(0, full, "old", {"mem": 1100}))
    job = rig.start()
    assert (rig.hosts(job), memory(rig, job)) == (["old"], [(0, 0)])


def test_limits_on_memory_count_it():
    rig = Rig('[limits.small]\nper = ["user"]\nmem = 600', hosts=2, mem_mb=1000)
    rig.submit(size=3)
    assert rig.round() == [2, 3]
    assert (rig.why(4).code, "names no memory" in rig.why(4).text) == ("limit", True)
    assert [row.used for row in rig.core.limits()] == [500]
    rig.end(2)
    assert rig.round() == [4]


@pytest.mark.parametrize(("per", "reserved"), [("host", 100), ("task", 300)])
def test_a_site_may_count_reserved_memory_for_each_task(per, reserved):
    rig = Rig(f'[scheduler]\nmem_per = "{per}"', hosts=1, mem_mb=1000)
    assert memory(rig, rig.start("rusage[mem=100]", tasks=3)) == [(reserved, 0)]
    rig.end(1)
    assert memory(rig, rig.start("rusage[mem=100/host]", tasks=3)) == [(100, 0)]


@pytest.mark.parametrize("text", ["rusage[mem=0]", "rusage[mem=250]"])
def test_borrowed_memory_is_left_alone_where_it_can_be_but_keeps_nobody_waiting(text):
    rig = Rig(hosts=2, mem_mb=1000)
    rig.push(JobUsage(0, rig.start(text), "w1", {"mem": 800}))
    assert rig.core.hosts()[0].mem_used_mb == 800
    assert [rig.hosts(rig.start(mem_mb=size)) for size in (100, 600, 600)] == [["w1"], ["w2"], ["w1"]]


def test_its_part_goes_with_its_cpus_while_it_is_suspended():
    rig = Rig(SUSPENDING, hosts=1, mem_mb=1000)
    victim = rig.start(cpus=4)
    urgent = rig.submit(queue="high", mem_mb=100)
    assert (rig.round(), [each.job for each in rig.of(Preempt)]) == ([], [victim])
    assert rig.round() == [urgent]
    assert "their part of the memory" in rig.why(victim).text
    rig.end(urgent)
    rig.round()
    assert rig.of(Resume) == [Resume(victim, 1)]


def test_two_suspended_jobs_do_not_wait_for_each_other():
    rig = Rig(hosts=1, mem_mb=1000)
    assured = rig.start(cpus=4)
    rig.put(assured, state="suspended", suspension="user")
    named = rig.start(cpus=4, mem_mb=900)
    for job in (assured, named):
        rig.put(job, state="suspended", suspension="resuming")
    rig.round()
    assert rig.of(Resume) == [Resume(named, 1)]
    rig.end(named)
    rig.round()
    assert rig.of(Resume) == [Resume(assured, 1)]


def test_no_job_is_sent_for_memory_that_a_suspended_one_has_in_use():
    rig = Rig(hosts=1, mem_mb=1000)
    rig.push(JobUsage(0, paused := rig.start(cpus=4), "w1", {"mem": 450, PARKED: 400}))
    rig.put(paused, state="suspended", suspension="user")
    large, whole, half = rig.submit(mem_mb=601), rig.submit(cpus=4), rig.submit(cpus=2)
    assert rig.round() == [half] and "mem" in rig.why(large).text
    rig.end(half)
    assert rig.round() == []
    rig.push(JobUsage(0, paused, "w1", {"mem": 20}))
    assert rig.round() in ([large], [whole])


@pytest.mark.parametrize(("cpus", "victims"), [(1, 2), (3, 4), (4, 0)])
def test_as_many_are_suspended_as_free_the_memory_and_none_in_vain(cpus, victims):
    rig = Rig(SUSPENDING, hosts=1, mem_mb=1000)
    for _ in range(4):
        rig.push(JobUsage(0, rig.start(), "w1", {PARKED: 50}))
    urgent = rig.submit(queue="high", cpus=cpus)
    assert (rig.round(), len(rig.of(Preempt))) == ([], victims)
    assert (rig.round(), rig.of(Resume)) == ([urgent] * bool(victims), [])
    assert (rig.round(), rig.of(Resume), rig.of(Preempt)) == ([], [], [])
    rig.end(urgent)
    rig.round()
    assert len(rig.of(Resume)) == victims


def test_a_suspended_job_resumes_before_an_older_one_that_needs_its_memory():
    rig = Rig(hosts=1, mem_mb=1000)
    older = rig.start(cpus=4)
    rig.put(older, state="suspended", suspension="user")
    rig.push(JobUsage(0, later := rig.start(cpus=4), "w1", {PARKED: 500}))
    for job in (older, later):
        rig.put(job, state="suspended", suspension="resuming")
    rig.round()
    assert rig.of(Resume) == [Resume(later, 1)]
    rig.end(later)
    rig.round()
    assert rig.of(Resume) == [Resume(older, 1)]
