"""The routes of tokens and of the audit trail."""

from hasched.controller import service_access
from hasched.controller.api.access import bearer
from hasched.controller.api.route import Context, Route
from hasched.model import api


async def whoami(ctx: Context) -> api.WhoAmI:
    caller, token = ctx.caller, ctx.caller.token
    id_, expires = (token.id, token.expires) if token else (None, None)
    return api.WhoAmI(user=caller.user, role=caller.role, token=id_, expires=expires, host=caller.host)


async def list_tokens(ctx: Context) -> api.Tokens:
    return service_access.tokens(ctx.parts.replica.state, ctx.caller, ctx.parts.replica.wall())


async def create(ctx: Context) -> api.NewToken:
    return await service_access.create_token(ctx.parts.replica, ctx.caller, ctx.body, bearer(ctx.request), ctx.key)


async def revoke(ctx: Context) -> api.Acknowledged:
    await service_access.revoke_token(ctx.parts.replica, ctx.caller, ctx.param("token"), ctx.key)
    return api.Acknowledged(names=(ctx.param("token"),))


async def audit(ctx: Context) -> api.AuditPage:
    return service_access.audit(ctx.parts.replica.state, ctx.query)


ROUTES = [
    Route("GET", "/v1/whoami", "viewer", whoami, "Show the caller's name and role", answer=api.WhoAmI),
    Route("GET", "/v1/tokens", "user", list_tokens, "List your tokens, or as an admin all", answer=api.Tokens),
    Route("POST", "/v1/tokens", "user", create, "Make a token", api.TokenRequest, answer=api.NewToken),
    Route("DELETE", "/v1/tokens/{token}", "user", revoke, "Revoke a token by its id", answer=api.Acknowledged),
    Route("GET", "/v1/audit", "admin", audit, "List admin actions", query=api.AuditQuery, answer=api.AuditPage),
]
