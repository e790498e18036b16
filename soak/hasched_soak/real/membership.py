"""Changes of the set of controllers on a rig, as faults: each ends with the controllers that the site names.

Like a wipe, one must have the cluster's disks to itself, and the process of the controller that it replaces.
"""

import asyncio
import os
from contextlib import asynccontextmanager, suppress
from itertools import count

from hasched_soak.clients import ApiRequest, Json, NoAnswer
from hasched_soak.real import probes
from hasched_soak.real.faults import Lasting
from hasched_soak.real.rig import Broken, Rig, until
from hasched_soak.real.trial import Trial

DIAL_SECONDS = 2.0
_keys = count(1)


@asynccontextmanager
async def replaced(trial: Trial, name: str, *, dead: bool) -> Lasting:
    """A dead one is started again after its removal, and must stop by itself, as a live one must."""
    rig = trial.rig
    with trial.faults.recorded("replace", name, control=True):
        if dead:
            await rig.stop(name)
        await _remove(rig, name)
        yield
        await add(rig, name, rig.cluster.layout.ports[name])


@asynccontextmanager
async def grown(trial: Trial, *, leads: bool) -> Lasting:
    """By the spare controller, which is then asked to lead or not."""
    rig = trial.rig
    with trial.faults.recorded("grow", rig.spare, control=True):
        await add(rig, rig.spare, rig.spare_ports)
        if leads:
            with suppress(NoAnswer):
                await rig.observer.send(rig.spare, ApiRequest("POST", "/v1/leader/transfer", {"to": rig.spare}))
        yield
        await _remove(rig, rig.spare)
        rig.cluster.keep_only(rig.site.controllers)


@asynccontextmanager
async def change_cut_short(trial: Trial) -> Lasting:
    """The leader is cut off at the instant that it appends a change, which the next leader then overwrites."""
    rig, request = trial.rig, _request_to_add_spare(trial.rig)
    leader = await rig.leader()
    armed, sprung = rig.lever(leader, probes.ARMED), rig.lever(leader, probes.SPRUNG)
    ways = [way for other in rig.site.controllers for way in ((leader, other), (other, leader))]

    async def has_appended() -> bool:
        return sprung.exists() or asking.done()

    async def is_deposed() -> bool:
        return (await rig.leadership())[0] not in (None, leader)

    with trial.faults.recorded("interrupt-change", leader, control=True):
        armed.touch()
        asking = asyncio.create_task(_ask_once(rig, leader, request))
        await until(f"{leader} to append a change", has_appended)
        with rig.network.cut(ways):
            armed.unlink(missing_ok=True)
            sprung.unlink(missing_ok=True)
            await until(f"another controller to take over from {leader}", is_deposed)
            # Or the leader would pass the request on, and the change would be made again at once.
            asking.cancel()
            rig.network.drop(ways)
        await rig.rejoined(leader)
        yield
        await _add_and_remove_unjoined(rig, request)


@asynccontextmanager
async def change_at_new_leader(trial: Trial) -> Lasting:
    """It is asked for as soon as a leader is elected, whose first entry slow disks keep from being committed."""
    rig, request = trial.rig, _request_to_add_spare(trial.rig)
    old = await rig.leader()
    heir = next(name for name in rig.site.controllers if name != old)
    levers = [rig.lever(name, probes.SLOW) for name in rig.site.controllers if name != heir]

    async def is_elected() -> bool:
        view = await rig.health(heir)
        return handing_over.done() or bool(view and view["role"] == "leader")

    with trial.faults.recorded("early-change", heir, control=True):
        handing_over = asyncio.create_task(_ask_once(rig, old, ApiRequest("POST", "/v1/leader/transfer", {"to": heir})))
        for lever in levers:
            lever.touch()
        await until(f"{heir} to be elected", is_elected)
        await _ask_once(rig, heir, request)
        for lever in levers:
            lever.unlink()
        await handing_over
        yield
        await _add_and_remove_unjoined(rig, request)


@asynccontextmanager
async def rejoin_after_change(trial: Trial, name: str) -> Lasting:
    """It comes back empty to a set that its settings do not show, and gets that set in a snapshot."""
    rig = trial.rig
    async with grown(trial, leads=False):
        with trial.faults.recorded("wipe", name, control=True):
            await rig.stop(name)
            rig.wipe(name)
            async with trial.faults.pause(rig.spare):
                await rig.start(name)
                await asyncio.sleep(DIAL_SECONDS)
            await rig.rejoined(name)
        yield


def _request_to_add_spare(rig: Rig) -> ApiRequest:
    body = {"name": rig.spare} | rig.cluster.addresses(rig.spare_ports)
    return ApiRequest("POST", "/v1/controllers", body, key=f"membership{next(_keys)}")


async def _ask_once(rig: Rig, controller: str, request: ApiRequest) -> None:
    with suppress(NoAnswer):
        await rig.observer.send(controller, request)


async def _add_and_remove_unjoined(rig: Rig, request: ApiRequest) -> None:
    """Whether or not an earlier try of the request has added the spare, it is no member afterwards."""
    await _insist_on(rig, request)
    await _insist(rig, "DELETE", f"/v1/controllers/{rig.spare}")


async def _remove(rig: Rig, name: str) -> None:
    ended = rig.let_end(name) if rig.pid(name) else None
    await _insist(rig, "DELETE", f"/v1/controllers/{name}")
    if ended is None:
        await rig.launch(name)
        ended = rig.let_end(name)

    async def has_stopped() -> bool:
        return ended.done()

    await until(f"{name} to learn that it has been removed", has_stopped)
    if ended.result() != os.EX_CONFIG:
        raise Broken("run", "daemon_ended", f"the removed {name} ended with exit code {ended.result()}")
    rig.wipe(name)


async def add(rig: Rig, name: str, ports: tuple[int, int, int]) -> None:
    answer = await _insist(rig, "POST", "/v1/controllers", {"name": name} | rig.cluster.addresses(ports))
    rig.cluster.add_controller(name, ports, answer["added"])
    await rig.start(name)

    async def votes() -> bool:
        members = (await rig.ask("GET", "/v1/controllers"))["controllers"]
        return any(each["name"] == name and each["role"] in ("leader", "follower") for each in members)

    await until(f"{name} to become a voter", votes)


async def _insist(rig: Rig, method: str, path: str, body: Json | None = None) -> Json:
    return await _insist_on(rig, ApiRequest(method, path, body, key=f"membership{next(_keys)}"))


async def _insist_on(rig: Rig, request: ApiRequest) -> Json:
    """While other faults last, a change may rightly be refused for want of a majority."""
    method, path = request.method, request.path

    async def probe() -> Json | None:
        with suppress(NoAnswer):
            status, answer = await rig.observer.send(await rig.leader(), request)
            if status == 200:
                return answer
            if status != 503 and "no working majority" not in str(answer):
                raise Broken("run", "bad_answer", f"{method} {path} was answered with {status}: {answer}")
        return None

    return await until(f"{method} {path} to be accepted", probe)
