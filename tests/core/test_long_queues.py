"""A round finds every job that can start in a queue of any length, and looks at few of those that cannot."""

import os
import random

import pytest

from hasched.core import Core
from hasched.core.rounds import shortlist
from hasched.core.shapes.catalog import Catalog
from hasched.core.world.fairshare import FairLedger
from hasched.core.world.ledger import Ledger
from hasched.model.cluster import FairUsage
from hasched.model.decisions import Dispatch, Preempt, Resume
from hasched.model.events import ResourceValues
from tests.core.chaos import Chaos
from tests.core.rig import Rig, gpus

SEEDS = [
    pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 1))
    for seed in range(int(os.environ.get("HASCHED_TEST_SEEDS", 6)))
]
MANY = 120
KINDS = {
    "time": lambda n: {"gpus": 1, "time_limit": 600 + n},
    "mem": lambda n: {"gpus": 1, "mem_mb": 100 + n},
    "select": lambda n: {"request": f"select[mem>{12000 + n}] rusage[mem={100 + n}]"},
    "load": lambda n: {"request": f"select[ut<{(n + 1) / 1000}]"},
    "share": lambda n: {"gpu_percent": 10, "gpu_mem_mb": 100 + n},
    "licence": lambda n: {"request": "rusage[lic=1]", "mem_mb": 100 + n},
    "host": lambda n: {"only_hosts": ("full",), "mem_mb": 100 + n},
    "wide": lambda n: {"tasks": 6, "mem_mb": 100 + n},
}


@pytest.fixture(autouse=True)
def _queues_are_long_sooner(monkeypatch):
    monkeypatch.setattr(shortlist, "LONG", 50)
    monkeypatch.setattr(shortlist, "FRONT", 8)


def settle(rig):
    started = rig.round()
    while rig.last.next_due == rig.now:
        started += rig.round()
    return started


def busy(config="", **options):
    """One host is full. The other has three CPUs free, but no GPU and half of its memory."""
    rig = Rig(f'{config}\n[resources.lic]\nscope = "shared"\ntotal = 1', core=Core(), **options)
    rig.host("full")
    rig.host("gpu", gpus=gpus(1))
    rig.start(cpus=4, only_hosts=("full",), time_limit=5000)
    rig.start("rusage[lic=1]", gpus=1, mem_mb=8000, time_limit=5000)
    rig.push(ResourceValues(rig.now, "gpu", {"ut": 0.5}))
    return rig


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_starts_behind_many_that_are_not_looked_at_again(kind, monkeypatch):
    rig = busy("[scheduler]\nbackfill_depth = 100")
    for n in range(MANY):
        rig.submit(**KINDS[kind](n))
    assert (settle(rig), rig.round()) == ([], [])
    rig.now += 10 * 86400
    searches = count_calls(monkeypatch, shortlist.pending, "search_for")
    rig.start(user="bob", time_limit=60, mem_mb=10)
    assert len(searches) < 20


@pytest.mark.parametrize("picker", ["fcfs", "adaptive"])
def test_a_short_job_backfills_behind_many_that_fit_but_are_too_long(picker, monkeypatch):
    rig = Rig(f'[scheduler]\npicker = "{picker}"\nbackfill_depth = 100', hosts=1, core=Core())
    rig.start(time_limit=1000)
    wide = rig.submit(cpus=4, time_limit=60)
    for n in range(MANY):
        rig.submit(time_limit=2000 + n)
    assert settle(rig) == []
    searches = count_calls(monkeypatch, shortlist.pending, "search_for")
    rig.start(time_limit=900)
    assert len(searches) < 20
    assert rig.why(wide + MANY).code == "behind_reservation"


def test_a_burst_is_taken_in_over_several_rounds_and_hides_nothing(monkeypatch):
    monkeypatch.setattr(shortlist, "MAX_NEW", 30)
    rig = busy('[scheduler]\npicker = "fcfs"')
    for n in range(MANY):
        rig.submit(**KINDS["mem"](n))
    job = rig.submit(time_limit=60)
    assert (rig.round(), rig.last.next_due, settle(rig)) == ([], rig.now, [job])


def test_jobs_behind_the_front_start_in_the_pickers_order():
    rig = Rig('[scheduler]\npicker = "priority"', core=Core())
    rig.host(cpus=1, gpus=gpus(1))
    rig.host(cpus=50)
    rig.start(gpus=1)
    for n in range(MANY):
        rig.submit(priority=9, **KINDS["time"](n))
    jobs = [rig.submit(user=f"u{n % 3}", priority=n % 4, time_limit=60 + n % 7) for n in range(70)]
    assert settle(rig) == sorted(jobs, key=lambda job: (-rig.jobs[job].priority, job))[:50]


def test_a_blocked_job_deep_in_the_queue_keeps_its_reservation_on_other_hosts():
    rig = Rig('[scheduler]\npicker = "fcfs"', core=Core())
    rig.host("gpu", cpus=1, gpus=gpus(1))
    rig.host("plain")
    rig.start(gpus=1, time_limit=5000)
    rig.start(time_limit=1000)
    for n in range(MANY):
        rig.submit(**KINDS["time"](n))
    wide = rig.submit(cpus=4)
    assert settle(rig) == []
    reason = rig.pend(time_limit=2000)
    assert (reason.code, reason.details["job"]) == ("behind_reservation", wide)


def test_a_host_that_joins_a_long_queue_takes_its_jobs_and_few_shapes_are_compiled_again(monkeypatch):
    rig = busy('[scheduler]\npicker = "fcfs"')
    jobs = [rig.submit(only_hosts=("full*",), mem_mb=100 + n) for n in range(MANY)]
    assert (settle(rig), rig.why(jobs[0]).code) == ([], "resources")
    rig.start(time_limit=1, mem_mb=1)
    compiled, charged = count_calls(monkeypatch, Catalog, "compile"), count_calls(monkeypatch, Ledger, "charge")
    rig.host("another")
    assert (rig.round(), charged) == ([], [])
    rig.host("full2")
    assert rig.round() == jobs[:4]
    assert len(compiled) < 20


class Growing(Chaos):
    """Hosts join often, under names that sort before the others."""

    def act(self):
        if self.rng.random() < 0.04:
            self.join(f"v{self.rng.randrange(100)}")
        super().act()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_table_of_demands_and_joining_by_a_column_change_no_decision(seed, monkeypatch):
    def reload(chaos, _):
        if len(chaos.decisions) % 7 == seed % 7:
            chaos.core = Core.load(chaos.core.save())

    bounds = {"LONG": 2, "FRONT": 1, "LEADING": 1, "MAX_NEW": 2, "MAX_RANKED_STARTS": 2, "_FEW": 1, "_MISLED": 1}
    for name, value in bounds.items():
        monkeypatch.setattr(shortlist, name, value)
    chaos = Growing(seed).play(120)
    assert Growing(seed, Core(seed, caching=False)).play(120).decisions == chaos.decisions
    assert Growing(seed, watch=reload).play(120).decisions == chaos.decisions


@pytest.mark.parametrize("seed", SEEDS)
def test_a_long_queue_misses_no_start(seed, monkeypatch):
    for name, value in {"LONG": 2, "FRONT": 1}.items():
        monkeypatch.setattr(shortlist, name, value)
    chaos = Chaos(seed)
    for _ in range(6):
        chaos.play(15).settle()
        with monkeypatch.context() as patch:
            patch.setattr(shortlist, "LONG", 1000)
            twin = Core.load(chaos.core.save(), caching=False)
            decided = twin.run_round(chaos.now).decisions
        assert not [each for each in decided if isinstance(each, Dispatch | Preempt | Resume)]


def test_a_projects_usage_is_exact_and_costs_a_look_only_at_the_users_that_changed(monkeypatch):
    rng, kept, looks = random.Random(1), FairLedger(), count_calls(monkeypatch, FairLedger, "of_user")
    for _ in range(200):
        kept.record(FairUsage("p", f"u{rng.randrange(30)}", rng.random() * 10 ** rng.randrange(20), 0.0))
        looks.clear()
        total, fresh = kept.of_project("p", 5.0), FairLedger()
        assert len(looks) == 1
        fresh.ended = kept.ended
        assert total == fresh.of_project("p", 5.0)
