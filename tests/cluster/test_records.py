"""Usage, notifications, backup and restore on live clusters."""

import csv
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hasched.client.config import load_config
from hasched.client.transport import Transport
from tests.support.cluster import HASCHED, Cluster, free_port_run, is_alive, wait_until


@pytest.fixture
def receiver():
    """A webhook that keeps what it takes, and refuses everything while `down` is set."""

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            event, down = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), server.down
            (server.refused if down else server.events).append(event)
            self.send_response(503 if down else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.events, server.refused, server.down = [], [], False
        server.config = f'[notify.hook]\nurl = "http://127.0.0.1:{server.server_port}/"\n'
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def submit(cluster, *command, **fields):
    return cluster.api("POST", "/v1/jobs", {"jobs": [{"command": command} | fields]})["ids"][0]


def test_usage_covers_ended_and_running_attempts(cluster):
    ended = cluster.wait_for(submit(cluster, "sleep", "0.2", cpus=2, gpus=1, project="=usage"))
    cluster.wait_for(submit(cluster, "sleep", "600", project="usage-running"), "running")
    wanted = ("--by", "project,queue", "-P", "=usage,usage-running")
    rows = {row["project"]: row for row in cluster.json("usage", *wanted, "--from", "1h")["rows"]}
    hours = (ended["ended"] - ended["started"]) / 3600
    assert (rows["=usage"]["cpu_hours"], rows["=usage"]["gpu_hours"]) == pytest.approx((2 * hours, hours), rel=0.02)
    assert (rows["usage-running"]["cpu_hours"] > 0, rows["usage-running"]["user"]) == (True, None)
    lines = csv.DictReader(cluster.run("usage", *wanted, "--per", "day", "--csv").stdout.splitlines())
    assert {line["project"] for line in lines} == {"'=usage", "usage-running"}
    assert cluster.run("usage", *wanted).stdout.split()[:4] == ["PROJECT", "QUEUE", "CPU_HOURS", "GPU_HOURS"]
    for query in ("from=9&to=5", "by=host", "step=1", "from=nan"):
        assert cluster.http("GET", f"/v1/usage?{query}")[0] == 400


def test_a_receiver_hears_of_ends_and_failures(cluster, receiver):
    cluster.apply_config(receiver.config)
    good, bad = submit(cluster, "true", mail_user="ann@example.org", mail_type="END"), submit(cluster, "false")
    wait_until(lambda: {event["job"] for event in receiver.events} >= {good, bad}, "both events")
    events = {event["job"]: event for event in receiver.events}
    assert (events[good]["event"], events[good]["mail_user"]) == ("job_ended", "ann@example.org")
    assert (events[bad]["event"], events[bad]["exit_code"]) == ("job_failed", 1)


def test_status_and_metrics_show_a_receiver_that_fails(cluster, receiver):
    receiver.down = True
    cluster.apply_config(receiver.config)
    submit(cluster, "true")
    warning = "the receiver hook takes no notifications: its webhook answered 503"
    wait_until(lambda: warning in cluster.status()["warnings"], "the warning", timeout=30)
    assert {b"hasched_receivers_failing 1.0", b"hasched_notices_dropped_total 0.0"} <= set(
        cluster.http("GET", "/metrics")[1].splitlines()
    )
    receiver.down = False
    wait_until(lambda: warning not in cluster.status()["warnings"], "the warning to go")


def test_a_backup_through_a_follower_is_whole_and_private(cluster, tmp_path):
    job = submit(cluster, "true", hold=True, name="kept-in-the-backup")
    status, data, _ = cluster.http("GET", "/v1/backup", to=cluster.followers()[0])
    assert (status, f'"id":{job},'.encode() in data) == (200, True)
    (file := tmp_path / "backup.db").write_bytes(data)
    report = cluster.json("backup", file)
    assert (file.stat().st_size, file.stat().st_mode & 0o777) == (report["bytes"], 0o600)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.slow
def test_notices_and_usage_survive_the_leader(tmp_path, receiver):
    with Cluster(tmp_path / "cluster") as cluster:
        cluster.apply_config(receiver.config)
        receiver.down = True
        jobs = [cluster.wait_for(submit(cluster, "true"))["id"] for _ in range(3)]
        cluster.api("POST", "/v1/workers/drain", {"names": ["w1"], "reason": "new fan"})
        wait_until(lambda: receiver.refused, "a first try")
        used = cluster.api("GET", "/v1/usage")["cpu_hours"]
        cluster.kill(cluster.leader())
        receiver.down = False
        wait_until(lambda: len({event["id"] for event in receiver.events}) == 4, "every event")
        assert list(dict.fromkeys(event.get("job") or event["reason"] for event in receiver.events)) == [
            *jobs,
            "new fan",
        ]
        assert receiver.events[0] == receiver.refused[0]
        assert cluster.api("GET", "/v1/usage")["cpu_hours"] == used > 0


@pytest.mark.slow
def test_restoring_an_old_backup_and_a_lost_quorum(tmp_path):
    with Cluster(tmp_path / "old", "--cpus", 1) as old:
        done = old.wait_for(submit(old, "true"))["id"]
        running = old.wait_for(submit(old, "sleep", "600", on_lost="requeue"), "running")["id"]
        pending = submit(old, "true")
        old.run("backup", tmp_path / "backup.db")
        later = submit(old, "true", array="1-1000000")
        survivor = old.leader()
        assert "is running" in old.run("restore", old.dir / survivor, "--dir", tmp_path / "no", check=False).stderr
        for name in (survivor, *old.followers()):
            old.kill(name)
    for source, has_later in ((tmp_path / "backup.db", False), (old.dir / survivor, True)):
        old.run("restore", source, "--dir", folder := tmp_path / f"new-{has_later}", *["--keep-tokens"] * has_later)
        with Cluster(folder) as new:
            assert [new.job(id_)["state"] for id_ in (done, running, pending)] == ["done", "lost", "held"]
            assert new.http(
                "GET",
                f"/v1/jobs/{later}",
            )[0] == (200 if has_later else 404)
            assert new.http("GET", "/v1/whoami", token=old.token)[0] == (200 if has_later else 401)
            fresh = new.wait_for(submit(new, "true"))
            assert (fresh["state"], fresh["id"] > later + 10**6) == ("done", True)
            new.run("release", pending)
            assert new.wait_for(pending)["state"] == "done"


@pytest.mark.slow
def test_workers_follow_a_restored_controller_and_drop_what_the_old_cluster_started(tmp_path):
    port, mark = free_port_run(9), tmp_path / "pid"
    with Cluster(tmp_path / "old", "--port", port, "--cpus", 1) as old:
        running = submit(old, "sh", "-c", 'echo $$ > "$0"; exec sleep 600', str(mark))
        pid = int(wait_until(lambda: mark.exists() and mark.read_text(), "the job to start"))
        survivor = old.leader()
        for name in (survivor, *old.followers()):
            old.kill(name)
        old.run("restore", old.dir / survivor, "--dir", tmp_path / "new", f"solo=127.0.0.1:{port}")
        with (
            subprocess.Popen([*HASCHED, "controller", "--dir", tmp_path / "new" / "solo"], env=old.env) as controller,
            Transport(load_config(tmp_path / "new" / "client.toml"), patience=90) as new,
        ):
            try:
                (fresh,) = new.json("POST", "/v1/jobs", {"jobs": [{"command": ["true"]}]})["ids"]
                wait_until(lambda: new.json("GET", f"/v1/jobs/{fresh}")["state"] == "done", "the old worker to run it")
                lost = new.json("GET", f"/v1/jobs/{running}")
                assert (is_alive(pid), lost["state"], lost["exit_code"]) == (False, "lost", None)
            finally:
                controller.kill()
