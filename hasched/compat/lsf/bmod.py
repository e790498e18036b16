"""`bmod`: the options of `bsub`, as changes to a job. With an `n` after it, an option is taken back."""

import os
import re
from collections.abc import Sequence

from hasched.client import routes
from hasched.client.errors import NotFound, Refused
from hasched.client.submission import wire
from hasched.client.transport import Transport
from hasched.compat.line import CommandLine, UsageError, connect, job_refs, warn
from hasched.compat.lsf.selecting import reference, report
from hasched.model.errors import Invalid
from hasched.options.lsf import GPU_MEMORY, LSF
from hasched.options.table import WORKS, Layer, Option, Settings, amount, fixed, refused
from hasched.options.translate import translate

_NO_GPUS = {"gpus": 0, "gpus_per_host": 0, "gpu_models": [], "gpu_mem_mb": None}
_UNSET: dict[str, Settings] = {
    "-n": {"tasks": None, "max_tasks": None},
    "-R": {"requests": []},
    "-M": {"mem_limit": ""},
    "-gpu": _NO_GPUS,
    "-x": {"exclusive": False},
    "-m": {"only_hosts": []},
    "-U": {"reservation": ""},
    "-q": {"queue": ""},
    "-P": {"project": ""},
    "-sp": {"priority": 0},
    "-W": {"time_limit": None},
    "-We": {"estimate": None},
    "-b": {"begin": None},
    "-w": {"after": []},
    "-Jd": {"comment": ""},
    "-cwd": {"chdir": ""},
    "-i": {"stdin": ""},
    "-o": {"stdout": ""},
    "-e": {"stderr": ""},
    "-u": {"mail_user": ""},
}
"""What each option sets, as it is without the option."""
_SERVED = {*_UNSET, "-r", "-rn", "-wa", "-wt", "-oo", "-eo"} - {"-w"}


def _name(text: str) -> Settings:
    if throttle := re.fullmatch(r"%([0-9]+)", text):
        return {"throttle": amount(throttle[1])}
    if re.search(r"\[.*\]", text):
        raise Invalid("an array's indexes cannot change; submit it again")
    return {"name": text}


_KEPT = [option for option in LSF.options if _SERVED.intersection(option.names)]
_FIXED = [
    f"{' '.join(option.names)} {option.value}"
    for option in LSF.options
    if option not in _KEPT and "-J" not in option.names and option.treatment == WORKS
]
OWN_OPTIONS = [
    Option("-J NAME", "the name; as `%4`, how many elements run at once", _name),
    *(Option(f"{name}n", "takes that option back", fixed(unset=[name]), adds=True) for name in _UNSET),
    *refused("it is settled at submission; use bstop, or submit the job again", *_FIXED, "-Jn"),
]
_OPTIONS = [*(option for option in LSF.options if option.treatment != WORKS), *_KEPT, *OWN_OPTIONS]
_LINE = CommandLine("bmod OPTIONS ID", "bmod -q short -W 30 42", _OPTIONS, flavor="lsf", mixed=True)


def bmod(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    if not (ids := job_refs(" ".join(given))):
        raise UsageError("Job ID must be specified")
    changes, failures = _changes(layer), []
    with connect() as transport:
        for each in ids:
            job = reference(str(each))
            try:
                whole = _with_other_requests(transport, each, changes)
                warn("bmod", routes.UPDATE.at(each).call(transport, {"changes": wire(whole)})["warnings"])
            except NotFound:
                failures.append(f"Job <{job}>: No matching job found. Job not modified.")
            except Refused as error:
                failures.append(f"Job <{job}>: {error}. Job not modified.")
            else:
                print(f"Parameters of job <{job}> are being changed")
    return report(failures)


def _changes(layer: Layer) -> Settings:
    """An option that is given replaces all that it set before. What `-gpu` selects is under `gres`."""
    given = layer.settings
    unset = {key: value for name in given.pop("unset", ()) for key, value in _UNSET[name].items()}
    unset |= (_NO_GPUS if "gpus" in given else {}) | (_UNSET["-n"] if "tasks" in given else {})
    unset |= {"append": False} if "stdout" in given or "stderr" in given else {}
    selected = {"gres": given.pop("gres", [])} if "gpus" in unset else {}
    fields, _, warnings = translate([layer])
    warn("bmod", warnings)
    if "chdir" in fields:
        fields["chdir"] = os.path.abspath(fields["chdir"])
    if not (unset or fields):
        raise UsageError("there is nothing to change (see 'bmod --help')")
    return unset | fields | selected


def _with_other_requests(transport: Transport, job: int | str, changes: Settings) -> Settings:
    """`-R` and `-gpu` each write some of a job's requests, and leave the other's alone."""
    if "requests" not in changes and "gres" not in changes:
        return changes
    old: Sequence[str] = routes.JOB.at(job).call(transport)["spec"]["requests"]
    of_gpus = [each for each in old if each.startswith(GPU_MEMORY)]
    requests = changes.get("requests", [each for each in old if each not in of_gpus]) + changes.get("gres", of_gpus)
    return {key: value for key, value in changes.items() if key != "gres"} | {"requests": requests}
