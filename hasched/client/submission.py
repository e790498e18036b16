"""What every way of submitting shares: a job's surroundings, and sending jobs in batches that the API takes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping

from hasched.client import routes
from hasched.client.errors import ClientError
from hasched.client.transport import Transport
from hasched.model import rlimits
from hasched.model.errors import Invalid
from hasched.model.text import to_wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    T = TypeVar("T")

MAX_BATCH_JOBS = 1000
MAX_BATCH_BYTES = 7 << 20
_LOGIN_VARIABLES = ("HOME", "LANG", "LOGNAME", "SHELL", "USER")
_LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_NOT_SENT = ("", "HASCHED_TOKEN", rlimits.LOGIN)
"""The cluster keeps no token in the clear. A 0.1.0 keeper leaves the mark in a job, whose own jobs do not want it."""


def surroundings() -> dict[str, Any]:
    """The fields that a job takes from the process that submits it."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = ""
    env = {to_wire(name): to_wire(value) for name, value in os.environ.items() if name not in _NOT_SENT}
    env[rlimits.VARIABLE] = rlimits.of_this_process()
    fields = {"cwd": to_wire(folder), "env": env, "submit_host": to_wire(os.uname().nodename)}
    return fields | _umask()


def _umask() -> dict[str, Any]:
    """Read from /proc, since `os.umask` would change it for a moment under the other threads."""
    try:
        with open("/proc/self/status", "rb") as status:
            return {"umask": int(status.read().split(b"\nUmask:")[1].split()[0], 8)}
    except (OSError, IndexError):
        return {}


def complete(fields: Mapping[str, Any], around: Mapping[str, Any]) -> dict[str, Any]:
    """A job spec, ready to send. `inherit_env` and `variables` (NAME or NAME=VALUE) shape its environment."""
    spec = {**around, **wire(fields)}
    inherit, variables = spec.pop("inherit_env", True), spec.pop("variables", [])
    if variables or not inherit:
        ours = spec["env"]
        spec["env"] = dict(ours) if inherit else _login(ours) if variables else None
        for name, equals, value in (variable.partition("=") for variable in variables):
            if equals or name in ours:
                spec["env"][name] = value if equals else ours[name]
    if "propagate" in spec:
        limits = rlimits.of_this_process(tuple(spec.pop("propagate")))
        spec["env"] = _with_limits(spec["env"], limits, around["env"]) | {rlimits.VARIABLE: limits}
    elif limits := around["env"].get(rlimits.VARIABLE):
        spec["env"] = _with_limits(spec["env"], limits, around["env"])
    if spec.get("chdir"):
        spec["chdir"] = os.path.join(spec["cwd"], spec["chdir"])
    return spec


def complete_for_other(fields: Mapping[str, Any], around: Mapping[str, Any], asked: Iterable[str]) -> dict[str, Any]:
    """The same for a job that another user will own, and can read. Of ours it gets only the variables in `asked`."""
    ours = {name: around["env"][name] for name in map(to_wire, asked) if name in around["env"]}
    plain = {name: value for name, value in fields.items() if name not in ("inherit_env", "propagate")}
    spec = complete(plain, {"cwd": around["cwd"], "submit_host": around["submit_host"], "env": ours})
    # The path is for a keeper of level 1, which takes a job's variables as all that there are.
    spec["env"] = {"PATH": _LOGIN_PATH, rlimits.LOGIN: rlimits.LOGIN_BENEATH} | spec["env"] if spec["env"] else None
    return spec


def _login(ours: Mapping[str, str]) -> dict[str, str]:
    return {"PATH": _LOGIN_PATH} | {name: ours[name] for name in _LOGIN_VARIABLES if name in ours}


def _with_limits(env: Any, limits: str, ours: Mapping[str, str]) -> Any:
    """The limits follow the user, whichever variables do. What is no environment is left for the cluster to refuse."""
    if env is None:
        env = _login(ours) | {rlimits.LOGIN: "1"}
    return env | {rlimits.VARIABLE: limits} if isinstance(env, dict) and rlimits.VARIABLE not in env else env


def wire(value: T) -> T:
    """A value with all its text and paths made fit for JSON."""
    fit: T = _wire(value)
    return fit


def _wire(value: object) -> Any:
    if isinstance(value, str | os.PathLike):
        return to_wire(os.fsdecode(value))
    if isinstance(value, Mapping):
        return {_wire(key): _wire(item) for key, item in value.items()}
    return [_wire(item) for item in value] if isinstance(value, list | tuple) else value


def _resolve_elements(transport: Transport, spec: dict[str, Any]) -> None:
    """Turns each `ID_INDEX` among a job's dependencies into that element's own id."""
    for dependency in spec.get("after", ()):
        if isinstance(dependency.get("job"), str):
            dependency["job"] = routes.JOB.at(dependency["job"]).call(transport)["id"]


def send(
    transport: Transport,
    specs: Iterable[dict[str, Any]],
    *,
    key: str | None = None,
    user: str = "",
    strict: bool = False,
    dry_run: bool = False,
) -> tuple[list[int], list[str]]:
    """The new ids, and the cluster's warnings. Each batch is all or none; an error's `submitted` names earlier ones."""
    ids: list[int] = []
    warnings: list[str] = []
    try:
        for number, batch in enumerate(_batches(transport, specs)):
            body = f'{{"user":{json.dumps(to_wire(user))},"jobs":[{",".join(batch)}]}}'.encode()
            batch_key = "" if dry_run else f"{key}/{number}" if key and number else key or None
            answer = routes.SUBMIT.call(transport, body, query={"strict": strict, "dry_run": dry_run}, key=batch_key)
            ids += answer["ids"]
            warnings += answer["warnings"]
    except (ClientError, Invalid) as error:
        if not ids:
            raise
        failure = error if isinstance(error, ClientError) else ClientError(str(error))
        failure.args = (f"{error} (the first {len(ids)} jobs were submitted)",)
        failure.submitted = tuple(ids)
        raise failure from None
    return ids, warnings


def _batches(transport: Transport, specs: Iterable[dict[str, Any]]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for spec in specs:
        _resolve_elements(transport, spec)
        text = json.dumps(spec, separators=(",", ":"), sort_keys=True)
        if len(text) > MAX_BATCH_BYTES:
            raise Invalid(f"a job with its script and environment may take {MAX_BATCH_BYTES >> 20} MiB; this is larger")
        if len(batch) == MAX_BATCH_JOBS or size + len(text) > MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    if batch:
        yield batch
