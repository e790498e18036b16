"""Adding and removing controllers, and letting the host of a new one in.

Adding makes a learner and a token in one entry. The token is good for that controller alone, since joining with it
gives away the CA's key. The first host to use it pins the controller to its own key, so that no two hosts take one
place, and the token goes when the controller starts to vote.
"""

import re

from msgspec.structs import replace

from hasched.controller.parts import Parts
from hasched.controller.replication.membership import controller_set, with_member, without_member
from hasched.controller.service.access import as_stored, child_of, repeatable
from hasched.controller.service.base import Caller, Refused, done, first_result
from hasched.controller.settings import url_address
from hasched.model.api.controllers import AddControllerRequest, AddedController
from hasched.model.cluster import MAX_CONTROLLERS, ControllerRecord, ControllerSet
from hasched.model.commands import Audit, Call, CreateToken, RequestKey
from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import is_loopback
from hasched.node import pki
from hasched.node.ca import check_node_name
from hasched.node.settings import Address, join_address, split_address
from hasched.state import State

JOIN_SECONDS = 86_400.0
_HOST = re.compile(r"[0-9A-Fa-f:.]*:[0-9A-Fa-f:.]*|([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?")


async def add(
    parts: Parts, caller: Caller, request: AddControllerRequest, own_secret: str, key: RequestKey | None
) -> AddedController:
    replica, now = parts.replica, parts.replica.wall()
    note = f"joins the controller {request.name}"
    token, secret = pki.new_token(caller.user, "join", created=now, expires=now + JOIN_SECONDS, note=note)
    token, secret = repeatable(child_of(replica.state, caller, token), secret, own_secret, key)
    if not (result := first_result(replica, caller.user, key)):
        current = controller_set(replica.state, parts.settings)
        member = replace(_new_member(parts, current, request), token=token.id)
        calls = (
            Call(CreateToken(token), caller.user, caller.admin, key),
            Call(Audit("add_controller", f"{member.name} at {member.url}"), caller.user, caller.admin),
        )
        result = done(await replica.change_controllers(with_member(current, member), *calls))
    if (added := awaited_with(replica.state, result.name)) is None:
        raise Refused("conflict", f"an earlier try added {request.name}, and its token is no longer good")
    token, secret = as_stored(replica.state, result, secret, own_secret, key)
    return AddedController(name=added.name, added=added.added, secret=secret, expires=token.expires or now)


def _new_member(parts: Parts, current: ControllerSet, request: AddControllerRequest) -> ControllerRecord:
    """One that no host has joined as may be added again, which is how to get another token or fix its address."""
    name, earlier = request.name, current.get(request.name)
    check_node_name(name)
    new = ControllerRecord(name, request.url, request.raft, request.link, current.version + 1, voter=False)
    places = _places(new)
    if not all(_HOST.fullmatch(host) and port for host, port in places) or len(set(places)) < len(places):
        raise Invalid("a controller needs a host name or an IP address, in ASCII, and three different ports")
    if not request.url.startswith("https:") and not is_loopback(places[0][0]):
        raise Invalid("plain HTTP is for loopback only; give the controller an https:// url")
    if earlier and (earlier.voter or earlier.key or name in parts.replica.state.members):
        raise Refused("conflict", f"there is a controller {name} already; to replace it, remove it first")
    if not earlier and len(current.members) >= MAX_CONTROLLERS:
        raise Refused("conflict", f"a cluster has at most {MAX_CONTROLLERS} controllers; remove one first")
    for other in current.members:
        if other.name != name and (taken := set(places).intersection(_places(other))):
            raise Refused("conflict", f"{other.name} is at {join_address(*min(taken))}; choose another host or port")
    return replace(new, added=earlier.added) if earlier else new


def _places(member: ControllerRecord) -> list[Address]:
    return [url_address(member.url), split_address(member.raft), split_address(member.link)]


async def remove(parts: Parts, caller: Caller, name: str, key: RequestKey | None) -> None:
    replica = parts.replica
    if first_result(replica, caller.user, key):
        return
    current = controller_set(replica.state, parts.settings)
    if current.get(name) is None:
        raise Refused("not_found", f"there is no controller {name[:80]!r}; {nearest(name, replica.members)}")
    call = Call(Audit("remove_controller", name), caller.user, caller.admin, key)
    done(await replica.change_controllers(without_member(current, name), call))


def awaited_with(state: State, token_id: str) -> ControllerRecord | None:
    """The controller whose host is to join with this token."""
    controllers = state.header.controllers
    return next((each for each in controllers.members if each.token == token_id), None) if controllers else None


async def admit(parts: Parts, caller: Caller, key_id: str) -> ControllerRecord:
    """The caller's controller, once it is pinned to this key."""
    replica = parts.replica
    member = awaited_with(replica.state, caller.token.id) if caller.token else None
    if member is None:
        raise Invalid("a controller joins only with the token that `hasched controllers add` printed for it")
    if member.key not in ("", key_id):
        raise Refused("conflict", f"another host has joined as {member.name}; remove {member.name}, and add it again")
    if member.key:
        await replica.barrier()
    else:
        new = with_member(controller_set(replica.state, parts.settings), replace(member, key=key_id))
        done(await replica.change_controllers(new, Call(Audit("join_controller", member.name), caller.user)))
    return member
