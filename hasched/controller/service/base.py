"""What all request logic shares: who is calling, how a request is refused, and how a write is committed.

The `service*` modules know nothing of HTTP beyond status numbers, so they also run under a simulated network.
"""

import asyncio
import hashlib
import re
from collections.abc import Callable
from typing import Self

import msgspec
from msgspec import Struct, inspect

from hasched.controller.replication.replica import Replica
from hasched.model.api import MAX_DEPTH
from hasched.model.cluster import Role, Token
from hasched.model.commands import Command, Done, Refusal, RequestKey, Result
from hasched.model.errors import Invalid, nearest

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
    """A request that cannot be served. `code` is a key of `STATUS`; the message names the cause and the mend."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def of(cls, refusal: Refusal) -> Self:
        return cls(refusal.code, refusal.message)


class Caller(Struct, frozen=True):
    user: str
    role: Role
    token: Token | None = None
    host: str | None = None
    """The worker that relayed the request."""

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


class Pacer:
    """Lets costly work onto the loop one piece at a time, and after each leaves the loop to others for as long again.

    However many clients poll, writes and heartbeats then wait behind one piece at most, and get half of the time. That
    is time on the clock: on a busy host a piece takes far longer than its CPU time, and so does all else.
    """

    MOST_STRETCH = 20
    """The longest rest, in CPU times of the piece, so that none follows from the process having been stopped."""

    def __init__(self, cpu_time: Callable[[], float] = lambda: 0.0) -> None:
        self._cpu_time = cpu_time
        self._turn = asyncio.Lock()
        self._began = self._cpu_began = 0.0

    async def __aenter__(self) -> None:
        await self._turn.acquire()
        self._began, self._cpu_began = asyncio.get_running_loop().time(), self._cpu_time()

    async def __aexit__(self, *_: object) -> None:
        loop, cpu = asyncio.get_running_loop(), self._cpu_time() - self._cpu_began
        # The loop's clock may tick only once a millisecond.
        loop.call_later(max(cpu, min(loop.time() - self._began, self.MOST_STRETCH * cpu)), self._turn.release)


def check_user_name(name: str) -> str:
    if not (_USER_NAME.fullmatch(name) and name.isprintable()):
        raise Invalid(f"{name[:80]!r} is not a user name: it must have no spaces, '/', ':' or ',' and no leading '-'")
    return name


def check_values(value: object, where: str = "", depth: int = 0) -> None:
    """Refuses a NUL byte, which no argument, name or path can carry, and nesting beyond the bound."""
    if depth > MAX_DEPTH:
        raise Invalid(f"the body is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str) and "\0" in value:
        raise Invalid(f"{where.removeprefix('.')}: holds a NUL byte; remove it")
    if isinstance(value, Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        for name, item in value.items():
            check_values(name, where, depth)
            check_values(item, f"{where}.{name}", depth + 1)
    elif isinstance(value, list | tuple):
        for position, item in enumerate(value):
            check_values(item, f"{where}[{position}]", depth + 1)


def explain(error: msgspec.ValidationError, kind: type[Struct]) -> str:
    """The library's message with the place first, and with the nearest valid word where one was unknown."""
    problem, _, path = str(error).rpartition(" - at `$") if " - at `$" in str(error) else (str(error), "", "")
    path = path.removesuffix("`")
    types = _types_at(inspect.type_info(kind), path)
    if problem.startswith("Object contains unknown field `"):
        word = problem.partition("`")[2][:-1][:80]
        fields = [field.encode_name for each in types if isinstance(each, inspect.StructType) for field in each.fields]
        problem = f"unknown field {word!r}; {nearest(word, fields)}"
    elif problem.startswith("Invalid enum value "):
        word = problem.removeprefix("Invalid enum value ").strip("'")[:80]
        words = [str(value) for each in types if isinstance(each, inspect.LiteralType) for value in each.values]
        problem = f"unknown value {word!r}; {nearest(word, words)}"
    else:
        problem = problem.replace("Object missing required", "missing").replace("Expected", "expected")
    return f"{path.removeprefix('.')}: {problem}" if path else problem


def _types_at(root: inspect.Type, path: str) -> list[inspect.Type]:
    types = _alternatives(root)
    for name in re.findall(r"\.(\w+)|\[[^]]*\]", path):
        inner: list[inspect.Type] = []
        for each in types:
            if isinstance(each, inspect.StructType):
                inner += [field.type for field in each.fields if field.encode_name == name]
            elif isinstance(each, inspect.VarTupleType):
                inner.append(each.item_type)
        types = [alternative for each in inner for alternative in _alternatives(each)]
    return types


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [alternative for each in kind.types for alternative in _alternatives(each)]
    return [kind]
