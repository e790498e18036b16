"""The names of hasched's systemd units, and what a node that runs in one asks of systemd."""

import os
import subprocess
from pathlib import Path

CONTROLLER_UNIT = "hasched-controller.service"
WORKER_UNIT = "hasched-worker.service"
JOBS_UNIT = "hasched-jobs.service"
PATIENCE = 30.0


def jobs_cgroup() -> Path | None:
    """The version 2 cgroup of the jobs' unit, for a process of the worker's unit."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        if line.startswith("0::") and line.endswith(f"/{WORKER_UNIT}"):
            jobs = Path("/sys/fs/cgroup" + line.removeprefix("0::")).with_name(JOBS_UNIT)
            return jobs if jobs.exists() else None
    return None


def is_shutting_down() -> bool:
    """False for a process that systemd did not start. Blocks."""
    if "INVOCATION_ID" not in os.environ:
        return False
    try:
        said = subprocess.run(["systemctl", "is-system-running"], capture_output=True, timeout=PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return said.stdout.strip() == b"stopping"
