"""The suites of real processes. Those that start a cluster are marked `soak`."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from hasched.cli.main import main
from hasched_soak import chaos
from hasched_soak.evidence import SIGNAL, Plan
from hasched_soak.real import release
from hasched_soak.real.jobs import LONG, MarkingJobs
from tests.soak.processes import lives
from tests.support.cluster import wait_until

SOAK = [sys.executable, "-m", "hasched", "soak"]
HARD_FAULTS, SEED_OF_ALL = ["change-*", "rejoin-*", "roll-back-*", "recover"], "58"


def soak(folder, *words):
    """The exit code and the report."""
    done = subprocess.run([*SOAK, *words, "--out", str(folder), "--json"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    assert not processes_in(folder)
    return done.returncode, json.loads(done.stdout)


def violations(report):
    return [each for case in report["cases"] for each in case["violations"]]


def processes_in(folder):
    return [each for each in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(each.info["cmdline"] or ())]


def test_the_list_has_every_role_and_can_be_narrowed(capsys):
    assert main(["soak", "sequential", "--list", "--json", "--only", "*-kill,million-array"]) == 0
    roles = ("leader", "follower", "scheduler", "agent", "keeper", "everything")
    names = [each["name"] for each in json.loads(capsys.readouterr().out)]
    assert names == [*(f"{role}-kill" for role in roles), "million-array"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["sequential", "--only", "leader-kil"], "did you mean 'leader-kill'?"),
        (["chaos", "--duration", "1s"], "--duration must be from 20s"),
        (["chaos", "--plant", "nothing"], "ignore-keys"),
        (["chaos", "--only", "rollback"], "roll-back-controller"),
        (["chaoss"], "did you mean 'chaos'?"),
    ],
)
def test_bad_options_name_the_fix(words, said, capsys):
    assert main(["soak", *words]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("seconds", [20, 60, 1800])
def test_every_seed_has_its_own_schedule_with_enough_faults(seconds):
    schedules = [chaos.schedule(seed, seconds) for seed in range(50)]
    assert schedules[3] == chaos.schedule(3, seconds)
    assert len(set(map(tuple, schedules))) == 50
    assert min(map(len, schedules)) >= chaos.demands(seconds).faults >= seconds // 6


@pytest.mark.parametrize(("attempt", "code"), [(1, 1), (2, 9)])
def test_the_job_script_writes_its_marks(tmp_path, attempt, code):
    jobs, plan = MarkingJobs(tmp_path / "it's a folder"), Plan(name="j", seconds=0.2, code=9, fails=1)
    env = {"HASCHED_JOB_ID": "5", "HASCHED_ATTEMPT": str(attempt), "HASCHED_HOST": "w2", "CUDA_VISIBLE_DEVICES": "1,3"}
    began = jobs.now()
    assert subprocess.run(jobs.command(plan), env=env | {"PATH": os.environ["PATH"]}).returncode == code
    start, alive, end = jobs.new_marks()
    assert [each.kind for each in (start, alive, end)] == ["start", "alive", "end"]
    assert (end.job, end.attempt, end.host, end.gpus, end.code) == (5, attempt, "w2", (1, 3), plan.exit_code(attempt))
    assert began - 0.02 <= start.time <= end.time - 0.18 <= jobs.now()
    assert jobs.new_marks() == []


def test_the_job_script_marks_a_signal_and_goes_on(tmp_path):
    jobs, plan, kinds = MarkingJobs(tmp_path), Plan(name="j", seconds=LONG, code=9), []
    env = {"HASCHED_JOB_ID": "5", "HASCHED_ATTEMPT": "1", "HASCHED_HOST": "w2", "PATH": os.environ["PATH"]}

    def wrote(kind):
        kinds.extend(mark.kind for mark in jobs.new_marks())
        return kind in kinds

    with subprocess.Popen(jobs.command(plan), env=env, process_group=0) as task:
        try:
            wait_until(lambda: wrote("start"), "the start")
            os.killpg(task.pid, signal.Signals[f"SIG{SIGNAL}"])
            wait_until(lambda: wrote("signal"), "the signal's mark")
        finally:
            jobs.finish(plan)
    assert (task.returncode, wrote("end"), kinds.count("signal")) == (9, True, 1)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_heavy_user_harms_nobody(tmp_path):
    code, report = soak(tmp_path, "sequential", "--seed", "1", "--only", "heavy-*,rules-outlive-failover")
    assert (code, violations(report)) == (0, [])
    assert report["figures"]["probes"] > report["figures"]["floods"] >= 12
    assert report["figures"]["users_shut_out"] == 4


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_short_sequence(tmp_path):
    only = "leader-kill,follower-wipe,scheduler-kill,agent-kill,keeper-kill,leader-dies-before-reply,leader-disk-fills"
    only += ",sweep-outlives-failover,schedules-outlive-failover,containers-*"
    code, report = soak(tmp_path, "sequential", "--seed", "1", "--only", only)
    assert (code, violations(report)) == (0, [])
    assert len(report["cases"]) == 11
    assert sorted(path.name for path in tmp_path.iterdir()) == ["junit.xml", "report.json", "timeline.html"]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_replicas_of_two_levels_agree_and_one_that_diverges_resyncs(tmp_path):
    code, report = soak(tmp_path, "sequential", "--seed", "1", "--only", "mixed-versions,replica-diverges")
    assert (code, violations(report)) == (0, [])


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_last_release_is_upgraded_under_load(tmp_path):
    if reason := release.why_unavailable():
        pytest.skip(reason)
    code, report = soak(tmp_path, "sequential", "--seed", "1", "--only", "rolling-upgrade")
    assert (code, violations(report)) == (0, [])
    assert [(case["name"], case["skipped"]) for case in report["cases"]] == [
        ("rolling-upgrade", False),
        ("recordings-1", False),
    ]


def test_without_the_history_the_upgrade_has_a_reason_to_be_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(release, "CHECKOUT", tmp_path)
    assert "takes release 0.1.0 from the history" in release.why_unavailable()


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_short_chaos(tmp_path):
    code, report = soak(tmp_path, "chaos", "--seed", "1", "--duration", "60s")
    assert (code, violations(report)) == (0, [])
    assert report["figures"]["faults"] >= 10
    assert report["figures"]["decisions_replayed"] > 0


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("bug", "scenario", "promise"),
    [
        ("ignore-suspend", "orders-outlive-failover", "P1"),
        ("ignore-keys", "leader-dies-before-reply", "P2"),
        ("restart-means-reboot", "forking-job-cancelled", "P4"),
        ("renumber-cards", "follower-skew", "P5"),
        ("read-locally", "deposed-leader-is-asked", "P7"),
        ("unrecorded-policy", "whole-cluster-job", "P9"),
        ("spare-children", "rules-outlive-failover", "P1"),
        ("one-pool", "heavy-streams", "P10"),
    ],
)
def test_a_planted_bug_is_caught(tmp_path, bug, scenario, promise):
    code, report = soak(tmp_path, "sequential", "--seed", "1", "--only", scenario, "--plant", bug)
    assert code == 1
    assert promise in {each["promise"] for each in violations(report)}
    assert f"--only {scenario} --plant {bug}" in report["cases"][0]["repeat"]
    assert list(tmp_path.glob("run-*/cluster1/logs/c1.log"))


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("fault", "bugs", "rules"),
    [
        ("change-at-new-leader", ["change-before-commit"], {"early_change"}),
        ("change-cut-short", ["keep-truncated-change"], {"membership_differs"}),
        (
            "rejoin-after-change",
            ["rejoin-by-settings", "ignore-members-in-snapshot"],
            {"hasty_rejoin", "membership_differs"},
        ),
    ],
)
def test_chaos_catches_each_hazard_of_a_change_of_the_controllers(tmp_path, fault, bugs, rules):
    planted = [word for bug in bugs for word in ("--plant", bug)]
    code, report = soak(tmp_path, "chaos", "--seed", "1", "--duration", "20s", "--only", fault, *planted)
    assert code == 1
    assert rules <= {each["rule"] for each in violations(report)}


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_chaos_with_those_faults_and_with_a_rollback_and_a_recovery_finds_nothing(tmp_path):
    code, report = soak(tmp_path, "chaos", "--seed", SEED_OF_ALL, "--duration", "20s", "--only", ",".join(HARD_FAULTS))
    assert (code, violations(report)) == (0, [])


def test_that_seed_deals_each_of_them():
    kinds = chaos.chosen(HARD_FAULTS)
    assert {blow.kind for blow in chaos.schedule(int(SEED_OF_ALL), 20, kinds)} == set(kinds) and len(kinds) == 5


@pytest.mark.soak
def test_ctrl_c_leaves_no_process(tmp_path):
    def notes():
        return tmp_path.glob("*/logs/harness.log")

    words = ["chaos", "--seed", "1", "--duration", "10m", "--only", "pause-controller", "--out", str(tmp_path)]
    with subprocess.Popen([*SOAK, *words]) as run:
        try:
            wait_until(lambda: any("begin pause" in log.read_text() for log in notes()), "a paused process", 120)
            tree = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.send_signal(signal.SIGINT)
    assert run.returncode == 130
    assert len(tree) >= 6
    assert [each for each in tree if each.is_running()] + processes_in(tmp_path) == []


@pytest.mark.soak
@pytest.mark.parametrize("victim", ["group", "working process"])
def test_a_killed_harness_leaves_no_process(tmp_path, victim):
    def has_jobs():
        return any(marks.stat().st_size for marks in tmp_path.glob("*/jobs/marks"))

    words = ["chaos", "--seed", "1", "--duration", "10m", "--out", str(tmp_path)]
    with psutil.Popen([*SOAK, *words], process_group=0) as run:
        try:
            wait_until(has_jobs, "a job", 120)
            tree = run.children(recursive=True)
            if victim == "group":
                os.killpg(run.pid, signal.SIGKILL)
            else:
                run.children()[0].kill()
            assert run.wait(60) == (-signal.SIGKILL if victim == "group" else 128 + signal.SIGKILL)
        finally:
            if run.poll() is None:
                run.terminate()
    assert len(tree) >= 10
    wait_until(lambda: not any(map(lives, tree)) and not processes_in(tmp_path), "every process to end")
