"""However many or costly one user's jobs are, a round does a bounded part of them, and in time all."""

import pytest

from hasched.core import Core, request
from hasched.core.rounds import pending, shortlist
from hasched.core.shapes.catalog import Catalog
from hasched.core.world import backlog, intake, world
from hasched.model.decisions import Binding
from hasched.model.errors import Invalid
from hasched.model.events import ResourceValues
from tests.core.chaos import Chaos
from tests.core.rig import Rig
from tests.core.test_long_queues import KINDS, SEEDS, busy, count_calls

ALLOWANCE = 10
DEAR = {
    "gauge": lambda n: {"request": f"select[ut>2 || slots<0 || mem<{n}]"},
    "alternatives": lambda n: {"request": f"{{rusage[ngpus=1]}} || {{slots>{5 + n}}}"},
    "required host": lambda n: {"include_hosts": ("full",), "mem_mb": 100 + n},
    "never": lambda n: {"cpus": 5 + n},
}


@pytest.fixture(autouse=True)
def _small_allowance(monkeypatch):
    monkeypatch.setattr(intake, "ALLOWANCE", ALLOWANCE)


def come_to_rest(rig):
    """The jobs that start until no round is due within the minute."""
    started = rig.round()
    for _ in range(1000):
        if rig.last.next_due is None or rig.last.next_due > rig.now + 60:
            return started
        rig.now = rig.last.next_due
        started += rig.round()
    raise AssertionError("rounds go on though nothing changes")


@pytest.mark.parametrize("kind", [*DEAR, "mem", "select", "load"])
def test_no_round_tries_more_than_a_part_of_a_flood_and_another_users_job_starts_in_the_first(kind, monkeypatch):
    rig = busy('[scheduler]\npicker = "fcfs"')
    flood = [rig.submit(**(DEAR | KINDS)[kind](n)) for n in range(20 * ALLOWANCE)]
    searches = count_calls(monkeypatch, pending, "search_for")
    rig.start(user="bob", time_limit=60, mem_mb=10)
    assert len({group for _, group, *_ in searches}) <= 3 * ALLOWANCE + 1
    assert come_to_rest(rig) == []
    assert {group.lead.id for _, group, *_ in searches} >= set(flood)
    if kind in DEAR:
        searches.clear()
        rig.start(user="bob", time_limit=60, mem_mb=10)
        assert len({group for _, group, *_ in searches}) <= 3 * ALLOWANCE + 1


def test_the_last_of_many_costly_jobs_starts_once_its_gauge_allows():
    rig = Rig(hosts=1, core=Core())
    rig.push(ResourceValues(rig.now, "w1", {"ut": 0.0}))
    jobs = [rig.submit(f"select[ut=={n / 100}]") for n in range(1, 100)]
    assert come_to_rest(rig) == []
    rig.push(ResourceValues(rig.now, "w1", {"ut": 0.99}))
    assert come_to_rest(rig) == jobs[-1:]


def test_a_users_own_order_holds_in_a_burst():
    rig = Rig(hosts=1, cpus=1, core=Core())
    for n in range(100):
        rig.submit(mem_mb=1 + n)
    urgent = rig.submit(preference=1)
    assert come_to_rest(rig) == [urgent]


@pytest.mark.parametrize("seed", SEEDS)
def test_caches_and_snapshots_change_no_decision_and_no_start_is_missed(seed, monkeypatch):
    def reload(chaos, _):
        if len(chaos.decisions) % 7 == seed % 7:
            chaos.core = Core.load(chaos.core.save())

    monkeypatch.setattr(intake, "ALLOWANCE", 1 + seed % 3)
    monkeypatch.setattr(backlog, "MANY_WOKEN", 1)
    monkeypatch.setattr(shortlist, "LONG", 2 if seed % 2 else 200)
    chaos = Chaos(seed).play(120)
    assert Chaos(seed, Core(seed, caching=False)).play(120).decisions == chaos.decisions
    monkeypatch.setattr(world, "MAX_COMPILED", 20)
    assert Chaos(seed, watch=reload).play(120).decisions == chaos.decisions
    chaos.settle()
    for _ in range(200):
        chaos.now += intake.ROTATE_EVERY
        chaos.settle()
    monkeypatch.setattr(intake, "ALLOWANCE", 1000)
    decided = Core.load(chaos.core.save())
    decided.push([ResourceValues(chaos.now, "nobody", {"new": 1})])
    assert not [each for each in decided.run_round(chaos.now).decisions if isinstance(each, Binding)]


def test_the_weight_of_requests_is_bounded_and_not_their_length():
    compound = "||".join(["{" + "+".join(["1*{}"] * 4) + "}"] * 4)
    assert request.weight(request.combine((compound, "&&".join(["slots>0"] * 450)))) == 16 * 11
    distinct = "&&".join(f"hname!=n{n}" for n in range(300))
    assert request.weight(request.combine((distinct,))) == 908
    with pytest.raises(Invalid, match="too costly to try"):
        request.combine((compound, distinct))
    with pytest.raises(Invalid, match="characters in all"):
        request.combine((distinct,) * 4)


def test_a_listing_compiles_no_costly_job(monkeypatch):
    rig = Rig(hosts=1, core=Core())
    job = rig.submit("&&".join(f"slots>{n}" for n in range(300)))
    compiled = count_calls(monkeypatch, Catalog, "compile")
    assert (rig.core.why(job, rig.now, brief=True).reason.code, compiled) == ("not_examined", [])
    assert rig.why(job).code == "never_fits"


@pytest.mark.parametrize("change", ["config", "host"])
def test_a_change_of_the_cluster_recompiles_a_flood_in_parts(change, monkeypatch):
    rig = busy('[scheduler]\npicker = "fcfs"')
    flood = [rig.submit(**KINDS["mem"](n)) for n in range(30 * ALLOWANCE)]
    assert come_to_rest(rig) == []
    rig.configure('[scheduler]\npicker = "priority"') if change == "config" else rig.host("late", cpus=1, mem_mb=10)
    compiled = count_calls(monkeypatch, Catalog, "compile")
    rig.start(user="bob", time_limit=60, mem_mb=10)
    assert len(compiled) <= 3 * ALLOWANCE + 1
    assert come_to_rest(rig) == []
    assert len(compiled) >= len(flood)
