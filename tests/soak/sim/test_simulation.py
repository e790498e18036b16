"""`hasched soak sim`: seeds pass, repeat exactly, and fail where the product is given a bug."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
from msgspec.structs import replace

from hasched.model.errors import Invalid
from hasched_soak.report import describe
from hasched_soak.sim import faults, trial
from hasched_soak.sim.bugs import BUGS, greedy_scheduler
from hasched_soak.sim.cli import main
from hasched_soak.sim.controller import SimController
from hasched_soak.sim.faults import SimFault, SimFaultKind
from hasched_soak.sim.trial import simulate
from hasched_soak.sim.worker import SimWorker
from hasched_soak.workload import MixedLoad
from tests.soak.processes import lives
from tests.support.cluster import wait_until


async def replace_the_leader_on_slow_disks(fault, node):
    """The request to remove it reaches its heir while that is still syncing its first entry."""
    with ExitStack() as stack:
        for each in fault._cluster.controllers:
            stack.enter_context(each.slowed(0.2))
        await fault.replace(fault._cluster.last_leader() or node)


async def kill_the_leader_of_a_host(state, fault, node):
    for _ in range(100):
        replica = (leader := fault._cluster.last_leader() or node).replica
        if replica and any(host.state == state for host in replica.state.pool_hosts.values()):
            break
        await asyncio.sleep(0.05)
    await fault.kill(leader)


# The whole storm meets these bugs in only some seeds, and any change to the product shifts which. So that no test rests
# on luck, each gets the fault that it needs, among harmless ones.
PROVOKED_BY = {
    "answer-before-sync": SimFaultKind(1, SimController, SimFault.black_out, 1),
    "change-before-commit": SimFaultKind(3, SimController, replace_the_leader_on_slow_disks, 1),
    "rejoin-by-settings": SimFaultKind(3, SimController, SimFault.grow, 1),
    "keep-truncated-change": SimFaultKind(3, SimController, SimFault.interrupt_change, 1),
    "ignore-members-in-snapshot": SimFaultKind(3, SimController, SimFault.replace, 1),
    "ignore-suspend": SimFaultKind(1, SimWorker, SimFault.skew, 5),
    "ignore-cancel": SimFaultKind(1, SimWorker, SimFault.skew, 5),
    "spare-disowned": SimFaultKind(0.4, SimWorker, SimFault.isolate, 25),
    "deaf-to-clients": SimFaultKind(1, SimWorker, SimFault.skew, 5),
    "never-abandon": SimFaultKind(1, SimWorker, SimFault.skew, 5),
    "start-host-again": SimFaultKind(9, SimController, partial(kill_the_leader_of_a_host, "starting"), 1),
    "trust-earlier-stop": SimFaultKind(9, SimController, partial(kill_the_leader_of_a_host, "stopping"), 1),
    "catch-up-due-times": SimFaultKind(1, SimController, SimFault.black_out, 12),
    "drop-requeue-changes": SimFaultKind(1, SimWorker, SimFault.skew, 5),
    "skip-journal": SimFaultKind(3, SimWorker, SimFault.kill_keeper, 0),
    "lose-at-hang-up": SimFaultKind(1, SimWorker, SimFault.kill, 3),
    "skip-barrier": SimFaultKind(1, SimController, SimFault.split, 4),
    "report-once": SimFaultKind(1, SimController, SimFault.black_out, 2),
}
NEED_LONG_JOBS = ("ignore-cancel", "spare-disowned")
NEED_A_POOL = ("start-host-again", "trust-earlier-stop")
HARMLESS = SimFaultKind(1, SimController, SimFault.kill_scheduler, 0)
TRIES = 60


def broken(outcome):
    return [describe(violation) for violation in outcome.case.violations]


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 40))])
def test_a_seed_keeps_every_promise(seed):
    outcome = simulate(seed, 60)
    assert broken(outcome) == [], outcome.case.repeat
    assert outcome.case.figures["faults"] >= 12
    assert outcome.case.figures["attempts_started"] >= 6


@pytest.mark.slow
def test_the_load_holds_suspends_and_signals_jobs():
    cases = (simulate(seed, 60).case for seed in range(1, TRIES))
    assert any(all(case.figures[name] for name in ("holds", "suspensions", "signals_taken")) for case in cases)


@pytest.mark.slow
def test_the_storm_adds_and_removes_controllers():
    cases = (simulate(seed, 30).case for seed in range(1, TRIES))
    assert any(case.figures.get("controllers_added") and case.figures.get("controllers_removed") for case in cases)


@pytest.mark.slow
def test_a_seed_gives_one_trace_in_any_process(tmp_path):
    def traces(hash_seed, *more):
        words = ["soak", "sim", "--seed", "7", "--seeds", "2", "--duration", "20s", "--json", "--out", tmp_path, *more]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        done = subprocess.run([sys.executable, "-m", "hasched", *words], env=env, capture_output=True, check=True)
        return [case["note"] for case in json.loads(done.stdout)["cases"]]

    here = [simulate(seed, 20).case.note for seed in (8, 7)][::-1]
    assert traces("1") == traces("2", "--jobs", "2") == here
    assert here[0] != here[1]


def test_a_failure_keeps_its_log_and_says_how_to_repeat_it(tmp_path, capsys):
    assert main(["--seed", "1", "--duration", "20s", "--plant", "clock-in-apply", "--out", str(tmp_path)]) == 1
    assert "repeat with: hasched soak sim --seed 1 --duration 20s --plant clock-in-apply" in capsys.readouterr().out
    assert "P6 entry_differs" in (tmp_path / "logs" / "1.log").read_text()
    assert json.loads((tmp_path / "logs" / "1.json").read_text())["faults"]
    assert "<failure" in (tmp_path / "junit.xml").read_text()


def test_too_few_faults_and_too_little_load_fail(monkeypatch):
    monkeypatch.setattr(faults, "FIRST_BLOW", 19.0)
    monkeypatch.setattr(trial, "CLIENTS", 0)
    assert {each.rule for each in simulate(1, 20).case.violations} == {"too_few_faults", "too_little_load"}


@pytest.mark.parametrize("place", ["worker.keeper.machine.KeeperMachine.gone", "scheduler.driver.CoreDriver.step"])
def test_an_exception_in_the_product_fails_the_run(monkeypatch, place):
    monkeypatch.setattr(f"hasched.{place}", lambda *_: 1 / 0)
    monkeypatch.setattr(trial, "DRAIN_SECONDS", 1.0)
    assert any("run crash" in each and "ZeroDivisionError" in each for each in broken(simulate(1, 20)))


@pytest.mark.slow
def test_a_recording_without_decisions_fails(monkeypatch):
    monkeypatch.setattr(trial.Replay, "upcoming", lambda _: None)
    cases = (simulate(seed, 20).case for seed in range(1, TRIES))
    recorded = next(case for case in cases if "recordings_verified" in case.figures)
    assert [each.rule for each in recorded.violations] == ["nothing_recorded"]


@pytest.mark.parametrize("words", ["--duration 5s", "--duration 2h", "--seeds 0", "--jobs 1000", "--plant nothing"])
def test_bad_options_are_refused(words):
    with pytest.raises(Invalid, match=words.split()[0]):
        main(words.split())


def test_every_promise_has_a_bug():
    assert sorted({bug.promise for bug in BUGS.values()}) == [f"P{number}" for number in range(1, 10)]


@pytest.mark.soak
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught_as_a_violation_of_its_promise(monkeypatch, name):
    if name in PROVOKED_BY:
        monkeypatch.setattr(faults, "KINDS", (PROVOKED_BY[name], HARMLESS))
        monkeypatch.setattr(faults, "KINDS_KEPT", 1)
    if name in NEED_A_POOL:
        monkeypatch.setattr("hasched_soak.sim.variety.POOLS", ("provider",))
    if name in NEED_LONG_JOBS:
        plan = MixedLoad._plan
        monkeypatch.setattr(MixedLoad, "_plan", lambda *args: replace(plan(*args), seconds=40.0))

    def is_caught(seed):
        return any(each.promise == BUGS[name].promise for each in simulate(seed, 30, [name]).case.violations)

    seed = next(filter(is_caught, range(1, TRIES)), None)
    assert seed is not None
    assert broken(simulate(seed, 30)) == []


@pytest.mark.soak
def test_the_recheck_alone_stops_a_scheduler_that_overbooks():
    def was_refused(outcome):
        return any("has no room for its CPUs" in line for line in outcome.log)

    with greedy_scheduler():
        outcome = next(filter(was_refused, (simulate(seed, 30) for seed in range(1, TRIES))))
    assert not [each for each in outcome.case.violations if each.promise == "P5"]


@pytest.mark.soak
def test_ctrl_c_leaves_no_process_behind(tmp_path):
    words = ["soak", "sim", "--seeds", "1000", "--jobs", "2", "--out", tmp_path]
    with psutil.Popen([sys.executable, "-m", "hasched", *words], stderr=subprocess.PIPE, process_group=0) as run:
        try:
            wait_until(
                lambda: [sum(each.cpu_times()[:2]) > 0.1 for each in run.children()] == [True, True], "two seeds"
            )
            children = run.children()
        finally:
            os.killpg(run.pid, signal.SIGINT)
        assert b"Traceback" not in run.communicate()[1]
    assert run.returncode == 130
    assert not [child for child in children if child.is_running()]


@pytest.mark.soak
def test_a_kill_leaves_no_process_behind(tmp_path):
    words = ["soak", "sim", "--seeds", "4", "--duration", "1h", "--jobs", "2", "--out", tmp_path]
    with psutil.Popen([sys.executable, "-m", "hasched", *words]) as run:
        try:
            wait_until(lambda: len(run.children()) == 2, "two seeds")
            children = run.children()
        finally:
            run.kill()
    wait_until(lambda: not any(map(lives, children)), "the seeds to be given up", 10)
