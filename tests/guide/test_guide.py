"""The README, the tutorial and the recipes work as they are written."""

import re
import subprocess

import pytest

from tests.support.cluster import HASCHED, clean_environment
from tests.support.guide import GUIDE, ROOT, blocks, follow, follow_recipe, missing

RESULTS = {
    "sweep": ["trying seed 7\n", "2 jobs requeued\n"],
    "pipeline": ["45150\n", "3 copy.txt\n"],
    "notebook": ["takes 178 steps", "done 18446744073709551616"],
    "my-job-waits": ["needs 64 CPUs"],
    "my-job-died": ["exit code 137"],
}
ELSEWHERE = {
    "container": "tests/cluster/test_containers.py",
    "pytorch": "tests/clients/test_conda_tools.py",
    "mpi": "tests/mpi/test_mpiexec.py",
}


@pytest.fixture
def newcomer(tmp_path):
    """The environment of somebody who has no cluster yet."""
    state = tmp_path / ".local" / "state"
    env = clean_environment(XDG_STATE_HOME=str(state), HASCHED_CONFIG=str(state / "hasched/local/client.toml"))
    yield env
    subprocess.run([*HASCHED, "down"], env=env, capture_output=True)


@pytest.mark.slow
def test_the_readme_loses_a_controller_and_no_job(newcomer, tmp_path):
    shown = [block for block in blocks(ROOT / "README.md") if "hasched up" in block[1]]
    assert "element 7\n" in follow(shown, tmp_path, newcomer)


@pytest.mark.slow
def test_the_tutorial(newcomer, tmp_path):
    printed = follow_recipe("first-job", tmp_path, newcomer)
    assert "counted to 3\n" in printed
    assert sorted(re.findall(r"task [01] on (w\d)", printed)) == ["w1", "w2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", RESULTS)
def test_a_recipe(cluster, tmp_path, name):
    printed = follow_recipe(name, tmp_path, cluster.env)
    assert [result for result in RESULTS[name] if result not in printed] == [], printed


def test_every_page_is_followed():
    assert {page.stem for page in GUIDE.glob("*.md")} == {"first-job", *RESULTS, *ELSEWHERE}
    for name, test in ELSEWHERE.items():
        assert f'follow_recipe("{name}"' in (ROOT / test).read_text()


def test_shown_output_must_be_printed_in_its_order():
    shown = "job 1 took 0.5s\n...\nstate  ...\n"
    assert missing(shown, "job 22 took 3s\nname x\nstate done\n") is None
    assert missing(shown, "state done\njob 22 took 3s\n") == "state  ..."
    assert missing(shown, "job 22 lost 3s\nstate done\n") == "job 1 took 0.5s"


@pytest.mark.parametrize(
    "page", [[("sh", "false\ntrue\n")], [("sh", "true  # exits with 1\n")], [("sh", "echo a\n"), ("text", "b\n")]]
)
def test_a_page_that_is_wrong_fails(tmp_path, page):
    with pytest.raises(AssertionError):
        follow(page, tmp_path, clean_environment())
