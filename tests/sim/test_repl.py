import contextlib
import os
import pty
import re
import select
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hasched.model.errors import Invalid
from hasched.sim import debugger
from hasched.sim.repl import Repl
from hasched.sim.runs import steps_of
from hasched.sim.scenario import read_scenario
from hasched.sim.simulation import Simulation
from hasched.sim.words import Words
from tests.support.cluster import HASCHED, clean_environment

ROOT = Path(__file__).parents[2]
STUCK = ROOT / "examples/stuck.toml"
BUSY = """
workers = [{count = 3, cpus = 4, gpus = 2}]
jobs = [
  {name = "wide", count = 4, every = 35, tasks = 5, max_tasks = 7, run = 70, time_limit = 90, user = "ann"},
  {count = 12, every = 11, run = 40, time_limit = 60, user = "bob", request = "rusage[licence=1]"},
  {at = 5, array = "1-6%2", gpus = 1, gpu_percent = 40, run = 25, user = "cy"},
  {at = 50, count = 2, every = 60, cpus = 4, run = 20, queue = "urgent"},
  {after = "wide", run = 5},
]
scheduler.picker = "fairshare"
queues.normal.default = true
queues.urgent = {priority = 9, preempts = ["normal"], preempt_grace = 5}
limits.each = {per = ["user"], cpus = "75%"}
resources.licence = {scope = "shared", total = 2}
"""

commands = st.one_of(
    st.sampled_from(
        ["step", "step 7", "back", "back 9", "restart", "continue", "delete all", "until +30", "until -45"]
    ),
    st.sampled_from(["summary", "job", "queue", "worker", "worker w1", "resource", "limit all", "config"]).map(
        "info ".__add__
    ),
    st.tuples(st.sampled_from(["why", "info job", "break job", "break time"]), st.integers(0, 28)).map("%s %d".__mod__),
    st.sampled_from(["break decision preempt", "break event job_ended", "help", "nonsense"]),
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(commands, min_size=8, max_size=30))
def test_no_mix_of_commands_changes_a_decision(lines):
    workload = read_scenario(BUSY, "busy")
    expected = [(step.time, step.decisions) for step in steps_of(Simulation(workload))]
    run = Simulation(workload, tracing=True)

    def check(step):
        assert (step.time, step.decisions) == expected[repl.debugger.steps - 1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(debugger, "CHECKPOINT_EVERY", 2)
        patch.setattr(debugger, "MAX_CHECKPOINTS", 6)
        repl = Repl(run, Words(0, workload.names), lambda part: None, check)
        for line in [*lines, "delete all", "continue"]:
            with contextlib.suppress(Invalid):
                repl.execute(line)
    assert repl.debugger.steps == len(expected) and len(repl.debugger.checkpoints) <= 6


def test_the_walk_through_in_the_docs_runs_as_written(sim, monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(
        r"```console\n\$ hasched sim (.*)\n((?:.*\n)*?)```", (ROOT / "docs/operators/simulator.md").read_text()
    )
    assert len(blocks) >= 2
    for words, transcript in blocks:
        typed = "\n".join(re.findall(r"^\(sim\) (.*)", transcript, re.MULTILINE))
        assert sim.run(*shlex.split(words), typed=typed).out == transcript


@pytest.mark.parametrize(
    ("point", "stop"),
    [
        ("job model", "00:10:00"),
        ("decision pend", "00:10:00"),
        ("event job_ended", "00:35:00"),
        ("time 1h", "01:00:00"),
    ],
)
def test_breakpoints(sim, point, stop):
    assert re.search(rf"\nat {stop}, step \d+: breakpoint 1\n$", sim.repl(STUCK, f"break {point}", "continue"))


def test_an_element_that_has_not_started_can_be_asked_about(sim):
    path = sim.file("workers = [{cpus = 4}]\njobs = [{array = '1-9%1'}]")
    assert re.search(r"job 7 waits: .*\nreason +array_throttle", sim.repl(path, "step", "why 7"))


def test_going_back_forgets_the_future(sim):
    said = sim.repl(STUCK, "continue", "until 15m", "why model", "back 99", "info job 3", code=2)
    assert "job 3 (model) waits" in said and said.endswith("at 00:00:00, step 1\n(sim) info job 3\n")


def test_a_bad_command_is_named_and_the_rest_go_on(sim):
    printed = sim.run(STUCK, "-i", typed="\ufeffstpe\r\ninfo limit user_cpu\nstep x\nuntil\nstep\nquit\nstep", code=2)
    assert re.findall(r"did you mean '(\w+)'", printed.err) == ["step", "user_cpus"]
    assert printed.err.count("error:") == 4 and printed.out.endswith("step 2\n(sim) quit\n")


def test_a_job_keeps_its_task_count_and_fingerprint_through_a_snapshot(sim, tmp_path):
    def identity(text):
        return re.findall(r"^(?:tasks|fingerprint|state) .*", text, re.MULTILINE)

    second_wide = sorted(read_scenario(BUSY, "busy").names)[1]
    before = sim.repl(sim.file(BUSY), "until 40", f"info job {second_wide}", f"snapshot {tmp_path / 'saved'}")
    assert identity(before) == identity(sim.repl(tmp_path / "saved", f"info job {second_wide}"))
    assert [line.split(None, 1)[1] for line in identity(before)[:2]] == ["pending", "5 to 7"]
    result = sim.json(tmp_path / "saved")
    assert result["source"] == "snapshot" and result["ended"] == result["jobs"] > 3


def test_a_terminal_gets_completion_and_history(tmp_path):
    def converse(*exchanges):
        ours, theirs = pty.openpty()
        env = clean_environment(XDG_STATE_HOME=str(tmp_path), TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1")
        command = [*HASCHED, "sim", STUCK, "--interactive"]
        with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
            try:
                for awaited, keys in exchanges:
                    seen = b""
                    while not re.search(awaited, seen, re.DOTALL):
                        assert select.select([ours], [], [], 60)[0], f"no {awaited} in {seen}"
                        seen += os.read(ours, 4096)
                    os.write(ours, keys)
                assert process.wait(60) == 0
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)

    converse((rb"\(sim\)", b"info limit us\t"), (b"er_cpus", b"\r"), (rb"up to.*\(sim\)", b"\x04"))
    assert "+info limit user_cpus" in (tmp_path / "hasched/sim-history").read_text()
