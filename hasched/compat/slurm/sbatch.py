"""`sbatch`."""

import os
from collections.abc import Sequence

from hasched.client import routes
from hasched.client.transport import Transport
from hasched.compat.line import CommandLine, UsageError, connect, named_cluster
from hasched.compat.submitting import exit_code, script_layers, submit, understand, wait_for
from hasched.model.given import PROFILE_VARIABLE, wrapped
from hasched.model.text import to_wire
from hasched.options.slurm import SLURM
from hasched.options.table import GIVEN, Layer, Settings
from hasched.options.translate import merge

_NAMED_ALIKE = """
account acctg-freq batch clusters constraint container core-spec cpus-per-gpu delay-boot distribution error exclusive
export get-user-env gpu-bind gpu-freq gpus gpus-per-node gpus-per-task gres gres-flags hint ignore-pbs input job-name
mem-bind mem-per-cpu mem-per-gpu network no-kill no-requeue open-mode output overcommit partition power profile qos
requeue reservation signal spread-job thread-spec threads-per-core use-min-nodes wait wait-all-nodes wckey
"""
VARIABLES = {
    "SLURM_CLUSTERS": "--clusters",
    "SLURM_HINT": "--hint",
    **{f"SBATCH_{name.upper().replace('-', '_')}": f"--{name}" for name in _NAMED_ALIKE.split()},
    "SBATCH_ARRAY_INX": "--array",
    "SBATCH_DEBUG": "--verbose",
    "SBATCH_MEM_PER_NODE": "--mem",
    "SBATCH_REQ_SWITCH": "--switches",
    "SBATCH_TIMELIMIT": "--time",
    "SBATCH_WAIT4SWITCH": "--switches",
}
_LINE = CommandLine("sbatch [OPTIONS] [SCRIPT [ARG...]]", "sbatch -c 4 --mem 8G -t 2:00:00 train.sh", SLURM.options)


def sbatch(argv: list[str]) -> int:
    given, words = _LINE.read(argv)
    around = _LINE.from_environment(VARIABLES)
    layers = [*_script(given, words, pbs="ignore_pbs" not in around.settings | given.settings), around, given]
    with connect() as transport:
        asked = merge(layers).settings
        spec, switches = understand("sbatch", [*layers, _hosts_for_gpus(transport, asked)])
        _finish(spec, switches, asked)
        cluster = named_cluster("sbatch", transport, switches)
        job = submit("sbatch", transport, spec, switches)
        if job and switches.get("parsable"):
            print(f"{job}{cluster and ';'}{cluster}", flush=True)
        elif job and not switches.get("quiet"):
            print(f"Submitted batch job {job}{cluster and ' on cluster '}{cluster}", flush=True)
        if not job or not switches.get("wait"):
            return 0
        outcome = wait_for(transport, job)
    return 1 if outcome["signal"] else exit_code(outcome)


def _script(given: Layer, words: Sequence[str], pbs: bool) -> list[Layer]:
    if "wrap" not in given.settings:
        path, *arguments = words or ["-"]
        if path != "-" and not os.path.exists(path):
            import shutil

            path = shutil.which(path, os.R_OK) or path
        layers = script_layers([path, *arguments], "sbatch", pbs=pbs)
        if path != "-":
            # Scripts ask `scontrol show job` where they lie.
            layers[0].settings["command"][0] = os.path.abspath(path)
        return layers
    if words:
        raise UsageError(f"--wrap stands in place of a script, so {words[0]!r} is one word too many; quote the command")
    line = given.settings.pop("wrap")
    script = f"#!/bin/sh\n{line}\n"
    return [Layer({"command": ["wrap"], "name": "wrap", "script": script, "flavor": "slurm", GIVEN: wrapped(line)})]


def _hosts_for_gpus(transport: Transport, asked: Settings) -> Layer:
    """A total of GPUs stays on one host, where a program finds them all, unless no host has that many."""
    total, tasks = asked.get("total_gpus", 0), asked.get("tasks")
    settled = ("hosts", "gpus", "gpus_per_host", "tasks_per_host", "include_hosts")
    if total < 2 or not asked.keys().isdisjoint(settled) or (tasks and total % tasks == 0):
        return Layer()
    most = max((len(worker["gpus"]) for worker in routes.WORKERS.call(transport)["workers"]), default=0)
    each = next((each for each in range(min(most, total), 0, -1) if total % each == 0), total)
    return Layer({"hosts": total // each} if 1 < total // each <= (tasks or total) else {})


def _finish(spec: Settings, switches: Settings, asked: Settings) -> None:
    env = spec["env"]
    if not asked.get("inherit_env", True):
        named = {variable.partition("=")[0] for variable in asked.get("variables", ())}
        env[PROFILE_VARIABLE] = " ".join(name for name in ("PATH", "LANG") if name not in named)
        env |= {"SLURM_EXPORT_ENV": to_wire(switches["exported"])} if "exported" in switches else {}
    elif switches.get("login_env"):
        env[PROFILE_VARIABLE] = ""
    if mask := os.environ.get("SLURM_UMASK"):
        if len(mask) > 4 or mask.strip("01234567") or int(mask, 8) > 0o777:
            raise UsageError(f"$SLURM_UMASK: {mask!r} is not a mask; write it like 027")
        spec["umask"] = int(mask, 8)
