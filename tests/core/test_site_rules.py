"""Budgets, the tree of projects, Unix groups and a queue's bounds, in the core."""

from collections import Counter

import pytest

from hasched.core import Core
from hasched.model import commands
from hasched.model.budgets import rates
from hasched.model.cluster import FairUsage, Spent
from hasched.model.decisions import Dispatch
from hasched.model.events import FairUsageChanged
from tests.core.chaos import USERS, Chaos
from tests.core.rig import Rig, config_of, gpus

BUDGET = "[budgets.lab]\ncpu_hours = 10\ngpu_hours = 1\nperiod = 'day'\n"
TREE = """
[projects.science]
shares = 3
[projects.physics]
parent = "science"
shares = 2
[projects.biology]
parent = "science"
[projects.art]
"""


def spend(rig, cpu_hours, gpu_hours=0, user="ann", project=""):
    spent = Spent(0, 86400, "normal", cpu_hours * 3600, gpu_hours * 3600)
    rig.push(FairUsageChanged(rig.now, FairUsage(project, user, 0, rig.now, spent=(spent,))))


def reason(rig, job):
    return rig.core.why(job, rig.now).reason


def test_a_job_starts_only_if_its_time_limit_is_paid_for():
    rig = Rig(BUDGET, hosts=4)
    spend(rig, 3)
    first, second, third = (rig.submit(cpus=3, time_limit=3600) for _ in range(3))
    assert rig.round() == [first, second]
    assert reason(rig, third).text.startswith("budget lab has too little left: 3 of 10 CPU-hours used, and 6 kept")
    rig.put(first, time_limit=1200)
    assert rig.round() == [third]


def test_a_spent_budget_is_named_and_renews():
    rig = Rig(BUDGET, hosts=1, gpus=gpus(2))
    spend(rig, 1, 1)
    plain, with_gpu, huge = rig.submit(), rig.submit(gpus=1), rig.submit(time_limit=11 * 3600)
    assert rig.round() == [plain]
    assert reason(rig, with_gpu).text.startswith("budget lab is spent: 1 of 1 GPU-hours used; a new period begins")
    assert "until it asks for less" in reason(rig, huge).text
    rig.end(plain)
    assert (rig.round(), rig.last.next_due) == ([], 86400)
    rig.now = 86400
    assert rig.round() == [with_gpu]
    assert (rig.round(), rig.last.next_due) == ([], None)


def test_a_job_whose_size_is_open_gets_what_the_budget_pays_for():
    rig = Rig(BUDGET, hosts=1, cpus=16)
    whole = rig.submit(exclusive=True, time_limit=3600)
    elastic = rig.submit(tasks=1, max_tasks=16, time_limit=7200)
    assert (rig.round(), rig.jobs[elastic].allocation.shares[0].tasks) == ([elastic], 5)
    assert reason(rig, whole).code == "budget"


def test_limits_and_budgets_hold_down_the_tree():
    caps = (
        "[limits.l]\nprojects = 'science'\njobs = 2\n[budgets.b]\nprojects = ['science', '~biology']\ncpu_hours = 5\n"
    )
    rig = Rig(TREE + caps + "period = 'day'", hosts=2)
    jobs = [rig.submit(project=name) for name in ("physics", "biology", "biology", "art")]
    assert sorted(rig.round()) == [*jobs[:2], jobs[3]]
    rig.end(*jobs[:2])
    spend(rig, 5, user="bob", project="science")
    late = rig.submit(project="physics")
    assert (rig.round(), reason(rig, late).details["budget"]) == ([jobs[2]], "b")


@pytest.mark.parametrize("picker", ["fairshare", "adaptive"])
def test_shares_hold_down_the_tree(picker):
    rig = Rig(f"[scheduler]\npicker = '{picker}'\n{TREE}", hosts=1, cpus=48)
    for project, user in (("biology", "b1"), ("biology", "b2"), ("physics", "p"), ("art", "a")):
        rig.submit(project=project, user=user, size=500)
    running = Counter(rig.jobs[job].user for job in rig.round())
    assert running == pytest.approx({"p": 24, "a": 12, "b1": 6, "b2": 6}, abs=1)


def test_a_limit_covers_members_and_those_who_might_be():
    rig = Rig("[limits.l]\nusers = '@students'\njobs = 0", hosts=1)
    for user, groups in (("in", {"students": True}), ("out", {"students": False}), ("unknown", {})):
        rig.push(FairUsageChanged(0, FairUsage("", user, 0, 0, unix_groups=groups)))
    jobs = {user: rig.submit(user=user) for user in ("in", "out", "unknown")}
    assert rig.round() == [jobs["out"]]
    rig.push(FairUsageChanged(0, FairUsage("", "unknown", 0, 0, unix_groups={"students": False})))
    assert rig.round() == [jobs["unknown"]]


@pytest.mark.parametrize(
    ("bounds", "asked", "shares"),
    [
        ("max_hosts = 2", {"tasks": 2, "max_tasks": 16}, [(4, 0), (4, 0)]),
        ("max_hosts = 2", {"tasks": 9}, "at most 2 hosts"),
        ("max_hosts = 2", {"tasks": 3, "request": "{span[hosts=3]} || {span[hosts=2]}"}, [(1, 0), (2, 0)]),
        ("max_hosts = 1", {"request": "4*{span[hosts=1]} + 4*{span[hosts=1]}"}, "no known host"),
        ("max_mem_per_cpu = 1000", {"request": "rusage[mem=2000]"}, "max_mem_per_cpu"),
        ("max_mem_per_cpu = 1000", {"cpus": 2}, [(1, 2000)]),
        ("max_mem_per_cpu = 9000", {"cpus": 2}, [(1, 0)]),
        ("max_mem_per_cpu = 1000", {"cpus": 3, "mem_per_host_mb": 0}, [(1, 3000)]),
        ("max_mem_per_cpu = 1000", {"tasks": 5, "mem_per_host_mb": 5000}, "at most 1 host"),
        ("max_mem_per_host = 2000", {"tasks": 4, "mem_mb": 1000}, [(2, 2000), (2, 2000)]),
        ("max_mem_per_host = 2000", {"exclusive": True}, [(1, 2000)]),
    ],
)
def test_a_queues_bounds_shape_the_allocation(bounds, asked, shares):
    rig = Rig(f"[queues.normal]\n{bounds}", hosts=4)
    job = rig.submit(**asked)
    if rig.round():
        assert sorted((share.tasks, share.mem_mb) for share in rig.jobs[job].allocation.shares) == shares
    else:
        assert shares in reason(rig, job).text


def test_the_config_gives_hosts_tags_and_resources():
    rig = Rig("[hosts.'w[2-3]']\ntags = 'ib'\nresources = {fpga = 1}", hosts=2)
    jobs = [rig.submit("select[ib] rusage[fpga=1]") for _ in range(2)]
    assert rig.round() == jobs[:1]
    rig.host()
    assert rig.round() == jobs[1:]
    assert [rig.jobs[job].allocation.shares[0].host for job in jobs] == ["w2", "w3"]


class SiteChaos(Chaos):
    def configure(self):
        bounds = "max_hosts = 2\nmax_mem_per_cpu = 1500\nmax_mem_per_host = 5000\ndefault_time = 300"
        text = f"""
            [scheduler]
            picker = "{self.rng.choice(["fairshare", "adaptive"])}"
            [queues.normal]
            {bounds}
            [queues.low]
            {bounds}
            [queues.high]
            priority = 9
            preempts = ["low"]
            preempt_mode = "cancel"
            {bounds}
            [projects.q]
            [projects.p]
            parent = "q"
            [limits.lab]
            users = ["@lab"]
            cpus = 6
            [budgets.each]
            per = ["user"]
            cpu_hours = 0.7
            period = "10m"
        """
        self.commit(commands.ApplyConfig(config_of(text)))
        self.commit(commands.NoteGroups(("lab",), {user: {"lab": self.rng.random() < 0.5} for user in USERS}))


@pytest.mark.parametrize("seed", [2])
def test_no_workload_passes_a_bound_and_no_cache_or_restart_changes_a_decision(seed):
    def check(chaos, decisions):
        for share in (share for each in decisions if isinstance(each, Dispatch) for share in each.allocation.shares):
            assert share.mem_mb + share.assured_mb <= 5000
        promised = Counter()
        for job in chaos.live():
            attempt = job.live_attempt
            assert len(attempt.allocation.shares) <= 2
            mem, cpus = (
                sum(each.mem_mb + each.assured_mb for each in attempt.allocation.shares),
                rates(attempt.allocation)[0],
            )
            assert job.spec.exclusive or mem <= 1500 * cpus
            promised[job.user] += cpus * max(attempt.started + job.spec.time_limit - chaos.now, 0)
        assert max(promised.values(), default=0) <= 0.7 * 3600 + 1

    def reload(chaos, decisions):
        chaos.core = Core.load(chaos.core.save(), caching=False)

    runs = [SiteChaos(seed, races=False, watch=watch).play(120) for watch in (check, reload)]
    assert runs[0].decisions == runs[1].decisions
    assert any(
        getattr(each, "reason", None) and each.reason.code == "budget" for some in runs[0].decisions for each in some
    )
