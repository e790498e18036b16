"""A job in LSF's words: the fields of `bjobs -o`."""

import time
from collections.abc import Callable

from hasched.client.jobs import ENDED, WAITING
from hasched.compat import words
from hasched.compat.listing import ListedJob
from hasched.model.units import format_size, parse_size

_STATES = {"pending": "PEND", "held": "PSUSP", "running": "RUN", "suspended": "USUSP", "done": "DONE"}
_CONDITIONS = {"failed": "exit"}


def _moment(seconds: float | None) -> str:
    return time.strftime("%b %e %H:%M", time.localtime(seconds)) if seconds else ""


def _name(job: ListedJob) -> str:
    return words.name(job) + (f"[{job.row['index']}]" if job.row["parent"] else "")


def _hosts(job: ListedJob) -> str:
    shares = job.row["allocation"]
    return ":".join(f"{share['tasks']}*{share['host']}" if share["tasks"] > 1 else share["host"] for share in shares)


def _memory_limit(job: ListedJob) -> str:
    size = job.detail["spec"].get("mem_limit", "").partition("/")[0]
    text = size and format_size(parse_size(size))
    return text and f"{text[:-1]} {text[-1]}"


def _dependency(job: ListedJob) -> str:
    groups: dict[int, list[str]] = {}
    for position, each in enumerate(job.detail["spec"]["after"]):
        text = f"{_CONDITIONS.get(each['on'], each['on'])}({each['job']}{'[*]' * each['each']})"
        groups.setdefault(each.get("group") or -position, []).append(text)
    either = (" || ".join(texts) for texts in groups.values())
    return " && ".join(f"({text})" if "|" in text and len(groups) > 1 else text for text in either)


FIELDS: dict[str, Callable[[ListedJob], object]] = {
    "jobid": lambda job: job.row["parent"] or job.row["id"],
    "user": lambda job: job.row["user"],
    "stat": lambda job: _STATES.get(job.row["state"], "EXIT"),
    "queue": lambda job: job.row["queue"],
    "from_host": lambda job: job.row["submit_host"],
    "exec_host": _hosts,
    "nexec_host": lambda job: len(job.hosts) or "",
    "job_name": _name,
    "submit_time": lambda job: _moment(job.row["submitted"]),
    "jobindex": lambda job: job.index,
    "first_host": lambda job: next(iter(job.hosts), ""),
    "proj_name": lambda job: job.row["project"] or "default",
    "job_description": lambda job: job.row["comment"],
    "job_priority": lambda job: job.row["priority"] or "",
    "command": lambda job: " ".join(job.row["command"]),
    "slots": lambda job: job.row["tasks"],
    "start_time": lambda job: _moment(job.row["started"]),
    "finish_time": lambda job: _moment(job.row["ended"]),
    "run_time": lambda job: f"{int(job.row['elapsed'])} second(s)",
    "runtimelimit": lambda job: f"{limit / 60:.1f}" if (limit := job.row["time_limit"]) else "",
    "cpu_used": lambda job: f"{job.row['cpu_seconds']:.1f} second(s)",
    "max_mem": lambda job: f"{job.row['peak_mem_mb']} Mbytes" if job.row["peak_mem_mb"] else "",
    "memlimit": _memory_limit,
    "combined_resreq": lambda job: " ".join(job.detail["spec"]["requests"]),
    "dependency": _dependency,
    "exit_code": lambda job: job.row["exit_code"] or "",
    "exit_reason": lambda job: job.row["reason"] if job.row["state"] in ENDED else "",
    "pend_reason": lambda job: job.row["reason"] if job.row["state"] in WAITING else "",
    "sub_cwd": lambda job: job.row["cwd"],
    "input_file": lambda job: job.detail["spec"]["stdin"],
    "output_file": lambda job: job.detail["spec"]["stdout"],
    "error_file": lambda job: job.detail["spec"]["stderr"],
}
FREE_TEXT = (
    *("from_host", "job_name", "proj_name", "job_description", "command", "sub_cwd", "exit_reason", "pend_reason"),
    *("combined_resreq", "dependency", "input_file", "output_file", "error_file"),
)
ALIASES = {"id": "jobid", "name": "job_name", "project": "proj_name", "cmd": "command", "priority": "job_priority"}
