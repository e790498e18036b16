"""The routes of the cluster: its status, workers, queues, reservations and config."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from hasched.controller.api.route import Context, Route
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service import capacity
from hasched.controller.service import config as service_config
from hasched.controller.service import reservations as service_reservations
from hasched.controller.service import shares as service_shares
from hasched.controller.service import workers as service_workers
from hasched.controller.service.base import Refused, first_result
from hasched.model.api import Acknowledged
from hasched.model.api.cluster import (
    Digest,
    DrainRequest,
    Limits,
    Queues,
    ReservationRequest,
    Reservations,
    ReservationView,
    Resources,
    Status,
    Throughput,
    Transferred,
    TransferRequest,
    Workers,
    WorkersQuery,
)
from hasched.model.api.config import (
    ConfigHistory,
    ConfigQuery,
    ConfigRequest,
    ConfigResult,
    ConfigView,
    RollbackRequest,
)
from hasched.model.api.shares import Shares, SharesQuery
from hasched.model.commands import Audit, DeleteReservation, RemoveWorker
from hasched.model.errors import nearest
from hasched.state import digest as state_digest

_HASHER = ThreadPoolExecutor(1, "digest")
"""Hashing takes seconds and cannot be stopped. Several at once would starve the loop, and take the disk's threads."""


async def status(ctx: Context) -> Status:
    return await ctx.services.status.status(admin=ctx.caller.admin)


async def throughput(ctx: Context) -> Throughput:
    return ctx.services.feed.throughput()


async def queues(ctx: Context) -> Queues:
    return capacity.queues(ctx.parts.replica.state)


async def limits(ctx: Context) -> Limits:
    return Limits(limits=tuple(await ctx.parts.supervisor.limits()))


async def shares(ctx: Context) -> Shares:
    if ctx.query.user in ("", ctx.caller.user):
        await ctx.services.submitter.directory.refresh(ctx.caller.user)
    return await service_shares.shares(ctx.parts.replica.state, ctx.query.user, ctx.parts.replica.wall())


async def resources(ctx: Context) -> Resources:
    return capacity.resources(ctx.parts.replica.state)


async def workers(ctx: Context) -> Workers:
    return await ctx.services.workers.page(ctx.query)


async def drain(ctx: Context) -> Acknowledged:
    reason = ctx.body.reason.strip() or "no reason given"
    return await service_workers.drain(ctx.parts.replica, ctx.caller, ctx.body.names, reason, ctx.key)


async def resume(ctx: Context) -> Acknowledged:
    return await service_workers.drain(ctx.parts.replica, ctx.caller, ctx.body.names, "", ctx.key)


async def remove_worker(ctx: Context) -> Acknowledged:
    await ctx.commit(RemoveWorker(ctx.param("name")))
    return Acknowledged(names=(ctx.param("name"),))


async def revoke_worker(ctx: Context) -> Acknowledged:
    answer = await service_workers.revoke_worker(ctx.parts.replica, ctx.caller, ctx.param("name"), ctx.key)
    await ctx.parts.hub.spread_revocations()
    return answer


async def reservations(ctx: Context) -> Reservations:
    return service_reservations.reservations(ctx.parts.replica.state)


async def reserve(ctx: Context) -> ReservationView:
    return await service_reservations.reserve(ctx.parts.replica, ctx.caller, ctx.body, ctx.key)


async def unreserve(ctx: Context) -> Acknowledged:
    await ctx.commit(DeleteReservation(ctx.param("name")))
    return Acknowledged(names=(ctx.param("name"),))


async def transfer(ctx: Context) -> Transferred:
    replica, to = ctx.parts.replica, ctx.body.to
    if to and to not in replica.members:
        raise Refused("not_found", f"there is no controller {to!r}; {nearest(to, replica.members)}")
    if to and to not in replica.voters:
        raise Refused("conflict", f"{to} is still joining, so it cannot lead")
    if len(replica.voters) == 1 and not to:
        raise Refused("conflict", f"{replica.name} is the only controller")
    if to and not any(member.reachable for member in ctx.parts.members.views() if member.name == to):
        raise Refused("conflict", f"{to} cannot be reached, so it cannot lead")
    # A retry that reaches its heir must not hand over again.
    if first_result(replica, ctx.caller.user, ctx.key) and not to:
        return Transferred(leader=replica.name)
    await ctx.commit(Audit("transfer", f"from {replica.name} to {to or 'the controller furthest ahead'}"))
    try:
        return Transferred(leader=await replica.transfer(to or None))
    except Unavailable as error:
        if replica.leading:
            raise Refused("conflict", f"{replica.name} still leads: {error}") from None
        raise Unavailable(str(error), maybe_applied=True) from None


async def digest(ctx: Context) -> Digest:
    replica = ctx.parts.replica
    applied, rows = replica.applied, replica.state.capture()
    hashed = await asyncio.get_running_loop().run_in_executor(_HASHER, state_digest, rows)
    return Digest(name=replica.name, applied=applied, digest=hashed)


async def show_config(ctx: Context) -> ConfigView:
    return service_config.show(ctx.parts.replica.state, ctx.caller, ctx.query.version)


async def config_history(ctx: Context) -> ConfigHistory:
    return service_config.history(ctx.parts.replica.state)


def _trial(ctx: Context) -> service_config.Trial:
    return lambda config, applying: ctx.services.submitter.try_config(config, ctx.caller.user, applying)


async def check_config(ctx: Context) -> ConfigResult:
    return await service_config.check(ctx.parts, ctx.body, _trial(ctx))


async def apply_config(ctx: Context) -> ConfigResult:
    return await service_config.apply(ctx.parts, ctx.caller, ctx.body, ctx.key, _trial(ctx))


async def rollback(ctx: Context) -> ConfigResult:
    return await service_config.rollback(ctx.parts, ctx.caller, ctx.body, ctx.key, _trial(ctx))


_ACK = Acknowledged
ROUTES = [
    Route("GET", "/v1/status", "viewer", status, "Show controllers, workers and job counts", answer=Status),
    Route("GET", "/v1/throughput", "viewer", throughput, "Count recent submits and ends", answer=Throughput),
    Route("GET", "/v1/queues", "viewer", queues, "List queues", answer=Queues),
    Route("GET", "/v1/limits", "viewer", limits, "List limits and their use", answer=Limits),
    Route("GET", "/v1/shares", "viewer", shares, "Show shares and budgets", query=SharesQuery, answer=Shares),
    Route("GET", "/v1/resources", "viewer", resources, "List resources and their use", answer=Resources),
    Route("GET", "/v1/workers", "viewer", workers, "List workers", query=WorkersQuery, answer=Workers),
    Route("POST", "/v1/workers/drain", "admin", drain, "Give workers no new jobs", DrainRequest, answer=_ACK),
    Route("POST", "/v1/workers/resume", "admin", resume, "End the drain of workers", DrainRequest, answer=_ACK),
    Route("DELETE", "/v1/workers/{name}", "admin", remove_worker, "Forget a worker", answer=_ACK),
    Route("POST", "/v1/workers/{name}/revoke", "admin", revoke_worker, "Refuse a worker's certificate", answer=_ACK),
    Route("GET", "/v1/reservations", "viewer", reservations, "List reservations", answer=Reservations),
    Route(
        "POST",
        "/v1/reservations",
        "admin",
        reserve,
        "Reserve hosts",
        ReservationRequest,
        answer=ReservationView,
    ),
    Route("DELETE", "/v1/reservations/{name}", "admin", unreserve, "Delete a reservation", answer=_ACK),
    Route(
        "POST",
        "/v1/leader/transfer",
        "admin",
        transfer,
        "Hand leadership over",
        TransferRequest,
        answer=Transferred,
    ),
    Route("GET", "/v1/digest", "admin", digest, "Hash this member's own state", answer=Digest, local=True),
    Route("GET", "/v1/config", "viewer", show_config, "Show the config", query=ConfigQuery, answer=ConfigView),
    Route("PUT", "/v1/config", "admin", apply_config, "Apply a config", ConfigRequest, answer=ConfigResult),
    Route("GET", "/v1/config/history", "viewer", config_history, "List config versions", answer=ConfigHistory),
    Route(
        "POST",
        "/v1/config/check",
        "admin",
        check_config,
        "Check a config without applying it",
        ConfigRequest,
        answer=ConfigResult,
        reads=True,
    ),
    Route(
        "POST",
        "/v1/config/rollback",
        "admin",
        rollback,
        "Apply an earlier config again",
        RollbackRequest,
        answer=ConfigResult,
    ),
]
