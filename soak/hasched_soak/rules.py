"""A client that is no admin: it is given a token, tries what it must not, and is then shut out.

Each act is seen through to a settled answer, so what must hold afterwards is known at once, whatever the faults. The
checks are therefore made here, and become findings. An admin's order that does not hold is a lost write (P1).
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from hasched_soak.clients import ApiAnswer, ApiRequest, Gateway, Json, insist
from hasched_soak.evidence import Evidence, Violation

PAUSE_SECONDS = 2.0
_NEVER = 2.0**34


class _Broke(Exception):
    pass


class OrdinaryUsers:
    def __init__(
        self, gateway: Gateway, evidence: Evidence, rng: random.Random, now: Callable[[], float], prefix: str = ""
    ) -> None:
        self._gateway, self._evidence, self._rng, self._now = gateway, evidence, rng, now
        self._names = (f"guest{prefix}{number}" for number in count(1))

    async def run(self, stop: asyncio.Event) -> None:
        """Returns once `stop` is set and the last user is shut out, which takes a working cluster."""
        while not stop.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(PAUSE_SECONDS):
                    await stop.wait()
            await self.one_user(locked=self._rng.random() < 0.5)

    async def one_user(self, *, locked: bool) -> None:
        user = next(self._names)
        try:
            token = await self._must(200, "POST", "/v1/tokens", {"user": user, "role": "user"})
            child = await self._must(200, "POST", "/v1/tokens", {"role": "user"}, token["secret"])
            await self._must(403, "POST", "/v1/tokens", {"role": "admin"}, token["secret"])
            await self._must(403, "DELETE", f"/v1/tokens/{token['id']}", None, child["secret"])
            await self._meet_an_order(child["secret"])
            if locked:
                await self._must(200, "PUT", f"/v1/locks/{user}")
                await self._must(403, "POST", "/v1/tokens", {"user": user, "role": "user"})
                await self._must(200, "DELETE", f"/v1/locks/{user}")
            else:
                await self._must(200, "DELETE", f"/v1/tokens/{token['id']}")
            for each in (token, child):
                await self._must(401, "GET", "/v1/whoami", None, each["secret"])
            self._evidence.users_shut_out += 1
        except _Broke as error:
            self._evidence.findings.append(Violation("P1", "rule_broken", f"for {user}, {error}", self._now()))
            await self._ask("POST", "/v1/jobs/cancel", {"user": user}, "")

    async def _meet_an_order(self, token: str) -> None:
        jobs = [{"command": ["true"], "name": "guest", "begin": _NEVER}]
        await self._must(403, "POST", "/v1/jobs", {"jobs": jobs, "user": "plain"}, token)
        (id_,) = (await self._must(200, "POST", "/v1/jobs", {"jobs": jobs}, token))["ids"]
        await self._must(200, "POST", "/v1/jobs/hold", {"ids": [id_]})
        for action, state in (("release", "held"), ("cancel", "cancelled"), ("requeue", "cancelled")):
            await self._must(200, "POST", f"/v1/jobs/{action}", {"ids": [id_]}, token)
            if (seen := (await self._must(200, "GET", f"/v1/jobs/{id_}"))["state"]) != state:
                raise _Broke(f"job {id_}, which an admin had held, is {seen} after its owner's {action}")

    async def _must(self, status: int, method: str, path: str, body: Json | None = None, token: str = "") -> Json:
        answer = await self._ask(method, path, body, token)
        if answer.status != status:
            raise _Broke(f"{method} {path} was answered with {answer.status}, not {status}: {answer.body.get('error')}")
        return answer.body

    async def _ask(self, method: str, path: str, body: Json | None, token: str) -> ApiAnswer:
        request = ApiRequest(method, path, body, None, "" if method == "GET" else next(self._names), token)
        return await insist(self._gateway, self._evidence.site, self._rng, request)
