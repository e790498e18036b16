"""The commands that operators run, on a live cluster."""

import json
import subprocess
import sys

import pytest

from hasched.deploy.local import LocalCluster
from hasched.persistence.disk import SNAPSHOT_FILE
from hasched.persistence.snapshots import Snapshots
from tests.support.cluster import HASCHED, Cluster, wait_until

CONFIG = """# The lab.
[queues.normal]
default = true
max_time = "2h"
default_time = "1h"

[limits.user_cpus]
per = ["user"]
cpus = 3

[resources.matlab]
scope = "shared"
total = 10
"""


def row(done, first):
    """The row of a table that starts with `first`, by column."""
    return dict(zip(done.rows[0], next(each for each in done.rows if each[0] == first), strict=False))


def test_status(cli, cluster):
    done = cli("status")
    assert ["leader", cluster.leader()] in done.rows
    assert "2 up (w1, w2)" in done.out
    assert sorted(each["role"] for each in cli.json("status")["controllers"]) == ["follower", "follower", "leader"]


def test_config(cli, cluster, tmp_path):
    before = cluster.status()["config_version"]
    (tmp_path / "c.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "user_cpus" in cli("config", "check", "c.toml").out
    assert cluster.status()["config_version"] == before
    assert f"applied as version {before + 1}" in cli("config", "apply", "c.toml", "--note", "first").out
    assert cli("config", "show").out == CONFIG
    assert "changes nothing" in cli("config", "check", "c.toml").out
    assert "no setting changed" in cli("config", "apply", "c.toml").out
    (tmp_path / "c.toml").write_text(CONFIG.replace("max_time", "max_tim"))
    assert "did you mean 'max_time'" in cli("config", "apply", "c.toml", code=2).err
    (tmp_path / "c.toml").write_text("")
    assert "is empty" in cli("config", "apply", "c.toml", code=2).err
    assert f"version {before + 2}" in cli("config", "rollback").out
    assert "user_cpus" not in cli("config", "show").out
    assert cli("config", "show", "--version", before + 1).out == CONFIG
    assert next(each for each in cli("config", "history").rows if each[0] == str(before + 1))[-1] == "first"


def test_a_config_can_be_checked_without_a_cluster(offline, tmp_path):
    (tmp_path / "c.toml").write_text(CONFIG)
    assert "only the file was checked" in offline("config", "check", "c.toml").err
    (tmp_path / "c.toml").write_text("[queus.a]")
    assert "queues" in offline("config", "check", "c.toml", code=2).err


def test_queues_workers_limits_and_resources_show_what_is_in_use(cli, cluster):
    cluster.apply_config(CONFIG)
    options = ("-c", 2, "--gpus", 1, "-R", "rusage[matlab=4]", "--only-hosts", "w1", "--", "sleep", 600)
    running, waiting = cli.submit(*options), cli.submit(*options)
    cluster.wait_for(running, "running")
    wait_until(lambda: "user_cpus" in cli("why", waiting).out)
    assert "1 in queue normal" in cli("why", waiting).out
    assert "user_cpus" in cli("jobs", waiting).out
    assert row(cli("queues"), "normal*").items() >= {"PENDING": "1", "RUNNING": "1", "MAX_TIME": "2h"}.items()
    assert row(cli("workers"), "w1").items() >= {"STATE": "up", "CPUS": "2/4", "GPUS": "1/2"}.items()
    assert row(cli("limits"), "user_cpus").items() >= {"USED": "2", "CAP": "3"}.items()
    assert row(cli("resources"), "matlab").items() >= {"USED": "4", "TOTAL": "10"}.items()


def test_drain_and_resume(cli, cluster):
    try:
        assert cli("workers", "drain", "w[1-2]", "--reason", "new disks").out == "draining: w1, w2\n"
        job = cli.submit("--", "true")
        assert [each["state"] for each in cli.json("workers")["workers"]] == ["drained", "drained"]
        assert "new disks" in cli("workers").out
        cli("workers", "resume", "w2")
        assert cluster.wait_for(job, "done")["allocation"][0]["host"] == "w2"
    finally:
        cli("workers", "resume", "w1", "w2")
    assert "w9" in cli("workers", "remove", "w9", code=1).err


def test_reservations(cli, cluster):
    me = cli.json("whoami")["user"]
    name = cli("reservation", "create", "--duration", "1h", "--hosts", "w1,w2", "--users", me).out.strip()
    try:
        assert "w1,w2" in cli("reservation", "list").out
        outside = cli.submit("--", "true")
        cli.submit("--wait", "--reservation", name, "--", "true")
        wait_until(lambda: name in cli("why", outside).out)
    finally:
        cli("reservation", "delete", name)
    cli("wait", outside)
    assert cli.json("reservation", "list") == {"reservations": []}


def test_tokens_and_the_audit_trail(cli, monkeypatch):
    secret = cli("token", "create", "--user", "ada", "--role", "viewer", "--expires", "1h").out.strip()
    with monkeypatch.context() as patch:
        patch.setenv("HASCHED_TOKEN", secret)
        assert ["user", "ada"] in cli("whoami").rows
        token = cli.json("whoami")["token"]
        cli("submit", "--", "true", code=1)
    joining = cli.json("token", "create", "--role", "join", "--vouch")
    listed = cli("token", "list")
    assert (row(listed, token)["ROLE"], row(listed, joining["id"])["ROLE"]) == ("viewer", "join+vouch")
    cli("token", "revoke", joining["id"])
    cli("token", "revoke", token)
    trail = cli("audit", "--limit", 4)
    assert len(trail.rows) == 5
    assert token in trail.out
    assert secret not in trail.out + listed.out
    monkeypatch.setenv("HASCHED_TOKEN", secret)
    assert "token" in cli("whoami", code=1).err


def test_locking_a_user_out(cli, monkeypatch):
    secret = cli("token", "create", "leaver").out.strip()
    assert "tokens revoked: 1" in cli("user", "lock", "leaver").out
    assert ["leaver"] in cli("user", "locked").rows
    cli("user", "unlock", "leaver")
    assert cli.json("user", "locked") == {"users": []}
    monkeypatch.setenv("HASCHED_TOKEN", secret)
    assert "revoked" in cli("whoami", code=1).err


def test_a_job_for_another_user_gets_only_what_the_command_line_asks_for(cli, cluster, monkeypatch, tmp_path):
    for name in ("PRIVATE", "ASKED"):
        monkeypatch.setenv(name, name.lower())
    (tmp_path / "job.sh").write_text('#HASCHED --env PRIVATE\necho "$PRIVATE/$ASKED/$GIVEN/${HOME:+home}"\n')

    def stored(*words):
        job = cli.submit(*words, "job.sh")
        cli("wait", job)
        return cluster.api("GET", f"/v1/jobs/{job}/script")["env"], cluster.run("logs", job).stdout

    assert stored("--user", "ada") == (None, "///home\n")
    env, output = stored("--user", "ada", "--env", "ASKED", "--env", "GIVEN=1")
    assert (set(env), output) == ({"PATH", "HASCHED_LOGIN_ENV", "ASKED", "GIVEN"}, "/asked/1/home\n")
    assert stored("--user", cli.json("whoami")["user"])[0]["ASKED"] == "asked"


def test_events_go_on_across_a_change_of_leader(cli, cluster):
    with subprocess.Popen([*HASCHED, "events", "--json"], env=cluster.env, stdout=subprocess.PIPE) as following:
        try:
            assert json.loads(following.stdout.readline())
            successor = cluster.followers()[0]
            assert cli("leader", "transfer", successor).out == f"{successor}\n"
            assert cli("leader").out == f"{successor}\n"
            cli.submit("--name", "after-the-change", "--", "true")
            assert any(b"after-the-change" in line for line in following.stdout)
        finally:
            following.terminate()
    wait_until(lambda: {each["state"] for each in cluster.status()["workers"]} == {"up"}, "the workers to follow")


@pytest.mark.slow
def test_workers_can_be_revoked_and_removed_and_a_lost_quorum_is_explained(offline, tmp_path, monkeypatch):
    def states():
        return {each["name"]: each["state"] for each in offline.json("workers")["workers"]}

    with Cluster(tmp_path / "cluster", "--workers", 3) as cluster:
        monkeypatch.setenv("HASCHED_CONFIG", str(cluster.config_file))
        assert offline("workers", "revoke", "w3").out == "revoked: w3\n"
        cluster.kill("w2")
        wait_until(lambda: "up" not in (states()["w2"], states().get("w3")))
        assert offline("workers", "remove", "w2").out == "removed: w2\n"
        assert "w2" not in states()

        survivor = cluster.leader()
        for name in cluster.followers():
            cluster.kill(name)
        assert "quorum" in offline("submit", "--", "true", code=1).err
        members = offline.json("status", code=1)["controllers"]
        assert [each["name"] for each in members if each["role"] != "unreachable"] == [survivor]


@pytest.mark.parametrize("command", [("up",), ("init", "c1=localhost")])
def test_a_first_config_is_bounded(offline, tmp_path, command):
    (tmp_path / "big.toml").write_text("#" * (2 << 20))
    assert "big.toml is larger than" in offline(*command, "--dir", "new", "--config", "big.toml", code=2).err
    assert not (tmp_path / "new").exists()


def test_up_does_not_wipe_a_config_with_an_empty_file(offline, tmp_path):
    LocalCluster.bootstrap(tmp_path, None, CONFIG, "c.toml")
    (tmp_path / "empty.toml").write_text("")
    try:
        assert "empty.toml is empty" in offline("up", "--dir", tmp_path, "--config", "empty.toml", code=2).err
    finally:
        offline("down", "--dir", tmp_path)


def test_a_drain_without_a_reason_is_reported_as_a_drain(cli):
    try:
        assert cli("workers", "drain", "w1", "--reason", "").out == "draining: w1\n"
    finally:
        cli("workers", "resume", "w1")


def test_a_stray_byte_in_a_controllers_name_is_just_a_wrong_name(cli):
    assert "c1" in cli("leader", "transfer", "c\udcff", code=1).err


@pytest.mark.parametrize("words", [("c1=a..b",), ("c1=" + "a" * 64,), ("c1=localhost", "--alias", "a\udcff")])
def test_init_names_a_bad_host_name_and_leaves_no_node(offline, tmp_path, words):
    assert "is not a host name" in offline("init", *words, "--dir", "new", code=2).err
    assert not list(tmp_path.glob("new/*"))


def test_up_says_which_nodes_still_run_another_release(cluster):
    assert "another release" not in cluster.run("up", "--dir", cluster.dir).stderr
    program = "import sys, hasched.cli.local as local; local.__version__ = '99'; sys.exit(local.up(sys.argv[1:]))"
    done = subprocess.run([sys.executable, "-c", program, "--dir", cluster.dir], capture_output=True, text=True)
    assert done.returncode == 0
    assert "c1, c2, c3, w1, w2 were started by another release than 99; to upgrade" in done.stderr


def test_a_local_cluster_is_bootstrapped_for_a_uid_without_a_name(tmp_path, monkeypatch):
    for variable in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 3_999_999)
    LocalCluster.bootstrap(tmp_path, None, "", "")
    with Snapshots(tmp_path / "c1" / SNAPSHOT_FILE) as snapshots:
        assert [token.user for token in snapshots.load()[0].tokens.values()] == ["3999999"]


def test_workers_ends_each_row_with_what_the_host_does_not_enforce(cli, monkeypatch):
    answer = cli.json("workers")
    first, second = answer["workers"]
    first["unenforced"], second["unenforced"] = ["CPU binding (too few)", "diskio (no io controller)"], []
    monkeypatch.setattr("hasched.cli.capacity._fetch", lambda *_: (answer, False))
    header, *rows = cli("workers").out.splitlines()
    column = header.index("UNENFORCED")
    assert [line[column:] for line in rows] == ["CPU binding (too few); diskio (no io controller)", "-"]
