"""The `hasched` command.

One table names every command and the function that carries it out. A function takes the words after the command's
name and returns the exit code; its module is imported only when it is called, so `submit` pays for nothing else.
Errors that users can fix are printed here, once.
"""

import sys
from collections.abc import Callable

from hasched.console.errors import Command, guarded
from hasched.console.process import as_process
from hasched.model.errors import Invalid, nearest
from hasched.version import __version__

SECTIONS: dict[str, dict[str, tuple[str, str]]] = {
    "Run jobs": {
        "submit": ("cli.submit:submit", "submit a script or a command, and print the job's id"),
        "run": ("cli.submit:run", "run a command as a job, show its output and exit with its code"),
        "exec": ("cli.streams:exec_", "run a command inside a running job"),
        "schedule": ("cli.schedule:main", "submit a job again and again, at set times"),
        "wait": ("cli.wait:main", "wait for jobs to end"),
    },
    "Look at jobs": {
        "jobs": ("cli.jobs:jobs", "list jobs"),
        "show": ("cli.show:show", "show a job and its event log"),
        "why": ("cli.show:why", "say why a job waits"),
        "logs": ("cli.streams:logs", "print or follow a job's output"),
        "history": ("cli.jobs:history", "list ended jobs"),
        "usage": ("cli.usage:main", "report CPU-hours and GPU-hours"),
    },
    "Change jobs": {
        "cancel": ("cli.control:cancel", "end jobs"),
        "hold": ("cli.control:hold", "keep waiting jobs from starting"),
        "release": ("cli.control:release", "let held jobs start"),
        "requeue": ("cli.requeue:main", "run jobs again"),
        "suspend": ("cli.control:suspend", "pause running jobs"),
        "resume": ("cli.control:resume", "continue suspended jobs"),
        "signal": ("cli.control:signal", "send a signal to running jobs"),
        "update": ("cli.submit:update", "change what a job asks for"),
    },
    "Look at the cluster": {
        "status": ("cli.status:status", "show the controllers, workers and job counts"),
        "queues": ("cli.capacity:queues", "list the queues"),
        "workers": ("cli.capacity:workers", "list, drain, resume, remove or revoke workers"),
        "shares": ("cli.shares:main", "show your share, and what is left of your budgets"),
        "limits": ("cli.capacity:limits", "show the limits and their use"),
        "resources": ("cli.capacity:resources", "show the resources and their use"),
        "events": ("cli.events:main", "follow what happens"),
        "dashboard": ("cli.dashboard:main", "print a link that signs you in to the dashboard"),
        "whoami": ("cli.access:whoami", "show who the cluster takes you for"),
    },
    "Operate": {
        "config": ("cli.config:main", "check, apply, show, roll back or import the cluster config"),
        "token": ("cli.access:token", "create, list or revoke tokens"),
        "user": ("cli.access:user", "lock a user out, or let one in again"),
        "reservation": ("cli.capacity:reservation", "set hosts aside for maintenance or for some users"),
        "controllers": ("cli.controllers:main", "list, add or remove controllers"),
        "leader": ("cli.status:leader", "hand the leadership to another controller"),
        "audit": ("cli.access:audit", "list what admins did"),
        "backup": ("cli.backup:backup", "save the cluster's state to a file"),
        "restore": ("cli.backup:restore", "make a new cluster from a backup"),
        "recover": ("cli.recover:main", "go on from one controller, when most are gone for good"),
        "record": ("cli.record:main", "save the scheduler's recording"),
        "sim": ("cli.sim:main", "replay a recording, a backup or a workload in the simulator"),
    },
    "Set up": {
        "up": ("cli.local:up", "start a local cluster"),
        "down": ("cli.local:down", "stop a local cluster"),
        "init": ("cli.deploy:init", "write the certificates and settings of a new cluster"),
        "join": ("cli.deploy:join", "enroll this host as a worker, or as a controller that was added"),
        "cert": ("cli.deploy:cert", "show or renew certificates"),
        "controller": ("controller.daemon:main", "run a controller"),
        "worker": ("cli.worker:main", "run a worker"),
        "service": ("cli.service:main", "write the systemd units of a controller or a worker"),
        "doctor": ("cli.doctor:main", "check this host and its cluster, and say what to fix"),
        "pam": ("cli.pam:main", "for pam_exec: let users log in only where they have a job"),
        "compat": ("cli.compat:main", "install the Slurm and LSF commands"),
        "completion": ("cli.completion:main", "print the completion script for bash, zsh or fish"),
    },
}
COMMANDS = {name: target for section in SECTIONS.values() for name, (target, _) in section.items()}


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        return as_process(lambda: main(sys.argv[1:]))
    return guarded("hasched", dispatch, argv)


def dispatch(argv: list[str]) -> int:
    if not argv or argv in (["-h"], ["--help"], ["help"]):
        print(_overview(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    if argv[0] in ("--version", "-V", "version"):
        print(f"hasched {__version__}")
        return 0
    if argv[0] in ("help", "-h", "--help"):
        argv = [*argv[1:], "--help"]
    return _find(argv[0])(argv[1:])


def _find(name: str) -> Command:
    if name in COMMANDS:
        module, _, function = COMMANDS[name].partition(":")
        command: Command = getattr(__import__(f"hasched.{module}", fromlist=[function]), function)
        return command
    added = added_commands()
    if name not in added:
        raise Invalid(f"there is no command {name!r}; {nearest(name, [*COMMANDS, *added])} (see 'hasched --help')")
    return added[name]()


def added_commands() -> dict[str, Callable[[], Command]]:
    """The commands that other packages add through the entry point group `hasched.commands`, each as its loader."""
    from importlib.metadata import entry_points

    return {point.name: point.load for point in entry_points(group="hasched.commands")}


def _overview() -> str:
    lines = ["usage: hasched COMMAND [OPTIONS]", "", "A highly available batch scheduler."]
    for title, section in SECTIONS.items():
        lines += ["", f"{title}:", *(f"  {name:<12} {summary}" for name, (_, summary) in section.items())]
    if added := added_commands():
        lines += ["", "Also: " + ", ".join(sorted(added))]
    lines += ["", "example:", "  hasched up && hasched run -- hostname", "", "'hasched COMMAND --help' tells more."]
    return "\n".join(lines)
