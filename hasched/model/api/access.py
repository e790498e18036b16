"""Tokens, locks and the audit trail."""

from hasched.model.api import Acknowledged, Answer, PageSize, Request
from hasched.model.cluster import AuditEntry, Role
from hasched.model.jobs import Duration, Name


class WhoAmI(Answer, frozen=True):
    user: str
    role: Role
    token: str | None
    """Its id."""
    expires: float | None
    host: str | None
    """The worker that vouched for the caller."""


class TokenRequest(Request, frozen=True):
    """Any user may make a token for themselves, of no higher role, that lasts a day at most."""

    user: Name = ""
    """The caller, where empty."""
    role: Role = "user"
    lifetime: Duration | None = None
    """Without one, a join token lasts a day. No token outlasts the one that makes it."""
    note: Name = ""
    vouch: bool = False


class TokenView(Answer, frozen=True):
    id: str
    user: str
    role: Role
    created: float
    expires: float | None
    note: str
    vouch: bool
    parent: str
    """The id of the token that it was made with, and is revoked with. Empty where there is none."""


class NewToken(TokenView, frozen=True):
    secret: str
    """Shown only here."""


class Tokens(Answer, frozen=True):
    tokens: tuple[TokenView, ...]


class RevokeQuery(Request, frozen=True):
    keep_children: bool = False
    """For admins: the tokens that were made with it stay."""


class Revoked(Acknowledged, frozen=True):
    children: int
    """How many tokens went with it."""


class Locked(Answer, frozen=True):
    user: str
    locked: bool
    revoked: int
    """How many tokens this took."""


class Locks(Answer, frozen=True):
    users: tuple[str, ...]


class AuditQuery(Request, frozen=True):
    limit: PageSize = 100
    cursor: Name = ""


class AuditView(AuditEntry, frozen=True, omit_defaults=False):
    pass


class AuditPage(Answer, frozen=True):
    entries: tuple[AuditView, ...]
    """Newest first."""
    next: str | None
