"""Saves what this release stores, for later releases to open: python -m tests.formats.make_fixture

Run it once for each release that changes a stored format, and never change an archive that was released. For a
release that is out, copy this file into its tree and run it there.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from hasched.version import __version__
from tests.support.cluster import Cluster, wait_until

CONFIG = """
[cluster]
retention = "3650d"

[queues.normal]
default = true

[queues.short]
max_time = "1h"

[limits.user_cpus]
per = ["user"]
cpus = 64

[resources.matlab]
scope = "shared"
total = 10
"""
# Enough ended jobs to push the first ones out of memory and into the history.
FILLER = 11_000
NOT_KEPT = shutil.ignore_patterns(
    "*.pem", "*pid", "*log", "*.lock", "*.sock*", "socket", "ca", "*-shm", "work", "*.reserve", "backups"
)


def submit(cluster, command, **fields):
    return cluster.api("POST", "/v1/jobs", {"jobs": [{"command": command, "chdir": "/", "time_limit": 600, **fields}]})[
        "ids"
    ][0]


def fill(cluster):
    cluster.apply_config(CONFIG)
    archived = cluster.wait_for(submit(cluster, ["sh", "-c", "exit 3"], name="né"))["id"]
    for _ in range(FILLER // 1000):
        ids = cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["true"], "hold": True}] * 1000})["ids"]
        cluster.api("POST", "/v1/jobs/cancel", {"ids": ids})
    done = cluster.wait_for(submit(cluster, ["echo", "kept"], tasks=2, gpus=1, requests=["rusage[matlab=1]"]))["id"]
    script = submit(cluster, ["s.sh"], script="#!/bin/sh\necho $WORD\n", env={"WORD": "stored"}, hold=True)
    array = submit(cluster, ["true"], array="1-5:2%1", after=[{"job": script}], queue="short")
    cluster.run("reservation", "create", "--start", "+3000d", "--duration", "1h", "--hosts", "w1")
    return {"archived": archived, "done": done, "script": script, "array": array}


def change_access(cluster):
    """Returns the secrets of the tokens, by user. That of `child` is made with that of `parent`."""
    made = {user: cluster.api("POST", "/v1/tokens", {"user": user}) for user in ("revoked", "locked")}
    made["parent"] = cluster.api("POST", "/v1/tokens", {"user": "parent", "role": "admin"})
    made["child"] = cluster.http("POST", "/v1/tokens", {"user": "child"}, token=made["parent"]["secret"])[1]
    cluster.api("DELETE", f"/v1/tokens/{made['revoked']['id']}")
    cluster.api("PUT", "/v1/locks/locked")
    return {user: token["secret"] for user, token in made.items()}


def change_controllers(cluster):
    cluster.up("--controllers", 4)
    cluster.run("controllers", "remove", "c2")
    cluster.up()
    shutil.rmtree(cluster.dir / "c2")


def main(scratch):
    kept = scratch / "kept"
    kept.mkdir()
    with Cluster(scratch / "cluster", "--cpus", 4, "--gpus", 2) as cluster:
        change_controllers(cluster)
        jobs, secrets = fill(cluster), change_access(cluster)
        answers = {path: cluster.api("GET", path) for path in ("/v1/tokens", "/v1/locks")}
        cluster.run("record", "export", kept / "recording")
        cluster.run("backup", kept / "backup.db")
        views = {name: cluster.job(job) for name, job in jobs.items()}
        # These two are in the log but not in the snapshot, and the end of the first only in the worker's journal.
        jobs["journalled"] = submit(cluster, ["sh", "-c", "sleep 3; exit 7"])
        cluster.wait_for(jobs["journalled"], "running")
        jobs["keyed"] = cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["true"], "hold": True}]}, key="k")[
            "ids"
        ][0]
        for name in cluster.urls:
            cluster.kill(name)
        wait_until(lambda: any(b'"exit_code":7' in path.read_bytes() for path in cluster.dir.glob("w1/journal*")))
        cluster.kill("w1")
        cluster.kill("w1", "keeper")
    shutil.copytree(cluster.dir, kept / "cluster", ignore=NOT_KEPT)
    expected = {"jobs": jobs, "views": views, "config": CONFIG, "secrets": secrets, "answers": answers}
    (kept / "expected.json").write_text(json.dumps(expected))
    with tarfile.open(Path(__file__).with_name(f"{__version__}.tar.xz"), "w:xz") as archive:
        archive.add(kept, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
