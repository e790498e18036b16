"""How one seed's cluster differs from the next. Small bounds bring within a minute what real ones take days to meet."""

import random
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from hasched.state.store import KEEP_ENDED
from hasched_raft import Limits
from hasched_soak.evidence import Site

POOLS = ("", "provider")


@dataclass(frozen=True, kw_only=True)
class Variety:
    site: Site
    limits: Limits
    snapshot_interval: float
    keep_ended: int
    """Ended jobs that stay in memory, and not in the history."""
    latency: float
    sync_seconds: float
    round_seconds: float
    prolog_seconds: float
    pause: float
    """The mean time between a client's requests."""
    recording_bytes: int
    """The bound that sets how often a recording has a checkpoint. With 0 nothing is recorded or replayed."""

    @classmethod
    def draw(cls, rng: random.Random) -> Self:
        pick, usual = rng.choice, Limits()
        # Short ones are often reached. Under long ones the checker excuses little.
        lost_after, lease = pick(((20.0, 18.0), (20.0, 18.0), (12.0, 6.0), (6.0, 12.0)))
        site = Site(
            gone_after=6.0,
            controllers=tuple(f"c{number + 1}" for number in range(5 if rng.random() < 0.1 else 3)),
            workers=tuple(f"w{number + 1}" for number in range(pick((2, 3, 3)))),
            cpus=pick((4, 8)),
            gpus=pick((3, 4)),
            mem_mb=16_384,
            licences=pick((2, 3)),
            user_cpus=pick((6, 10)),
            budgeted=True,
            silent_after=4.0,
            lost_after=lost_after,
            lease=lease,
            blur=0.1,
        )
        site = replace(site, pool=pick(POOLS))
        limits = Limits(
            tail_entries=pick((0, 5, 50, usual.tail_entries)),
            batch_entries=pick((2, usual.batch_entries)),
            chunk_bytes=pick((8192, usual.chunk_bytes)),
            apply_entries=pick((3, usual.apply_entries)),
        )
        return cls(
            site=site,
            limits=limits,
            snapshot_interval=pick((0.2, 2.0, 2.0, 20.0)),
            keep_ended=pick((2, 10, KEEP_ENDED)),
            latency=pick((0.0005, 0.002, 0.02)),
            sync_seconds=pick((0.001, 0.01, 0.04)),
            round_seconds=pick((0.002, 0.02, 0.1)),
            prolog_seconds=pick((0.0, 0.0, 1.0)),
            pause=pick((0.4, 0.9, 0.9, 0.9)),
            recording_bytes=pick((1 << 16, 1 << 24)) if rng.random() < 0.2 else 0,
        )
