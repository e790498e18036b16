"""Which container runtimes this host has, in a state in which they can run a user's job."""

import logging
import os
import shutil
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hasched.model.containers import APPTAINER, RUNTIMES
from hasched.model.errors import Invalid
from hasched.worker.keeper.process.plan import DEFAULT_PATH
from hasched.worker.keeper.protocol import Runtime

log = logging.getLogger(__name__)

NVIDIA = "/dev/nvidiactl"
_NOBODY = 65_534
_HELPERS = f"{DEFAULT_PATH}:/usr/libexec/podman:/usr/lib/podman"
_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")


def check_names(programs: Sequence[str]) -> None:
    for program in programs:
        if os.path.basename(program) not in RUNTIMES or ("/" in program and not program.startswith("/")):
            raise Invalid(f"containers: {program!r} is not {' or '.join(RUNTIMES)}, or an absolute path to one")


def detect(programs: Sequence[str]) -> tuple[Runtime, ...]:
    """Blocks. Logs why one that is installed is left out."""
    found = []
    for program in programs:
        if path := shutil.which(program, path=f"{os.environ.get('PATH', '/bin')}:{DEFAULT_PATH}"):
            try:
                found.append((_apptainer if os.path.basename(path) == APPTAINER else _podman)(os.path.abspath(path)))
            except Invalid as error:
                log.warning("%s gets no jobs: %s", path, error)
        elif "/" in program:
            log.warning("%s gets no jobs: there is no such program", program)
    return tuple(found)


def _apptainer(path: str) -> Runtime:
    try:
        may_mount = bool(os.stat("/dev/fuse").st_mode & stat.S_IWOTH)
    except OSError:
        may_mount = False
    return Runtime("apptainer", path, unpacks=not may_mount)


def _podman(path: str) -> Runtime:
    # crun can leave cgroups alone, but does not run on the hybrid layout. There runc does, and jobs have no cgroups.
    engine = "runc" if os.path.isdir("/sys/fs/cgroup/unified") else "crun"
    runtime = Runtime("podman", path, engine=_helper(engine), init=_helper("catatonit"), unshare=_helper("unshare"))
    if os.path.exists(NVIDIA) and not any(spec for each in _CDI_FOLDERS for spec in Path(each).glob("*nvidia*")):
        raise Invalid("it cannot show a job its GPUs; run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`")
    user = None if os.geteuid() else _NOBODY
    command = [runtime.unshare, "--map-root-user", "--mount", "true"]
    try:
        subprocess.run(command, user=user, group=user, cwd="/", capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        raise Invalid("users may not make user namespaces here") from None
    return runtime


def _helper(name: str) -> str:
    if path := shutil.which(name, path=_HELPERS):
        return path
    raise Invalid(f"it needs {name}, which is not installed")
