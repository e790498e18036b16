"""The names of hasched's systemd units, and what a node that runs in one asks of systemd."""

import contextlib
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
    return "INVOCATION_ID" in os.environ and _ask("systemctl", "is-system-running") == b"stopping"


def removes_ipc() -> bool:
    """Whether logind removes a user's shared memory and semaphores at a logout, blind to that user's jobs. Blocks."""
    return _ask("loginctl", "show-session", "--property=RemoveIPC", "--value") == b"yes"


def reload_logind() -> None:
    """Sessions go on. Where it does not run, it reads its settings when it starts."""
    _ask("systemctl", "kill", "--signal=HUP", "systemd-logind.service")


def _ask(*command: str) -> bytes:
    """Nothing where systemd does not run the host."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if os.path.isdir("/run/systemd/system"):
            return subprocess.run(command, capture_output=True, timeout=PATIENCE).stdout.strip()
    return b""
