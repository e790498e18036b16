"""The tools that `.ci/conda-clients` installs."""

import os
from pathlib import Path

import pytest

from tests.support.cluster import free_port_run
from tests.support.guide import follow_recipe

pytestmark = pytest.mark.clients

PROGRAMS = Path(__file__).parent / "programs"
PREFIX = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hasched" / "clients"


@pytest.fixture
def conda(tool):
    if not (PREFIX / "installed.txt").exists():
        pytest.skip("the tools from conda-forge are not installed; run 'make test-clients' with micromamba on the PATH")
    tool.env |= {"PATH": f"{PREFIX / 'bin'}{os.pathsep}{tool.env['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    return tool


def test_cromwell_finishes_one_task_and_fails_the_one_that_is_killed_for_memory(conda):
    options = "-XX:TieredStopAtLevel=1", f"-Dconfig.file={PROGRAMS / 'with_cromwell.conf'}"
    conda.run("cromwell", *options, "run", PROGRAMS / "with_cromwell.wdl").finish(code=1)
    assert "The compute backend terminated the job" in conda.log
    greedy, modest = sorted(conda.folder.glob("cromwell-executions/both/*/call-*/execution"))
    assert (greedy / "rc").read_text() == "137\n"
    assert [(modest / name).read_text() for name in ("rc", "stdout")] == ["0\n", "2\n"]
    assert sorted(conda.ended_jobs()) == [("done", 1), ("failed", 1)]


@pytest.mark.parametrize(
    ("line", "launcher"),
    [
        ("sbatch -W -c 2 --wrap 'python {} rank'", "LightningEnvironment"),
        ("srun -c 2 bash -c 'python {} rank'", "LightningEnvironment"),
        ("sbatch -W --ntasks-per-node=2 --wrap '{1} srun python {0} rank'", "SLURMEnvironment"),
    ],
    ids=["sbatch", "srun-bash", "sbatch-srun"],
)
def test_lightning_gets_two_ranks(conda, line, launcher):
    # The workers' names are no addresses here, and the port that Lightning makes of the job's id may be taken.
    meeting = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port_run(1)}"
    conda.run("sh", "-c", line.format(PROGRAMS / "with_lightning.py", meeting)).finish()
    assert [(conda.folder / f"rank-{rank}").read_text() for rank in (0, 1)] == [f"2 3 {launcher}"] * 2


def test_batchtools_maps_over_an_array_and_kills_a_job(conda):
    result = conda.run("Rscript", PROGRAMS / "with_batchtools.R").finish()
    assert result == {"squares": [1, 4], "failed": 3, "killed": 4}
    assert conda.ended_jobs() == [("done", 1)] * 3 + [("cancelled", 1)]


def test_the_guides_pytorch_recipe_resumes_from_its_checkpoint(conda):
    assert "2 ranks learned a slope of 3.00\n" in follow_recipe("pytorch", conda.folder, conda.env)
    assert conda.ended_jobs() == [("done", 2)]
