"""`hasched compat`: writes the Slurm and LSF commands into a folder, or runs one of them."""

import contextlib
import os
import shlex
import sys

from hasched.cli.output import note
from hasched.cli.parsing import Parser, run_action
from hasched.compat import commands
from hasched.model.errors import Invalid, nearest

_MARK = "# Written by 'hasched compat install'."
_LSF_CONF = """\
# Workflow tools read this. Keep it as the cluster's scheduler.size_unit and scheduler.mem_per are.
LSF_UNIT_FOR_LIMITS=MB
RESOURCE_RESERVE_PER_TASK=N
LSB_JOB_MEMLIMIT=Y
"""
_MAX_SHEBANG = 127
_EXAMPLE = 'hasched compat install ~/hasched-bin\nexport PATH="$HOME/hasched-bin:$PATH"'


def main(argv: list[str]) -> int:
    return run_action("compat", {"install": install, "run": run}, argv, _EXAMPLE)


def install(argv: list[str]) -> int:
    """write sbatch, squeue, bsub and the rest into a folder"""
    parser = Parser("compat install", f"Write {', '.join(commands.COMMANDS)} into DIR. PATH is left alone.", _EXAMPLE)
    parser.add_argument("dir", metavar="DIR")
    parser.add_argument("--force", action="store_true", help="replace other programs of these names")
    args = parser.parse_args(argv)
    folder = os.path.abspath(args.dir)
    paths = {name: os.path.join(folder, name) for name in commands.COMMANDS}
    if not args.force and (taken := [name for name, path in paths.items() if _is_foreign(path)]):
        raise Invalid(f"{folder} has another {', '.join(taken)}; choose another folder, or replace them with --force")
    os.makedirs(folder, exist_ok=True)
    for name, path in paths.items():
        # By a rename, so that a job that calls it just now finds a whole file.
        draft = f"{path}.{os.getpid()}.new"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777), "wb") as file:
            file.write(os.fsencode(program(name, sys.executable)))
        os.replace(draft, path)
    with contextlib.suppress(FileExistsError), open(os.path.join(folder, "lsf.conf"), "x") as settings:
        settings.write(_LSF_CONF)
    note(f"Wrote {len(paths)} commands. To use them:")
    note(f'  export PATH={shlex.quote(folder)}:"$PATH"')
    note(f"  export LSF_ENVDIR={shlex.quote(folder)}    # for tools that submit through bsub")
    return 0


def run(argv: list[str]) -> int:
    """run one of those commands without installing it"""
    if argv and argv[0] in commands.COMMANDS:
        return commands.run(argv[0], argv[1:])
    parser = Parser("compat run", "Run a Slurm or LSF command without installing it.", "hasched compat run squeue --me")
    parser.add_argument("command", metavar="COMMAND [ARG...]", help=", ".join(commands.COMMANDS))
    name = parser.parse_args(argv[:1]).command
    raise Invalid(f"there is no command {name!r}; {nearest(name, commands.COMMANDS)}")


def _is_foreign(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return _MARK.encode() not in file.read(8192)
    except OSError:
        return os.path.lexists(path)


def program(name: str, python: str) -> str:
    """No shell comes first where the kernel can take the path, since dash drops the functions that bash exports.

    `-EP` keeps a user's PYTHONPATH, which is meant for their own Python, out of ours.
    """
    start = f"#!{python} -EP"
    if len(os.fsencode(start)) > _MAX_SHEBANG or len(start.split()) > 2:
        start = f"#!/bin/sh\n'''exec' {shlex.quote(python)} -EP \"$0\" \"$@\"\n'''"
    return f"{start}\n{_MARK}\nfrom hasched.compat.commands import main\n\nmain({name!r})\n"
