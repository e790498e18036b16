"""Clients that put a workload to a cluster and record every try, in terms of the HTTP API but without sockets.

A `Gateway` carries one request to one controller. Real runs give one that uses the network, and simulated runs one
that does not. A write is tried again, with the same key and at any controller, until its reply is settled.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from hasched_soak.evidence import SIGNAL, Call, Evidence, Final, FinalAttempt, Plan, Reply, Seen, Site, Step
from hasched_soak.workload import ASIDES, MixedLoad, config_text, job_spec

READS = ("read", "list")
RETRY_SECONDS = 0.1

Json = dict[str, Any]


class ApiRequest(NamedTuple):
    method: str
    path: str
    body: Json | None = None
    query: dict[str, str] | None = None
    key: str = ""
    token: str = ""


class ApiAnswer(NamedTuple):
    status: int
    body: Json


class NoAnswer(Exception):
    def __init__(self, message: str, *, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent


class Gateway(Protocol):
    async def send(self, controller: str, request: ApiRequest) -> ApiAnswer:
        """As an admin, unless the request has a token. Raises `NoAnswer` within a bounded time."""


async def insist(gateway: Gateway, site: Site, rng: random.Random, request: ApiRequest) -> ApiAnswer:
    """Tries any controller until the answer is one that no retry would change; the caller bounds the wait."""
    while True:
        with suppress(NoAnswer):
            answer = await gateway.send(rng.choice(site.controllers), request)
            if answer.status not in (408, 429, 503):
                return answer
        await asyncio.sleep(RETRY_SECONDS * rng.uniform(0.5, 1.5))


def request_of(step: Step, site: Site, command: Callable[[Plan], list[str]]) -> ApiRequest:
    match step.op:
        case "submit":
            body = {"jobs": [job_spec(plan, command(plan)) for plan in step.plans], "user": step.plans[0].user}
            return ApiRequest("POST", "/v1/jobs", body, key=step.key)
        case "configure":
            return ApiRequest("PUT", "/v1/config", {"text": config_text(site, step.value)}, key=step.key)
        case "write":
            return ApiRequest("PATCH", f"/v1/jobs/{step.job}", {"changes": {"priority": step.value}}, key=step.key)
        case "read":
            return ApiRequest("GET", f"/v1/jobs/{step.job}")
        case "list":
            return ApiRequest("GET", "/v1/jobs", query={"name": step.name, "ids": str(step.job)})
        case "attend":
            return ApiRequest("POST", f"/v1/jobs/{step.job}/attendance", {"job": True})
        case "signal":
            return ApiRequest("POST", "/v1/jobs/signal", {"ids": [step.job], "signal": SIGNAL}, key=step.key)
    return ApiRequest("POST", f"/v1/jobs/{step.op}", {"ids": [step.job]}, key=step.key)


def reply_of(step: Step, answer: ApiAnswer) -> Reply:
    status, body = answer
    if step.op in READS and status in (200, 404):
        rows = [] if status == 404 else body["jobs"] if step.op == "list" else [body]
        seen = Seen(rows[0]["state"], rows[0]["attempt"], rows[0]["priority"]) if rows else None
        return Reply("acknowledged", status, seen=seen)
    if step.op == "attend" and status in (200, 404):
        # An older controller has no such route, and a cluster below level 3 attaches nothing.
        return Reply("acknowledged", status, tuple(map(int, body.get("names", ()))))
    if status < 300:
        return Reply("acknowledged", status, tuple(body.get("ids", ())), version=body.get("version", 0))
    error = body.get("error", {})
    unknown = status >= 500 and (status != 503 or error.get("maybe_applied", True))
    return Reply("unknown" if unknown else "refused", status, error=str(error.get("message", ""))[:300])


def final_of(job: Json) -> Final:
    """From a row of a listing, or from a job's detail, which also has its attempts."""
    attempts = tuple(
        FinalAttempt(
            attempt["number"],
            {exit_["host"]: exit_["outcome"] for exit_ in attempt["exits"]},
            tuple(share["host"] for share in attempt["allocation"]),
            attempt["stop_reason"],
        )
        for attempt in job.get("attempts", ())
    )
    names: tuple[str, ...] = ("id", "name", "state", "exit_code", "reason", "priority", "parent", "index", "attempt")
    names += tuple({"step_count", "derived_exit_code"} & job.keys())
    return Final(**{name: job[name] for name in names}, is_array=job["array"] is not None, attempts=attempts)


def needs_attempts(final: Final) -> bool:
    """Whether the checker needs more than the listing's row."""
    return not final.is_array and (final.attempt > 1 or final.state not in ("done", "pending", "held"))


class Clients:
    def __init__(
        self,
        gateway: Gateway,
        evidence: Evidence,
        rng: random.Random,
        now: Callable[[], float],
        command: Callable[[Plan], list[str]],
    ) -> None:
        """`command` gives the words that run a plan."""
        self._gateway, self._evidence, self._rng, self._now, self._command = gateway, evidence, rng, now, command

    async def call(self, client: str, step: Step, controller: str | None = None) -> Call:
        """One try."""
        site = self._evidence.site
        controller = controller or self._rng.choice(site.controllers)
        begun = self._now()
        reply = Reply("unknown", error="the client stopped waiting")
        try:
            reply = reply_of(step, await self._gateway.send(controller, request_of(step, site, self._command)))
        except NoAnswer as error:
            reply = Reply("unknown" if error.sent else "refused", error=str(error))
        finally:
            call = Call(client, controller, begun, self._now(), step, reply)
            self._evidence.calls.append(call)
        return call

    async def settle(self, client: str, step: Step) -> Call:
        """Tries until the reply is settled; the caller bounds the wait."""
        while not (call := await self.call(client, step)).reply.settled:
            await asyncio.sleep(RETRY_SECONDS * self._rng.uniform(0.5, 1.5))
        return call

    async def run(self, workload: MixedLoad, stop: asyncio.Event, count: int = 4, pause: float = 0.2) -> None:
        """Returns once `stop` is set and every write has been settled, which takes a working cluster."""
        async with asyncio.TaskGroup() as group:
            for number in range(1, count + 1):
                group.create_task(self._work(f"client{number}", workload, stop, pause))
        for step in workload.last_steps():
            await self.settle("client1", step)

    async def _work(self, client: str, workload: MixedLoad, stop: asyncio.Event, pause: float) -> None:
        while not stop.is_set():
            step = workload.next(client)
            workload.learn(await (self.call if step.op in READS else self.settle)(client, step))
            if step.op not in ASIDES:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._rng.uniform(0, 2 * pause)):
                        await stop.wait()
