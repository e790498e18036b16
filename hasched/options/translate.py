"""From layers of settings to the fields of one job.

A later layer wins, key by key: the script's foreign directives, its own, then the command line. Only then are the
amounts worked out that depend on one another, such as memory for each CPU, so that `-c 8` on the command line also
scales a script's `--mem-per-cpu`. Nothing here reads the environment or a file.
"""

import re
from collections.abc import Iterable

from hasched.model.errors import Invalid
from hasched.options.table import GIVEN, Layer, Settings

SWITCHES: tuple[str, ...] = (
    "key",
    "strict",
    "user",
    "dry_run",
    "json",
    "help",
    "wait",
    "pty",
    "pipe",
    "wrap",
    "parsable",
    "quiet",
)
SWITCHES += ("clusters", "login_env", "ignore_pbs", "exported")
"""Settings that are for the command, and no part of the job."""
_RIVALS = (
    ("memory", ("mem_mb", "mem_per_host_mb", "mem_per_cpu", "mem_per_gpu", "mem_limit")),
    ("GPUs", ("gpus", "gpus_per_host", "total_gpus")),
    ("CPUs", ("cpus", "cpus_per_gpu")),
)
"""Ways to say one thing. A layer that uses one of them displaces the others of earlier layers."""


def merge(layers: Iterable[Layer]) -> Layer:
    merged = Layer()
    for layer in layers:
        for _, keys in _RIVALS:
            if not layer.settings.keys().isdisjoint(keys):
                merged.settings = {key: value for key, value in merged.settings.items() if key not in keys}
        variables = merged.settings.get("variables", []) + layer.settings.get("variables", [])
        given = merged.settings.get(GIVEN, {}) | layer.settings.get(GIVEN, {})
        merged.settings |= layer.settings | ({"variables": variables} if variables else {})
        merged.settings |= {GIVEN: given} if given else {}
        merged.warnings += layer.warnings
    return merged


def translate(layers: Iterable[Layer]) -> tuple[Settings, Settings, list[str]]:
    """The job's fields, the command's switches, and the warnings.

    Besides fields of a job spec, the first may hold `inherit_env`, `variables` and `propagate`, which
    `client.submission` resolves.
    """
    merged = merge(layers)
    fields, warnings = merged.settings, merged.warnings
    switches = {key: fields.pop(key) for key in SWITCHES if key in fields}
    for key in ("constraint", "gres", "licenses", "tmp"):
        fields["requests"] = fields.get("requests", []) + fields.pop(key, [])
    if fields.get("flavor") == "slurm":
        from hasched.options import slurm_shape

        slurm_shape.settle(fields, warnings)
    _gpus(fields)
    _cpus_and_memory(fields)
    _lsf_settings(fields, warnings)
    if not (fields.get("append") or (fields.get("array") or "0").isdigit()):
        _warn_of_shared_files(fields, warnings)
    return {key: value for key, value in fields.items() if value not in (None, "", [])}, switches, warnings


def _warn_of_shared_files(fields: Settings, warnings: list[str]) -> None:
    own = "aI" if fields.get("flavor") == "lsf" else "aIjJ"
    for path in dict.fromkeys(fields.get(key) for key in ("stdout", "stderr")):
        if path and not path.startswith("/dev/") and not re.search(rf"%[0-9]*[{own}]", path.replace("%%", "")):
            warnings.append(f"all elements of the array append to {path}; put %a in its name for a file each")


def _tasks(fields: Settings) -> int:
    return int(fields.get("tasks") or fields.get("hosts", 1) * fields.get("tasks_per_host", 1))


def _hosts(fields: Settings) -> int | None:
    """The number of hosts, where the request settles it."""
    if "hosts" in fields or _tasks(fields) == 1:
        return int(fields.get("hosts", 1))
    return _divide_up(_tasks(fields), fields["tasks_per_host"]) if "tasks_per_host" in fields else None


def _divide_up(total: int, parts: int) -> int:
    return -(-total // parts)


def _gpus(fields: Settings) -> None:
    total = fields.pop("total_gpus", 0)
    per_task, per_host = fields.get("gpus", 0), fields.get("gpus_per_host", 0)
    if total and per_host and fields.setdefault("hosts", max(total // per_host, 1)) * per_host != total:
        raise Invalid(f"--gpus asks for {total} GPUs in all, which is not {per_host} on each host")
    if per_gpu := fields.pop("tasks_per_gpu", 0):
        if per_task:
            raise Invalid("--ntasks-per-gpu and --gpus-per-task exclude each other; keep one")
        if gpus := total or per_host * fields.get("hosts", 1):
            fields.setdefault("tasks", gpus * per_gpu)
        else:
            total = _divide_up(_tasks(fields), per_gpu)
    if per_task and per_host and fields.get("flavor") == "slurm":
        if "tasks" not in fields or "hosts" not in fields:
            fields.setdefault("tasks_per_host", max(per_host // per_task, 1))
        del fields["gpus"]
    if total and not per_host:
        _spread_gpus(fields, total)


def _spread_gpus(fields: Settings, total: int) -> None:
    """A job asks for GPUs by task or by host, so a total has to divide evenly among one or the other."""
    hosts = _hosts(fields)
    if per_task := fields.get("gpus"):
        if "tasks_per_host" not in fields:
            fields.setdefault("tasks", max(total // per_task, 1))
        if _tasks(fields) * per_task != total:
            raise Invalid(f"--gpus asks for {total} GPUs in all, which is not {per_task} for each task")
    elif hosts and total % hosts == 0:
        fields["gpus_per_host"] = total // hosts
    elif total % _tasks(fields) == 0:
        fields["gpus"] = total // _tasks(fields)
    elif hosts is None:
        fields |= {"hosts": 1, "gpus_per_host": total}
    else:
        raise Invalid(f"--gpus: {total} GPUs do not divide among {hosts} hosts; use --gpus-per-node")


def _cpus_and_memory(fields: Settings) -> None:
    per_task, per_host = fields.get("gpus", 0), fields.get("gpus_per_host", 0)
    for key, option in (("cpus_per_gpu", "--cpus-per-gpu"), ("mem_per_gpu", "--mem-per-gpu")):
        if key in fields and not (per_task or per_host):
            raise Invalid(f"{option} needs GPUs; ask for them with --gpus or --gres")
    for what, keys in (_RIVALS[0], _RIVALS[2]):
        if sum(key in fields for key in keys if key != "mem_limit") > 1:
            raise Invalid(f"the job's {what} is given in two ways (by task, host, CPU or GPU); keep one")
    if cpus := fields.pop("cpus_per_gpu", 0):
        # Where the tasks may spread over any number of hosts, each could be alone with a host's GPUs.
        sharing = _tasks(fields) // (_hosts(fields) or _tasks(fields))
        fields["cpus"] = cpus * per_task or _divide_up(cpus * per_host, max(sharing, 1))
    if "mem_per_cpu" in fields:
        size = fields.pop("mem_per_cpu")
        fields |= {"mem_mb": size * fields.get("cpus", 1)} if size else {"mem_per_host_mb": 0}
    if "mem_per_gpu" in fields:
        size = fields.pop("mem_per_gpu")
        fields |= {"mem_mb": size * per_task} if per_task and size else {"mem_per_host_mb": size * per_host}


def _lsf_settings(fields: Settings, warnings: list[str]) -> None:
    signal, before = fields.pop("warning_signal", ""), fields.pop("warning_before", 0)
    if bool(signal) != bool(before):
        raise Invalid("-wa and -wt go together: the signal, and how long before the time limit")
    if signal:
        fields.setdefault("warning", {"signal": signal, "before": before, "to": "all"})
    if events := fields.pop("mail_events", []):
        fields.setdefault("mail_type", ",".join(events))
    modes = {fields.pop(key) for key in ("append_stdout", "append_stderr") if key in fields}
    if len(modes) > 1:
        warnings.append("one output file cannot be overwritten while the other is appended to; both are appended to")
    if True in modes:
        fields["append"] = True
