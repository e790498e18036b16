"""`srun`: runs tasks as one step of a job.

Outside a job it first submits one whose own command only waits to be told its exit code, and then runs the step in that
from here, so both ways behave alike.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections import Counter
from typing import TYPE_CHECKING

from hasched.client.errors import NotFound, Refused
from hasched.client.jobs import ENDED
from hasched.client.streams import MAIN_STEP, RemoteStep, placement
from hasched.client.submission import complete, surroundings
from hasched.client.transport import Transport
from hasched.compat.line import UsageError, complain, connect, say, warn
from hasched.compat.slurm.allocation import (
    await_allocation,
    cancel,
    cancelled_on_failure,
    interruptible,
    with_exit_codes,
)
from hasched.compat.slurm.launching import StepLaunch, new_step_id
from hasched.compat.slurm.layout import ask_of, host_order
from hasched.compat.slurm.programs import Programs, programs_of
from hasched.compat.slurm.srun_options import LINE, OF_THE_STEP, from_environment, inherited
from hasched.compat.slurm.tasks import StepResult
from hasched.compat.submitting import interactive, submit, understand
from hasched.console.attach import job_transport, live_placement, remark_on_outage
from hasched.console.presence import PATIENCE, attending, attending_job
from hasched.console.terminal import in_background
from hasched.model.errors import Invalid
from hasched.options import containers
from hasched.options.table import Layer, Settings
from hasched.options.translate import merge

if TYPE_CHECKING:
    from hasched.client.answers import Placement
    from hasched.client.requests import PartSpec

_HOLDER = """#!/bin/sh
# Keeps the allocation while srun runs its step, and then ends as that did.
trap '' HUP INT QUIT USR1 USR2 ALRM
read -r code signal
trap - HUP INT QUIT USR1 USR2 ALRM
ulimit -c 0
[ "${signal:-0}" = 0 ] || kill -"$signal" $$
exit "${code:-1}"
"""
_RECHECK = 1.0
_OF_THE_JOB = ("time_limit", "immediate", *containers.KEYS)


def srun(argv: list[str]) -> int:
    return with_exit_codes("srun", lambda: _srun(argv))


def _srun(argv: list[str]) -> int:
    given, words = LINE.read(argv)
    if not words:
        raise UsageError("No command given to execute")
    own = os.environ.get("HASCHED_JOB_ID", "")
    named = given.settings.pop("job", None) or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    if job := named or own:
        inside = str(job) == own
        with job_transport() if inside else connect() as transport:
            place = live_placement(transport, job, inside)
            # A Slurm script unsets its variables in order to submit a new job. Any other job never had them.
            if named or place.get("flavor") != "slurm":
                layer = merge([from_environment(new_job=False), given])
                warn("srun", layer.warnings)
                return _as_step(transport, place, inside, layer.settings, words)
    layer = merge([from_environment(new_job=True), given])
    return _as_job(layer, programs_of(words, layer.settings))


def _as_step(transport: Transport, place: Placement, inside: bool, settings: Settings, words: list[str]) -> int:
    programs = programs_of(words, settings)
    is_handed_down = inside or os.environ.get("SLURM_JOB_ID") == str(place["job"])
    handed = inherited() if is_handed_down else {}
    try:
        ask = ask_of(place["hosts"], settings, handed, as_the_job=inside and place.get("flavor") != "slurm")
    except Invalid as error:
        raise Invalid(f"Unable to create step for job {place['job']}: {error}") from None
    if "container" in settings and not place.get("numbers_steps"):
        raise Invalid(f"Unable to create step for job {place['job']}: its hosts' release is too old for containers")
    ask |= {"name": _name(settings, programs), "time_limit": settings.get("time_limit")}
    if inside and (parent := os.environ.get("SLURM_STEP_ID", "")).isdecimal():
        ask["parent"] = int(parent[:9])
    if "tasks_per_gpu" in handed and not settings.keys() & {"gpus", "gpus_per_host", "total_gpus"}:
        settings.setdefault("tasks_per_gpu", handed["tasks_per_gpu"])
    on_first_host = inside and os.environ.get("HASCHED_HOST_RANK") == "0"
    step = StepLaunch(transport, place, ask, settings, programs, _around(settings, on_first_host), inside)
    if settings.get("dry_run"):
        return 0
    grant = step.open()
    with attending(transport, place["job"], step.id, lambda: step.end(patience=PATIENCE)):
        return step.run(grant).code


def _name(settings: Settings, programs: Programs) -> str:
    return str(settings.get("name") or os.path.basename(programs.command[0]))[:256]


def _around(settings: Settings, on_first_host: bool) -> PartSpec:
    """What the tasks take from this process. The job's first host knows its own address."""
    given = {key: value for key, value in settings.items() if key in ("inherit_env", "variables", "propagate", "chdir")}
    if not given.get("inherit_env", True):
        given["variables"] = [*(name for name in os.environ if name.startswith("SLURM_")), *given.get("variables", [])]
    around = complete(given, surroundings())
    if "chdir" in around and not os.path.isdir(around["chdir"]):
        raise Invalid(f"--chdir: there is no folder {around['chdir']}")
    umask = os.environ.get("SLURM_UMASK", "") if "SLURM_STEP_ID" not in os.environ else ""
    return {
        "env": around["env"] or {},
        "cwd": around.get("chdir") or around["cwd"],
        "umask": int(umask, 8) & 0o777 if umask and not umask.strip("01234567") else around.get("umask"),
        "variables": {}
        if on_first_host
        else dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), _address()),
    }


def _address() -> str:
    import socket

    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return socket.gethostname()


def _as_job(layer: Layer, programs: Programs) -> int:
    settings = layer.settings
    if settings.get("relative"):
        raise UsageError("--relative works only inside a job")
    layer.settings = _allocation_for(settings)
    holder = interactive(programs.command, _name({}, programs), "pipe", "slurm")
    holder.settings["script"] = _HOLDER
    holder.settings["container_steps_only"] = "container" in settings or None
    spec, switches = understand("srun", [holder, layer])
    around = _around({key: value for key, value in settings.items() if key != "chdir"}, on_first_host=False)
    around["env"] = {**spec["env"], **(spec.get("asked") or {})}
    around["cwd"] = spec.get("chdir") or spec["cwd"]
    with connect() as transport:
        if not (job := submit("srun", transport, spec, switches)):
            return 0
        remark_on_outage(transport)
        own = _OwnJob(transport, job, settings, programs, around)
        with attending_job(transport, job, own.step), cancelled_on_failure(transport, job):
            return own.run()


def _allocation_for(settings: Settings) -> Settings:
    asked = {key: value for key, value in settings.items() if key not in OF_THE_STEP}
    if settings.get("dealing") == "arbitrary":
        counts = Counter(host_order(settings, settings.get("tasks") or len(settings.get("host_order", [])) or 1))
        asked |= {"include_hosts": list(counts), "hosts": len(counts), "tasks_per_host": max(counts.values())}
        asked.pop("tasks", None)
    if settings.get("overcommit"):
        asked = {key: value for key, value in asked.items() if key not in ("tasks", "tasks_per_host")}
    return asked


class _OwnJob:
    """A job that `srun` has submitted for its one step. A signal that ends processes cancels it."""

    def __init__(
        self, transport: Transport, job: int, settings: Settings, programs: Programs, around: PartSpec
    ) -> None:
        self.step = new_step_id()
        self._transport, self._job, self._programs, self._around = transport, job, programs, around
        self._settings = {key: value for key, value in settings.items() if key not in _OF_THE_JOB}
        self._immediate = settings.get("immediate")
        self._ended_by = 0
        self._waited = False

    def run(self) -> int:
        result = None
        while result is None:
            place = await_allocation(self._transport, self._job, self._immediate, self._say_that_it_waits)
            if not place["live"]:
                break
            if self._waited:
                self._remark("has been allocated resources")
            result = self._run_step(place)
            place = interruptible(lambda: self._await_end(place))  # noqa: B023
        if place["state"] not in ENDED:
            # It is back in the queue, and nobody would run its step again.
            cancel(self._transport, self._job)
        elif place["state"] == "cancelled" and self._ended_by:
            return 128 + self._ended_by
        elif place.get("outcome_code") not in ("done", "exit_code", "signal"):
            complain("srun", f"job {self._job} ended {place['state']}" + f": {place['reason']}" * bool(place["reason"]))
        code = result.code if result else 0
        return code if code or place["state"] == "done" else 1

    def _run_step(self, place: Placement) -> StepResult | None:
        """None where the attempt ended before it could start, as when a host's prolog fails."""
        shares, settings = place["hosts"], self._settings
        kept: tuple[str, ...] = ("gpus", "cpus", "overcommit", "dealing", "host_order", "pack")
        kept += (
            ("tasks", "tasks_per_host") if settings.get("overcommit") or settings.get("dealing") == "arbitrary" else ()
        )
        usual = {"cpus": min(share["cpus"] // share["tasks"] for share in shares)} if "cpus_per_gpu" in settings else {}
        ask = ask_of(shares, {key: settings[key] for key in kept if key in settings}, usual, as_the_job=True)
        ask["name"] = _name(settings, self._programs)
        step = StepLaunch(self._transport, place, ask, settings, self._programs, self._around, id=self.step)
        try:
            result = step.run(step.open(), self._cancel)
        except Refused as error:
            if error.code not in ("conflict", "not_found"):
                raise
            return None
        with contextlib.suppress(NotFound):
            words = b"%d %d\n" % (result.code, 0 if result.exit_code else result.signal)
            main = RemoteStep(self._transport, self._job, place["attempt"], shares[0]["host"], MAIN_STEP)
            interruptible(lambda: main.write(words, close=True))
        return result

    def _await_end(self, place: Placement) -> Placement:
        """Of that attempt."""
        now = place
        while now["live"]:
            now = placement(self._transport, self._job, attempt=place["attempt"], until="ended", wait=_RECHECK)
        return now

    def _cancel(self, number: signal.Signals) -> None:
        self._ended_by = number
        self._remark("is being cancelled")
        in_background(lambda: cancel(self._transport, self._job, float("inf")))

    def _say_that_it_waits(self) -> None:
        self._waited = True
        self._remark("queued and waiting for resources")

    def _remark(self, text: str) -> None:
        if not self._settings.get("quiet"):
            with contextlib.suppress(OSError):
                say("srun", f"job {self._job} {text}")
