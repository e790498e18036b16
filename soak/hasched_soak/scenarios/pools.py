"""Host pools."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from hasched_soak.evidence import HostEvent
from hasched_soak.pools import PoolUser
from hasched_soak.real.pools import Provider, sleeper
from hasched_soak.real.rig import until
from hasched_soak.scenarios.stage import Stage, scenario
from hasched_soak.workload import config_text


@asynccontextmanager
async def _failover_during(verb: str, stage: Stage, provider: Provider) -> AsyncIterator[None]:
    """The command that the body leads to takes effect only after its controller has been killed."""

    async def has_begun() -> bool:
        return (provider.folder / f"{verb}.begun").exists()

    (blocked := provider.folder / f"{verb}.blocked").touch()
    yield
    await until(f"the pool's {verb} command", has_begun)
    await stage.fail_over()
    blocked.unlink()


async def pool_outlives_failover(stage: Stage) -> None:
    """The leader is killed while it starts a pool's host, and again while it stops it: one start, and no leak."""
    provider = Provider(stage.rig.folder)
    site = replace(stage.site, pool=provider.install())
    await stage.rig.ask("PUT", "/v1/config", {"text": config_text(site)})
    user = PoolUser(stage, site, stage.rng, sleeper)
    async with _failover_during("stop", stage, provider):
        async with _failover_during("start", stage, provider):
            (id_,) = await user.submit(1)
        await stage.reaches(id_, "done")
    await provider.close_books(stage)
    starts = [each for each in provider.events() if each.kind == "start"]
    stage.expect(starts == [HostEvent("start", "burst-1")], "P5", f"one job led to {starts}")
    await stage.serves(*stage.site.workers)


SCENARIOS = [scenario(pool_outlives_failover)]
