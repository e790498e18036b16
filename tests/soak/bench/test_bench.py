import json
import os
import signal
import subprocess
import tempfile

import psutil
import pytest

from hasched.cli.main import dispatch
from hasched.model.errors import Invalid
from hasched_soak.bench import cli, real_jobs
from hasched_soak.bench.figures import Figure, require
from tests.support.cluster import HASCHED, clean_environment, is_alive, wait_until


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--only", "jbos"], "did you mean 'jobs'"),
        (["--only", ","], "there is no benchmark"),
        *((["--scale", scale], "above 0 and up to 2") for scale in ("0", "nan", "3", "half")),
    ],
)
def test_bad_options_are_refused(words, problem):
    with pytest.raises(Invalid, match=problem):
        cli.main(words)


def test_the_list_has_the_sizes_that_would_run(capsys):
    assert dispatch(["bench", "--list", "--json", "--only", "pending,crash", "--scale", "0.5"]) == 0
    listed = {each["name"]: each["sizes"] for each in json.loads(capsys.readouterr().out)["benchmarks"]}
    assert listed == {"floor": [1000], "crash": [10], "pending": [50_000, 500_000]}


def test_spoiled_work_fails_the_run_and_a_missed_target_does_not(monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    slow = cli.Benchmark(lambda size: [Figure("rate", 1, "/s", at_least=2)], 1, "", "")
    spoiled = cli.Benchmark(lambda size: require(False, "a job is missing"), 1, "", "")
    monkeypatch.setattr(cli, "BENCHMARKS", {"floor": slow, "jobs": spoiled})
    assert cli.main(["--only", "floor"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:8] == ["floor", "1", "rate", "1", "/s", ">=", "2", "no"]
    assert cli.main(["--json"]) == 1
    first, second = json.loads(capsys.readouterr().out)["measurements"]
    assert (first["figures"][0]["met"], second["figures"], second["problem"]) == (False, [], "a job is missing")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_benchmark_runs_at_a_tiny_scale():
    command = [*HASCHED, "bench", "--scale", "0.000001", "--json"]
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o711)
        done = subprocess.run(command, env=clean_environment(TMPDIR=folder), capture_output=True, text=True)
        assert not os.listdir(folder)
    assert done.returncode == 0, done.stderr
    assert ("as another user" in done.stdout) == (os.geteuid() == 0)
    measured = {each["benchmark"] for each in json.loads(done.stdout)["measurements"] if each["figures"]}
    assert cli.BENCHMARKS.keys() - measured == (set() if real_jobs.can_use_the_socket() else {"sbatch"})


@pytest.mark.slow
def test_ctrl_c_leaves_nothing_behind(tmp_path):
    command = [*HASCHED, "bench", "--only", "dispatch"]
    with subprocess.Popen(command, env=clean_environment(TMPDIR=str(tmp_path))) as bench:
        try:
            wait_until(lambda: list(tmp_path.glob("*/starts")), "jobs to run", timeout=180)
            started = psutil.Process(bench.pid).children(recursive=True)
        finally:
            bench.send_signal(signal.SIGINT)
    assert bench.returncode == 130
    assert len(started) > 8
    assert not [process for process in started if is_alive(process.pid)]
    assert not list(tmp_path.iterdir())
