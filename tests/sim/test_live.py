"""The config commands, the recording and the simulator, against real processes."""

import codecs
import re
import signal

import pytest

from hasched.model.configfile import parse_config
from tests.support.cluster import CONTROLLERS, Cluster, is_alive, wait_until

LIMITED = "# Ours.\n[limits.mine]\nper = ['user']\njobs = 1\n"


def submit(cluster, *jobs):
    return cluster.api("POST", "/v1/jobs", {"jobs": list(jobs)})["ids"]


def test_a_config_is_checked_applied_shown_and_rolled_back(cluster, tmp_path):
    file, first = tmp_path / "site.toml", cluster.status()["config_version"]
    file.write_text(LIMITED.replace("jobs", "job"))
    refused = cluster.run("config", "apply", file, check=False)
    assert refused.returncode and "limits.mine.job: unknown key or resource; did you mean 'jobs'?" in refused.stderr

    file.write_bytes(codecs.BOM_UTF8 + LIMITED.replace("\n", "\r\n").encode())
    assert "+ limits.mine.jobs = 1" in cluster.run("config", "check", file).stdout
    assert cluster.status()["config_version"] == first
    assert f"applied as version {first + 1}" in cluster.run("config", "apply", file, "--note", "one each").stdout
    assert cluster.run("config", "show").stdout == LIMITED

    running, waiting = submit(cluster, *[{"command": ["sleep", "600"]}] * 2)
    cluster.wait_for(running, "running")
    assert cluster.api("GET", f"/v1/jobs/{waiting}/why")["reason"]["code"] == "limit"

    assert "- limits.mine.jobs = 1" in cluster.run("config", "rollback").stdout
    cluster.wait_for(waiting, "running")
    assert not parse_config(cluster.api("GET", "/v1/config")["text"]).limits
    notes = {each["version"]: each["note"] for each in cluster.json("config", "history")["versions"]}
    assert notes[first + 1] == "one each" and max(notes) == first + 2


def test_a_recording_and_a_backup_explain_the_live_cluster(cluster, sim, tmp_path):
    cluster.apply_config(LIMITED)
    running, waiting = submit(cluster, *[{"command": ["sleep", "600"], "tasks": 5, "max_tasks": 6}] * 2)
    cluster.wait_for(running, "running")
    assert cluster.json("record", "export", tmp_path / "live.rec")["controller"] == cluster.leader()
    cluster.run("backup", tmp_path / "backup.db")
    assert sim.json(tmp_path / "live.rec", "--verify")["decisions"] >= 2

    questions = f"why {waiting}", f"info job {waiting}", f"info job {running}"
    replayed = sim.repl(tmp_path / "live.rec", "continue", *questions, f"why {running}")
    assert re.search(r"^limit +mine\b.* jobs +1 +0 +1$", replayed, re.MULTILINE)
    restored = sim.repl(tmp_path / "backup.db", "step", *questions)
    facts = [
        re.findall(r"^(?:reason|tasks|fingerprint|allocation) .*", said, re.MULTILINE) for said in (replayed, restored)
    ]
    assert facts[0] == facts[1] and len(facts[0]) == 6 and facts[0][1].endswith("5 to 6")
    assert sim.json(tmp_path / "backup.db", "--run-time", "10m")["max_wait"] > 600
    assert sim.json(tmp_path / "backup.db", "--set", "limits.mine=")["ended"] == 2


def test_only_an_admin_gets_the_recording(cluster):
    token = cluster.api("POST", "/v1/tokens", {"user": "ann", "role": "user"})["secret"]
    assert cluster.http("GET", "/v1/recording", token=token)[0] == 403
    assert cluster.http("GET", "/v1/recording", to=cluster.followers()[0])[0] == 200


@pytest.mark.slow
def test_every_recording_verifies_after_crashes_and_failovers(sim, tmp_path):
    with Cluster(tmp_path / "cluster", "--cpus", 4) as cluster:
        ids = []
        for part in ("scheduler", "", "scheduler", ""):
            ids += submit(cluster, *[{"command": ["sleep", "0.1"]}] * 30)
            cluster.wait_for(ids[-25])
            leader = cluster.leader()
            scheduler = cluster.pid(leader, "scheduler")
            if not part:
                cluster.kill(leader, "scheduler", signal.SIGSTOP)
            cluster.kill(leader, part)
            wait_until(lambda: not is_alive(scheduler), "the scheduler to end with its controller")  # noqa: B023
            assert cluster.wait_for(ids[-1])["state"] == "done"
            cluster.up()
        for name in CONTROLLERS:
            cluster.run("record", "export", tmp_path / name, "--controller", name)
        for name in CONTROLLERS[:2]:
            cluster.kill(name)
        assert cluster.json("record", "export", tmp_path / "alone")["controller"] == "c3"
    exported = [sim.json(tmp_path / name, "--verify") for name in CONTROLLERS]
    assert sum(result["decisions"] for result in exported) >= len(ids)
    for name, result in zip(CONTROLLERS, exported, strict=True):
        assert sim.json(tmp_path / "cluster" / name, "--verify")["decisions"] == result["decisions"]
