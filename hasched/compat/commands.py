"""Slurm's and LSF's commands, as translators onto the client.

The programs that `hasched compat install` writes call `main` with their name, so it must keep working as it is. Each
command's module is imported only when it is called, and reads its options by a table.
"""

import os
import sys

from hasched.console.process import as_process

COMMANDS = {
    "sbatch": ("slurm.sbatch", 255, 1),
    "salloc": ("slurm.salloc", 255, 1),
    "srun": ("slurm.srun", 255, 1),
    "sstat": ("slurm.sstat", 1, 1),
    "seff": ("slurm.seff", 1, 1),
    "sbcast": ("slurm.sbcast", 1, 1),
    "sattach": ("slurm.sbcast", 1, 1),
    "squeue": ("slurm.squeue", 1, 1),
    "sacct": ("slurm.sacct", 1, 1),
    "sacctmgr": ("slurm.sacctmgr", 1, 1),
    "sshare": ("slurm.sshare", 1, 1),
    "sprio": ("slurm.sprio", 1, 1),
    "sreport": ("slurm.sreport", 1, 1),
    "sdiag": ("slurm.sdiag", 1, 1),
    "sinfo": ("slurm.sinfo", 1, 1),
    "scancel": ("slurm.scancel", 1, 1),
    "scontrol": ("slurm.scontrol", 1, 1),
    "scrontab": ("slurm.scrontab", 1, 1),
    "bsub": ("lsf.bsub", 255, 255),
    "bjobs": ("lsf.bjobs", 255, 255),
    "bhist": ("lsf.bjobs", 255, 255),
    "bkill": ("lsf.bkill", 255, 255),
    "bstop": ("lsf.bkill", 255, 255),
    "bresume": ("lsf.bkill", 255, 255),
    "bmod": ("lsf.bmod", 255, 255),
    "bpeek": ("lsf.bpeek", 255, 255),
    "bqueues": ("lsf.bqueues", 255, 255),
    "bhosts": ("lsf.bqueues", 255, 255),
}
"""The module that has a function of that name, and the exit codes for a wrong option and for any other failure."""


def main(name: str) -> None:
    def installed() -> int:
        from hasched.compat import line

        line.installed_in = os.path.dirname(os.path.abspath(sys.argv[0]))
        return run(name, sys.argv[1:])

    sys.exit(as_process(installed))


def run(name: str, argv: list[str]) -> int:
    from hasched.client.errors import ClientError
    from hasched.compat.line import Finished, UsageError, complain
    from hasched.console.errors import guarded
    from hasched.model.errors import Invalid

    module, usage_code, failure_code = COMMANDS[name]

    def command(words: list[str]) -> int:
        try:
            return int(getattr(__import__(f"hasched.compat.{module}", fromlist=[name]), name)(words))
        except Finished:
            return 0
        except (Invalid, ClientError) as error:
            complain(name, str(error))
            chosen = os.environ.get("SLURM_EXIT_ERROR", "")[:3]
            if chosen.isdecimal() and name in (
                "sbatch",
                "salloc",
                "srun",
            ):
                return int(chosen) % 256 or failure_code
            return usage_code if isinstance(error, UsageError) else failure_code

    return guarded(f"{name}: error", command, argv)
