"""A heavy user beside a light one. Both are ordinary users, with tokens of their own.

For as long as a flood lasts, the light user submits one `true` job after another and waits for each. The flood is then
cancelled, under the same watch. Both go to the controllers directly, since the proxies would be the first to give way.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from hasched.scheduler.launch import PID_FILE
from hasched_soak.clients import ApiRequest, Json, NoAnswer
from hasched_soak.evidence import Flood, Probe
from hasched_soak.real.rig import PATIENCE, until
from hasched_soak.real.trial import Trial

HEAVY, LIGHT = "heavy", "light"
LEAST_SECONDS = 1.5
PROBE_PAUSE = 0.2
PROBE_SECONDS = 20.0

_numbers = count(1)


class HeavyUser:
    """What a flood is written with. `scale` multiplies its sizes."""

    def __init__(self, trial: Trial, scale: float) -> None:
        self.rig, self.scale, self._evidence = trial.rig, scale, trial.evidence
        self.token = self._light = self.leader = self._refusal = ""
        self._probes: list[Probe] | None = None

    async def sign_in(self) -> None:
        tokens = [await self.rig.ask("POST", "/v1/tokens", {"user": user, "role": "user"}) for user in (HEAVY, LIGHT)]
        self.token, self._light = (each["secret"] for each in tokens)

    def some(self, usual: int) -> range:
        return range(max(1, round(usual * self.scale)))

    async def send(
        self, method: str, path: str, body: Json | None = None, *, to: str = "", ordinary: bool = True
    ) -> Json:
        """The answer, or nothing. An `ordinary` request must be accepted; any other may be refused, but not fail."""
        key = "" if method == "GET" or path.endswith("/wait") else f"auto-heavy{next(_numbers)}"
        try:
            status, answer = await self.rig.observer.send(
                to or self.leader, ApiRequest(method, path, body, None, key, self.token)
            )
        except NoAnswer:
            await asyncio.sleep(PROBE_PAUSE)
            return {}
        if status == 500 or (ordinary and status >= 300):
            self._refusal = f"{method} {path[:80]} was answered with {status}: {answer['error']['message'][:200]}"
        return answer if status < 300 else {}

    async def submit(self, jobs: list[Json], batch: int = 1000, *, ordinary: bool = True) -> list[int]:
        ids: list[int] = []
        for start in range(0, len(jobs), batch):
            body = {"jobs": [{"command": ["true"], **job} for job in jobs[start : start + batch]]}
            ids += (await self.send("POST", "/v1/jobs", body, ordinary=ordinary)).get("ids", ())
        return ids

    async def expect_refusal(self, submit: Json, bound: str) -> None:
        """Shows that a flood has reached the bound that it is meant for."""
        status, answer = await self.rig.observer.send(
            self.leader, ApiRequest("POST", "/v1/jobs", submit, token=self.token)
        )
        if status != 429 or bound not in answer["error"]["message"]:
            self._refusal = f"a submit beyond {bound} was answered with {status}: {str(answer)[:200]}"

    async def again_and_again(self, clients: int, act: Callable[[int], Awaitable[object]]) -> None:
        """Each client repeats its act, with no pause, for `LEAST_SECONDS` and a little more."""

        async def repeat(number: int) -> None:
            while True:
                await act(number)

        with suppress(TimeoutError):
            async with asyncio.timeout(2 * LEAST_SECONDS), asyncio.TaskGroup() as group:
                for number in self.some(clients):
                    group.create_task(repeat(number))
                    await asyncio.sleep(0)

    async def outlast_a_probe(self) -> None:
        """From its beginning to its end, however slow the machine."""
        since = self.rig.now()
        while self._probes is not None and not any(probe.begun >= since for probe in self._probes):
            await asyncio.sleep(PROBE_PAUSE)

    async def flood(self, body: Callable[["HeavyUser"], Awaitable[None]], *, probing: bool = True) -> None:
        """Probe only where a CPU is free, and no job of anybody else waits for it."""
        rig, self._refusal = self.rig, ""
        self.leader = await rig.leader()
        start, before, probes, over = rig.now(), await self._term(), list[Probe](), asyncio.Event()
        slowdown, self._probes = _slowdown_from_now(self._daemons()), probes if probing else None
        rig.note(f"begin flood {body.__name__}")
        async with asyncio.TaskGroup() as group:
            if probing:
                group.create_task(self._keep_probing(probes, over))
            await asyncio.gather(body(self), asyncio.sleep(LEAST_SECONDS))
            await until("the heavy user's jobs to end", self._clear_away, seconds=PATIENCE * max(1, self.scale))
            over.set()
        terms, name = (before, await self._term()), body.__name__.replace("_", "-")
        self._evidence.floods.append(
            Flood(name, start, rig.now(), terms, self._peak_mb(), tuple(probes), self._refusal, slowdown())
        )

    async def _clear_away(self) -> bool:
        await self.rig.ask("POST", "/v1/jobs/cancel", {"user": HEAVY})
        return not (await self.rig.ask("GET", "/v1/jobs", user=HEAVY, state="running", limit="1"))["jobs"]

    async def _term(self) -> int:
        views = await asyncio.gather(*map(self.rig.health, self.rig.site.controllers))
        return max((view["term"] for view in views if view), default=0)

    async def _keep_probing(self, probes: list[Probe], over: asyncio.Event) -> None:
        while not over.is_set():
            begun, slowdown = self.rig.now(), _slowdown_from_now(self._daemons())
            problem = await self._run_true()
            probes.append(Probe(begun, self.rig.now(), slowdown(), problem))
            await asyncio.sleep(PROBE_PAUSE)

    async def _run_true(self) -> str:
        """What went wrong, if anything did."""
        job = {"jobs": [{"command": ["true"], "time_limit": 60}]}
        try:
            status, answer = await self.rig.observer.send(
                self.leader, ApiRequest("POST", "/v1/jobs", job, token=self._light)
            )
            if status == 200:
                wait = {"ids": answer["ids"], "timeout": PROBE_SECONDS}
                status, answer = await self.rig.observer.send(
                    self.leader, ApiRequest("POST", "/v1/jobs/wait", wait, token=self._light)
                )
        except NoAnswer as error:
            return f"got no answer: {error}"
        if status != 200:
            return f"was answered with {status}: {answer['error']['message']}"
        return "" if answer["counts"]["done"] else f"is {answer['jobs'][0]['state']} after {PROBE_SECONDS:g} s"

    def _controllers(self) -> list[int]:
        """With their schedulers."""
        pids = []
        for name in self.rig.site.controllers:
            with suppress(OSError, ValueError):
                pids += [pid, int((self.rig.home(name) / PID_FILE).read_text())] if (pid := self.rig.pid(name)) else []
        return pids

    def _daemons(self) -> list[int]:
        """With the harness, through which the controllers' own messages pass."""
        workers = (find(name) for name in self.rig.site.workers for find in (self.rig.pid, self.rig.keeper_pid))
        return [os.getpid(), *self._controllers(), *filter(None, workers)]

    def _peak_mb(self) -> int:
        peaks = [0]
        for pid in self._controllers():
            with suppress(OSError, IndexError):
                peaks.append(int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024)
        return max(peaks)


def _slowdown_from_now(pids: list[int]) -> Callable[[], float]:
    before = _scheduled(pids)

    def slowdown() -> float:
        ran, waited = (now - then for now, then in zip(_scheduled(pids), before, strict=True))
        return 1 + max(waited, 0) / max(ran, 1)

    return slowdown


def _scheduled(pids: list[int]) -> tuple[int, int]:
    """The nanoseconds for which these processes' loops have run, and have waited for a core."""
    ran = waited = 0
    for pid in pids:
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/schedstat").read_text().split()
            ran, waited = ran + int(fields[0]), waited + int(fields[1])
    return ran, waited
