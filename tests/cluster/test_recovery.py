"""Lost and rolled-back controllers, and the cluster's own backups, on live clusters."""

import shutil
import signal
import subprocess
import time

import pytest

from hasched.persistence.snapshots import verify_file
from tests.support.cluster import HASCHED, Cluster, wait_until

pytestmark = pytest.mark.slow


class Jobs:
    """Jobs that note each start, and end with the code that they are given."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder

    def submit(self, name, **fields):
        script = 'echo >> "$0.starts"; until [ -s "$0.code" ]; do sleep 0.1; done; exit "$(cat "$0.code")"'
        job = {"command": ["sh", "-c", script, str(self.folder / name)], "name": name} | fields
        return self.cluster.api("POST", "/v1/jobs", {"jobs": [job]})["ids"][0]

    def starts(self, name):
        path = self.folder / f"{name}.starts"
        return len(path.read_text()) if path.exists() else 0

    def end(self, name, code=0):
        (self.folder / f"{name}.code").write_text(str(code))


@pytest.fixture
def start(tmp_path):
    """Starts a node from a folder by hand, as `up` would not."""
    processes = []

    def start(folder, role="controller"):
        with (folder / "log").open("ab") as log:
            processes.append(subprocess.Popen([*HASCHED, role, "--dir", folder], stdout=log, stderr=log))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def health(cluster, name):
    try:
        return cluster.http("GET", "/healthz", to=name, timeout=5)[1]
    except OSError:
        return {"problem": "", "role": "unreachable"}


def test_a_survivor_that_was_behind_keeps_every_running_job_and_the_lost_controllers_do_nothing(tmp_path, start):
    with Cluster(tmp_path / "cluster", "--cpus", 4) as cluster:
        jobs = Jobs(cluster, tmp_path)
        known, started, ended = jobs.submit("known"), *(jobs.submit(name, hold=True) for name in ("started", "ended"))
        never = jobs.submit("never", cpus=4)
        tokens = {user: cluster.api("POST", "/v1/tokens", {"user": user}) for user in ("leaked", "locked", "good")}
        wait_until(
            lambda: (
                jobs.starts("known")
                and health(cluster, "c3").get("applied") == health(cluster, cluster.leader())["applied"]
            )
        )
        cluster.kill("c3", signum=signal.SIGTERM)
        assert "leads a majority" in cluster.run("recover", "--dir", cluster.dir / "c3", check=False).stderr
        cluster.api("DELETE", f"/v1/tokens/{tokens['leaked']['id']}")
        cluster.api("PUT", "/v1/locks/locked")
        cluster.kill("w1")
        start(cluster.dir / "w1", "worker")
        cluster.api("POST", "/v1/jobs/hold", {"ids": [never]})
        cluster.api("POST", "/v1/jobs/release", {"ids": [started, ended]})
        unknown = jobs.submit("unknown")
        jobs.end("ended", 6)
        cluster.wait_for(ended)
        wait_until(lambda: jobs.starts("started") and jobs.starts("unknown"))
        for name in ("c1", "c2"):
            cluster.kill(name)
        cluster.kill("w1", signum=signal.SIGSTOP)
        jobs.end("known", 7)

        assert cluster.json("recover", "--dir", cluster.dir / "c3")["left_behind"] == ["c1", "c2"]
        start(cluster.dir / "c3")

        def answers():
            return [cluster.http("GET", "/v1/whoami", to="c3", token=each["secret"])[0] for each in tokens.values()]

        wait_until(lambda: health(cluster, "c3").get("ready"), "c3 to lead")
        assert (answers(), "are paused" in cluster.run("status").stderr) == ([503] * 3, True)
        cluster.kill("w1", signum=signal.SIGCONT)
        assert (cluster.api("GET", "/v1/locks")["users"], answers()) == (["locked"], [401, 401, 200])
        assert [cluster.wait_for(job)["exit_code"] for job in (known, ended)] == [7, 6]
        assert [cluster.job(job)["state"] for job in (started, unknown)] == ["running"] * 2
        assert unknown < jobs.submit("fresh", hold=True) < 2**31
        # Without this, a client that had only learned of the survivor would forget it.
        assert cluster.http("GET", "/v1/status", to="c3")[2]["X-Hasched-Controllers"] == cluster.urls["c3"]

        lost = start(cluster.dir / "c1"), start(cluster.dir / "c2")
        wait_until(lambda: "recovered without c1" in health(cluster, "c1")["problem"], "c1 to find out")
        assert "leader" not in {health(cluster, name)["role"] for name in ("c1", "c2")}
        for process in lost:
            process.kill()
        cluster.up("--controllers", 3)
        assert sorted(each["role"] for each in cluster.status()["controllers"]) == ["follower", "follower", "leader"]
        for name, code in (("started", 0), ("unknown", 9), ("never", 0)):
            jobs.end(name, code)
        assert [cluster.wait_for(job)["exit_code"] for job in (started, unknown, never)] == [0, 9, 0]
        assert {jobs.starts(name) for name in ("known", "started", "ended", "unknown", "never")} == {1}
        wait_until(lambda: not cluster.status()["warnings"], "the warnings to go")


def test_an_old_copy_and_a_member_that_lagged_elect_nobody_and_the_intact_member_brings_every_job_back(tmp_path, start):
    with Cluster(tmp_path / "cluster") as cluster:
        jobs, folder = Jobs(cluster, tmp_path), cluster.dir / "c2"
        cluster.api("POST", "/v1/leader/transfer", {"to": "c1"})
        cluster.kill("c2", signum=signal.SIGTERM)
        shutil.copytree(folder, tmp_path / "old")
        start(folder)
        wait_until(lambda: health(cluster, "c2").get("ready"), "c2 to be back")
        cluster.kill("c3", signum=signal.SIGTERM)
        running = jobs.submit("running")
        wait_until(lambda: jobs.starts("running"))
        held = jobs.submit("held", hold=True)
        wait_until(lambda: f'"next_id":{held + 1}' in (cluster.dir / "w1" / "watermark").read_text())
        cluster.kill("c1"), cluster.kill("c2"), cluster.kill("w1")
        shutil.rmtree(folder)
        (tmp_path / "old").rename(folder)
        with subprocess.Popen([*HASCHED, "worker", "--dir", cluster.dir / "w1"], stderr=subprocess.DEVNULL) as agent:
            try:
                start(folder), start(cluster.dir / "c3")
                wait_until(lambda: "gone back in time" in health(cluster, "c3")["problem"], "c3 to find out")
                status, answer, _ = cluster.http("POST", "/v1/jobs", {"jobs": [{"command": ["true"]}]}, to="c3")
                assert (status, "Start c1." in answer["error"]["message"]) == (503, True)
                start(cluster.dir / "c1")
                assert (cluster.job(held)["name"], jobs.submit("next", hold=True)) == ("held", held + 1)
                jobs.end("running", 3)
                assert (cluster.wait_for(running)["exit_code"], jobs.starts("running")) == (3, 1)
            finally:
                agent.kill()


def test_backups_are_taken_unasked_and_bounded_and_status_says_when_no_worker_takes_the_waiting_jobs(tmp_path):
    cluster = Cluster(tmp_path)
    cluster.env |= {"HASCHED_CONTROLLER_BACKUP_INTERVAL": "1", "HASCHED_CONTROLLER_BACKUP_KEEP": "2"}
    with cluster:
        folder, seen = cluster.dir / "c2" / "backups", set()
        wait_until(lambda: seen.update(folder.glob("*.db")) or len(seen) > 3, "four backups")
        wait_until(lambda: len(list(folder.glob("*.db"))) == 2 and not min(seen).exists(), "the oldest to go")
        assert time.time() - cluster.status()["last_backup"] < 30
        assert b"\nhasched_backup_age_seconds " in cluster.http("GET", "/metrics", to="c2")[1]

        cluster.api("POST", "/v1/workers/drain", {"names": ["w1"], "reason": "a fan"})
        cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["true"], "array": "1-5000"}]})
        shown = cluster.run("status")
        assert "no worker is up (1 drained), so no job can start; 5,000 jobs are pending" in shown.stderr
        assert " ago" in next(line for line in shown.stdout.splitlines() if line.startswith("backup"))

        assert "nothing to accept" in cluster.run("recover", "--accept-loss", check=False).stderr

        only = {"HASCHED_TOKEN": cluster.json("token", "create", "--role", "backup")["secret"]}
        (tmp_path / "piped.db").write_bytes(cluster.run("backup", "-", env=only, text=False).stdout)
        assert verify_file(tmp_path / "piped.db")[0] > 1
        assert "has the role backup" in cluster.run("jobs", env=only, check=False).stderr

        (cluster.dir / "c3" / "backups").rename(tmp_path / "moved")
        (cluster.dir / "c3" / "backups").touch()
        wait_until(lambda: "c3 cannot take its backups" in str(cluster.status()["warnings"]), "the warning")
        wait_until(lambda: b"hasched_backup_overdue 1" in cluster.http("GET", "/metrics", to="c3")[1], "the metric")
