"""A rolling upgrade to a copy of this release that has one more job option."""

import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import hasched
from hasched.model.levels import LEVEL
from tests.support.cluster import CONTROLLERS, Cluster, clean_environment, wait_until

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def insert_after(path, line, addition):
    text = path.read_text()
    assert line in text
    path.write_text(text.replace(line, line + addition, 1))


def next_release(folder, *, with_level):
    """The steps of CONTRIBUTING.md. Gives the options with which `Cluster.run` runs the copy."""
    package = shutil.copytree(Path(hasched.__file__).parent, folder / "hasched")
    insert_after(package / "model/jobs.py", '    mail_type: Name = ""\n', '    image: Name = ""\n')
    insert_after(package / "model/launch.py", '    submit_host: str = ""\n', '    image: str = ""\n')
    option = '        Option("--image NAME", "container image", field("image")),\n'
    insert_after(package / "options/native.py", "fixed(append=True)),\n", option)
    if with_level:
        insert_after(package / "model/levels.py", f"\nLEVEL = {LEVEL}", " + 1")
        command = [sys.executable, "-m", "tests.state.schema"]
        subprocess.run(command, cwd=folder, env=clean_environment(PYTHONPATH=str(ROOT)), check=True)
    return {"env": {"PYTHONPATH": str(folder)}, "cwd": folder}


def upgrade(cluster, name, release):
    cluster.kill(name, signum=signal.SIGTERM)
    cluster.run("up", "--dir", cluster.dir, **release)


def lead(cluster, name):
    wait_until(lambda: cluster.run("leader", "transfer", name, check=False).returncode == 0, f"{name} to lead")


def answer_of(cluster, name, *words, **release):
    """Of a command that changes nothing. A host that stalls the leader causes an election, and then another answers."""

    def leadership():
        status = cluster.status()
        return status["leader"], max(each["term"] for each in status["controllers"])

    def within_one_term():
        lead(cluster, name)
        leader, term = leadership()
        done = cluster.run(*words, check=False, **release)
        return leader == name and leadership() == (name, term) and done

    return wait_until(within_one_term, f"{name} to lead throughout")


def snapshot_version(cluster, name):
    with closing(sqlite3.connect(f"file:{cluster.dir / name / 'snapshot.db'}?mode=ro", uri=True)) as file:
        return file.execute("PRAGMA user_version").fetchone()[0]


def replicas_agree(cluster):
    def digests():
        found = [cluster.http("GET", "/v1/digest", to=name)[1] for name in CONTROLLERS]
        return {each["digest"] for each in found} if len({each["applied"] for each in found}) == 1 else None

    return len(wait_until(digests, "the replicas to reach one index")) == 1


@pytest.mark.parametrize("with_level", [True, False], ids=["with a new level", "with the level forgotten"])
def test_a_new_field_is_refused_until_every_controller_has_it(tmp_path, with_level):
    release = next_release(tmp_path / "next", with_level=with_level)
    with_image = ("submit", "--image", "alpine", "--", "true")
    with Cluster(tmp_path / "cluster", "--cpus", 2) as cluster:
        upgrade(cluster, "c1", release)
        refused = answer_of(cluster, "c1", *with_image, **release)
        assert refused.returncode == 1 and "upgrade c2, c3 first" in refused.stderr and "image" in refused.stderr
        assert cluster.submit("--hold", "--", "true", **release) == 1
        lead(cluster, "c3")
        assert (cluster.job(1)["state"], cluster.submit("--hold", "--", "true")) == ("held", 2)
        assert replicas_agree(cluster)
        if not with_level:
            return

        for name in ("c2", "c3"):
            assert cluster.status()["level"] == LEVEL
            upgrade(cluster, name, release)
        wait_until(lambda: cluster.status()["level"] == LEVEL + 1, "the level to rise")
        id_ = int(cluster.run(*with_image, **release).stdout)
        assert replicas_agree(cluster)

        # The worker would drop the option, so the job waits until its agent and its keeper are upgraded.
        wait_until(lambda: "w1" in (why := cluster.run("why", id_).stdout) and "upgrade" in why, "`why` to name w1")
        upgrade(cluster, "w1", release)
        cluster.wait_for(id_, "done")

        wait_until(lambda: snapshot_version(cluster, "c1") == LEVEL + 1, "c1 to save its snapshot")
        cluster.kill("c1", signum=signal.SIGTERM)
        back = cluster.run("controller", "--dir", cluster.dir / "c1", check=False)
        assert back.returncode and f"has format {LEVEL + 1}" in back.stderr
