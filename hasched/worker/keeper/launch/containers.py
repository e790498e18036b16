"""Puts the processes of one attempt in containers: which runtime, which mounts, and what must be there first."""

import os
from dataclasses import replace
from typing import NamedTuple

from hasched.model.containers import PODMAN, Mount, check, parse_image, parse_mount
from hasched.model.errors import Invalid
from hasched.model.launch import Assignment
from hasched.model.steps import PartSpec
from hasched.model.text import to_bytes, to_wire
from hasched.worker.keeper.launch import runtimes
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.launch.jobfiles import JobFiles
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.plan import Plan, Stage

ANY_SHELL = [b"/bin/sh", b"-c", b'exec "$(command -v bash || echo /bin/sh)" "$@"', b"sh"]
"""For a script that names no interpreter, since an image may lack the host's."""
_CONFIG = ".containers.conf"
_OF_THE_IMAGE = {"/", "/bin", "/sbin", "/lib", "/lib64", "/usr", "/usr/bin", "/usr/lib", "/usr/local", "/etc", "/opt"}
"""A job that is submitted from one of these must not have the host's in place of the image's."""
_DRIVERS = {"/dev/nvidiactl": "nvidia", "/dev/kfd": "amd"}


class Wish(NamedTuple):
    """The container that a job or a step asks for."""

    image: str
    mounts: tuple[str, ...]
    workdir: str
    kept: tuple[str, ...]
    folder: str
    """Where relative paths start."""


def wish_of(job: Assignment, step: PartSpec | None = None) -> Wish | None:
    """A step that names no image is in its job's. Raises `Invalid`."""
    wish = Wish(job.container, job.container_mounts, job.container_workdir, job.container_env, job.cwd)
    if step and step.container:
        wish = Wish(step.container, step.container_mounts, step.container_workdir, step.container_env, step.cwd)
    elif step:
        mounts, kept = wish.mounts + step.container_mounts, wish.kept + step.container_env
        wish = wish._replace(mounts=mounts, workdir=step.container_workdir or wish.workdir, kept=kept)
    check(wish.image, wish.mounts, wish.workdir, "" if step else job.launch)
    return wish if wish.image else None


class JobContainers:
    def __init__(self, host: KeeperHost, job: Assignment, files: JobFiles, account: Account) -> None:
        self._host, self._job, self._files, self._account = host, job, files, account
        self._store = self._run_folder = ""

    def wrap(self, plan: Plan, wish: Wish, tmpdir: str, with_home: bool) -> Plan:
        """The plan that runs this one in the container. Raises `Invalid` or `OSError`."""
        image, job = parse_image(wish.image), self._job
        runtime = next((each for each in self._host.settings.runtimes if each.name in image.runtimes), None)
        if runtime is None:
            raise Invalid(f"the image {wish.image} needs {image.needs}, which {job.share.host} does not have")
        if not self._store:
            self._store = self._files.make_tmpdir(self._account)
            # This also makes the job's folder, which is mounted.
            self._files.put(self._account, {_CONFIG: runtimes.PODMAN_CONFIG})
        if runtime.name == PODMAN and not self._run_folder:
            self._run_folder = self._files.make_tmpdir(self._account, "/tmp")
        home = _text(plan.env.get(b"HOME", b"")) or to_wire(self._account.home)
        folder, job_folder = os.path.normpath(_text(plan.folder)), to_wire(str(self._host.workspace.job_folder(job)))

        def absolute(path: str) -> str:
            return os.path.normpath(
                home + path[1:] if path.startswith("~/") else os.path.join(wish.folder or folder, path)
            )

        named = [
            Mount(source := absolute(a), os.path.normpath(b or source), c) for a, b, c in map(parse_mount, wish.mounts)
        ]
        usual = [Mount(tmpdir, tmpdir), Mount(job_folder, job_folder)]
        usual += [] if folder in _OF_THE_IMAGE else [Mount(folder, folder)]
        setting = runtimes.Setting(
            runtime,
            image._replace(place=absolute(image.place)) if image.is_path else image,
            (*usual, *named),
            wish.workdir or ("/" if folder in _OF_THE_IMAGE else folder),
            home if with_home and home.startswith("/") and ":" not in home and home not in _OF_THE_IMAGE else "",
            self._store,
            self._run_folder,
            f"{job_folder}/{_CONFIG}",
            wish.kept,
            next((maker for file, maker in _DRIVERS.items() if os.path.exists(file)), "") if job.share.gpus else "",
        )
        paths: list[tuple[Stage, str]] = [("image", setting.image.place)] if image.is_path else []
        paths += [("mount", mount.source) for mount in named]
        paths += [("home", setting.home)] if setting.home else []
        env = plan.env | {b"HASCHED_CONTAINER": to_bytes(wish.image), b"PWD": to_bytes(setting.workdir)}
        # Any other may not be mounted.
        if not env.get(b"TMPDIR", b"").startswith(to_bytes(tmpdir)):
            env[b"TMPDIR"] = to_bytes(tmpdir)
        argv, env = runtimes.command(setting, replace(plan, env=env))
        needed = [(stage, to_bytes(path)) for stage, path in paths]
        return replace(plan, argv=argv, env=env, programs=[], tmpdir=b"", needed=needed)


def _text(path: bytes) -> str:
    return to_wire(os.fsdecode(path))
