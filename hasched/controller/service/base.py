"""What all request logic shares: who is calling, how a request is refused, and how a write is committed."""

import hashlib
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import msgspec
from msgspec import Struct

from hasched.controller.replication.replica import Replica
from hasched.model.api import MAX_DEPTH
from hasched.model.cluster import Role, Token
from hasched.model.commands import Command, Done, Refusal, RequestKey, Result
from hasched.model.errors import Invalid

MAX_KEY_LENGTH = 256
_USER_NAME = re.compile(r"[^\s/:,-][^\s/:,]{0,127}")

STATUS = {
    "invalid": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "timeout": 408,
    "conflict": 409,
    "stale": 409,
    "too_large": 413,
    "too_many": 429,
    "overloaded": 429,
    "internal": 500,
    "unavailable": 503,
}


class Refused(Exception):
    """A request that cannot be served. `code` is a key of `STATUS`; the message names the cause and the fix."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def of(cls, refusal: Refusal) -> Self:
        return cls(refusal.code, refusal.message)


class Caller(Struct, frozen=True):
    """Who made a request, as their token or the worker that vouches for them has proven."""

    user: str
    role: Role
    token: Token | None = None
    host: str | None = None
    """The worker that relayed the request."""
    by_job: bool = False
    """That worker is believed only because it runs a job of this user."""

    @property
    def admin(self) -> bool:
        return self.role == "admin"

    def may_read(self, owner: str) -> bool:
        """Whether the caller may see this user's arguments, scripts, environments and output."""
        return self.admin or (self.role == "user" and self.user == owner)


def request_key(key: str, *request: bytes) -> RequestKey:
    """Binds a client's key to what it asked for. Keys that a client made up by itself start with `auto-`."""
    if not 0 < len(key) <= MAX_KEY_LENGTH or not key.isprintable():
        raise Invalid(f"an Idempotency-Key is 1 to {MAX_KEY_LENGTH} printable characters")
    digest = hashlib.sha256(b"\0".join(request)).hexdigest()[:32]
    return RequestKey(key, digest, lasting=not key.startswith("auto-"))


def done(result: Result) -> Done:
    if isinstance(result, Refusal):
        raise Refused.of(result)
    return result


async def commit(replica: Replica, caller: Caller, command: Command, key: RequestKey | None = None) -> Done:
    return done(await replica.commit(command, user=caller.user, admin=caller.admin, key=key))


def first_result(replica: Replica, user: str, key: RequestKey | None) -> Done | None:
    """What the first try of a retried request got. That stands even where the request would be refused today."""
    known = replica.state.known_result(user, key) if key else None
    return None if known is None else done(known)


def check_user_name(name: str) -> str:
    if not (_USER_NAME.fullmatch(name) and name.isprintable()):
        raise Invalid(f"{name[:80]!r} is not a user name: it must have no spaces, '/', ':' or ',' and no leading '-'")
    return name


def check_values(value: dict[str, Any], where: str) -> None:
    """For a free-form part of a body. Refuses nesting beyond the bound, and a NUL byte."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list, tuple)]
        if not (level := list(chain.from_iterable(nested))):
            return check_no_nul(value, where)
    raise Invalid(f"the body is nested more than {MAX_DEPTH} deep")


def check_no_nul(value: object, where: str = "") -> None:
    """No argument, name or path can carry one. It is found by halving, since a body may have a million values."""
    if not _has_nul(value):
        return
    while not isinstance(value, str):
        if isinstance(value, list | tuple):
            at = _first_with_nul(value)
            where, value = f"{where}[{at}]", value[at]
            continue
        fields = msgspec.structs.asdict(value) if isinstance(value, Struct) else value
        assert isinstance(fields, dict)
        if _has_nul(names := list(fields)):
            break
        name = names[_first_with_nul(list(fields.values()))]
        where, value = f"{where}.{name}", fields[name]
    raise Invalid(f"{where.removeprefix('.')}: holds a NUL byte; remove it")


def _has_nul(value: object) -> bool:
    return b"\\u0000" in msgspec.json.encode(value).replace(b"\\\\", b"")


def _first_with_nul(values: Sequence[object]) -> int:
    first, beyond = 0, len(values)
    while beyond - first > 1:
        middle = (first + beyond) // 2
        first, beyond = (first, middle) if _has_nul(values[first:middle]) else (middle, beyond)
    return first
