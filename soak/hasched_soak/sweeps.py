"""A user who submits a sweep and a job behind it, cancels the sweep, and later brings both back with a change.

The jobs never start, so they take nothing from the load. Where ended jobs leave memory early, the requeue finds them in
the history. Each act is seen through to a settled answer, so the checks are made here, and become findings.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from hasched_soak.clients import ApiRequest, Gateway, Json, insist
from hasched_soak.evidence import Evidence, Promise, Violation

USER = "sweeper"
SIZE = 3
PAUSE_SECONDS = 6.0
_NEVER = 2.0**34


class SweepUser:
    def __init__(self, gateway: Gateway, evidence: Evidence, rng: random.Random, now: Callable[[], float]) -> None:
        self._gateway, self._evidence, self._rng, self._now = gateway, evidence, rng, now
        self._names = (f"{USER}{number}" for number in count(1))

    async def run(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            name = next(self._names)
            lines = [f"{name} line {index}" for index in range(1, SIZE + 1)]
            array, behind = await self._submit_and_cancel(lines)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), self._rng.uniform(0, 2 * PAUSE_SECONDS))
            request = {"ids": [array], "changes": {"comment": name}, "dependents": "requeue"}
            await self._ask("POST", "/v1/jobs/requeue", request)
            await self._check(array, behind, lines, name)
            await self._ask("POST", "/v1/jobs/cancel", {"ids": [behind, array]})

    async def _submit_and_cancel(self, lines: list[str]) -> tuple[int, int]:
        page = (await self._ask("POST", "/v1/lines", {"text": "\n".join(lines)}))["page"]
        array = await self._submit(array=f"1-{SIZE}", lines=[page], script=f"#!/bin/sh\n# {lines[0]}")
        behind = await self._submit(after=[{"job": array}])
        # This gives one element a record of its own.
        await self._ask("PATCH", f"/v1/jobs/{array}_1", {"changes": {"comment": "first"}})
        await self._ask("POST", "/v1/jobs/cancel", {"ids": [array]})
        while (await self._ask("GET", f"/v1/jobs/{behind}"))["state"] != "cancelled":
            await asyncio.sleep(0.5)
        return array, behind

    async def _check(self, array: int, behind: int, lines: list[str], comment: str) -> None:
        elements = (await self._ask("GET", "/v1/jobs", ids=str(array), expand="1"))["jobs"]
        seen = [(each["state"], each["entry"], each["comment"]) for each in elements]
        if seen != [("pending", line, comment) for line in lines]:
            self._find("P1", "requeue_lost", f"after a requeue with a change, the elements of {array} are {seen}")
        job = await self._ask("GET", f"/v1/jobs/{behind}")
        times = sum("requeued" in note["text"] for note in job["story"])
        if (job["state"], times) != ("pending", 1):
            self._find("P2", "dependent_astray", f"job {behind} is {job['state']}, and was requeued {times} times")

    def _find(self, promise: Promise, rule: str, detail: str) -> None:
        self._evidence.findings.append(Violation(promise, rule, detail, self._now()))

    async def _submit(self, **fields: object) -> int:
        job = {"command": ["true"], "name": USER, "begin": _NEVER, **fields}
        return int((await self._ask("POST", "/v1/jobs", {"jobs": [job], "user": USER}))["ids"][0])

    async def _ask(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        request = ApiRequest(method, path, body, query, "" if method == "GET" else next(self._names))
        answer = await insist(self._gateway, self._evidence.site, self._rng, request)
        assert answer.status == 200, f"{method} {path} was answered with {answer.status}: {answer.body}"
        return answer.body
