"""Parts of the API's answers in words, for the commands that show them."""

import io
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hasched.client.answers import DependencyView, Ending, JobView
from hasched.client.jobs import STATES
from hasched.model.units import format_duration, format_moment, format_signal, format_size

_SHOWN_HOSTS = 3


def moment(value: float | None) -> str:
    return format_moment(value) if value else ""


def duration(value: float | None) -> str:
    return "" if value is None else format_duration(value)


def counts(by_state: Mapping[str, int]) -> str:
    """As in `3 pending, 1 running`."""
    return ", ".join(f"{by_state[state]} {state}" for state in STATES if by_state.get(state))


def state(job: JobView) -> str:
    return f"{job['state']}(stopping)" if job["stopping"] else job["state"]


def label(job: JobView) -> str:
    """`42`, `42_7` for an element, or `42_[1-100]` for an array."""
    if not job["array"]:
        return job["label"]
    indexes = job["array"]["indexes"]
    return f"{job['id']}_[{indexes if len(indexes) < 24 else indexes[:20] + '...'}]"


def hosts(job: JobView) -> str:
    names = [share["host"] for share in job["allocation"]]
    more = [f"+{len(names) - _SHOWN_HOSTS}"] if len(names) > _SHOWN_HOSTS else []
    return ",".join(names[:_SHOWN_HOSTS] + more)


def ending(job: Ending) -> str:
    """How a job ended, as in `exit code 137 (KILL): over its memory`."""
    code = "" if job["exit_code"] is None else f"exit code {job['exit_code']}"
    signal = f" ({format_signal(job['signal'])})" if job["signal"] else ""
    return ": ".join(dict.fromkeys(filter(None, [code + signal, job["reason"]])))


def dependencies(after: list[DependencyView]) -> str:
    groups: dict[int, list[str]] = {}
    for position, each in enumerate(after):
        text = f"{each['job']} {each['on']}{' (element by element)' if each['each'] else ''}"
        groups.setdefault(each.get("group") or -position, []).append(text)
    return ", ".join(" or ".join(texts) for texts in groups.values())


def _size(value: Any) -> str:
    return format_size(value, exact=True)


_SPEC_FORMATS: dict[str, Callable[[Any], str]] = {
    "command": shlex.join,
    "script": lambda text: f"{len(io.StringIO(text).readlines())} lines",
    "mem_mb": lambda value: f"{_size(value)} for each task",
    "mem_per_host_mb": lambda value: _size(value) if value else "all",
    "requests": shlex.join,
    "time_limit": lambda value: format_duration(value, exact=True),
    "estimate": lambda value: format_duration(value, exact=True),
    "warning": lambda value: f"{value['signal']} to {value['to']}, {format_duration(value['before'])} before the limit",
    "begin": format_moment,
    "after": dependencies,
    "umask": lambda value: f"{value:03o}",
}


def spec_fields(spec: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """The fields of a job spec that say something, with the command first."""
    for key in sorted(spec, key=lambda key: (key != "command", key in ("cwd", "umask", "submit_host"))):
        value = spec[key]
        if value or (key in ("mem_per_host_mb", "umask") and value is not None):
            worded = _SPEC_FORMATS.get(key, _size if key.endswith("_mb") else None)
            yield key.removesuffix("_mb").replace("_", " "), worded(value) if worded else value
