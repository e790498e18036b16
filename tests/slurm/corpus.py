"""Shell cases, each with what Slurm 22.05.8 of Debian 12 printed for it, and a way to run them side by side.

A case is `prelude.sh` and then its `script`, run by bash in an empty folder. `expect` is its standard output on Slurm.

    alone     it needs the cluster to itself
    slow      it waits for a time limit
    differs   why hasched prints something else; docs/users/compat.md lists these

The Slurm cluster was idle, and had the shape of `SITE`: three hosts on one machine, each with 8 CPUs, 8000 MB and two
made-up GPUs. It ran slurmdbd and cons_tres with CR_CPU_Memory and DefMemPerCPU=100, without cgroups. The user was root.
"""

import contextlib
import os
import signal
import subprocess
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

from tests.support.cluster import Cluster, wait_until

HERE = Path(__file__).parent
CASES = {
    name: case for file in sorted(HERE.glob("cases/*.toml")) for name, case in tomllib.loads(file.read_text()).items()
}
SITE = """
[cluster]
name = "diff"
kill_grace = "3s"
[queues.main]
default = true
max_time = "1d"
[queues.short]
max_time = "10m"
hosts = ["w1"]
[resources.lic]
scope = "shared"
total = 2
"""
TAGS = {"w1": ["fast"], "w2": ["big"], "w3": []}
WIDTH = 6
PATIENCE = 90
SLOW_PATIENCE = 200


class Printed(NamedTuple):
    out: str
    err: str


@contextlib.contextmanager
def site(folder):
    (folder / "site.toml").write_text(SITE)
    with Cluster(folder / "c", "--workers", 3, "--cpus", 8, "--gpus", 2, "--config", folder / "site.toml") as cluster:
        cluster.run("down", "--dir", cluster.dir)
        for worker, tags in TAGS.items():
            settings = cluster.dir / worker / "worker.toml"
            settings.write_text(f"mem = 8000\ntags = {tags}\n{settings.read_text()}")
        cluster.up()
        yield cluster


class Runner:
    """Starts the slow cases at once and the others a few at a time. Those that must be alone follow one by one."""

    def __init__(self, cluster, env, folder, names):
        self._cluster, self._env, self._folder = cluster, env, folder
        self._pools = slow, quick, alone = [ThreadPoolExecutor(width) for width in (len(CASES), WIDTH, 1)]
        self._results = {
            name: (slow if CASES[name].get("slow") else quick).submit(self._run, name)
            for name in names
            if not CASES[name].get("alone")
        }
        alone.submit(wait, list(self._results.values()))
        self._results |= {name: alone.submit(self._run, name) for name in names if CASES[name].get("alone")}

    def result(self, name):
        return self._results[name].result()

    def close(self):
        for future in self._results.values():
            future.cancel()
        for pool in self._pools:
            pool.shutdown()

    def _run(self, name):
        case, folder = CASES[name], self._folder / name
        folder.mkdir()
        slow = case.get("slow")
        env = self._env | {"T": f"t{os.urandom(4).hex()}", "POLL": "3" if slow else ".5", "LC_ALL": "C"}
        # Files, since a pipe would stay open for as long as anything that the case left in the background.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            shell = subprocess.Popen(
                ["bash", "-c", (HERE / "prelude.sh").read_text() + case["script"]],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            try:
                shell.wait(SLOW_PATIENCE if slow else PATIENCE)
            except subprocess.TimeoutExpired:
                os.write(out.fileno(), b"(timed out)\n")
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
            printed = Printed(*(os.pread(file.fileno(), 1 << 16, 0).decode(errors="replace") for file in (out, err)))
        wait_until(lambda: not self._cancel_jobs_in(folder), f"the jobs of {name} to end", pause=0.2)
        return printed

    def _cancel_jobs_in(self, folder):
        jobs = self._cluster.http("GET", "/v1/jobs?state=active&limit=1000", to="c1")[1]["jobs"]
        if ids := [job["id"] for job in jobs if Path(job["cwd"]).is_relative_to(folder)]:
            self._cluster.http("POST", "/v1/jobs/cancel", {"ids": ids}, to="c1")
        return ids
