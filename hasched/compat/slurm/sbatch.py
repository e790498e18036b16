"""`sbatch` and `salloc`."""

import os

from hasched.compat.line import CommandLine, UsageError, connect, say
from hasched.compat.submitting import (
    NOT_IN_BATCH,
    await_start,
    exit_code,
    interactive,
    script_layers,
    submit,
    understand,
    wait_for,
)
from hasched.options.slurm import SLURM
from hasched.options.table import Layer, Option, fixed, refused

_VARIABLES = {
    "ACCOUNT": "--account",
    "CONSTRAINT": "--constraint",
    "CPUS_PER_GPU": "--cpus-per-gpu",
    "EXCLUSIVE": "--exclusive",
    "GPUS": "--gpus",
    "GPUS_PER_NODE": "--gpus-per-node",
    "GPUS_PER_TASK": "--gpus-per-task",
    "GRES": "--gres",
    "MEM_PER_CPU": "--mem-per-cpu",
    "MEM_PER_GPU": "--mem-per-gpu",
    "MEM_PER_NODE": "--mem",
    "PARTITION": "--partition",
    "QOS": "--qos",
    "RESERVATION": "--reservation",
    "SIGNAL": "--signal",
    "TIMELIMIT": "--time",
}
_BATCH_VARIABLES = _VARIABLES | {
    "ARRAY_INX": "--array",
    "ERROR": "--error",
    "EXPORT": "--export",
    "INPUT": "--input",
    "JOB_NAME": "--job-name",
    "NO_REQUEUE": "--no-requeue",
    "OPEN_MODE": "--open-mode",
    "OUTPUT": "--output",
    "REQUEUE": "--requeue",
    "WAIT": "--wait",
}
_IDLE = ["/bin/sh", "-c", "while sleep 86400; do :; done"]
SALLOC_OPTIONS = [
    Option("--no-shell", "only makes the allocation, for `srun --jobid`; `scancel` ends it", fixed(no_shell=True)),
    *NOT_IN_BATCH,
    *refused("redirect the command instead", "-i --input FILE", "-o --output FILE", "-e --error FILE"),
]
_SBATCH = CommandLine("sbatch [OPTIONS] [SCRIPT [ARG...]]", "sbatch -c 4 --mem 8G -t 2:00:00 train.sh", SLURM.options)
_SALLOC = CommandLine("salloc [OPTIONS] [COMMAND [ARG...]]", "salloc -N 2 -t 30", [*SLURM.options, *SALLOC_OPTIONS])


def sbatch(argv: list[str]) -> int:
    given, words = _SBATCH.read(argv)
    around = _SBATCH.from_environment({f"SBATCH_{name}": option for name, option in _BATCH_VARIABLES.items()})
    if "wrap" not in given.settings:
        layers = script_layers(words or ["-"], "sbatch")
    elif words:
        raise UsageError(f"--wrap stands in place of a script, so {words[0]!r} is one word too many; quote the command")
    else:
        script = f"#!/bin/sh\n{given.settings.pop('wrap')}\n"
        layers = [Layer({"command": ["wrap"], "name": "wrap", "script": script, "flavor": "slurm"})]
    spec, switches = understand("sbatch", [*layers, around, given])
    with connect() as transport:
        job = submit("sbatch", transport, spec, switches)
        if job and (switches.get("parsable") or not switches.get("quiet")):
            print(job if switches.get("parsable") else f"Submitted batch job {job}", flush=True)
        if not job or not switches.get("wait"):
            return 0
        outcome = wait_for(transport, job)
    return 1 if outcome["signal"] else exit_code(outcome)


def salloc(argv: list[str]) -> int:
    """The command runs on the allocation's first host, so the allocation cannot outlive it."""
    from hasched.console.attach import SHELL, attach

    given, words = _SALLOC.read(argv)
    around = _SALLOC.from_environment({f"SALLOC_{name}": option for name, option in _VARIABLES.items()})
    idle = given.settings.pop("no_shell", False)
    name = os.path.basename(words[0]) if words else "no-shell" if idle else "interactive"
    mode = "" if idle else "pty" if os.isatty(0) and os.isatty(1) else "pipe"
    layers = [interactive(_IDLE if idle else words or SHELL, name, mode, "slurm"), around, given]
    spec, switches = understand("salloc", layers)
    remark = (lambda *_: None) if switches.get("quiet") else say
    with connect() as transport:
        if not (job := submit("salloc", transport, spec, switches)):
            return 0
        if not await_start(transport, job, "" if switches.get("quiet") else f"salloc: Pending job allocation {job}"):
            return 1
        remark("salloc", f"Granted job allocation {job}")
        if idle:
            return 0
        code = attach(transport, job)
    remark("salloc", f"Relinquishing job allocation {job}")
    return code
