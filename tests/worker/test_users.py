"""Who a worker that does not vouch speaks for, and whom it lets log in."""

import grp
import json
import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from hasched.cli import pam
from hasched.node.datadir import running_pid
from hasched.worker.logins import load_logins
from tests.compat import installed
from tests.support.cluster import HASCHED, Cluster, wait_until
from tests.worker.pam import may_log_in
from tests.worker.test_live import ask, needs_root

ANN, BOB = "nobody", "daemon"
"""Accounts that every host has."""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("users"), "--controllers", 1, "--workers", 1, "--cpus", 4) as running:
        yield running


@contextmanager
def agent_of(lab, socket):
    words = ["worker", "--dir", lab.dir / "node", "--socket", socket, "--cpus", "2", "--cgroup", "off", "--gpus", "0"]
    agent = subprocess.Popen([*HASCHED, *words], env=lab.env, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: ask(socket, "GET", "/owners")[0] == 200)
        yield
    finally:
        agent.terminate()
        agent.wait()


@pytest.fixture(scope="module")
def socket(lab):
    """Of a worker that has joined as deploy.md says, and runs jobs as their owners."""
    token = lab.api("POST", "/v1/tokens", {"role": "join"})["secret"]
    lab.run("join", lab.endpoints[0], "--token", token, "--name", "node", "--dir", lab.dir / "node")
    with tempfile.TemporaryDirectory() as public:
        os.chmod(public, 0o755)
        yield f"{public}/socket"
    if running_pid(lab.dir / "node", "keeper.pid"):
        lab.kill("node", "keeper", signal.SIGTERM)


def start(lab, user, host, script, **fields):
    spec = {"command": ["sh", "-c", script], "only_hosts": [host], **fields}
    return lab.api("POST", "/v1/jobs", {"user": user, "jobs": [spec]})["ids"][0]


def test_the_commands_work_inside_a_job_as_its_owner(lab, tmp_path):
    env = installed.environment(lab, installed.install(tmp_path / "bin")) | {"HASCHED_CONFIG": "/on/the/login/host"}
    script = """
        HASCHED_JOB_ID=1 HASCHED_ATTEMPT_ID=1.1.1.x hasched whoami --json
        child=$(sbatch --parsable --hold --wrap true) && scontrol update JobId=$child Comment=mine
        squeue -h -j $child -o '%i %u %k'
        hasched token create 2>&1
    """
    other = lab.wait_for(start(lab, "bob", "w1", "sleep 600"), "running")["id"]
    job = lab.wait_for(start(lab, "ann", "w1", script, env=env, cwd=str(tmp_path)))["id"]
    output = lab.http("GET", f"/v1/jobs/{job}/logs")[1].decode()
    me, end = json.JSONDecoder().raw_decode(output)
    assert (other, me["user"], me["role"], me["token"]) == (1, "ann", "user", None)
    assert re.fullmatch(rf"\n{job + 1} ann mine\n.*tokens need a token\n", output[end:]), output
    lab.cancel_all()


@needs_root
def test_a_worker_speaks_for_the_owners_of_its_jobs_while_they_run(lab, socket):
    def role(user):
        status, answer = ask(socket, "GET", "/v1/whoami", user=user)
        return answer["role"] if status == 200 else status

    with agent_of(lab, socket):
        wait_until(lambda: ask(socket, "GET", "/readyz")[0] == 200)
        bobs = lab.wait_for(start(lab, BOB, "w1", "sleep 600"), "running")["id"]
        assert (role(ANN), role(BOB), role("root")) == (403, 403, "viewer")
        anns = lab.wait_for(start(lab, ANN, "node", "sleep 600"), "running")["id"]
        assert (role(ANN), role(BOB), role("root")) == ("user", 403, "viewer")
        held = {"jobs": [{"command": ["true"], "hold": True}]}
        assert lab.job(ask(socket, "POST", "/v1/jobs", held, user=ANN)[1]["ids"][0])["user"] == ANN
        for user, method, path, body in (
            (ANN, "POST", "/v1/jobs", held | {"user": BOB}),
            (ANN, "POST", "/v1/jobs/cancel", {"ids": [bobs]}),
            (ANN, "POST", "/v1/tokens", {"lifetime": 1}),
            (ANN, "POST", "/v1/workers/drain", {"names": ["w1"]}),
            ("root", "POST", "/v1/jobs", held),
            ("root", "GET", f"/v1/jobs/{anns}/logs", None),
        ):
            assert ask(socket, method, path, body, user=user)[0] == 403, (user, path)
        lab.api("PUT", f"/v1/locks/{ANN}")
        assert role(ANN) == 403
        lab.api("DELETE", f"/v1/locks/{ANN}")
        assert role(ANN) == "user"
        lab.cancel_all()
        assert role(ANN) == 403


def test_the_hosts_own_admins_and_those_named_need_no_worker(tmp_path, monkeypatch):
    group = "@" + grp.getgrgid(pwd.getpwnam(BOB).pw_gid).gr_name

    def lets_in(user, *words):
        monkeypatch.setenv("PAM_USER", user)
        return pam.main(["--dir", str(tmp_path), *words]) == 0

    assert lets_in("root", "--mistyped") and lets_in(BOB, "--allow", f"@none,{group}") and lets_in(ANN, "--allow", ANN)
    assert not (lets_in(BOB) or lets_in(ANN, "--allow", group) or lets_in("-no-such-user"))
    monkeypatch.setattr(pam, "HOST_ADMINS", (group,))
    assert lets_in(BOB, "--mistyped")


@pytest.mark.slow
@needs_root
def test_the_documented_pam_lines_let_in_owners_and_admins_even_with_the_cluster_down(lab, socket, tmp_path):
    page = (Path(__file__).parents[2] / "docs/operators/workers.md").read_text()
    documented = "\n".join(re.findall(r"(?m)^account .*$", page))
    assert "pam_exec.so" in documented and shutil.which("curl")
    command = f"{sys.executable} -m hasched pam --dir {lab.dir / 'node'}"
    lines = documented.replace("/usr/local/bin/hasched pam", command) + "\naccount required pam_permit.so"

    def let_in(*users):
        return [may_log_in(tmp_path, lines, user)[0] for user in users]

    with agent_of(lab, socket):
        assert may_log_in(tmp_path, lines, ANN)[1].startswith(f"Access denied to {ANN}: you have no job on this host.")
        job = start(lab, ANN, "node", "echo here; sleep 600")
        wait_until(lambda: lab.http("GET", f"/v1/jobs/{job}/logs")[1] == b"here\n")
        assert let_in(ANN, BOB) == [True, False]
        lab.api("PUT", f"/v1/locks/{ANN}")
        wait_until(lambda: load_logins(lab.dir / "node").logins.locked)
        assert let_in(ANN) == [False]
        lab.api("DELETE", f"/v1/locks/{ANN}")
        lab.api("POST", "/v1/tokens", {"user": BOB, "role": "admin"})
        wait_until(lambda: BOB in load_logins(lab.dir / "node").logins.admins)
        lab.kill("c1")
    assert let_in("root", BOB) == [True, True]
    with agent_of(lab, socket):
        assert let_in(ANN, "bin") == [True, False]
    assert may_log_in(tmp_path, lines.replace(sys.executable, "/uninstalled"), "root")[0]
