"""Task counts, the clauses of a request, and resources."""

import pytest
from msgspec.structs import replace

from hasched.core import Core
from hasched.core.admission import Admission
from hasched.model.events import JobUsage, ResourceValues
from hasched.model.jobs import JobSpec
from tests.core.rig import Rig, gpus


@pytest.mark.parametrize(
    ("hosts", "needs", "tasks"),
    [
        (2, {"tasks": 4, "max_tasks": 6}, [4, 2]),
        (1, {"tasks": 4, "max_tasks": 6}, [4]),
        (3, {"tasks": 6, "request": "span[ptile=2]"}, [2, 2, 2]),
        (3, {}, [1]),
        (3, {"tasks": 7, "request": "span[ptile=3]"}, [3, 3, 1]),
        (3, {"tasks": 2, "max_tasks": 99, "request": "span[hosts=1]"}, [4]),
        (3, {"hosts": 2}, [1, 1]),
        (3, {"hosts": 3, "tasks": 8}, [3, 3, 2]),
        (3, {"hosts": 2, "tasks_per_host": 3}, [3, 3]),
        (3, {"tasks": 3, "cpus": 3}, [1, 1, 1]),
    ],
)
def test_tasks_are_dealt_out_alike_for_jobs_elements_and_loaded_jobs(hosts, needs, tasks):
    plain, array, loaded = Rig(hosts=hosts), Rig(hosts=hosts), Rig(hosts=hosts)
    plain.submit(**needs)
    array.submit(size=1, **needs)
    loaded.submit(**needs)
    loaded.core = Core.load(loaded.core.save())
    assert loaded.core.job(1) == plain.core.job(1)
    for rig in (plain, array, loaded):
        (started,) = rig.round()
        assert [count for _, count in rig.layout(started)] == tasks


@pytest.mark.parametrize(
    ("needs", "clause"),
    [
        ({"tasks": 6, "request": "span[hosts=1]"}, "span[hosts=1]"),
        ({"tasks": 13}, "-n 13"),
        ({"cpus": 5}, "-c 5"),
        ({"mem_mb": 20480}, "memory 20G"),
        ({"gpus": 1}, "--gpus 1"),
        ({"hosts": 4}, "-N 4"),
        ({"request": "select[ncpus>2 && maxmem>1TB]"}, "select[maxmem>1TB]"),
        ({"request": "select[mem>1TB]"}, "select[mem>1TB]"),
        ({"include_hosts": ("w9",)}, "the required host w9"),
        ({"request": "1*{} + 1*{select[ncpus>4]}"}, "select[ncpus>4]"),
    ],
)
def test_a_job_that_never_fits_names_the_clause_and_blocks_nobody(needs, clause):
    rig = Rig('[scheduler]\nbackfill = "none"', hosts=3)
    reason = rig.pend(**needs)
    assert (reason.code, reason.details["clause"]) == ("never_fits", clause)
    assert clause in reason.text
    rig.start(tasks=12)


def test_a_job_that_never_fitted_starts_when_a_host_joins():
    rig = Rig(hosts=1)
    rig.pend(cpus=8)
    rig.host("big", cpus=8)
    assert rig.round() == [1]


def test_the_fewest_hosts_are_taken_and_the_remainder_goes_by_policy():
    rig = Rig()
    for name, cpus in {"a": 2, "b": 8, "c": 6, "d": 3}.items():
        rig.host(name, cpus)
    assert rig.layout(rig.start(tasks=11)) == [("b", 8), ("d", 3)]


@pytest.mark.parametrize("needs", [{"hosts": 2}, {"request": "span[ptile=1]", "tasks": 2}])
def test_hosts_with_equal_shares_are_listed_by_name(needs):
    rig = Rig()
    for name, cpus in {"w1": 8, "w2": 2}.items():
        rig.host(name, cpus)
    assert rig.hosts(rig.start(**needs)) == ["w1", "w2"]


def test_an_update_takes_effect_and_keeps_the_task_count():
    rig = Rig(hosts=3)
    rig.pend("span[hosts=1]", tasks=6)
    rig.put(1, needs=replace(rig.jobs[1].needs, requests=("span[ptile=2]",)))
    assert rig.round() == [1]
    assert rig.layout(1) == [("w1", 2), ("w2", 2), ("w3", 2)]


def test_a_job_may_ask_by_host():
    rig = Rig(hosts=4, gpus=gpus(2))
    job = rig.start(
        hosts=2, tasks_per_host=2, mem_per_host_mb=0, gpus_per_host=2, include_hosts=("w4",), exclude_hosts=("w1",)
    )
    assert [(share.host, share.mem_mb, len(share.gpus)) for share in rig.shares(job)] == [
        ("w4", 16384, 2),
        ("w2", 16384, 2),
    ]


@pytest.mark.parametrize("named", [("w1", "w2"), ("w*",)])
def test_a_range_of_tasks_starts_at_the_number_of_required_hosts(named):
    rig, needs = Rig(hosts=2), {"tasks": 1, "max_tasks": 2, "include_hosts": named}
    assert Admission(rig.core.config, rig.workers).check(JobSpec(command=("true",), **needs)) is None
    assert rig.layout(rig.start(**needs)) == [("w1", 1), ("w2", 1)]
    rig.start(tasks=3, only_hosts=("w1",))
    assert rig.pend(**needs).code == "resources"


def test_an_exclusive_job_takes_only_idle_hosts_and_keeps_them():
    rig = Rig(hosts=2)
    rig.start()
    assert rig.shares(rig.start(exclusive=True))[0].cpus == 4
    assert rig.pend(only_hosts=("w2",)).code == "resources"


@pytest.fixture
def mixed():
    rig = Rig('[groups.hosts]\nfront = ["node-1", "node-2"]')
    rig.host("node-1", 4, 4096, tags=("ssd", "2080"), attributes={"model": "A100-80GB", "rack": 1})
    rig.host("node-2", 8, 8192, tags=("high-mem",), attributes={"model": "V100", "rack": 2, "fast": True})
    rig.host("node-3", 16, 65536, attributes={"model": "V100", "fast": False})
    return rig


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("ssd", [1]),
        ("2080", [1]),
        ("select[high-mem]", [2]),
        ("!ssd && !fast", [3]),
        ("ssd || fast", [1, 2]),
        ("hname==node-2", [2]),
        ("hname != 'node-2'", [1, 3]),
        ("hname=front", [1, 2]),
        ("hname=='node-[2-11]'", [2, 3]),
        ("hname!='node-[1,3]'", [2]),
        ("hname=='node-1,*3'", [1, 3]),
        ("hname==ALL", [1, 2, 3]),
        ("model==A100-80GB", [1]),
        ("model = V100", [2, 3]),
        ("defined(rack)", [1, 2]),
        ("!defined(nothing)", [1, 2, 3]),
        ("rack!=1", [2]),
        ("mem>4GB", [2, 3]),
        ("mem >= 8192", [2, 3]),
        ("maxmem/ncpus > 2G", [3]),
        ("maxmem-4G>=4096 && (ncpus+8)*2<=32", [2]),
        ("type==any", [1, 2, 3]),
    ],
)
def test_select(mixed, text, numbers):
    job = mixed.start(text, max_tasks=99)
    assert sorted(mixed.hosts(job)) == [f"node-{number}" for number in numbers]


def test_the_unit_of_a_bare_size_is_a_setting(mixed):
    mixed.configure('[scheduler]\nsize_unit = "GB"')
    (share,) = mixed.shares(mixed.start("select[maxmem>16 && ncpus>2] rusage[mem=2]"))
    assert (share.host, share.mem_mb) == ("node-3", 2048)


def test_the_queues_request_holds_too_and_the_job_overrides_its_amounts(mixed):
    mixed.configure('[queues.normal]\nrequest = "select[model==V100] rusage[mem=100:lic=1]"\n' + LICENCES)
    job = mixed.start(["ncpus<16", "rusage[mem=300]"])
    assert (mixed.hosts(job), mixed.shares(job)[0].mem_mb) == (["node-2"], 300)
    assert mixed.jobs[job].allocation.shared == {"lic": 1}
    assert mixed.shares(mixed.start(mem_mb=50))[0].mem_mb == 50
    assert mixed.shares(mixed.start())[0].mem_mb == 100


@pytest.mark.parametrize(
    ("order", "host"), [("ut", "node-2"), ("-ut", "node-1"), ("mem", "node-3"), ("-mem", "node-1")]
)
def test_order_puts_the_best_first(mixed, order, host):
    mixed.push(*(ResourceValues(0, f"node-{n}", {"ut": ut}) for n, ut in ((1, 0.9), (2, 0.1), (3, 0.5))))
    assert mixed.hosts(mixed.start(f"order[{order}]")) == [host]


def test_same_keeps_to_one_value(mixed):
    assert sorted(mixed.hosts(mixed.start("same[model] span[ptile=2]", tasks=4))) == ["node-2", "node-3"]
    assert mixed.pend("same[rack]", hosts=2).code == "never_fits"


def test_affinity_binds_each_task_on_one_numa_node():
    rig = Rig(hosts=1, cpus=8, numa=((0, 1, 2, 3), (4, 5, 6, 7)))
    assert rig.shares(rig.start("affinity[core(3)]"))[0].cores == (0, 1, 2)
    assert rig.shares(rig.start("affinity[core(2)]", tasks=2))[0].cores == (4, 5, 6, 7)
    rig.end(2)
    assert rig.shares(rig.start("affinity[core(5)]"))[0].cores == (4, 5, 6, 7, 3)


def test_the_parts_of_a_compound_start_together_and_the_first_gives_the_first_host(mixed):
    blocker = mixed.start("ssd", cpus=4)
    assert mixed.pend("1*{ssd rusage[mem=2G]} + 8*{model==V100 span[ptile=4]}").code != "never_fits"
    mixed.end(blocker)
    assert mixed.round() == [2]
    assert mixed.layout(2) == [("node-1", 1), ("node-2", 4), ("node-3", 4)]
    assert [share.mem_mb for share in mixed.shares(2)] == [2048, 0, 0]


def test_an_easy_part_leaves_a_hard_one_its_host(mixed):
    assert mixed.layout(mixed.start("1*{} + 4*{ssd}")) == [("node-2", 1), ("node-1", 4)]


def test_alternatives_go_left_to_right_and_a_delayed_one_waits(mixed):
    assert mixed.hosts(mixed.start("{ssd} || {fast}", cpus=4)) == ["node-1"]
    assert mixed.hosts(mixed.start("{ssd} || {fast}", cpus=4)) == ["node-2"]
    mixed.pend("{ssd} || {fast}@10", cpus=4)
    assert mixed.last.next_due == pytest.approx(mixed.now + 600, abs=0.01)
    mixed.now = mixed.last.next_due
    assert mixed.round() == [3]
    assert mixed.last.traces[0].alternative == 1


LICENCES = '[resources.lic]\nscope = "shared"\ntotal = 10\n[resources.scratch]\ntotal = 100'


@pytest.mark.parametrize(
    ("usage", "scratch", "licences"),
    [
        ("scratch=10:lic=1", [10, 10], 1),
        ("scratch=10/task:lic=1/task", [40, 20], 6),
        ("scratch=10/job:lic=1/host", [10, None], 2),
    ],
)
def test_amounts_count_by_host_job_or_task(usage, scratch, licences):
    rig = Rig(LICENCES, hosts=2)
    job = rig.start(f"rusage[{usage}]", tasks=6)
    assert [share.amounts.get("scratch") for share in rig.shares(job)] == scratch
    assert rig.jobs[job].allocation.shared == {"lic": licences}


def test_a_shared_resource_runs_out_and_comes_back():
    rig = Rig(LICENCES, hosts=4)
    assert sum(tasks for _, tasks in rig.layout(rig.start("rusage[lic=2/task]", max_tasks=16))) == 5
    assert rig.pend("rusage[lic=1]").details == {"resource": "lic", "asked": 1, "free": 0, "total": 10}
    rig.end(1)
    assert rig.round() == [2]


def test_on_an_older_worker_memory_is_charged_at_the_larger_of_reserved_and_actual():
    rig = Rig(hosts=1, mem_mb=1000, level=2)
    job = rig.start(mem_mb=400)
    for actual, charged in ((100, 400), (700, 700)):
        rig.push(JobUsage(0, job, "w1", {"mem": actual}))
        assert rig.core.hosts()[0].mem_used_mb == charged
    assert rig.pend(mem_mb=400).details["turned_away.mem"] == 1
    rig.push(JobUsage(0, job, "w1", {"mem": 500}))
    assert rig.round() == [2]


def test_a_sensors_gauge_is_selected_on_and_reserved_from():
    rig = Rig(hosts=1)
    rig.push(ResourceValues(0, "w1", {"space": 100.0, "health": "bad"}))
    rig.start("rusage[space=60]")
    rig.pend("rusage[space=60]")
    rig.push(JobUsage(0, 1, "w1", {"space": 50}), ResourceValues(0, "w1", {"space": 65.0}))
    assert rig.round() == []
    rig.push(ResourceValues(0, "w1", {"space": 70.0}))
    assert rig.round() == [2]
    assert rig.pend("health==good").code == "resources"
    rig.push(ResourceValues(0, "w1", {"health": "good"}, full=True))
    assert rig.round() == [3]


def test_hosts_that_cannot_run_a_users_jobs_are_left_out():
    rig = Rig()
    rig.host("mine", only_user="bob")
    rig.host("careful", refuses_root=True)
    assert rig.hosts(rig.start(user="ann", max_tasks=8)) == ["careful"]
    assert rig.pend(user="root").code == "never_fits"
    assert rig.hosts(rig.start(user="bob")) == ["mine"]
