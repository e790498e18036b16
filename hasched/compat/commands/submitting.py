"""`sbatch` and `salloc`, and what `srun` and `bsub` share with them.

The command line goes before the `SBATCH_*` variables, and those before the script's directives. A job that no host
could ever fit is refused, since a workflow would wait for it for good.
"""

import os
import sys
from collections.abc import Sequence

from hasched.client.errors import Refused
from hasched.client.submission import complete, send, surroundings
from hasched.client.transport import Transport
from hasched.compat.commands import line
from hasched.compat.commands.line import Line, Usage, connect, say, warn
from hasched.compat.options import Layer, Option, Settings, fixed, refused
from hasched.compat.slurm import SLURM
from hasched.compat.spec import translate
from hasched.model.text import printable, to_wire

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
NOT_IN_BATCH = refused("use sbatch", "-a --array INDEXES", "--wrap COMMAND", "--parsable")
SALLOC_OPTIONS = [
    Option("--no-shell", "only makes the allocation, for `srun --jobid`; `scancel` ends it", fixed(no_shell=True)),
    *NOT_IN_BATCH,
    *refused("redirect the command instead", "-i --input FILE", "-o --output FILE", "-e --error FILE"),
]
_SBATCH = Line("sbatch [OPTIONS] [SCRIPT [ARG...]]", "sbatch -c 4 --mem 8G -t 2:00:00 train.sh", SLURM.options)
_SALLOC = Line("salloc [OPTIONS] [COMMAND [ARG...]]", "salloc -N 2 -t 30", [*SLURM.options, *SALLOC_OPTIONS])


def sbatch(argv: list[str]) -> int:
    given, words = _SBATCH.read(argv)
    around = _SBATCH.from_environment({f"SBATCH_{name}": option for name, option in _BATCH_VARIABLES.items()})
    if "wrap" not in given.settings:
        layers = script_layers(words or ["-"], "sbatch")
    elif words:
        raise Usage(f"--wrap stands in place of a script, so {words[0]!r} is one word too many; quote the command")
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
    from hasched.cli.streams import SHELL, attach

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


def script_layers(words: Sequence[str], program: str) -> list[Layer]:
    """For a script, which is `-` on standard input, and its arguments."""
    from hasched.compat.scripts import read_directives, read_script

    path, *arguments = words
    script, name = read_script(path), program if path == "-" else path
    given = Layer({"command": [name, *arguments], "script": script, "name": os.path.basename(name)})
    if program == "sbatch":
        return [given, *read_directives(script, name, SLURM)]
    from hasched.compat.lsf import LSF

    return [given, *read_directives(script, name, LSF)]


def interactive(command: Sequence[str], name: str, mode: str, flavor: str) -> Layer:
    """A job whose output comes to this terminal, and which is not run again, since its input is gone."""
    settings = {"command": list(command), "name": name, "interactive": mode, "flavor": flavor}
    layer = Layer(settings | {"stdout": "", "on_lost": "fail"})
    if mode == "pty":
        from hasched.cli.terminal import size_variables

        layer.settings["variables"] = size_variables()
    return layer


def understand(program: str, layers: Sequence[Layer]) -> tuple[Settings, Settings]:
    """The job's spec and the command's switches."""
    fields, switches, warnings = translate(layers)
    if "wrap" in switches:
        raise Usage("--wrap stands in place of a script, so a script cannot hold it")
    warn(program, warnings)
    if not fields.get("inherit_env", True):
        # With a variable named, the job gets a PATH from here, to which these commands can be added.
        fields["variables"] = [*fields.get("variables", []), "HOME"]
    spec = complete(fields, surroundings())
    path, folder = spec["env"].get("PATH", os.defpath), to_wire(line.installed_in)
    # The job must find these commands, and before those of a real Slurm.
    if folder and folder != next((each for each in path.split(":") if os.path.exists(f"{each}/srun")), ""):
        spec["env"]["PATH"] = f"{folder}:{path}"
    return spec, switches


def submit(program: str, transport: Transport, spec: Settings, switches: Settings) -> int | None:
    """The job's id, or None where it was only to be tested."""
    testing = switches.get("dry_run", False)
    try:
        ids, warnings = send(transport, [spec], strict=True, dry_run=testing)
    except Refused as error:
        raise Refused(f"{'Batch job' if program == 'sbatch' else 'Job'} submission failed: {error}") from None
    warn(program, warnings)
    if testing:
        say(program, "the job would be accepted; nothing was submitted")
    return None if testing else ids[0]


def await_start(transport: Transport, job: int, while_waiting: str) -> bool:
    """False where the job ended without starting. A signal that ends this process cancels it."""
    import signal

    from hasched.cli.terminal import supervise
    from hasched.client.jobs import WAITING, control
    from hasched.client.streams import POLL, placement

    def wait() -> bool:
        now = placement(transport, job, wait=1.0)
        if now["state"] in WAITING and while_waiting:
            print(while_waiting, file=sys.stderr, flush=True)
        while now["state"] in WAITING:
            now = placement(transport, job, wait=POLL)
        if not now["attempt"]:
            print(f"Job allocation {job} has been revoked: {printable(now['reason'])}", file=sys.stderr)
        return bool(now["attempt"])

    def cancel(_: object) -> None:
        control(transport, "cancel", [job])
        raise KeyboardInterrupt

    return supervise(wait, dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), cancel))


def wait_for(transport: Transport, job: int) -> Settings:
    from hasched.client.jobs import wait

    outcome: Settings = wait(transport, [job])["jobs"][0]
    return outcome


def exit_code(outcome: Settings) -> int:
    """An array has the highest code of its elements."""
    return 0 if outcome["state"] == "done" else int(outcome["exit_code"] or 1)
