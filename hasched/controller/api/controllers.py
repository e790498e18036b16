"""The routes of the set of controllers."""

import asyncio

import msgspec

from hasched.controller.api.access import bearer
from hasched.controller.api.route import Context, Route
from hasched.controller.replication.membership import controller_set
from hasched.controller.service import controllers as service
from hasched.controller.settings import Addresses, url_address
from hasched.model.api import Acknowledged
from hasched.model.api.controllers import (
    AddControllerRequest,
    AddedController,
    Controllers,
    JoinControllerRequest,
    JoinedController,
)
from hasched.node import pki
from hasched.node.ca import certificate_hosts


async def listing(ctx: Context) -> Controllers:
    return Controllers(controllers=tuple(ctx.services.status.controllers()))


async def add(ctx: Context) -> AddedController:
    return await service.add(ctx.parts, ctx.caller, ctx.body, bearer(ctx.request), ctx.key)


async def remove(ctx: Context) -> Acknowledged:
    await service.remove(ctx.parts, ctx.caller, ctx.param("name"), ctx.key)
    return Acknowledged(names=(ctx.param("name"),))


async def join(ctx: Context) -> JoinedController:
    folder, settings = ctx.parts.folder, ctx.parts.settings
    member = await service.admit(ctx.parts, ctx.caller, ctx.body.key_id)
    members = controller_set(ctx.parts.replica.state, settings).members
    hosts = await asyncio.to_thread(certificate_hosts, folder / pki.CERT_FILE)
    return JoinedController(
        name=member.name,
        cluster_id=settings.cluster_id,
        members={each.name: msgspec.to_builtins(Addresses(each.url, each.raft, each.link)) for each in members},
        added={each.name: each.added for each in members if each.added},
        election_timeout=settings.election_timeout,
        aliases=tuple(host for host in hosts if host != url_address(settings.advertised.url)[0]),
        ca_key=await asyncio.to_thread((folder / pki.CA_KEY_FILE).read_text),
    )


ROUTES = [
    Route("GET", "/v1/controllers", "viewer", listing, "List the controllers", answer=Controllers),
    Route("POST", "/v1/controllers", "admin", add, "Add a controller", AddControllerRequest, answer=AddedController),
    Route("DELETE", "/v1/controllers/{name}", "admin", remove, "Remove a controller", answer=Acknowledged),
    Route(
        "POST",
        "/v1/join/controller",
        "join",
        join,
        "Equip the host of a controller that was added",
        JoinControllerRequest,
        answer=JoinedController,
    ),
]
