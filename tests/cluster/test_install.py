"""The product works as users get it: installed outside the checkout, or through `make run` in a fresh clone."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import clean_environment

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs git and a checkout"),
]


@pytest.fixture
def run(tmp_path):
    env = clean_environment(XDG_STATE_HOME=str(tmp_path / "state"), XDG_CONFIG_HOME=str(tmp_path / "config"))

    def run(*words, cwd=tmp_path):
        done = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
        return done.stdout

    yield run
    subprocess.run([sys.executable, "-m", "hasched", "down"], env=env, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_a_job(run, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", "-c", ROOT / "constraints.txt", package)

    run("venv/bin/hasched", "up")

    assert run("venv/bin/hasched", "run", "--", "echo", "installed") == "installed\n"
    where = run("venv/bin/python", "-c", "import hasched; print(hasched.__file__)")
    assert where.startswith(str(tmp_path))
    assert (Path(where).parent / "web" / "index.html").exists()


def test_make_run_in_a_fresh_clone_runs_a_job(run, tmp_path):
    run("git", "clone", "--quiet", ROOT, "clone")
    assert "\nHello from hasched\n" in run("make", "run", cwd=tmp_path / "clone")
