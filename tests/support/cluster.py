"""A live local cluster, driven as a user drives it: by the command line and over HTTP."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import tomllib
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from hasched.client.config import load_config
from hasched.client.transport import Transport
from hasched.node.datadir import running_pid

HASCHED = [sys.executable, "-m", "hasched"]
CONTROLLERS = ("c1", "c2", "c3")
ENDED = ("done", "failed", "timeout", "cancelled", "lost")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, what="the condition", timeout=60.0, pause=0.05):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout:.0f} s in vain for {what}"
        time.sleep(pause)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def free_port_run(count):
    """The first of `count` consecutive free ports, below the range that the kernel gives to outgoing connections."""
    for first in random.sample(range(10000, 15000 - count), 100):
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise AssertionError("found no free ports")


def clean_environment(**extra):
    """This process's environment, without what would point a command at some other cluster."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HASCHED_")}
    return kept | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"} | extra


class Cluster:
    """`with Cluster(folder, "--workers", 2) as cluster:` starts it with these options of `up`, and always stops it."""

    def __init__(self, folder, *options):
        self.dir = Path(folder)
        self.options = options
        self.config_file = self.dir / "client.toml"
        self.env = clean_environment(HASCHED_CONFIG=str(self.config_file))
        self.transport = None

    def __enter__(self):
        try:
            self.up(*self.options)
        except BaseException:
            self.run("down", "--dir", self.dir, check=False)
            raise
        return self

    def __exit__(self, *_):
        self.down()

    def up(self, *options):
        self.run("up", "--dir", self.dir, *options, timeout=180)
        client = tomllib.loads(self.config_file.read_text())
        self.endpoints, self.token = client["endpoints"], client["token"]
        self.urls = dict(
            zip(tomllib.loads((self.dir / "cluster.toml").read_text())["ports"], self.endpoints, strict=True)
        )
        self.transport = self.transport or Transport(load_config(self.config_file), patience=60)

    def down(self):
        self.transport.close()
        self.run("down", "--dir", self.dir)

    def run(self, *words, check=True, timeout=120, env=None, text=True, **options):
        """Runs `hasched WORDS...`. `env` adds to the environment."""
        command = [*HASCHED, *(word if isinstance(word, bytes) else str(word) for word in words)]
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            command, env=self.env | (env or {}), capture_output=True, text=text, timeout=timeout, **options
        )
        assert not check or done.returncode == 0, f"{words} ended with {done.returncode}: {done.stderr}"
        return done

    def json(self, command, *words, **options):
        return json.loads(self.run(command, *words, "--json", **options).stdout)

    def submit(self, *words, **options):
        return int(self.run("submit", *words, **options).stdout)

    def api(self, method, path, body=None, **options):
        """A call as the admin through the real client, which finds the leader and retries. Far cheaper than `run`."""
        return self.transport.json(method, path, body, **options)

    def http(self, method, path, body=None, *, to=None, token=None, headers=None, timeout=30):
        """One plain request to the controller `to`, with no retry: (status, JSON or bytes, headers).

        `body` is sent as it is if it is bytes. An empty `token` sends none.
        """
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        token = self.token if token is None else token
        sent = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        url = self.urls[to or self.leader()] + path
        try:
            response = _direct.open(
                urllib.request.Request(url, data, sent | (headers or {}), method=method), None, timeout
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            answer = response.read()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(answer) if is_json else answer, response.headers

    def job(self, job_id):
        return self.api("GET", f"/v1/jobs/{job_id}")

    def wait_for(self, job_id, *states, timeout=60.0):
        """The job, once it is in one of `states`; by default, once it has ended."""

        def reached():
            job = self.job(job_id)
            assert not states or job["state"] in states or job["state"] not in ENDED, f"ended instead: {job}"
            return job if job["state"] in (states or ENDED) else None

        return wait_until(reached, f"job {job_id} to be {' or '.join(states) or 'over'}", timeout)

    def status(self):
        return self.api("GET", "/v1/status")

    def leader(self):
        return self.status()["leader"]

    def followers(self):
        leader = self.leader()
        return [name for name in self.urls if name != leader]

    def pid(self, name, part=""):
        """Of a node, or of its `part`: "scheduler" or "keeper"."""
        if part:
            return int((self.dir / name / f"{part}.pid").read_text())
        return running_pid(self.dir / name)

    def kill(self, name, part="", signum=signal.SIGKILL):
        """Returns once the process is gone, unless the signal only stops or continues it."""
        pid = self.pid(name, part)
        os.kill(pid, signum)
        if signum not in (signal.SIGSTOP, signal.SIGCONT):
            wait_until(lambda: not is_alive(pid), f"{name} {part} to end")

    def log(self, name):
        return (self.dir / name / "log").read_text(errors="replace")

    def apply_config(self, text):
        return self.api("PUT", "/v1/config", {"text": text})

    def cancel_all(self):
        self.api("POST", "/v1/jobs/cancel", {"states": ["pending", "held", "running", "suspended"]})
        wait_until(
            lambda: not any(count for state, count in self.status()["jobs"].items() if state not in ENDED),
            "every job to end",
        )
