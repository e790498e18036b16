"""The systemd units of a controller and of a worker, as text.

A worker has two. systemd cannot start a process in a cgroup that has given controllers to its children, so a unit that
holds jobs' cgroups could not be restarted while they run. They therefore live in `hasched-jobs.service`, which stays up
until the host goes down, and `hasched-worker.service` comes and goes beside it.
"""

from collections.abc import Sequence
from pathlib import Path

from hasched.model.errors import Invalid
from hasched.node.systemd import CONTROLLER_UNIT, JOBS_UNIT, WORKER_UNIT

MARK = "# Written by `hasched service install`, which overwrites it. Make changes with `systemctl edit`."

_CONTROLLER = """\
[Unit]
Description=hasched controller
Wants=network-online.target
After=network-online.target
RequiresMountsFor={folder}
StartLimitIntervalSec=0

[Service]
User={user}
ExecStart={hasched} controller --dir {folder}
Restart=always
RestartSec=1
# The exit code of a controller that has been removed from its cluster.
RestartPreventExitStatus=78
SuccessExitStatus=78
# TERM goes to the controller alone, which hands over the leadership and then stops its scheduler.
KillMode=mixed
LimitNOFILE=65536
NoNewPrivileges=yes
ProtectSystem=strict
ReadWritePaths={folder}
ProtectHome=read-only
PrivateTmp=yes

[Install]
WantedBy=multi-user.target
"""

_WORKER = """\
[Unit]
Description=hasched worker
Wants=network-online.target
Requires={jobs}
# At a shutdown the worker reports its jobs as lost, and a controller on the same host must be there to hear it.
After=network-online.target remote-fs.target nss-user-lookup.target {jobs} {controller}
RequiresMountsFor={folder}
StartLimitIntervalSec=0

[Service]
RuntimeDirectory=hasched
RuntimeDirectoryPreserve=yes
ExecStart={hasched} worker --dir {folder}
Restart=always
RestartSec=1
# Only the agent is stopped or restarted. The keeper and its jobs go on, and the next agent finds them.
KillMode=process
OOMPolicy=continue
OOMScoreAdjust=-900
LimitNOFILE=65536:524288
LimitMEMLOCK=infinity
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""

_JOBS = """\
[Unit]
Description=hasched jobs
# Jobs end before the network and the file systems that they use.
After=network-online.target remote-fs.target nss-user-lookup.target
RequiresMountsFor={folder}
# A stop ends every job, so tools that restart services after a library's upgrade must not ask for one.
RefuseManualStop=yes

[Service]
Type=exec
# A worker that ran with Delegate=yes cannot start again until its own cgroup has taken its controllers back.
ExecStartPre=-/bin/sh -c 'cd /sys/fs/cgroup/system.slice/{worker} 2>/dev/null || exit 0; for each in */ ./; do \\
    echo -cpuset -cpu -io -memory -pids > $$each/cgroup.subtree_control; done 2>/dev/null'
# It only keeps the cgroup in being.
ExecStart=/bin/sleep infinity
Restart=always
# The keeper ends the jobs and journals them as lost. A TERM from systemd would look like their own exit.
ExecStop={hasched} service end-jobs --dir {folder}
KillMode=mixed
Delegate=yes
OOMPolicy=continue
OOMScoreAdjust=-1000
TasksMax=infinity
"""

LOGIND_FILE = "logind.conf.d/hasched.conf"
LOGIND = """\
# Written by `hasched service install worker`. A logout must not remove the shared memory of that user's jobs.
[Login]
RemoveIPC=no
"""


def controller_units(hasched: Sequence[str], folder: Path, user: str) -> dict[str, str]:
    """By file name. `hasched` is the command that runs hasched."""
    return _filled({CONTROLLER_UNIT: _CONTROLLER}, hasched, folder, user=_word(user))


def worker_units(hasched: Sequence[str], folder: Path) -> dict[str, str]:
    templates = {WORKER_UNIT: _WORKER, JOBS_UNIT: _JOBS}
    return _filled(templates, hasched, folder, worker=WORKER_UNIT, jobs=JOBS_UNIT, controller=CONTROLLER_UNIT)


def _filled(templates: dict[str, str], hasched: Sequence[str], folder: Path, **more: str) -> dict[str, str]:
    values = {"hasched": " ".join(map(_word, hasched)), "folder": _word(str(folder))} | more
    return {name: f"{MARK}\n{text.format_map(values)}" for name, text in templates.items()}


def _word(text: str) -> str:
    """Each setting of a unit has its own rules for escapes, so what would need them is refused."""
    if odd := [each for each in text if each in "\\\"'$" or not each.isprintable()]:
        raise Invalid(f"a systemd unit cannot name {text!r}, which has {odd[0]!r} in it")
    text = text.replace("%", "%%")
    return f'"{text}"' if " " in text else text
