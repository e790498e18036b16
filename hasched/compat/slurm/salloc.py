"""`salloc`. Its command runs on the allocation's first host, so the allocation cannot outlive it."""

import os
import sys

from hasched.client.transport import Transport
from hasched.compat.line import CommandLine, UsageError, connect, say
from hasched.compat.slurm.allocation import await_allocation, cancelled_on_failure, with_exit_codes
from hasched.compat.slurm.srun_options import IMMEDIATE, variables_for
from hasched.compat.submitting import NOT_IN_BATCH, interactive, submit, understand
from hasched.console.attach import SHELL, show_attended
from hasched.console.presence import attending_job
from hasched.model.errors import Invalid
from hasched.model.units import parse_signal
from hasched.options.slurm import SLURM
from hasched.options.table import WARNING, Option, Settings, amount, fixed, refused
from hasched.options.translate import merge

VARIABLES = {"SLURM_CLUSTERS": "--clusters", "SLURM_HINT": "--hint"} | variables_for(
    "ACCOUNT ACCTG_FREQ BELL BURST_BUFFER=bb CLUSTERS CONSTRAINT CONTAINER CORE_SPEC CPUS_PER_GPU DEBUG=verbose "
    "DELAY_BOOT EXCLUSIVE GPU_BIND GPU_FREQ GPUS GPUS_PER_NODE GPUS_PER_TASK GRES GRES_FLAGS HINT "
    "KILL_CMD=kill-command MEM_BIND MEM_PER_CPU MEM_PER_GPU MEM_PER_NODE=mem NETWORK NO_BELL NO_KILL OVERCOMMIT "
    "PARTITION POWER PROFILE QOS REQ_SWITCH=switches RESERVATION SIGNAL SPREAD_JOB THREAD_SPEC THREADS_PER_CORE "
    "TIMELIMIT=time USE_MIN_NODES WAIT_ALL_NODES WCKEY",
    "SALLOC_",
)
_IDLE = ["/bin/sh", "-c", "while sleep 86400; do :; done"]


def _kill_command(text: str) -> Settings:
    return {WARNING: "the command gets TERM, and then KILL"} if parse_signal(text or "TERM") != "TERM" else {}


SALLOC_OPTIONS = [
    Option("--no-shell", "only makes the allocation, for `srun --jobid`; `scancel` ends it", fixed(no_shell=True)),
    IMMEDIATE,
    Option("--bell", "rings the terminal's bell when the job starts", fixed(bell=True)),
    Option("--no-bell", "does not (the default)", fixed(bell=False)),
    Option(
        "-K --kill-command [=SIGNAL]",
        "the command always ends with the job; another signal than TERM is ignored",
        _kill_command,
    ),
    *NOT_IN_BATCH,
    *refused("redirect the command instead", "-i --input FILE", "-o --output FILE", "-e --error FILE"),
    *refused("use 'ssh -X' to the job's host", "--x11 [=WHERE]"),
]
_LINE = CommandLine("salloc [OPTIONS] [COMMAND [ARG...]]", "salloc -N 2 -t 30", [*SLURM.options, *SALLOC_OPTIONS])


def salloc(argv: list[str]) -> int:
    return with_exit_codes("salloc", lambda: _salloc(argv))


def _salloc(argv: list[str]) -> int:
    given, words = _LINE.read(argv)
    if words[:1] == [":"]:
        raise UsageError("heterogeneous jobs are not supported: a job has one shape")
    layer = merge([_LINE.from_environment(VARIABLES), given])
    own = {key: layer.settings.pop(key, None) for key in ("no_shell", "immediate", "bell")}
    if own["immediate"] is None and (seconds := os.environ.get("SALLOC_IMMEDIATE")):
        try:
            own["immediate"] = max(amount(seconds), 1)
        except Invalid as error:
            raise UsageError(f"$SALLOC_IMMEDIATE: {error}") from None
    layer.settings["container_steps_only"] = "container" in layer.settings or None
    idle = own["no_shell"]
    name = os.path.basename(words[0]) if words else "no-shell" if idle else "interactive"
    mode = "" if idle else "pty" if os.isatty(0) and os.isatty(1) else "pipe"
    spec, switches = understand("salloc", [interactive(_IDLE if idle else words or SHELL, name, mode, "slurm"), layer])
    with connect() as transport:
        if not (job := submit("salloc", transport, spec, switches)):
            return 0
        if idle:
            _await_grant(transport, job, own | switches)
            return 0
        with attending_job(transport, job):
            _await_grant(transport, job, own | switches)
            code = show_attended(transport, job)
    _remark(switches, f"Relinquishing job allocation {job}")
    return code


def _await_grant(transport: Transport, job: int, settings: Settings) -> None:
    with cancelled_on_failure(transport, job):
        await_allocation(
            transport, job, settings["immediate"], lambda: _remark(settings, f"Pending job allocation {job}")
        )
    if settings["bell"] and sys.stderr.isatty():
        sys.stderr.write("\a")
    _remark(settings, f"Granted job allocation {job}")


def _remark(settings: Settings, text: str) -> None:
    if not settings.get("quiet"):
        say("salloc", text)
