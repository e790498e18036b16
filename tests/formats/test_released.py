"""What each release stored still opens whole: log, snapshot, backup, recording, worker journal, config and settings."""

import json
import tarfile
import tomllib
from pathlib import Path

import pytest
import tomli_w

from hasched.controller.settings import ControllerSettings
from hasched.deploy.bootstrap import write_client_file
from hasched.node.ca import Authority
from hasched.node.settings import read_settings
from hasched.worker.settings import WorkerSettings
from tests.support.cluster import Cluster, free_port_run

RELEASES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def rehouse(folder):
    """The archive holds no keys, and its ports may be taken. `up` writes settings for the new ones."""
    layout, first = tomllib.loads((folder / "cluster.toml").read_text()), free_port_run(9)
    layout["ports"] = {name: [first + 3 * n + offset for offset in range(3)] for n, name in enumerate(layout["ports"])}
    (folder / "cluster.toml").write_text(tomli_w.dumps(layout))
    token = tomllib.loads((folder / "client.toml").read_text())["token"]
    write_client_file(folder / "client.toml", [f"http://127.0.0.1:{p[0]}" for p in layout["ports"].values()], token)
    (folder / "ca").mkdir()
    Authority.create().save(folder / "ca")
    for name in layout["ports"]:
        assert read_settings(ControllerSettings, folder / name / "controller.toml").name == name
        (folder / name / "controller.toml").unlink()
    assert read_settings(WorkerSettings, folder / "w1" / "worker.toml").cpus == 4
    settings = tomllib.loads((folder / "w1" / "worker.toml").read_text())
    settings |= {"controllers": [f"127.0.0.1:{p[2]}" for p in layout["ports"].values()], "pin_addresses": True}
    (folder / "w1" / "worker.toml").write_text(tomli_w.dumps(settings))


def holds(now, then):
    """Whether an answer still has all that it had. It may have gained fields."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(holds, now, then))
    return now == then


def check_access(cluster, secrets):
    def whoami(user):
        return cluster.http("GET", "/v1/whoami", token=secrets[user])

    assert [whoami(user)[0] for user in ("parent", "child", "revoked", "locked")] == [200, 200, 401, 401]
    assert cluster.http("POST", "/v1/tokens", {"user": "locked"})[0] == 403
    assert cluster.api("DELETE", f"/v1/tokens/{whoami('parent')[1]['token']}")["children"] == 1
    assert whoami("child")[0] == 401


def test_each_release_is_checked():
    assert {"0.1.0.tar.xz", "0.2.0.tar.xz"} <= {path.name for path in RELEASES}


def test_a_released_cluster_starts_and_carries_on(stored):
    expected = json.loads((stored / "expected.json").read_text())
    jobs = expected["jobs"]
    rehouse(stored / "cluster")
    members = sorted(path.name for path in stored.glob("cluster/c[0-9]"))
    with Cluster(stored / "cluster") as cluster:
        assert [each["name"] for each in cluster.status()["controllers"]] == members
        for path, answer in expected.get("answers", {}).items():
            assert holds(cluster.api("GET", path), answer)
        if "secrets" in expected:
            check_access(cluster, expected["secrets"])
        for name, view in expected["views"].items():
            assert holds(cluster.job(jobs[name]), view), (cluster.job(jobs[name]), view)
        assert cluster.api("GET", "/v1/config")["text"] == expected["config"]
        assert len(cluster.api("GET", "/v1/reservations")["reservations"]) == 1
        assert cluster.wait_for(jobs["journalled"])["exit_code"] == 7
        again = cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["true"], "hold": True}]}, key="k")
        assert again["ids"] == [jobs["keyed"]]
        cluster.run("release", jobs["script"])
        cluster.run("wait", jobs["script"], jobs["array"])
        assert cluster.run("logs", jobs["script"]).stdout == "stored\n"


def test_a_released_backup_restores_and_a_released_recording_replays(stored):
    run = Cluster(stored / "restored").run
    run("restore", stored / "backup.db", "--dir", stored / "restored")
    run("sim", stored / "recording", "--verify")
    assert json.loads(run("sim", stored / "recording", "--json").stdout)["jobs"] >= 2
