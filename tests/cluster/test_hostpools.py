"""Host pools on a live cluster that has no worker of its own."""

import json
import shutil
import ssl
import tomllib
from pathlib import Path

import pytest
import tomli_w

from hasched.client.config import Endpoint
from hasched.deploy.join import ask
from hasched.model.configfile import parse_config
from hasched.node import pki
from hasched.node.ca import public_pem
from hasched.node.datadir import running_pid
from tests.support.cluster import Cluster, is_alive, wait_until

EXAMPLES = Path(__file__).parents[2] / "examples" / "pools"
START = """
cd {folder}; echo "start $HASCHED_HOST" >> books; echo "$HASCHED_JOIN_TOKEN" > token
export HASCHED_WORKER_RUN_AS=self HASCHED_WORKER_CGROUP=off
until [ -e go ]; do sleep 0.05; done
hasched join "$HASCHED_JOIN_URL" --token "$HASCHED_JOIN_TOKEN" --name "$HASCHED_HOST" --dir "$PWD/$HASCHED_HOST" --run &
"""
STOP = 'cd {folder}; rm -rf "$HASCHED_HOST"; echo "stop $HASCHED_HOST" >> books'


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pools"), "--controllers", 1, "--workers", 0) as cluster:
        yield cluster


def configure(cluster, folder, start=START, stop=STOP, **keys):
    commands = {name: ["sh", "-c", text.format(folder=folder)] for name, text in (("start", start), ("stop", stop))}
    cluster.apply_config(tomli_w.dumps({"pools": {"burst": {"cpus": 3, "max": 2} | commands | keys}}))


def submit(cluster, **job):
    answer = cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["true"]} | job]})
    assert answer["warnings"] == []
    return answer["ids"][0]


def reason(cluster, job, words):
    def told():
        why = cluster.api("GET", f"/v1/jobs/{job}/why")["reason"]
        return why if words in why["text"] else None

    return wait_until(told, f"why to say {words!r}")


def books(folder):
    return (folder / "books").read_text().splitlines() if (folder / "books").exists() else []


def test_a_host_comes_for_a_job_and_goes_without_a_trace(cluster, tmp_path):
    configure(cluster, tmp_path, mem="3G", tags=["cloud"])
    assert not [each for each in cluster.status()["warnings"] if "worker" in each]
    job = submit(cluster, requests=["select[cloud]"], cpus=3)
    assert reason(cluster, job, "a host is starting (burst-1)")["code"] == "host_starting"
    token = wait_until(lambda: (tmp_path / "token").exists() and (tmp_path / "token").read_text().strip())
    key = public_pem(cluster.dir / "c1" / pki.KEY_FILE)
    assert cluster.http("POST", "/v1/join", {"name": "other", "public_key": key}, token=token)[0] == 403
    assert cluster.http("POST", "/v1/join", {"name": "burst-1", "public_key": key})[0] == 409
    assert cluster.http("GET", "/v1/jobs", token=token)[0] == 403

    (tmp_path / "go").touch()
    cluster.wait_for(job, "done")
    (worker,) = cluster.api("GET", "/v1/workers")["workers"]
    assert (worker["name"], worker["cpus"], worker["mem_mb"], worker["tags"]) == ("burst-1", 3, 3072, ["cloud"])
    assert cluster.http("POST", "/v1/join", {"name": "burst-1", "public_key": key}, token=token)[0] == 401
    home = tmp_path / "burst-1"
    tls, body = pki.client_context(home), json.dumps({"public_key": public_pem(home / pki.KEY_FILE)}).encode()
    link = Endpoint(f"https://{cluster.status()['controllers'][0]['link']}")
    status, renewed = ask(link, tls, "POST", "/v1/renew", body)
    assert status == 200 and pki.POOLED.encode() in ssl.PEM_cert_to_DER_cert(renewed["certificate"])
    pids = [running_pid(home), running_pid(home, "keeper.pid")]

    configure(cluster, tmp_path, mem="3G", tags=["cloud"], idle_after=0)
    wait_until(lambda: books(tmp_path) == ["start burst-1", "stop burst-1"], "the stop")
    wait_until(lambda: cluster.http("POST", "/v1/workers/burst-1/revoke")[0] == 404, "the record to go")
    assert [each["role"] for each in cluster.api("GET", "/v1/tokens")["tokens"]] == ["admin"]
    assert ask(link, tls, "POST", "/v1/renew", body)[0] == 403
    wait_until(lambda: not any(map(is_alive, pids)), "the worker to end")


def test_failing_commands_are_shown_and_only_admins_see_what_they_are_or_print(cluster, tmp_path):
    configure(cluster, tmp_path, start="echo no quota for s3cret; exit 3", stop="exit 4")
    job = submit(cluster)
    assert "s3cret" not in reason(cluster, job, "the start command for burst-1 exited with 3")["text"]
    wait_until(lambda: "its stop command exited with 4" in str(cluster.status()["warnings"]), "a warning")
    assert "no quota for s3cret" in str(cluster.status()["warnings"])
    user = cluster.api("POST", "/v1/tokens", {"user": "ann", "role": "user"})["secret"]
    for path in ("/v1/status", "/v1/config"):
        seen = str(cluster.http("GET", path, token=user)[1])
        assert "burst" in seen and "s3cret" not in seen
    assert not any(b"s3cret" in file.read_bytes() for file in (cluster.dir / "c1" / "recordings").iterdir())

    configure(cluster, tmp_path, max=1, start="sleep 600", join_timeout=1)
    reason(cluster, job, "starts none for")
    wait_until(lambda: books(tmp_path) == ["stop burst-1"] * 2, "the fixed stop, and that after the hang")
    cluster.cancel_all()


@pytest.mark.parametrize("name", ["docker", "slurm"])
def test_the_examples_are_valid(name):
    assert list(parse_config((EXAMPLES / f"{name}.toml").read_text()).pools) == [name]


@pytest.mark.slow
def test_the_slurm_example_runs_workers_as_jobs_of_another_cluster(cluster, tmp_path):
    with Cluster(tmp_path / "outer", "--controllers", 1, "--workers", 1, "--cpus", 8) as outer:
        outer.run("compat", "install", tmp_path / "bin")
        config = tomllib.loads((EXAMPLES / "slurm.toml").read_text().replace("/opt/site", str(EXAMPLES)))
        pool = config["pools"]["slurm"]
        env = ["env", f"HASCHED_CONFIG={outer.config_file}", f"PATH={tmp_path / 'bin'}:{outer.env['PATH']}"]
        assert shutil.which("sbatch", path=tmp_path / "bin")
        start = [*env, *pool["start"], "--mem=500M"]
        pool |= {"start": start, "stop": [*env, *pool["stop"]], "mem": "400M", "idle_after": 0}
        cluster.apply_config(tomli_w.dumps(config))
        for host_job in (1, 2):
            job = submit(cluster, command=["sh", "-c", f"echo $HASCHED_JOB_ID >> {tmp_path}/ran"], cpus=8)
            cluster.wait_for(job, "done")
            assert outer.wait_for(host_job, "cancelled")["name"] == "hasched-slurm-1"
        assert len((tmp_path / "ran").read_text().split()) == 2 and cluster.status()["workers"] == []
