"""Finds the cgroup that has been handed to this worker, under which its jobs get theirs."""

import os
from pathlib import Path

import psutil

from hasched.model.errors import Invalid
from hasched.worker.keeper.process import procfs
from hasched.worker.keeper.process.cgroups import DAEMONS, Hierarchy


class NoCgroup(Exception):
    """The worker must do without cgroups. The message says why, and `hasched workers` shows it."""


def open_hierarchy(setting: str, prefix: str) -> Hierarchy:
    """Raises `NoCgroup`, or `Invalid` where the setting names a cgroup that cannot be used."""
    if setting == "off":
        raise NoCgroup('the worker has cgroup = "off"')
    if setting == "auto":
        try:
            return Hierarchy(_delegated(), prefix)
        except OSError as error:
            raise NoCgroup(f"the worker cannot set up its cgroup: {error.strerror}") from None
    try:
        if not os.access(setting, os.W_OK):
            raise Invalid(f'cgroup: cannot write to {setting}; delegate it to this user, or set cgroup = "off"')
        return Hierarchy(Path(setting), prefix)
    except OSError as error:
        raise Invalid(f"cgroup: {setting} is not a usable version 2 cgroup: {error.strerror}") from None


def _delegated() -> Path:
    """The keeper's own cgroup, if it may limit memory there and shares it with nothing but its agent."""
    mounts = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.fstype == "cgroup2"]
    if not mounts or not (own := procfs.cgroup("self")):
        raise NoCgroup("the host has no cgroup v2")
    root = Path(mounts[0] + own)
    moved = root.name == DAEMONS
    root = root.parent if moved else root
    if "memory" not in (root / "cgroup.controllers").read_text().split():
        raise NoCgroup("the worker's cgroup v2 has no memory controller")
    # Root may write to every cgroup, so for root only systemd's mark shows that this one was handed over.
    handed_over = os.geteuid() != 0 or {"trusted.delegate", "user.delegate"} & set(os.listxattr(root))
    if not os.access(root, os.W_OK) or not (moved or (handed_over and _is_ours(root))):
        raise NoCgroup("no cgroup is delegated to the worker")
    return root


def _is_ours(root: Path) -> bool:
    """Whether it holds only this keeper, its agent, and what the agent has started, such as sensors."""
    members = {int(pid) for pid in (root / "cgroup.procs").read_text().split()} - {os.getpid()}
    alive = [found for pid in members if (found := procfs.stat(pid))]
    return sum(each.parent not in members for each in alive) <= 1
