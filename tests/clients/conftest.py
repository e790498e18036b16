"""Third-party tools, unmodified, each in a process of its own that has the installed commands on its PATH."""

import contextlib
import getpass
import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.compat import installed
from tests.support.cluster import wait_until

PROGRAMS = Path(__file__).parent / "programs"


class Tool:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        # What the tools keep in the home folder, and what they would read there, stays with the test.
        self.env = installed.environment(cluster, installed.install(folder / "bin")) | {"HOME": str(folder)}
        self.env["USER"] = getpass.getuser()
        # Their cloud libraries must ask no metadata service, and their many modules need be compiled only once.
        self.env |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "PYTHONDONTWRITEBYTECODE": ""}
        self.process = None
        self._before = max((job["id"] for job in self._jobs()), default=0)

    def start(self, packages, *words):
        """Runs `python WORDS...`, where a first word that ends in .py is one of the programs."""
        for package in packages.split():
            if not find_spec(package):
                pytest.skip(f"{package} is not installed; run 'make test-clients'")
        first = str(PROGRAMS / words[0]) if words[0].endswith(".py") else words[0]
        return self.run(sys.executable, first, *words[1:])

    def run(self, *command):
        with open(self.folder / "tool.log", "w") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self

    @property
    def log(self):
        return (self.folder / "tool.log").read_text()

    def finish(self, code=0):
        """What the program wrote into result.json, if anything."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(200)
        assert self.process.returncode == code, self.log[-6000:]
        result = self.folder / "result.json"
        return json.loads(result.read_text()) if result.exists() else None

    def _jobs(self):
        return self.cluster.api("GET", "/v1/jobs", query={"expand": True, "order": "desc"})["jobs"]

    def ended_jobs(self):
        """The state and the number of attempts of each job of this test, once all have ended by themselves."""

        def ended():
            jobs = [job for job in reversed(self._jobs()) if job["id"] > self._before]
            return all(job["ended"] for job in jobs) and [(job["state"], job["attempt"]) for job in jobs]

        return wait_until(ended, "the tool's jobs to end")

    def lose_the_leader_at(self, sign):
        """Once the file `sign` exists, kills the leader and makes the file `go`, without waiting for the election."""
        wait_until(lambda: (self.folder / sign).exists() or self.process.poll() is not None, sign, 150)
        assert self.process.poll() is None, self.log[-6000:]
        self.cluster.kill(self.cluster.leader())
        (self.folder / "go").touch()


@pytest.fixture
def tool(cluster, tmp_path):
    tool = Tool(cluster, tmp_path)
    yield tool
    if tool.process:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tool.process.pid, signal.SIGKILL)
        tool.process.wait()
    if (tmp_path / "go").exists():
        cluster.up()
