"""Nextflow is on neither PyPI nor conda-forge, so the directives and commands of its two executors are replayed.

Its wrapper starts the task in the background and waits. A trap writes the exit code to a file, which is all that
Nextflow goes by: a job that leaves the listing with no such file was "terminated by the external system".
"""

import getpass
import re
import sys
from pathlib import Path

import pytest

from tests.compat.installed import shell
from tests.support.cluster import wait_until

pytestmark = pytest.mark.clients

WRAPPER = """#!/bin/bash
{directives}
set -eu
trap 'printf %s "${{code:-$?}}" > .exitcode' EXIT
trap 'kill $task' TERM INT USR2
({command}) &
task=$!
touch .command.begin
wait $task || code=$?
exit "${{code:-0}}"
"""
MEGABYTES, CPUS = 120, 2


class Slurm:
    submit, submitted, kill = "sbatch .command.run", r"Submitted batch job (\d+)", "scancel"
    running, after_kill = "R", "cancelled"

    def directives(self, folder, env):
        options = f"-J nf-ALIGN_(1)|-o {folder}/.command.log|--no-requeue|--signal B:USR2@30|-c {CPUS}|-t 01:00:00"
        return [f"#SBATCH {each}" for each in (*options.split("|"), f"--mem {MEGABYTES}M", "-p normal")]

    def states(self, run):
        listing = run(f"squeue --noheader -o '%i %t' -t all -p normal -u {getpass.getuser()}")
        return dict(line.split() for line in listing.splitlines())


class Lsf:
    submit, submitted, kill = "bsub < .command.run", r"Job <(\d+)> is submitted", "bkill -d"
    running, after_kill = "RUN", "done"

    def __init__(self, per_job=None):
        self._per_job = per_job

    def directives(self, folder, env):
        site = dict(re.findall(r"(?m)^([A-Z_0-9]+)=(.*)", Path(env["LSF_ENVDIR"], "lsf.conf").read_text()))
        size = MEGABYTES * {"KB": 1024, "MB": 1}[site["LSF_UNIT_FOR_LIMITS"]]
        limit = size if (self._per_job or site["LSB_JOB_MEMLIMIT"]) == "Y" else size // CPUS
        reserved = size // CPUS if site["RESOURCE_RESERVE_PER_TASK"] == "Y" else size
        options = f'-o {folder}/.command.log|-q normal|-n {CPUS}|-R "span[hosts=1]"|-W 01:00|-M {limit}'
        request = f'-R "select[mem>={size}] rusage[mem={reserved}]"'
        return [f"#BSUB {each}" for each in (*options.split("|"), request, "-J nf-ALIGN_(1)")]

    def states(self, run):
        header, *rows = [line.split() for line in run("bjobs -w -q normal").splitlines()] or [[]]
        return {row[header.index("JOBID")]: row[header.index("STAT")] for row in rows}


def holding(megabytes, seconds):
    return f"{sys.executable} -IS -c 'import time; held = b\"x\" * ({megabytes} << 20); time.sleep({seconds})'"


@pytest.mark.parametrize("executor", [Slurm(), Lsf(), Lsf("N")], ids=["slurm", "lsf", "lsf-limit-per-process"])
def test_tasks_that_succeed_run_out_of_memory_and_are_killed(tool, executor):
    def run(line, folder=tool.folder):
        done = shell(tool.env, folder, line)
        assert "warning" not in done.stderr
        return done.stdout

    jobs = {}
    for name, command in {"within": holding(90, 1.5), "over": holding(200, 40), "killed": "exec sleep 999"}.items():
        (folder := tool.folder / name).mkdir()
        directives = "\n".join(executor.directives(folder, tool.env))
        (folder / ".command.run").write_text(WRAPPER.format(directives=directives, command=command))
        jobs[name] = re.search(executor.submitted, run(executor.submit, folder))[1]
    wait_until((tool.folder / "killed" / ".command.begin").exists, "the last task to begin")
    assert executor.states(run)[jobs["killed"]] == executor.running
    run(f"{executor.kill} {jobs['killed']}")
    assert [state for state, _ in tool.ended_jobs()] == ["done", "failed", executor.after_kill]
    assert [(tool.folder / name / ".exitcode").read_text() for name in ("within", "over")] == ["0", "137"]
    assert (tool.folder / "killed" / ".exitcode").exists()
    assert executor.running not in executor.states(run).values()
