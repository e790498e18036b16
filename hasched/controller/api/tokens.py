"""The routes of tokens, of locks and of the audit trail."""

from hasched.controller.api.access import bearer
from hasched.controller.api.route import Context, Route
from hasched.controller.service import access as service_access
from hasched.model.api.access import (
    AuditPage,
    AuditQuery,
    Locked,
    Locks,
    NewToken,
    Revoked,
    RevokeQuery,
    TokenRequest,
    Tokens,
    WhoAmI,
)
from hasched.model.commands import LockUser, RevokeToken


async def whoami(ctx: Context) -> WhoAmI:
    caller, token = ctx.caller, ctx.caller.token
    id_, expires = (token.id, token.expires) if token else (None, None)
    return WhoAmI(user=caller.user, role=caller.role, token=id_, expires=expires, host=caller.host)


async def list_tokens(ctx: Context) -> Tokens:
    return service_access.tokens(ctx.parts.replica.state, ctx.caller, ctx.parts.replica.wall())


async def create(ctx: Context) -> NewToken:
    return await service_access.create_token(ctx.parts.replica, ctx.caller, ctx.body, bearer(ctx.request), ctx.key)


async def revoke(ctx: Context) -> Revoked:
    command = RevokeToken(ctx.param("token"), ctx.query.keep_children)
    answer = await service_access.revoke_token(ctx.parts.replica, ctx.caller, command, ctx.key)
    await ctx.parts.hub.spread_revocations()
    return answer


async def locks(ctx: Context) -> Locks:
    return Locks(users=ctx.parts.replica.state.header.locked)


async def set_lock(ctx: Context) -> Locked:
    command = LockUser(ctx.param("name"), locked=ctx.request.method == "PUT")
    answer = await service_access.lock_user(ctx.parts.replica, ctx.caller, command, ctx.key)
    await ctx.parts.hub.spread_revocations()
    return answer


async def audit(ctx: Context) -> AuditPage:
    return service_access.audit(ctx.parts.replica.state, ctx.query)


ROUTES = [
    Route("GET", "/v1/whoami", "viewer", whoami, "Show the caller's name and role", answer=WhoAmI),
    Route("GET", "/v1/tokens", "user", list_tokens, "List your tokens, or as an admin all", answer=Tokens),
    Route("POST", "/v1/tokens", "user", create, "Make a token", TokenRequest, answer=NewToken),
    Route("DELETE", "/v1/tokens/{token}", "user", revoke, "Revoke a token by its id", None, RevokeQuery, Revoked),
    Route("GET", "/v1/locks", "admin", locks, "List the users who are locked out", answer=Locks),
    Route("PUT", "/v1/locks/{name}", "admin", set_lock, "Lock a user out, and revoke their tokens", answer=Locked),
    Route("DELETE", "/v1/locks/{name}", "admin", set_lock, "Let a user in again", answer=Locked),
    Route("GET", "/v1/audit", "admin", audit, "List admin actions", query=AuditQuery, answer=AuditPage),
]
