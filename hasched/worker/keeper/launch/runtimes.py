"""The command line and the variables with which Apptainer or Podman runs one process in an image. No I/O.

The runtime is started as any command is: as the user, in the job's cgroup. It is told to make no cgroup and to call no
service, so all that it starts stays among the job's processes. It has no rights but the user's.

Both give the same view. The host's network, devices and /tmp are shared. The image's variables go before those that
the job has inherited, so that its `PATH` finds its programs, and the job's own go before the image's.
"""

import os
from dataclasses import dataclass

from hasched.model.containers import OWN_STORE, Image, Mount
from hasched.model.text import to_bytes
from hasched.worker.keeper.launch.environment import RANKED, Env, encoded
from hasched.worker.keeper.process.plan import DEFAULT_PATH, Plan
from hasched.worker.keeper.protocol import Runtime

PODMAN_CONFIG = b"""\
[containers]
env = ["*"]
keyring = false
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
"""
"""Variables that are passed on here go after the image's, unlike those of `--env-host`. Podman's usual locks are a
fixed number for each user, of which each killed container would keep one."""

_OF_THE_HOST = (
    b"PATH",
    b"LD_LIBRARY_PATH",
    b"LD_PRELOAD",
    b"CONTAINER_HOST",
    b"CONTAINER_CONNECTION",
    b"NOTIFY_SOCKET",
)
_JOBS_PREFIXES = (b"HASCHED_", b"SLURM", b"LSB_", b"PMI_", b"PMIX_", b"MASTER_")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_JOBS_NAMES = {name.encode() for name in (*RANKED, *_GPU_VARIABLES, "GPU_DEVICE_ORDINAL", "TMPDIR")}


@dataclass(frozen=True, slots=True)
class Setting:
    """All that one container is made of. Paths are absolute."""

    runtime: Runtime
    image: Image
    mounts: tuple[Mount, ...]
    workdir: str
    home: str
    """Empty where the host has none for the user."""
    store: str
    """The attempt's folder for the runtime's own files."""
    run_folder: str
    """Another, for Podman's sockets. Where its path is long, Podman 4 takes 20 s to see that a container has ended."""
    config: str
    """A file with `PODMAN_CONFIG`."""
    kept: tuple[str, ...] = ()
    """The user's variables that go before the image's."""
    gpus: str = ""
    """`nvidia` or `amd`, where it needs that driver's libraries."""

    def goes_first(self, name: bytes) -> bool:
        return name in _JOBS_NAMES or name.startswith(_JOBS_PREFIXES) or os.fsdecode(name) in self.kept


def command(setting: Setting, plan: Plan) -> tuple[list[bytes], Env]:
    env = {name: value for name, value in plan.env.items() if name not in _OF_THE_HOST}
    env[b"PATH"] = os.fsencode(f"{os.path.dirname(setting.runtime.program)}:{DEFAULT_PATH}")
    words = (_apptainer if setting.runtime.name == "apptainer" else _podman)(setting, plan, env)
    return [*words, to_bytes(setting.image.transport + setting.image.place), *plan.argv], env


def _apptainer(setting: Setting, plan: Plan, env: Env) -> list[bytes]:
    first = {name: value for name, value in plan.env.items() if setting.goes_first(name) and name != b"HOME"}
    env |= {b"APPTAINERENV_" + name: value for name, value in first.items()}
    env |= encoded({"APPTAINER_TMPDIR": setting.store})
    if not setting.home:
        env |= encoded({"APPTAINER_CACHEDIR": setting.store, "APPTAINER_CONFIGDIR": setting.store})
    words = [setting.runtime.program, "--silent", "exec", "--no-eval", "--pwd", setting.workdir]
    words += ["--no-mount", "cwd", "--home", setting.home] if setting.home else ["--no-mount", "cwd,home"]
    words += ["--unsquash"] if setting.runtime.unpacks and plan.account.uid else []
    # For root it would ask for every capability, which a worker in a container does not have.
    words += [] if plan.account.uid else ["--userns", "--no-privs"]
    words += {"nvidia": ["--nv"], "amd": ["--rocm"]}.get(setting.gpus, [])
    return [to_bytes(word) for word in (*words, *_mounts(setting.mounts))]


def _podman(setting: Setting, plan: Plan, env: Env) -> list[bytes]:
    """It runs as under `podman unshare`, in a namespace that maps the user alone.

    So it needs no subordinate ids and no setuid helper, makes no file that is not the user's, leaves no mount on the
    host, and shares no pause process with the user's other jobs. Its own init comes first, as a subreaper: conmon
    detaches itself, and would otherwise not descend from the process that the keeper started.
    """
    runtime, store = setting.runtime, setting.store
    own = {
        "XDG_RUNTIME_DIR": setting.run_folder,
        "XDG_DATA_HOME": store,
        "TMPDIR": store,
        "HOME": setting.home or store,
    }
    own |= {"CONTAINERS_CONF": setting.config, "DBUS_SESSION_BUS_ADDRESS": "disabled:"}
    own |= {"_CONTAINERS_USERNS_CONFIGURED": "done", "_CONTAINERS_ROOTLESS_GID": str(plan.account.gid)}
    # To Podman, id 0 means that it is not rootless.
    own["_CONTAINERS_ROOTLESS_UID"] = str(plan.account.uid or 65_534)
    env |= encoded(own)
    words = [runtime.init, "--", runtime.unshare, "--map-root-user", "--mount", runtime.program, "--log-level=error"]
    words += ["--runtime", runtime.engine, "--root", f"{store}/images", "--storage-driver=overlay"]
    words += ["--storage-opt=overlay.ignore_chown_errors=true"]
    if setting.image.transport == OWN_STORE:
        data = os.fsdecode(plan.env.get(b"XDG_DATA_HOME", b"")) or f"{setting.home}/.local/share"
        words += [f"--storage-opt=overlay.imagestore={data}/containers/storage"]
    words += ["run", "--rm", "--quiet", "--pull=never" if setting.image.transport == OWN_STORE else "--pull=missing"]
    words += (
        ["--cgroups=disabled", "--group-add=keep-groups"]
        if runtime.engine.endswith("crun")
        else ["--cgroups=no-conmon"]
    )
    words += ["--cgroupns=host", "--network=host", "--ipc=host", "--uts=host", "--ulimit=host", "--user=0:0"]
    words += ["--cap-drop=all", "--security-opt=no-new-privileges", "--security-opt=label=disable"]
    words += ["--init", "--init-path", runtime.init, "--entrypoint=", "--image-volume=ignore", "--no-healthcheck"]
    words += ["--sdnotify=ignore", "--systemd=false", "--sig-proxy=false", "--interactive", "--detach-keys="]
    words += ["--tty", "--log-driver=none"] if plan.terminal else ["--log-driver=passthrough"]
    words += ["--workdir", setting.workdir, f"--preserve-fds={len(plan.inherit)}"]
    words += [] if plan.umask is None else [f"--umask={plan.umask:04o}"]
    words += ["--device=nvidia.com/gpu=all"] if setting.gpus == "nvidia" else []
    shared = [Mount(path, path) for path in ("/dev", "/tmp", setting.home) if path]
    # The engine opens this for writing before it mounts the terminal on it, and the host's is root's.
    shared += [Mount(os.devnull, "/dev/console")] if plan.terminal else []
    variables = []
    for name in sorted({*plan.env, *map(str.encode, own)}):
        if name in plan.env and (setting.goes_first(name) or name == b"HOME"):
            # By name where that will do, since anybody can read a command line.
            variables.append(b"--env=" + (name if env.get(name) == plan.env[name] else name + b"=" + plan.env[name]))
        elif os.fsdecode(name) in own:
            variables.append(b"--unsetenv=" + name)
    return [*(to_bytes(word) for word in (*words, *_mounts((*shared, *setting.mounts)))), *variables]


def _mounts(mounts: tuple[Mount, ...]) -> list[str]:
    """Both read a line of CSV. Of several for one target, the last counts."""

    def quoted(key: str, path: str) -> str:
        return '"{}={}"'.format(key, path.replace('"', '""'))

    by_target = {mount.target: mount for mount in mounts}
    return [
        f"--mount=type=bind,{quoted('source', each.source)},{quoted('destination', target)}" + ",ro" * each.read_only
        for target, each in sorted(by_target.items())
    ]
