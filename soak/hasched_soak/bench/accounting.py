"""`sacct` over a long history.

Running so many jobs would take many minutes, so the state machine alone takes them from submit to exit, and the
cluster is bootstrapped from the snapshot of that.
"""

import subprocess
import time
from functools import partial
from pathlib import Path

from hasched.deploy.bootstrap import first_state
from hasched.deploy.local import LocalCluster
from hasched.model.cluster import Facts
from hasched.model.commands import Call, Claim, Command, Decide, Done, Register, Report, Submission, Submit
from hasched.model.decisions import Dispatch
from hasched.model.jobs import Allocation, Exit, JobSpec, Share
from hasched.model.levels import LEVEL
from hasched.persistence.disk import BOOTSTRAP_INDEX, BOOTSTRAP_TERM
from hasched.persistence.snapshots import Snapshots
from hasched.state import Changes
from hasched.state.machine import apply_calls
from hasched_soak.bench.cluster import HASCHED, CpuMeter, local_cluster
from hasched_soak.bench.figures import Figure, require
from hasched_soak.bench.volume import probing

HOST = "past"
USERS = 50
JOBS_AN_ENTRY = 200
TARGET_JOBS = 200_000


def sacct(count: int) -> list[Figure]:
    words = [*HASCHED, "compat", "run", "sacct", "-a", "-X", "--noheader", "-S", "now-1days"]
    with local_cluster(bootstrap=partial(_with_history, count)) as cluster:
        cluster.expect(done=count)
        meter = CpuMeter(cluster)
        with probing(cluster) as stalls:
            done = subprocess.run(words, env=cluster.env, capture_output=True, text=True, check=False)
        seconds, cpu_ms = meter.seconds, meter.cpu_ms(count)
        listed = done.stdout.count("COMPLETED")
        require(listed == count, f"sacct listed {listed} of {count} jobs: {done.stderr[-300:]}")
    return [
        Figure("`sacct -a -X`, start to end", seconds, "s", cpu_ms=cpu_ms),
        Figure(f"leader's CPU for {TARGET_JOBS:,} jobs", cpu_ms["leader"] * TARGET_JOBS / 1000, "s", at_most=3),
        Figure("leader's longest stall", 1000 * max(stalls, default=0.0), "ms"),
    ]


def _with_history(count: int, folder: Path) -> None:
    host = Register(HOST, Facts(cpus=JOBS_AN_ENTRY, mem_mb=2**30, level=LEVEL), journal=HOST, boot="")
    state, secret = first_state("bench", more=[host, Claim("bench")])
    path, changes, now = folder / "history.db", Changes(), time.time()
    Snapshots.bootstrap(path, "bench", state, BOOTSTRAP_INDEX, BOOTSTRAP_TERM)

    def commit(command: Command, user: str = "") -> None:
        (result,), changed = apply_calls(state, now, 0.0, [Call(command, user)], LEVEL)
        require(isinstance(result, Done), f"the history could not be made: {result}")
        changes.merge(changed)

    allocation = Allocation((Share(HOST, 1, 1, 4096),))
    for number, first in enumerate(range(1, count + 1, JOBS_AN_ENTRY)):
        ids, user = range(first, min(first + JOBS_AN_ENTRY, count + 1)), f"user{number % USERS}"
        commit(Submit(tuple(Submission(_spec(user, id_)) for id_ in ids)), user)
        dispatches = tuple(Dispatch(id_, 1, allocation) for id_ in ids)
        commit(Decide(state.claim.number, number, state.config_version, dispatches))
        exits = (Exit(id_, 1, HOST, "exited", 0, ran_for=0.5, peak_mem_mb=900, cpu_seconds=0.25) for id_ in ids)
        commit(Report(HOST, tuple(exits)))
    with Snapshots(path) as snapshots:
        snapshots.file.open()
        snapshots.write(changes, BOOTSTRAP_INDEX, BOOTSTRAP_TERM)
    LocalCluster.bootstrap_from(folder, None, path, secret)


def _spec(user: str, number: int) -> JobSpec:
    return JobSpec(
        command=(f"/home/{user}/study/train.sh", f"sample-{number}.dat"),
        name="train",
        cwd=f"/home/{user}/study",
        stdout="slurm-%j.out",
        flavor="slurm",
        submit_host="login1",
        cpus=1,
        mem_per_host_mb=4096,
        time_limit=3600.0,
    )
