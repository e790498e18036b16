"""A user with two schedules that are due every few seconds: one overlaps, and the other skips.

Their jobs are submitted held, so they take nothing from the load, and the first job of the second never ends.
`checks/schedules.py` judges the jobs that they gave.
"""

import asyncio
import random
from datetime import datetime
from itertools import count

from hasched_soak.clients import ApiRequest, Gateway, Json, insist
from hasched_soak.evidence import SCHEDULE_PERIOD, Evidence, ScheduledJob, leaders_clock_jumped

USER = "timed"
POLL_SECONDS = 0.5


class ScheduleUser:
    def __init__(self, gateway: Gateway, evidence: Evidence, rng: random.Random, prefix: str = "") -> None:
        self._gateway, self._evidence, self._rng = gateway, evidence, rng
        self._overlaps = {f"{prefix}each": True, f"{prefix}alone": False}
        self._keys = (f"{prefix}{USER}{number}" for number in count(1))

    async def run(self, stop: asyncio.Event) -> None:
        await self.begin()
        await stop.wait()
        await self.see_a_run()
        await self.end()

    async def begin(self) -> None:
        for name, overlap in self._overlaps.items():
            entry = {"name": name, "cron": f"*/{SCHEDULE_PERIOD} * * * * *", "overlap": overlap, "user": USER}
            await self._ask("POST", "/v1/schedules", entry | {"job": {"command": ["true"], "hold": True}})

    async def see_a_run(self) -> None:
        """The caller bounds the wait. A leader whose clock was ahead has used up the due times of the next hour."""
        before = await self._last_job()
        while not leaders_clock_jumped(self._evidence) and await self._last_job() == before:
            await asyncio.sleep(POLL_SECONDS)

    async def end(self) -> None:
        for name, overlap in self._overlaps.items():
            await self._ask("DELETE", f"/v1/schedules/{name}", user=USER)
            cursor = ""
            while cursor is not None:
                page = await self._ask("GET", "/v1/jobs", name=name, limit="1000", cursor=cursor)
                for job in page["jobs"]:
                    due = datetime.fromisoformat(job["comment"].rpartition(" ")[2]).timestamp()
                    self._evidence.scheduled.append(ScheduledJob(job["id"], overlap, due, job["submitted"]))
                cursor = page["next"]
        await self._ask("POST", "/v1/jobs/cancel", {"user": USER})

    async def _last_job(self) -> int:
        listed = (await self._ask("GET", "/v1/schedules", user=USER))["schedules"]
        return max(each["last_job"] or 0 for each in listed)

    async def _ask(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        request = ApiRequest(method, path, body, query, "" if method == "GET" else next(self._keys))
        answer = await insist(self._gateway, self._evidence.site, self._rng, request)
        assert answer.status == 200, f"{method} {path} was answered with {answer.status}: {answer.body}"
        return answer.body
