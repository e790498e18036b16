"""Changes of the set of controllers on a rig, as faults: each ends with the controllers that the site names.

Like a wipe, one must have the cluster's disks to itself, and the process of the controller that it replaces.
"""

import os
from contextlib import asynccontextmanager, suppress
from itertools import count

from hasched_soak.clients import ApiRequest, Json, NoAnswer
from hasched_soak.real.faults import Lasting
from hasched_soak.real.rig import Broken, Rig, until
from hasched_soak.real.trial import Trial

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
    """While other faults last, a change may rightly be refused for want of a majority."""
    request = ApiRequest(method, path, body, key=f"membership{next(_keys)}")

    async def probe() -> Json | None:
        with suppress(NoAnswer):
            status, answer = await rig.observer.send(await rig.leader(), request)
            if status == 200:
                return answer
            if status != 503 and "no working majority" not in str(answer):
                raise Broken("run", "bad_answer", f"{method} {path} was answered with {status}: {answer}")
        return None

    return await until(f"{method} {path} to be accepted", probe)
