"""`bsub`, which takes a script on standard input, a file with `#BSUB` lines, or a line for the shell."""

import os
import re
import sys
from collections.abc import Sequence

from hasched.client import routes
from hasched.compat.line import CommandLine, connect
from hasched.compat.submitting import exit_code, interactive, script_layers, submit, understand, wait_for
from hasched.model.text import decode
from hasched.options.lsf import LSF
from hasched.options.table import Layer, Option, fixed

_SNIFFED_BYTES = 64 << 10

OPTIONS = [
    Option("-I", "shows the output here, and passes input on", fixed(interactive="pipe")),
    Option("-Ip -Is", "the same, on a terminal", fixed(interactive="pty")),
]
_LINE = CommandLine(
    "bsub [OPTIONS] [COMMAND [ARG...]]", "bsub -n 4 -W 2:00 < job.sh", [*LSF.options, *OPTIONS], flavor="lsf"
)


def bsub(argv: list[str]) -> int:
    given, command = _LINE.read(argv)
    mode = given.settings.pop("interactive", "")
    layers = [interactive([], "", mode, "lsf")] if mode else []
    spec, switches = understand("bsub", [*layers, *_command_layers(command), given])
    with connect() as transport:
        if not (job := submit("bsub", transport, spec, switches)):
            return 0
        queue = spec.get("queue", "")
        taken = queue if queue and "," not in queue else routes.JOB.at(job).call(transport)["queue"]
        print(f"Job <{job}> is submitted to {'queue' if queue else 'default queue'} <{taken}>.", flush=True)
        if not (mode or switches.get("wait")):
            return 0
        print("<<Waiting for dispatch ...>>", file=sys.stderr, flush=True)
        if mode:
            from hasched.console.attach import attach

            return attach(transport, job)
        outcome = wait_for(transport, job)
    print("<<Job is finished>>", file=sys.stderr)
    return exit_code(outcome)


def _command_layers(command: Sequence[str]) -> list[Layer]:
    """The words are a line for the shell, in which one with spaces stays one word, unless it is the only one."""
    if not command or _has_directives(command[0]):
        return script_layers(command or ["-"], "bsub")
    from shlex import quote

    line = " ".join(word if len(command) == 1 or word.split() == [word] else quote(word) for word in command)
    # Others see a job's name but not its arguments, so the name is the program alone.
    name = os.path.basename(next(iter(line.split()), "sh"))[:256]
    return [Layer({"command": ["/bin/sh", "-c", line], "name": name, "flavor": "lsf"})]


def _has_directives(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        start = decode(file.read(_SNIFFED_BYTES), path, "replace")
    return bool(re.search(r"(?:^|[\r\n])\ufeff*#BSUB\s", start))
