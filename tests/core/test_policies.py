"""Policy chains, shares of GPUs, and exclusion groups."""

import pytest

from hasched.core import Core
from hasched.model.cluster import Gpu
from hasched.model.jobs import Allocation, GpuUse, Share
from tests.core.rig import Rig, config_of, gpus


def with_gpus_in_use(gpus, *uses):
    rig = Rig(hosts=1, cpus=16, gpus=gpus)
    for index, (percent, mem_mb) in enumerate(uses):
        share = Share("w1", 1, 1, gpus=(GpuUse(index, percent, mem_mb),))
        rig.submit(state="running", attempt=1, allocation=Allocation((share,)))
    return rig


@pytest.mark.parametrize(("policy", "gpu"), [("binpack", 1), ("spread", 0), (" BinPack ", 1), ("", 1)])
def test_a_share_goes_to_the_fullest_or_the_emptiest_gpu(policy, gpu):
    rig = with_gpus_in_use(gpus(2), (10, 2000), (70, 6000))
    assert rig.gpus(rig.start(gpus=1, gpu_percent=20, gpu_mem_mb=1000, gpu_policy=policy)) == [gpu]


def test_mutex_wants_an_unused_gpu_and_keeps_it():
    rig = with_gpus_in_use(gpus(2), (10, 2000), (70, 6000))
    assert rig.pend(gpus=1, gpu_percent=20, gpu_mem_mb=1000, gpu_policy="mutex").code == "resources"
    rig.end(2)
    assert (rig.round(), rig.gpus(3)) == ([3], [1])
    rig.end(1)
    assert rig.gpus(rig.start(gpu_percent=5, gpu_policy="binpack")) == [0]


@pytest.mark.parametrize(("policy", "chosen"), [("spread,numa", [[1, 3]]), ("numa, spread", [[0, 1], [2, 3]])])
def test_each_key_breaks_the_ties_of_the_one_before(policy, chosen):
    rig = with_gpus_in_use(gpus(4, per_node=2), (90, 0), (10, 0), (70, 0), (30, 0))
    assert rig.gpus(rig.start(gpus=2, gpu_percent=5, gpu_policy=policy)) in chosen


def test_a_share_needs_both_compute_and_memory():
    rig = with_gpus_in_use(gpus(2), (10, 7500), (95, 0))
    assert rig.pend(gpu_percent=10, gpu_mem_mb=1000).details["turned_away.gpus"] == 1


@pytest.mark.parametrize(("count", "chosen"), [(2, [1, 3]), (1, [2])])
def test_topology_takes_the_best_linked_set_or_the_worst_linked_gpu(count, chosen):
    links = ((0, 2, 1, 2), (2, 0, 1, 5), (1, 1, 0, 1), (2, 5, 1, 0))
    rig = Rig(hosts=1, gpus=tuple(Gpu(index, links=row) for index, row in enumerate(links)))
    assert rig.gpus(rig.start(gpus=count, gpu_policy="topology-aware")) == chosen


def test_numa_holds_among_too_many_sets_to_compare():
    rig = Rig(hosts=1, gpus=gpus(16, per_node=8))
    rig.start(gpus=1)
    assert rig.gpus(rig.start(gpus=8, gpu_policy="numa")) == list(range(8, 16))


def test_numa_as_a_host_key_prefers_the_host_with_the_gpus_on_one_node():
    rig = Rig()
    rig.host(gpus=gpus(2, per_node=1))
    rig.host(gpus=gpus(2))
    assert rig.hosts(rig.start(gpus=2, host_policy="numa")) == ["w2"]


def test_the_jobs_chain_overrides_the_queues_which_overrides_the_clusters():
    rig = Rig('[scheduler]\nhost_policy = "spread"\n[queues.normal]\n[queues.tight]\nhost_policy = "binpack"', hosts=12)
    jobs = [rig.start(), rig.start(), rig.start(queue="tight"), rig.start(queue="tight", host_policy="spread")]
    assert [rig.hosts(job)[0] for job in jobs] == ["w1", "w2", "w1", "w3"]


def test_fragmentation_keeps_room_for_the_kinds_of_job_that_run():
    def gpu_for_a_small_share(policy):
        rig = with_gpus_in_use(gpus(4), (50, 0), (35, 0), (100, 0), (100, 0))
        return rig.gpus(rig.start(gpu_percent=10, gpu_policy=policy))

    assert gpu_for_a_small_share("binpack") == [0]
    assert gpu_for_a_small_share("fragmentation") == [1]


def test_fragmentation_does_not_strand_gpus_without_cpus():
    rig = Rig()
    rig.host("gpu", cpus=12, gpus=gpus(2))
    rig.host("plain", cpus=64)
    rig.start(gpus=1, cpus=6)
    assert rig.hosts(rig.start(cpus=4, host_policy="fragmentation,binpack")) == ["plain"]
    assert rig.hosts(rig.start(cpus=4, host_policy="binpack")) == ["gpu"]


def test_balance_keeps_jobs_without_gpus_off_the_cpus_that_gpus_need():
    def host(policy):
        rig = Rig()
        rig.host("gpu", cpus=12, gpus=gpus(2))
        rig.host("plain", cpus=64)
        rig.start(gpus=1, cpus=6)
        return rig.hosts(rig.start(cpus=4, host_policy=policy))

    assert (host("balance"), host("binpack")) == (["plain"], ["gpu"])


def test_balance_matches_a_jobs_cpus_to_those_that_a_hosts_gpus_have():
    rig = Rig('[scheduler]\nhost_policy = "balance"')
    rig.host("poor", cpus=16, gpus=gpus(4))
    rig.host("rich", cpus=64, gpus=gpus(4))
    assert [rig.hosts(rig.start(gpus=1, cpus=cpus)) for cpus in (1, 12)] == [["poor"], ["rich"]]


@pytest.mark.parametrize("needs", [{"gpus": 1}, {"gpus": 1, "cpus": 8}, {"cpus": 8}, {"gpu_percent": 50, "cpus": 4}])
def test_by_default_small_jobs_leave_a_host_whole_for_a_large_one(needs):
    rig = Rig(hosts=2, cpus=64, gpus=gpus(8))
    assert {rig.hosts(rig.start(**needs))[0] for _ in range(8)} == {"w1"}
    rig.start(gpus=8, cpus=64)


def test_by_default_a_jobs_gpus_are_on_one_numa_node_and_a_named_chain_keeps_the_other_as_it_was():
    rig = Rig(hosts=1, gpus=gpus(4, per_node=2))
    assert (rig.gpus(rig.start(gpus=1)), rig.gpus(rig.start(gpus=2))) == ([0], [2, 3])
    assert config_of('[scheduler]\nhost_policy = "binpack"').scheduler.gpu_policy == "numa,spread"


@pytest.mark.parametrize(("sizes", "count"), [((8, 4, 16, 6), 0), ((8, 8, 8, 8), 2)])
def test_for_jobs_without_gpus_balance_is_binpack_where_no_host_has_gpus_or_all_are_alike(sizes, count):
    def hosts(policy):
        rig = Rig()
        for cpus in sizes:
            rig.host(cpus=cpus, gpus=gpus(count))
        return [rig.hosts(rig.start(cpus=1 + n % 3, mem_mb=500 * n, host_policy=policy)) for n in range(1, 10)]

    assert hosts("balance") == hosts("binpack")


def test_random_follows_the_seed():
    def hosts(seed):
        rig = Rig(hosts=8, core=Core(seed))
        return [rig.hosts(rig.start(host_policy="random")) for _ in range(8)]

    assert hosts(1) == hosts(1) != hosts(2)


def test_gpus_are_chosen_by_model():
    rig = Rig(hosts=1, gpus=(Gpu(0, "Tesla V100"), Gpu(1, "NVIDIA A100-SXM4")))
    assert rig.gpus(rig.start(gpus=1, gpu_models=("a100", "h100"))) == [1]
    assert rig.pend(gpus=2, gpu_models=("a100",)).code == "never_fits"


@pytest.mark.parametrize(
    ("first", "second", "host", "gpu"),
    [("gpu", "gpu", "w1", 1), ("gpu", "host", "w2", 0), ("host", "gpu", "w2", 0), ("host", "host", "w2", 0)],
)
def test_in_an_exclusion_group_the_broader_scope_holds_both_ways(first, second, host, gpu):
    rig = Rig('[scheduler]\ngpu_policy = "binpack"', hosts=2, gpus=gpus(2))
    rig.start(gpu_percent=10, exclusion_group="db", exclusion_scope=first)
    job = rig.start(gpu_percent=10, exclusion_group="db", exclusion_scope=second)
    assert (rig.hosts(job), rig.gpus(job)) == ([host], [gpu])


def test_other_groups_and_the_empty_one_match_nothing():
    rig = Rig(hosts=1)
    for group in ("", "", "a", "b"):
        rig.start(exclusion_group=group)


def test_a_replacement_gets_exactly_the_freed_gpus():
    rig = Rig(hosts=1, gpus=gpus(8, per_node=4))
    jobs = [rig.start(gpus=2) for _ in range(4)]
    rig.core, freed = Core.load(rig.core.save()), rig.gpus(jobs[2])
    rig.end(jobs[2])
    assert rig.gpus(rig.start(gpus=2)) == freed
