"""Jobs as people run them: with an output file, as a user other than the worker's, through `sbatch`, or as calls."""

import json
import os
import pwd
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import tomli_w

from hasched import Client
from hasched.cli.compat import program
from hasched.cli.output import note
from hasched.deploy.bootstrap import first_state
from hasched.deploy.local import LocalCluster
from hasched.model.cluster import Enrollment
from hasched.model.commands import Enroll
from hasched.model.tomlfile import read_document
from hasched_soak.bench.cluster import SLOTS, BenchCluster, CpuMeter, local_cluster
from hasched_soak.bench.figures import Figure, require
from hasched_soak.bench.speed import TRUE, run_jobs

OTHER_USER = "nobody"
POOL_WORKERS = 2
SCRIPT = "#!/bin/sh\n#SBATCH --job-name=train\n#SBATCH -c 1\n#SBATCH --mem=10M\n#SBATCH -t 10:00\ntrue\n"
# A process of its own, since starting one as another user takes a fork of this large one, which would be timed too.
_STOPWATCH = """
import json, os, sys, time
def timed(words):
    began = time.perf_counter()
    child = os.posix_spawn(words[0], words, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
    _, status, used = os.wait4(child, 0)
    return [time.perf_counter() - began, used.ru_utime + used.ru_stime] if status == 0 else sys.exit(1)
print(json.dumps([list(map(timed, json.loads(sys.argv[1]))) for _ in range(int(sys.argv[2]))]))
"""


def _with_users(folder: Path) -> None:
    """Its worker vouches for local users and, as root, runs their jobs as them: as one that has joined does."""
    cluster = LocalCluster.bootstrap_from(
        folder, None, *first_state("bench", more=[Enroll(Enrollment("w1", vouch=True))])
    )
    cluster.resize(1, SLOTS, None)
    cluster.equip("w1")
    settings = folder / "w1" / "worker.toml"
    own = {"socket": str(folder / "socket"), "run_as": "self" if os.geteuid() else "submitter"}
    settings.write_text(tomli_w.dumps(read_document(settings) | own))
    for path in (folder, folder / "w1"):
        path.chmod(0o711)


def outputs(count: int) -> list[Figure]:
    with local_cluster() as cluster:
        _warm_up(cluster, "")
        plain = run_jobs(cluster, "with no output file", [cluster.submission(TRUE) for _ in range(count)], count)
        figures = [plain, *_with_files(cluster, "with an output file", count, "", plain)]
        cluster.expect(done=3 * count + SLOTS)
    if os.geteuid() or subprocess.run(["test", "-x", tempfile.gettempdir()], user=OTHER_USER).returncode:
        note(f"outputs: jobs of another user are measured only by root, in a $TMPDIR that {OTHER_USER} may enter")
        return figures
    with local_cluster(bootstrap=_with_users) as cluster:
        _warm_up(cluster, OTHER_USER)
        figures += _with_files(cluster, "with an output file, as another user", count, OTHER_USER, plain)
        cluster.expect(done=2 * count + SLOTS)
    return figures


def _warm_up(cluster: BenchCluster, user: str) -> None:
    """What only a cluster's first jobs cost would count against whichever kind came first."""
    body = {"jobs": [TRUE | {"cwd": "/"}] * SLOTS, "user": user}
    cluster.wait(cluster.call("POST", "/v1/jobs", body)["ids"])


def _with_files(cluster: BenchCluster, kind: str, count: int, user: str, plain: Figure) -> list[Figure]:
    folder, uid = cluster.folder / "outputs", pwd.getpwnam(user).pw_uid if user else os.geteuid()
    folder.mkdir()
    os.chown(folder, uid, -1)

    def submission(**more: str) -> bytes:
        job = TRUE | {"cwd": str(folder), "stdout": "%j.out"} | more
        return cluster.request("POST", "/v1/jobs", {"jobs": [job], "user": user})

    separate = run_jobs(cluster, kind, [submission() for _ in range(count)], count)
    array = run_jobs(cluster, f"{kind}, as an array", [submission(array=f"1-{count}")], count)
    owners = [path.stat().st_uid for path in folder.iterdir()]
    require(owners == [uid] * 2 * count, f"{2 * count} jobs left {owners.count(uid)} files of their user")
    ratio = sum(separate.cpu_ms.values()) / sum(plain.cpu_ms.values())
    return [separate, array, Figure(f"CPU of a job {kind}", ratio, "times one with none", at_most=1.4)]


def pool(count: int) -> list[Figure]:
    with local_cluster() as cluster, Client(cluster.folder) as client, client.pool(POOL_WORKERS) as calls:
        cluster.wait(calls.jobs, "started")
        list(calls.map(abs, range(100)))

        def one_by_one() -> list[int]:
            futures = [calls.submit(abs, -number) for number in range(count)]
            return [future.result() for future in futures]

        return [
            *_calls(cluster, "`submit`", one_by_one, count),
            *_calls(cluster, "`map`", lambda: calls.map(abs, range(0, -count, -1)), count),
        ]


def _calls(cluster: BenchCluster, way: str, results: Callable[[], Iterable[int]], count: int) -> list[Figure]:
    cluster.settle()
    meter = CpuMeter(cluster)
    got = list(results())
    rate, cpu_ms = count / meter.seconds, meter.cpu_ms(count)
    require(got == list(range(count)), f"the calls by {way} gave wrong results")
    return [
        Figure(f"calls that do nothing, by {way}", rate, "/s", cpu_ms=cpu_ms),
        Figure(f"CPU of a call by {way}", sum(cpu_ms.values()), "ms", at_most=1),
    ]


def can_use_the_socket() -> bool:
    """No host vouches for root, who needs another user to stand in. That user must be able to run this Python."""
    try:
        words = [sys.executable, "-EP", "-c", "import hasched"]
        return bool(os.geteuid()) or subprocess.run(words, user=OTHER_USER, capture_output=True).returncode == 0
    except PermissionError:
        return False


def sbatch(count: int) -> list[Figure]:
    """Each command takes turns with Python's own start, so that both meet the same machine."""
    if not can_use_the_socket():
        note(f"sbatch: left out, since {OTHER_USER} may not run this installation; run it as an ordinary user")
        return []
    with local_cluster(bootstrap=_with_users) as cluster:
        folder, user = cluster.folder, pwd.getpwnam(OTHER_USER) if os.geteuid() == 0 else None
        cluster.occupy(user.pw_name if user else "")
        for name, text in (
            ("job.sh", SCRIPT),
            *((name, program(name, sys.executable)) for name in ("sbatch", "squeue")),
        ):
            (folder / name).write_text(text)
            (folder / name).chmod(0o755)
        commands = {
            "Python": [sys.executable, "-c", "pass"],
            "`sbatch`": [str(folder / "sbatch"), "job.sh"],
            "`squeue -j`": [str(folder / "squeue"), "-j", "1"],
        }
        # A user who may not write beside the modules would compile them at each start.
        subprocess.run([folder / "sbatch", "--test-only", "job.sh"], env=cluster.env, cwd=folder, capture_output=True)
        subprocess.run(commands["`squeue -j`"], env=cluster.env, capture_output=True)
        done = subprocess.run(
            [sys.executable, "-c", _STOPWATCH, json.dumps(list(commands.values())), str(count)],
            env={"PATH": os.defpath, "HOME": str(folder), "HASCHED_SOCKET": str(folder / "socket")},
            cwd=folder,
            user=user and user.pw_uid,
            group=user and user.pw_gid,
            capture_output=True,
            text=True,
        )
        require(done.returncode == 0, f"a command failed: {done.stderr[-300:]}")
        cluster.expect(running=1, pending=count)
    figures, rounds = [], json.loads(done.stdout)
    for at, name in list(enumerate(commands))[1:]:
        wall, cpu = (statistics.median(each[at][clock] / each[0][clock] for each in rounds) for clock in (0, 1))
        figures += [
            Figure(f"{name}, median", 1000 * statistics.median(each[at][0] for each in rounds), "ms"),
            Figure(f"{name}, start to end", wall, "Python start-ups", at_most=1.8 if name == "`sbatch`" else None),
            Figure(f"{name}, its own CPU", cpu, "Python start-ups"),
        ]
    return figures
