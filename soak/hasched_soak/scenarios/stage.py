"""The words in which scenarios are written.

A scenario only sets the scene and asserts what is peculiar to it. The checker then judges every job and every call that
went through the stage, as it does after chaos. A wait that ends in vain fails the scenario.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from hasched_soak.clients import ApiAnswer, ApiRequest, Json, NoAnswer
from hasched_soak.evidence import Call, Mark, Op, Plan, Promise, Site, Step
from hasched_soak.real.jobs import LONG
from hasched_soak.real.rig import Broken, until
from hasched_soak.real.trial import Trial
from hasched_soak.workload import config_text, job_spec

SITE = Site(cpus=56, gpus=8, user_cpus=64)
_numbers = count(1)


class PlannedJob(NamedTuple):
    id: int
    plan: Plan


class Stage(Trial):
    """A trial with steps that wait for their effect. Each goes through the clients, so the checker sees it too."""

    def plan(self, **fields: Any) -> Plan:
        """Unless it is given `seconds`, the job runs until it is told to finish."""
        return replace(Plan(name=f"{self.prefix}s{next(_numbers)}", seconds=LONG), **fields)

    def step(self, op: Op, **fields: Any) -> Step:
        return Step(op=op, key=f"{self.prefix}key{next(_numbers)}", **fields)

    async def do(self, step: Step) -> Call:
        """Asks whoever leads, until the step is acknowledged."""

        async def probe() -> Call | None:
            call = await self.clients.call("scenario", step, await self.rig.leader())
            if call.reply.settled and not call.acknowledged:
                raise Broken("run", "bad_answer", f"a {step.op} was refused: {call.reply.error}")
            return call if call.acknowledged else None

        return await until(f"a {step.op} to be acknowledged", probe)

    async def submit_all(self, plans: list[Plan]) -> list[PlannedJob]:
        call = await self.do(self.step("submit", plans=tuple(plans)))
        return [PlannedJob(*pair) for pair in zip(call.reply.ids, plans, strict=True)]

    async def submit(self, **fields: Any) -> PlannedJob:
        return (await self.submit_all([self.plan(**fields)]))[0]

    async def submit_unchecked(self, **fields: Any) -> PlannedJob:
        """A job that the checker does not see, because the scenario does to it what no promise allows for."""
        plan = self.plan(name=f"unchecked{next(_numbers)}", **fields)
        return PlannedJob(await self.submit_spec(job_spec(plan, self.rig.jobs.command(plan))), plan)

    async def submit_spec(self, spec: Json) -> int:
        return int((await self.rig.ask("POST", "/v1/jobs", {"jobs": [spec]}))["ids"][0])

    async def cancel(self, job: PlannedJob) -> None:
        await self.do(self.step("cancel", job=job.id))

    async def configure(self, more: str) -> None:
        """Until the end of the scenario."""
        await self.rig.ask("PUT", "/v1/config", {"text": config_text(self.site, more=more)})

    async def drain(self, *workers: str) -> None:
        await self.rig.ask("POST", "/v1/workers/drain", {"names": workers, "reason": "a scenario"})

    async def resume(self, *workers: str) -> None:
        await self.rig.ask("POST", "/v1/workers/resume", {"names": workers})

    def marks(self, job: PlannedJob, kind: str, attempt: int | None = None) -> list[Mark]:
        self.evidence.marks += self.rig.jobs.new_marks()
        own = (mark for mark in self.evidence.marks if mark.name == job.plan.name and mark.kind == kind)
        return [mark for mark in own if attempt in (None, mark.attempt)]

    async def wrote(self, job: PlannedJob, kind: str, attempt: int = 1) -> Mark:
        async def probe() -> list[Mark]:
            return self.marks(job, kind, attempt)

        return (await until(f"attempt {attempt} of job {job.id} to {kind}", probe))[0]

    async def started(self, *jobs: PlannedJob, attempt: int = 1) -> list[Mark]:
        return [await self.wrote(job, "start", attempt) for job in jobs]

    def finish(self, *jobs: PlannedJob) -> None:
        for job in jobs:
            self.rig.jobs.finish(job.plan)

    async def gone(self, job: PlannedJob) -> None:
        async def probe() -> bool:
            return job.plan.name not in self.rig.jobs.alive()

        await until(f"the processes of job {job.id} to be killed", probe, "P5", seconds=30)

    async def show(self, id_: int) -> Json:
        return await self.rig.ask("GET", f"/v1/jobs/{id_}")

    async def reaches(self, id_: int, *states: str) -> Json:
        async def probe() -> Json | None:
            job = await self.show(id_)
            if job["state"] not in states and job["ended"] is not None:
                detail = f"job {id_} is {job['state']} ({job['reason']}), not {' or '.join(states)}"
                raise Broken("P4", "wrong_outcome", detail)
            return job if job["state"] in states else None

        return await until(f"job {id_} to be {' or '.join(states)}", probe)

    async def serves(self, *hosts: str) -> None:
        """A new job is taken, runs on each of the hosts, and is reported."""
        for job in await self.submit_all([self.plan(seconds=0, only_hosts=(host,)) for host in hosts]):
            await self.reaches(job.id, "done")

    def expect(self, holds: object, promise: Promise, otherwise: str) -> None:
        if not holds:
            self.find(promise, "scenario", otherwise)

    def light_load(self) -> AbstractAsyncContextManager[None]:
        return self.load(clients=2, pause=0.06, in_flight=5, longest=2)

    async def followers(self) -> list[str]:
        leader = await self.rig.leader()
        return [name for name in self.site.controllers if name != leader]

    async def other_leader(self, old: str) -> str:
        async def probe() -> str | None:
            leader = await self.rig.leader()
            return leader if leader != old else None

        return await until(f"another controller to take over from {old}", probe)

    async def fail_over(self) -> None:
        old = await self.rig.leader()
        async with self.faults.kill(old):
            await self.other_leader(old)

    async def make_leader(self, name: str) -> None:
        async def probe() -> bool:
            if (leader := await self.rig.leader()) != name:
                await self.answer("POST", "/v1/leader/transfer", {"to": name})
            return leader == name

        await self.rig.rejoined(name)
        await until(f"{name} to take the lead", probe)

    async def answer(self, method: str, path: str, body: Json | None = None, key: str = "") -> ApiAnswer:
        """Whatever the leader says, short of being unavailable."""

        async def probe() -> ApiAnswer | None:
            with suppress(NoAnswer):
                answer = await self.rig.observer.send(await self.rig.leader(), ApiRequest(method, path, body, key=key))
                return answer if answer.status != 503 else None
            return None

        return await until(f"an answer to {method} {path}", probe)

    async def restart_agent(self, worker: str, **settings: object) -> None:
        """With these settings in place of any that a scenario gave it before."""
        async with self.faults.kill(worker):
            self.rig.settings[worker] = settings
        await self.rig.worker_is(worker, "up")


Body = Callable[[Stage], Awaitable[None]]


class Scenario(NamedTuple):
    name: str
    summary: str
    body: Body
    alone: bool = False
    """It needs a new cluster, and leaves one that no other can use."""
    from_release: bool = False
    """Its cluster is made and started by the last release. It must be alone too."""
    why_unavailable: Callable[[], str] = str
    """What this machine lacks for it, if anything."""


def scenario(body: Body, *, alone: bool = False, from_release: bool = False) -> Scenario:
    """Named after the function, and summed up by the first line of its docstring."""
    summary = (inspect.getdoc(body) or "").partition("\n")[0]
    return Scenario(body.__name__.replace("_", "-"), summary, body, alone, from_release)
