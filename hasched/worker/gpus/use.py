"""Asks the driver how much the GPUs are used while the host has jobs. The agent passes that on to the keeper."""

import asyncio
import contextlib
from collections.abc import Sequence

from hasched.model.cluster import Gpu
from hasched.worker.agent import USAGE_SECONDS, Agent
from hasched.worker.gpus import nvml
from hasched.worker.keeper.protocol import boot_time
from hasched.worker.waiting import Threads


async def read_gpu_use(agent: Agent, gpus: Sequence[Gpu]) -> None:
    """A driver that fails or hangs is for `GpuWatch` to report."""
    threads = Threads(1, ready=1)
    while True:
        await asyncio.sleep(USAGE_SECONDS)
        if not agent.is_idle:
            with contextlib.suppress(nvml.NvmlError):
                agent.gpu_readings = await threads.run(lambda: nvml.readings(gpus, boot_time()))
