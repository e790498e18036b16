"""A user whose jobs only the hosts of a host pool can run.

The jobs come in bursts with pauses between, so that hosts are being started and stopped whenever a fault strikes. They
have a queue to themselves and write no marks: what is checked is the provider's books, in `checks/pools.py`.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from hasched.model.jobs import ENDED
from hasched_soak.clients import ApiRequest, Gateway, Json, insist
from hasched_soak.evidence import Plan, Site
from hasched_soak.workload import POOL, POOL_QUEUE

POLL_SECONDS = 1.0
LONGEST_PAUSE = 6.0


class PoolUser:
    def __init__(self, gateway: Gateway, site: Site, rng: random.Random, command: Callable[[Plan], list[str]]) -> None:
        self._gateway, self._site, self._rng, self._command = gateway, site, rng, command
        self._keys = (f"{POOL}{number}" for number in count(1))

    async def run(self, stop: asyncio.Event) -> None:
        """Returns once `stop` is set and its last jobs have ended."""
        while self._site.pool and not stop.is_set():
            await self.wait(await self.submit(self._rng.choice((1, 1, 2, 3)), hosts=self._rng.choice((1, 1, 1, 2))))
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), self._rng.uniform(0, LONGEST_PAUSE))

    async def submit(self, jobs: int, hosts: int = 1) -> list[int]:
        """Each fills its hosts."""
        command = self._command(Plan(name=POOL_QUEUE, seconds=round(self._rng.uniform(0, 1), 1)))
        job = {"command": command, "name": POOL_QUEUE, "queue": POOL_QUEUE, "tasks": hosts, "cpus": self._site.cpus}
        return list((await self._ask("POST", "/v1/jobs", {"jobs": [job] * jobs}))["ids"])

    async def wait(self, ids: list[int]) -> None:
        for id_ in ids:
            while (state := (await self._ask("GET", f"/v1/jobs/{id_}"))["state"]) not in ENDED:
                # A recovery holds whatever a pool's host could have run.
                if state == "held":
                    await self._ask("POST", "/v1/jobs/release", {"ids": [id_]})
                await asyncio.sleep(POLL_SECONDS)

    async def _ask(self, method: str, path: str, body: Json | None = None) -> Json:
        request = ApiRequest(method, path, body, None, "" if method == "GET" else next(self._keys))
        answer = await insist(self._gateway, self._site, self._rng, request)
        assert answer.status == 200, f"{method} {path} was answered with {answer.status}: {answer.body}"
        return answer.body
