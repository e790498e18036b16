"""Reservations of hosts, which an admin makes."""

import msgspec

from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller, Refused, commit, first_result
from hasched.controller.service.workers import match_workers
from hasched.model.api.cluster import (
    ReservationRequest,
    Reservations,
    ReservationView,
)
from hasched.model.cluster import Reservation
from hasched.model.commands import CreateReservation, RequestKey
from hasched.model.errors import Invalid
from hasched.state import State


def _reservation(reservation: Reservation) -> ReservationView:
    return msgspec.convert(reservation, ReservationView, from_attributes=True)


def reservations(state: State) -> Reservations:
    ordered = sorted(state.reservations.values(), key=lambda each: (each.start, each.name))
    return Reservations(reservations=tuple(map(_reservation, ordered)))


async def reserve(
    replica: Replica, caller: Caller, request: ReservationRequest, key: RequestKey | None
) -> ReservationView:
    result = first_result(replica, caller.user, key)
    if result is None:
        start = replica.wall() if request.start is None else request.start
        hosts = match_workers(replica.state, request.hosts)
        if not hosts:
            raise Invalid("hosts: these exclude every worker")
        wanted = Reservation(request.name, start, start + request.duration, hosts, request.users, caller.user)
        result = await commit(replica, caller, CreateReservation(wanted), key)
    if result.name not in replica.state.reservations:
        raise Refused("conflict", f"the reservation {result.name} was made, and is already gone")
    return _reservation(replica.state.reservations[result.name])
