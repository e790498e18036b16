"""What every way of submitting shares: a job's surroundings, and sending jobs in batches that the API takes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping

from hasched.client import routes
from hasched.client.errors import ClientError, Refused
from hasched.client.transport import Transport
from hasched.model import rlimits
from hasched.model.errors import Invalid
from hasched.model.given import PROFILE_VARIABLE, SOFT_FIELDS
from hasched.model.text import to_wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from hasched.client.answers import Submitted
    from hasched.client.requests import SubmitQuery

    T = TypeVar("T")

MAX_BATCH_JOBS = 1000
MAX_BATCH_BYTES = 7 << 20
MAX_LOGGED = (4 << 20) - (64 << 10)
_BYTES_OF_HASHES = 160
_BYTES_AN_ITEM, _BYTES_AN_INDEX_CHARACTER = 300, 7
_LOGIN_VARIABLES = ("HOME", "LANG", "LOGNAME", "SHELL", "USER")
_LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_NOT_SENT = ("", "HASCHED_TOKEN", rlimits.LOGIN, PROFILE_VARIABLE)
"""The cluster keeps no token in the clear. A 0.1.0 keeper leaves the mark in a job, whose own jobs do not want it."""
_UNSET: dict[str, dict[str, Any]] = {
    "mem_mb": {"mem_per_host_mb": None},
    "mem_per_host_mb": {"mem_mb": None},
    "gpus": {"gpus_per_host": 0},
    "gpus_per_host": {"gpus": 0},
}


def surroundings() -> dict[str, Any]:
    """The fields that a job takes from the process that submits it."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = ""
    env = {to_wire(name): to_wire(value) for name, value in os.environ.items() if name not in _NOT_SENT}
    if os.environ.get("HASCHED_TOKEN"):
        # Without the token that overrides it, the file would have the job act as somebody else.
        env.pop("HASCHED_CONFIG", None)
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
    if variables and spec.get("container"):
        spec["container_env"] = sorted(
            {*spec.get("container_env", ()), *(each.partition("=")[0] for each in variables)}
        )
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


def settled(changes: dict[str, Any]) -> dict[str, Any]:
    """Of an update. An amount that it gives by task replaces one that was given by host, and the other way round."""
    if changes.get("chdir"):
        changes["chdir"] = os.path.abspath(changes["chdir"])
    for key in _UNSET.keys() & changes.keys():
        changes = _UNSET[key] | changes
    return changes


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
        for number, batch in enumerate(_batches(transport, specs, user)):
            batch_key = "" if dry_run else f"{key}/{number}" if key and number else key or None
            answer = _send_batch(transport, batch, user, {"strict": strict, "dry_run": dry_run}, batch_key)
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


def _send_batch(transport: Transport, batch: list[str], user: str, query: SubmitQuery, key: str | None) -> Submitted:
    """A client may be upgraded before the controllers, which refuse a field that they do not know."""
    body = f'{{"user":{json.dumps(to_wire(user))},"jobs":[{",".join(batch)}]}}'.encode()
    try:
        return routes.SUBMIT.call(transport, body, query=query, key=key)
    except Refused as error:
        specs = [json.loads(text) for text in batch]
        if not any(name in spec and name in str(error) for spec in specs for name in SOFT_FIELDS):
            raise
    plain = [json.dumps({name: spec[name] for name in spec if name not in SOFT_FIELDS}) for spec in specs]
    return _send_batch(transport, plain, user, query, key)


def _batches(transport: Transport, specs: Iterable[dict[str, Any]], user: str) -> Iterator[list[str]]:
    batch: list[str] = []
    size = logged = 0
    last: dict[str, Any] = {}
    for spec in specs:
        if any(isinstance(each.get("job"), str) or "indexes" in each for each in spec.get("after", ())):
            from hasched.client.dependencies import resolved

            spec = spec | {"after": resolved(transport, spec["after"], to_wire(user))}
        text = json.dumps(spec, separators=(",", ":"), sort_keys=True)
        if len(text) > MAX_BATCH_BYTES:
            raise Invalid(f"a job with its script and environment may take {MAX_BATCH_BYTES >> 20} MiB; this is larger")
        # The cluster also bounds the items of a request's lists and the length of its indexes.
        items = sum(len(value) for value in spec.values() if isinstance(value, list))
        cost = len(text) + _BYTES_AN_ITEM * items + _BYTES_AN_INDEX_CHARACTER * len(spec.get("array") or "")
        more = _logged_bytes(spec, text, last)
        if len(batch) == MAX_BATCH_JOBS or (batch and (size + cost > MAX_BATCH_BYTES or logged + more > MAX_LOGGED)):
            yield batch
            batch, size, logged, more = [], 0, 0, _logged_bytes(spec, text, {})
        batch.append(text)
        size, logged, last = size + cost, logged + more, spec
    if batch:
        yield batch


def _logged_bytes(spec: dict[str, Any], text: str, last: dict[str, Any]) -> int:
    """At most. The log has equal scripts and environments only once, and an environment as JSON within JSON."""
    size = len(text) + _BYTES_OF_HASHES
    if (script := spec.get("script")) and script == last.get("script"):
        size -= len(script)
    if (env := spec.get("env")) and env == last.get("env"):
        return size - len("".join(env)) - len("".join(map(str, env.values())))
    return size + text.count('"') + text.count("\\") if env else size
