"""What `sbatch`, `salloc`, `srun` and `bsub` share.

The command line goes before the `SBATCH_*` variables, and those before the script's directives. A job that no host
could ever fit is refused, since a workflow would wait for it for good.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from hasched.client.errors import Refused
from hasched.client.submission import complete, send, surroundings
from hasched.client.transport import Transport
from hasched.compat import line
from hasched.compat.line import UsageError, say, warn
from hasched.model.given import COMMANDS_VARIABLE
from hasched.model.text import to_wire
from hasched.options.slurm import SLURM
from hasched.options.table import Layer, Settings, refused
from hasched.options.translate import translate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hasched.client.answers import JobOutcome

NOT_IN_BATCH = refused("use sbatch", "-a --array INDEXES", "--wrap COMMAND", "--parsable")
_SLURMS_WORDS = (
    ("there is no queue", "Invalid partition name specified"),
    (r"there is no project|\S+ may not use project", "Invalid account or account/partition combination specified"),
    (r"there is no qos|\S+ may not use qos", "Invalid qos specification"),
    ("the time limit", "Requested time limit is invalid (missing or exceeds some limit)"),
    ("there is no reservation", "Requested reservation is invalid"),
    ("there is no job|after: ", "Job dependency problem"),
    (r"no known host|(-N [0-9]+|\S+) never fits", "Requested node configuration is not available"),
)
"""Scripts search for Slurm's words for a refusal, so these go before the cluster's own. They decide nothing."""


def script_layers(words: Sequence[str], program: str, *, pbs: bool = False) -> list[Layer]:
    """For a script, which is `-` on standard input, and its arguments."""
    from hasched.options.scripts import read_directives, read_script

    path, *arguments = words
    script, name = read_script(path), program if path == "-" else path
    given = Layer({"command": [name, *arguments], "script": script, "name": os.path.basename(name)})
    if program == "sbatch":
        return [given, *read_directives(script, name, SLURM, pbs=pbs)]
    from hasched.options.lsf import LSF

    return [given, *read_directives(script, name, LSF)]


def interactive(command: Sequence[str], name: str, mode: str, flavor: str) -> Layer:
    """A job whose output comes to this terminal, and which is not run again, since its input is gone."""
    settings = {"command": list(command), "name": name, "interactive": mode, "flavor": flavor}
    layer = Layer(settings | {"stdout": "", "on_lost": "fail"})
    if mode == "pty":
        from hasched.console.terminal import size_variables

        layer.settings["variables"] = size_variables()
    return layer


def understand(program: str, layers: Sequence[Layer]) -> tuple[Settings, Settings]:
    """The job's spec and the command's switches."""
    fields, switches, warnings = translate(layers)
    if "wrap" in switches:
        raise UsageError("--wrap stands in place of a script, so a script cannot hold it")
    warn(program, warnings)
    if not fields.get("inherit_env", True):
        # With a variable named, the job gets a PATH from here, to which these commands can be added.
        fields["variables"] = [*fields.get("variables", []), "HOME"]
        if fields.get("flavor") == "slurm":
            fields["variables"][:0] = [name for name in os.environ if name.startswith("SLURM_")]
    spec = complete(fields, surroundings())
    path, folder = spec["env"].get("PATH", os.defpath), to_wire(line.installed_in)
    # The job must find these commands, and before those of a real Slurm.
    if folder and folder != next((each for each in path.split(":") if os.path.exists(f"{each}/srun")), ""):
        spec["env"]["PATH"] = f"{folder}:{path}"
    if folder:
        spec["env"][COMMANDS_VARIABLE] = folder
    return spec, switches


def submit(program: str, transport: Transport, spec: Settings, switches: Settings) -> int | None:
    """The job's id, or None where it was only to be tested."""
    testing = switches.get("dry_run", False)
    try:
        ids, warnings = send(transport, [spec], strict=True, dry_run=testing)
    except Refused as error:
        what = "Batch job" if program == "sbatch" else "Job"
        usual = next((f"{words}: " for start, words in _SLURMS_WORDS if re.match(start, str(error))), "")
        usual = usual if spec.get("flavor") == "slurm" else ""
        raise Refused(f"{what} submission failed: {usual}{error}", error.status, error.code) from None
    warn(program, warnings)
    if testing:
        say(program, "the job would be accepted; nothing was submitted")
    return None if testing else ids[0]


def wait_for(transport: Transport, job: int) -> JobOutcome:
    from hasched.client.jobs import wait

    return wait(transport, [job])["jobs"][0]


def exit_code(outcome: JobOutcome) -> int:
    """An array has the highest code of its elements."""
    return 0 if outcome["state"] == "done" else outcome["exit_code"] or 1
