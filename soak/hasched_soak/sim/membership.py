"""Changes of the controllers in a simulation: an operator who makes them, and a watch on raft's rules for them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any
from unittest.mock import patch

from hasched_raft.member import Member
from hasched_raft.rejoin import Rejoin
from hasched_soak import raft_rules
from hasched_soak.attending import RESUME_SECONDS, to_resume
from hasched_soak.clients import ApiRequest, Json, NoAnswer
from hasched_soak.sim.cluster import RETRY_SECONDS, SimCluster
from hasched_soak.sim.controller import SimController, addresses


class Operator:
    """Each method returns once its change is made, however long other faults keep that from happening."""

    def __init__(self, cluster: SimCluster) -> None:
        self._cluster = cluster
        self._keys = count(1)
        self._watching: asyncio.Task[None] | None = None

    def watch_for_drains(self) -> None:
        """For the rest of the run, since the proof against a host may come long after its trouble."""
        self._watching = self._watching or asyncio.create_task(self._resume_drained())

    async def _resume_drained(self) -> None:
        while True:
            await asyncio.sleep(RESUME_SECONDS)
            if names := to_resume((await self._cluster.get("/v1/workers"))["workers"], self._cluster.evidence.faults):
                await self.insist(ApiRequest("POST", "/v1/workers/resume", {"names": names}))

    def request_to_add(self, node: SimController) -> ApiRequest:
        at = addresses(node.name)
        body = {"name": node.name, "url": at.url, "raft": at.raft, "link": at.link}
        return ApiRequest("POST", "/v1/controllers", body, key=f"add{next(self._keys)}")

    async def add(self, node: SimController) -> None:
        await self.insist(self.request_to_add(node))
        with node.killed():
            node.equip({each["name"]: each["added"] for each in await self._members()})
        while not any(each["name"] == node.name and each["role"] != "joining" for each in await self._members()):
            await asyncio.sleep(RETRY_SECONDS)
        self._cluster.referee.counts["controllers_added"] += 1

    async def remove(self, node: SimController) -> None:
        await self.insist(ApiRequest("DELETE", f"/v1/controllers/{node.name}", key=f"remove{next(self._keys)}"))
        self._cluster.referee.counts["controllers_removed"] += 1

    async def take_away(self, node: SimController) -> None:
        """A removed controller, once it has found that out by itself."""
        while node.settings and not node.knows_it_is_removed:
            await asyncio.sleep(RETRY_SECONDS)
        with node.killed():
            node.settings = None

    async def _members(self) -> list[Json]:
        members: list[Json] = (await self._cluster.get("/v1/controllers"))["controllers"]
        return members

    async def insist(self, request: ApiRequest) -> None:
        cluster = self._cluster
        while True:
            with suppress(NoAnswer):
                status, answer = await cluster.gateway.send(cluster.somebody_to_ask().name, request)
                if status == 200:
                    return
                if status != 503 and "no working majority" not in str(answer):
                    cluster.referee.find("run", "bad_answer", f"{request.method} {request.path}: {status} {answer}")
                    return
            await asyncio.sleep(RETRY_SECONDS)


@contextmanager
def watching_changes(cluster: SimCluster) -> Iterator[None]:
    referee, propose, begin, on_status = cluster.referee, Member.propose, Rejoin.__init__, Rejoin.on_status

    def watch_propose(member: Member, data: bytes, now: float) -> int:
        if raft_rules.holds_change(data):
            if breach := raft_rules.early_change(member):
                referee.find("P1", "early_change", breach)
            referee.happened("change")
        return propose(member, data, now)

    def watch_begin(rejoin: Any, *args: Any) -> None:
        begin(rejoin, *args)
        rejoin.term_at_start = max((each.term for each in cluster.evidence.leaders), default=0)

    def watch_status(rejoin: Any, *args: Any) -> None:
        knew = rejoin.knows_term
        on_status(rejoin, *args)
        context = rejoin._context
        if rejoin.knows_term and not knew and context.journal.term < rejoin.term_at_start:
            detail = (
                f"{context.name} rejoined in term {context.journal.term}, after {rejoin.term_at_start} had a leader"
            )
            referee.find("P1", "stale_rejoin", detail)

    with (
        patch.object(Member, "propose", watch_propose),
        patch.multiple(Rejoin, __init__=watch_begin, on_status=watch_status),
    ):
        yield
