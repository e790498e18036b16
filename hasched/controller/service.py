"""What all request logic shares: who is calling, how a request is refused, and how a write is committed.

The `service*` modules know nothing of HTTP beyond status numbers, so they also run under a simulated network.
"""

import hashlib
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from hasched.model.cluster import Role, Token
from hasched.model.commands import Command, Done, Refusal, RequestKey, Result
from hasched.model.errors import Invalid

if TYPE_CHECKING:
    from hasched.controller.replica import Replica

MAX_KEY_LENGTH = 256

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


async def commit(replica: "Replica", caller: Caller, command: Command, key: RequestKey | None = None) -> Done:
    return done(await replica.commit(command, user=caller.user, admin=caller.admin, key=key))
