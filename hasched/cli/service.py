"""`hasched service`: the systemd units of a controller or a worker."""

import asyncio
import os
import pwd
import sys
from pathlib import Path

from hasched.cli.parsing import Parser, absolute_path, run_action
from hasched.deploy.units import LOGIND, LOGIND_FILE, controller_units, worker_units
from hasched.model.errors import Invalid
from hasched.node.datadir import write_file
from hasched.node.settings import default_folder
from hasched.node.systemd import reload_logind

_UNIT_DIR = Path("/etc/systemd/system")
_EXAMPLE = "hasched service install worker\nsystemctl daemon-reload\nsystemctl enable --now hasched-worker"


def main(argv: list[str]) -> int:
    return run_action("service", {"install": _install, "end-jobs": _end_jobs}, argv, _EXAMPLE)


def _install(argv: list[str]) -> int:
    """write the systemd units of a controller or a worker"""
    parser = Parser("service install", "Writes the systemd units that run this installation of hasched.", _EXAMPLE)
    parser.add_argument("role", choices=("controller", "worker"))
    parser.add_argument("--dir", type=absolute_path, help="the node's folder (default: /var/lib/hasched/ROLE)")
    parser.add_argument("--user", help="whom a controller runs as (default: hasched)")
    parser.add_argument(
        "--unit-dir", type=absolute_path, default=_UNIT_DIR, help="where to write (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    folder, hasched = args.dir or default_folder(args.role), (sys.executable, "-P", "-m", "hasched")
    if args.role == "controller":
        units = controller_units(hasched, folder, _existing(args.user or "hasched"))
    elif args.user:
        raise Invalid("--user is for a controller; a worker runs as root, to run each job as its owner")
    else:
        units = worker_units(hasched, folder)
    files = {args.unit_dir / name: text for name, text in units.items()}
    if args.role == "worker" and args.unit_dir.parent.name == "systemd":
        files[args.unit_dir.parent / LOGIND_FILE] = LOGIND
    for path, text in files.items():
        try:
            if path.parent != args.unit_dir and not path.parent.exists():
                path.parent.mkdir()
                path.parent.chmod(0o755)
            write_file(path, text)
            path.chmod(0o644)
        except OSError as error:
            hint = "; run this as root" if isinstance(error, PermissionError) and os.geteuid() else ""
            raise Invalid(f"cannot write {path}: {error.strerror}{hint}") from None
        print(f"Wrote {path}")
    if args.role == "worker" and args.unit_dir == _UNIT_DIR:
        reload_logind()
    print(f"Start it with: systemctl daemon-reload && systemctl enable --now hasched-{args.role}")
    return 0


def _existing(user: str) -> str:
    try:
        return pwd.getpwnam(user).pw_name
    except KeyError:
        raise Invalid(f"there is no user {user!r}; make one with `useradd --system`, or give --user") from None


def _end_jobs(argv: list[str]) -> int:
    """end this host's jobs as lost, as a shutdown does"""
    from hasched.worker.keeper_link import end_keeper

    parser = Parser(
        "service end-jobs",
        "Ends the keeper of this host's worker, and with it the jobs, which then follow their --on-lost.",
        "systemctl stop hasched-worker && hasched service end-jobs",
    )
    parser.add_argument("--dir", type=Path, default=default_folder("worker"), help="default: %(default)s")
    folder = parser.parse_args(argv).dir
    try:
        os.listdir(folder)
        asyncio.run(end_keeper(folder))
    except OSError as error:
        raise Invalid(f"cannot end the keeper of {folder}: {error.strerror or error}") from None
    return 0
