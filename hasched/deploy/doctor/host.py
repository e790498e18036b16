"""This machine: its file systems, cgroups, GPUs and accounts."""

import os
import pwd
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

import hasched
from hasched.deploy.doctor.findings import Finding
from hasched.model.units import format_size
from hasched.worker.facts import MADE_UP
from hasched.worker.gpus.inventory import Inventory

NETWORKED = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "gluster", "afs", "9p", "sshfs", "wekafs")
LEAST_FREE_MB = 1024
_CONTROLLERS = ("memory", "cpuset", "pids")


def storage(folder: Path) -> Iterator[Finding]:
    """The folder need not exist yet."""
    real = folder.resolve()
    there = next(each for each in (real, *real.parents) if each.exists())
    mounts = [each for each in psutil.disk_partitions(all=True) if there.is_relative_to(each.mountpoint)]
    # Of two at one place, the later hides the earlier.
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else "a local file system"
    move = "Put it on a local disk; `--dir` names another folder"
    if kind.removeprefix("fuse.").startswith(NETWORKED):
        text = (
            f"{folder} is on {kind}, where locks and synced writes are not to be relied on, and a stall stops the node"
        )
        yield Finding("failed", "folders", text, move)
    elif kind in ("tmpfs", "ramfs"):
        yield Finding("warning", "folders", f"{folder} is on {kind}, so a reboot empties it", move)
    else:
        yield Finding("ok", "folders", f"{folder} is on {kind}")
    if (free := shutil.disk_usage(there).free >> 20) < LEAST_FREE_MB:
        yield Finding("warning", "folders", f"{folder} has only {format_size(free)} free", "Free some space")


def cgroups() -> Iterator[Finding]:
    roots = [Path(each.mountpoint) for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    have = (roots[0] / "cgroup.controllers").read_text().split() if roots else []
    if missing := [name for name in _CONTROLLERS if name not in have]:
        lack = f"has a cgroup v2 that lacks the controllers {', '.join(missing)}" if roots else "has no cgroup v2"
        fix = "Boot with systemd.unified_cgroup_hierarchy=1, and with no cgroup_disable"
        text = f"this host {lack}, so the kernel does not hold jobs to what they asked for"
        yield Finding("warning", "cgroups", text, fix)
    else:
        yield Finding("ok", "cgroups", "this host has cgroup v2")


def gpus(inventory: Inventory) -> Iterator[Finding]:
    real = {gpu.index for gpu in inventory.gpus if gpu.model != MADE_UP}
    absent = [
        path for each in inventory.devices if each.index in real for path in each.files if not os.path.exists(path)
    ]
    if inventory.trouble:
        yield Finding("failed", "gpus", inventory.trouble, "Get `nvidia-smi` to work; after a driver's update, reboot")
    elif absent:
        fix = "Load the driver and run nvidia-persistenced, or correct `gpus` in worker.toml"
        yield Finding("failed", "gpus", f"the device {absent[0]} of a GPU does not exist", fix)
    elif len(real) < len(inventory.gpus):
        fix = "To offer real ones, remove `gpus` from worker.toml"
        yield Finding("warning", "gpus", f"{len(inventory.gpus) - len(real)} GPUs of this host are made up", fix)
    else:
        yield Finding("ok", "gpus", f"this host offers {len(real) or 'no'} GPUs")


def is_public(path: Path, permission: int = stat.S_IROTH) -> bool:
    path = path.resolve()
    return bool(path.stat().st_mode & permission) and all(each.stat().st_mode & stat.S_IXOTH for each in path.parents)


def installation() -> Iterator[Finding]:
    """Jobs run it for `sbatch` and `srun`."""
    for path in (Path(sys.executable), Path(sys.prefix), Path(hasched.__file__)):
        if not is_public(path):
            fix = "Install hasched in /opt/hasched, with umask 022 and a Python that is in nobody's home"
            yield Finding(
                "failed", "users", f"users cannot read {path.resolve()}, so their jobs cannot run hasched", fix
            )
            return
    yield Finding("ok", "users", "every user can run this installation")


def accounts(users: Iterable[str]) -> Iterator[Finding]:
    for user in sorted(users):
        try:
            account = pwd.getpwnam(user)
        except KeyError:
            fix = "Give each user an account of the same name and uid on every worker"
            yield Finding(
                "failed", "users", f"{user} has no account on this host, so their jobs cannot start here", fix
            )
            continue
        if not os.path.isdir(account.pw_dir):
            text = f"{user}'s home {account.pw_dir} is not on this host, so their jobs do not find its files here"
            yield Finding("warning", "users", text, "Mount the home folders, if jobs need them")
        elif (owner := os.stat(account.pw_dir).st_uid) not in (0, account.pw_uid):
            text = f"{user} has the uid {account.pw_uid} here, and their home belongs to {owner}"
            yield Finding("failed", "users", text, "Give each user the same uid on every host and on the file server")
        else:
            yield Finding("ok", "users", "users of the cluster have their account and their home on this host")
