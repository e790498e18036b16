"""Slurm's and LSF's commands, as translators onto the client.

The programs that `hasched compat install` writes call `main` with their name, so it must keep working as it is. Each
command's module is imported only when it is called, and reads its options by a table.
"""

import os
import sys

from hasched.client.errors import ClientError
from hasched.compat.line import Finished, UsageError, complain
from hasched.console.errors import guarded
from hasched.model.errors import Invalid

COMMANDS = {
    "sbatch": ("slurm.sbatch", 255, 1),
    "salloc": ("slurm.sbatch", 255, 1),
    "srun": ("slurm.srun", 255, 1),
    "squeue": ("slurm.squeue", 1, 1),
    "sacct": ("slurm.sacct", 1, 1),
    "sacctmgr": ("slurm.sacct", 1, 1),
    "sshare": ("slurm.sacct", 1, 1),
    "sinfo": ("slurm.sinfo", 1, 1),
    "scancel": ("slurm.scancel", 1, 1),
    "scontrol": ("slurm.scontrol", 1, 1),
    "bsub": ("lsf", 255, 255),
    "bjobs": ("lsf", 255, 255),
    "bkill": ("lsf", 255, 255),
}
"""The module that has a function of that name, and the exit codes for a wrong option and for any other failure."""


def main(name: str) -> None:
    from hasched.compat import line

    line.installed_in = os.path.dirname(os.path.abspath(sys.argv[0]))
    sys.exit(run(name, sys.argv[1:]))


def run(name: str, argv: list[str]) -> int:
    module, usage_code, failure_code = COMMANDS[name]

    def command(words: list[str]) -> int:
        try:
            return int(getattr(__import__(f"hasched.compat.{module}", fromlist=[name]), name)(words))
        except Finished:
            return 0
        except (Invalid, ClientError) as error:
            complain(name, str(error))
            return usage_code if isinstance(error, UsageError) else failure_code

    return guarded(f"{name}: error", command, argv)
