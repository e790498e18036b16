"""What the heavy user does. Each flood stays inside every stated limit, and takes no more than a few CPUs."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from hasched.model.schedules import MAX_OWN_SCHEDULES
from hasched_soak.clients import Json
from hasched_soak.real.heavy import HEAVY, LEAST_SECONDS, HeavyUser

Body = Callable[[HeavyUser], Awaitable[None]]
HELD: Json = {"hold": True}
SMALL_ROOM = 'max_pending = 5000\nspec_space = "4M"'
"""The default room would take minutes to fill."""
_MOST_BATCHES = 50
_NEVER = "ut>5"


def _compound(alternatives: int, parts: int) -> str:
    return "||".join(["{" + "+".join(["1*{}"] * parts) + "}"] * alternatives)


def _noise(size: int) -> str:
    return os.urandom(size // 2).hex()


async def wide_requests(user: HeavyUser) -> None:
    """Each is near the bound on weight in a way of its own. The last two are beyond it."""
    kinds = [
        [_compound(4, 4), "&&".join([*["slots>0"] * 449, _NEVER])],
        [_compound(4, 4), "&&".join([*(f"mem>{n}" for n in range(55)), _NEVER])],
        [_compound(16, 16), _NEVER],
        ["&&".join([*(f"mem>{n + 400 * part}" for n in range(320)), _NEVER]) for part in range(3)],
    ]
    ids = await user.submit([{"requests": kinds[n % 4], "mem_mb": 1 + n} for n in user.some(30)], 1)
    too_wide = [_compound(16, 16), "&&".join(f"mem>{n}" for n in range(400))]
    await user.submit([{"requests": too_wide}, {"requests": too_wide + too_wide[1:] * 14}], 1, ordinary=False)
    await user.again_and_again(
        8, lambda n: user.send("GET", f"/v1/jobs/{ids[n % len(ids)] if ids else 1}/why", ordinary=False)
    )


async def many_kinds(user: HeavyUser) -> None:
    kinds: list[Callable[[int], Json]] = [
        lambda n: {"cpus": 1000 + n},
        lambda n: {"requests": [f"select[{_NEVER} || mem<-{n}]"]},
        lambda n: {"only_hosts": [f"*x{n}*[a-c]{each}*" for each in range(4)]},
    ]
    await user.submit([kinds[n % 3](n) for n in user.some(3000)])
    await user.again_and_again(
        4, lambda _: user.send("GET", "/v1/jobs?state=pending&reasons=1&limit=1000", ordinary=False)
    )


async def updates(user: HeavyUser) -> None:
    """Of held jobs, and of jobs that can start, which every decision then comes too late for."""
    ids = await user.submit([HELD] * 8) or [1]

    async def change(number: int) -> None:
        id_ = ids[number % len(ids)]
        await user.send("PATCH", f"/v1/jobs/{id_}", {"changes": {"time_limit": 600 + number}}, ordinary=False)
        for action in ("release", "hold", "requeue") if number % 2 else ():
            await user.send("POST", f"/v1/jobs/{action}", {"ids": [id_]}, ordinary=False)

    await user.again_and_again(16, change)


async def long_lists(user: HeavyUser) -> None:
    """A short call changes many jobs, each of which the scheduler must then read in full."""
    names = [f"n{each}" for each in range(10_000)]
    jobs = [HELD | {"cpus": 1000, "exclude_hosts": [f"m{n}", *names[1:]]} for n in user.some(30)]
    ids = await user.submit(jobs, 5, ordinary=False) or [1]

    async def toggle(_: int) -> None:
        for action in ("release", "hold"):
            await user.send("POST", f"/v1/jobs/{action}", {"ids": ids}, ordinary=False)

    await user.again_and_again(2, toggle)


async def big_blobs(user: HeavyUser) -> None:
    for _ in user.some(30):
        await user.submit([HELD | {"script": "#" + _noise(100_000), "env": {"V": _noise(30_000)}} for _ in range(20)])


async def big_burst(user: HeavyUser) -> None:
    jobs = [HELD | {"script": "#!/bin/sh\nexit 0\n#" + _noise(3 * 2**20)} for _ in user.some(10)]
    ids = await user.submit(jobs, 1) or [1]
    await user.send("POST", "/v1/jobs/release", {"ids": ids})
    await user.send("POST", "/v1/jobs/wait", {"ids": ids})


async def stepped_arrays(user: HeavyUser) -> None:
    await user.submit(
        [HELD | {"array": f"{n}-{n + 29997}:3,{n + 1}-{n + 29998}:3"} for n in user.some(300)], 300, ordinary=False
    )
    size = 2 * len(user.some(10_000))
    for array in await user.submit([HELD | {"array": f"1-{size}"}]):
        for first in range(1, size, 20_000):
            odd = [f"{array}_{index}" for index in range(first, min(size, first + 20_000), 2)]
            await user.send("POST", "/v1/jobs/cancel", {"ids": odd})


async def barrier(user: HeavyUser) -> None:
    first = await user.submit([HELD] * 1000) or [1]
    await user.submit([HELD | {"after": [{"job": id_, "on": "ended"} for id_ in first]} for _ in user.some(20)], 10)
    await user.send("POST", "/v1/jobs/cancel", {"ids": first})


async def many_submits(user: HeavyUser) -> None:
    """In batches and one by one, each under a key of its own."""
    await user.again_and_again(200, lambda n: user.submit([HELD] * (1 if n % 100 else 1000), ordinary=False))


async def requeue_loops(user: HeavyUser) -> None:
    """Each job is requeued as soon as it has ended, and every other one fails and is retried besides."""
    ids = await user.submit([{"command": ["false" if n % 2 else "true"], "retries": 3} for n in range(4)]) or [1]

    async def go_round(number: int) -> None:
        own = {"ids": [ids[number % len(ids)]]}
        await user.send("POST", "/v1/jobs/wait", own | {"timeout": 1}, ordinary=False)
        await user.send("POST", "/v1/jobs/requeue", own, ordinary=False)

    await user.again_and_again(40, go_round)


async def sweeps(user: HeavyUser) -> None:
    """Of long lines, whose elements are listed, cancelled, and requeued with changes."""
    texts = ("\n".join(_noise(120) for _ in range(2000)) for _ in user.some(40))
    pages = [page for text in texts if (page := (await user.send("POST", "/v1/lines", {"text": text})).get("page"))]
    sweep = HELD | {"array": f"1-{2000 * len(pages)}:50", "lines": pages}
    (array,) = await user.submit([sweep], ordinary=bool(pages)) or [1]
    await user.submit([{"after": [{"job": array}]}] * len(user.some(500)), ordinary=False)

    async def act(number: int) -> None:
        if number % 2:
            await user.send("GET", f"/v1/jobs?ids={array}&expand=1&limit=1000", ordinary=False)
            return
        await user.send("POST", "/v1/jobs/cancel", {"ids": [array]}, ordinary=False)
        again = {"ids": [array], "hold": True, "changes": {"mem_mb": 1 + number}, "dependents": "requeue"}
        await user.send("POST", "/v1/jobs/requeue", again, ordinary=False)

    await user.again_and_again(16, act)


async def schedules(user: HeavyUser) -> None:
    """As many as a user may have, each due every second."""
    job = HELD | {"command": ["true"], "env": {"LARGE": _noise(15_000)}}
    entry = {"cron": "* * * * * *", "overlap": True, "job": job}
    entries = [entry | {"name": f"flood{number}"} for number in user.some(MAX_OWN_SCHEDULES)[:MAX_OWN_SCHEDULES]]
    await user.send("PUT", "/v1/crontab", {"text": "flood", "entries": entries})
    await user.again_and_again(8, lambda _: user.send("GET", "/v1/schedules", ordinary=False))
    await user.rig.ask("PUT", "/v1/crontab", {"text": "", "entries": []}, user=HEAVY)


async def many_steps(user: HeavyUser) -> None:
    """As `srun` makes them inside a job. A third of the clients ask for CPUs, and so wait for each other."""
    (id_, *_) = await user.submit([{"command": ["sleep", "600"]}]) or [1]
    await user.send("POST", "/v1/jobs/wait", {"ids": [id_], "until": "started", "timeout": 10}, ordinary=False)

    async def step(number: int) -> None:
        path = f"/v1/jobs/{id_}/steps/{_noise(16)}"
        grant = await user.send("PUT", f"{path}/allocation?wait=1", {"overlap": number % 3 > 0}, ordinary=False)
        if shares := grant.get("shares"):
            part = {"number": grant["number"], "hosts": [shares[0]["host"]], "ranks": [[0]], "tasks": [{}]}
            await user.send("PUT", f"{path}/tasks", part | {"command": ["true"]}, ordinary=False)
            await user.send("GET", f"/v1/steps?ids={id_}", ordinary=False)
            await user.send("POST", f"{path}/end", {}, ordinary=False)

    await user.again_and_again(60, step)


async def _fill(user: HeavyUser, job: Json, batch: int, bound: str) -> None:
    """Until not even one more fits, and then on and on. The cluster must have `SMALL_ROOM`."""
    for size in (batch // 10**power for power in range(len(str(batch)))):
        for _ in range(_MOST_BATCHES):
            if not await user.submit([job] * size, ordinary=False):
                break
    await user.expect_refusal({"jobs": [{"command": ["true"], **job}]}, bound)
    await user.outlast_a_probe()
    await user.again_and_again(50, lambda _: user.submit([job] * batch, ordinary=False))


async def all_places(user: HeavyUser) -> None:
    await _fill(user, HELD, 1000, "max_pending")


async def all_spec_space(user: HeavyUser) -> None:
    await _fill(user, HELD | {"command": ["true", "x" * 20_000]}, 10, "spec_space")


async def large_bodies(user: HeavyUser) -> None:
    """Each is costly to decode or to check, and is refused only then."""
    (id_, *_) = await user.submit([HELD]) or [1]
    words = {"jobs": [{"command": ["ab"] * 50_000 + ["\0"]}] * 4}
    nested = {"changes": {"throttle": [[0]] * 200_000}}

    async def send(number: int) -> None:
        request = ("POST", "/v1/jobs", words) if number % 2 else ("PATCH", f"/v1/jobs/{id_}", nested)
        await user.send(*request, ordinary=False)

    await user.again_and_again(16, send)


async def costly_reads(user: HeavyUser) -> None:
    """At every controller."""
    await user.submit([HELD] * 2000)
    paths = (
        "/v1/jobs?limit=1000&state=held",
        "/v1/jobs?limit=1000",
        "/v1/history?search=absent",
        "/v1/usage",
        "/metrics",
    )
    controllers = user.rig.site.controllers

    async def read(number: int) -> None:
        await user.send("GET", paths[number % len(paths)], to=controllers[number % len(controllers)], ordinary=False)

    await user.again_and_again(500, read)


async def cheap_reads(user: HeavyUser) -> None:
    await user.again_and_again(800, lambda n: user.send("GET", "/v1/whoami" if n % 4 else "/v1/jobs/0", ordinary=False))


async def open_streams(user: HeavyUser) -> None:
    """More than the user's share of the streams, answers that nobody reads, and connections that say nothing."""
    (id_, *_) = await user.submit([HELD | {"script": "#" + _noise(3 * 2**20)}]) or [1]
    paths = ["/v1/events"] * 40 + [f"/v1/jobs/{id_}/logs?wait=60"] * 40 + [f"/v1/jobs/{id_}/script"] * 2 + [""] * 18
    port = user.rig.cluster.layout.ports[user.leader][0]
    with ExitStack() as stack:
        for number in user.some(3000)[:12_000]:
            with suppress(OSError):
                _, writer = await asyncio.open_connection("127.0.0.1", port)
                # A writer that nothing refers to closes its connection.
                stack.callback(lambda kept: kept.transport.abort(), writer)
                if path := paths[number % len(paths)]:
                    writer.write(
                        f"GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {user.token}\r\n\r\n".encode()
                    )
        await asyncio.sleep(LEAST_SECONDS)
        await user.outlast_a_probe()


OF_THE_SCHEDULER: list[Body] = [wide_requests, many_kinds, updates, long_lists]
OF_THE_STATE: list[Body] = [big_blobs, big_burst, stepped_arrays, barrier, many_submits, sweeps, schedules]
OF_THE_API: list[Body] = [large_bodies, cheap_reads, costly_reads]
OF_THE_WORKERS: list[Body] = [requeue_loops, many_steps]
OF_THE_ROOM: list[Body] = [all_places, all_spec_space]
ALL: list[Body] = [*OF_THE_SCHEDULER, *OF_THE_STATE, *OF_THE_API, *OF_THE_WORKERS, open_streams]
"""That work under any config."""
