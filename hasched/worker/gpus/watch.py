"""Keeps asking the GPU driver whether all is well.

An error of the driver pauses the worker until it passes. A GPU that has vanished, or a driver that hangs, drains the
host until an operator resumes it. The questions run in a thread, so heartbeats go on.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from hasched.worker.agent import Agent
from hasched.worker.gpus.inventory import Inventory, detected, vanished
from hasched.worker.gpus.nvml import NvmlError
from hasched.worker.waiting import Threads

T = TypeVar("T")

CHECK_SECONDS = 15.0


class OutdatedOffer(Exception):
    """The GPUs can be detected now, which they could not when the agent made its offer."""


class GpuWatch:
    def __init__(self, agent: Agent, inventory: Inventory, timeout: float) -> None:
        self._agent, self._inventory, self._timeout = agent, inventory, timeout
        # Started now, while there are processes to be had.
        self._threads = Threads(1, ready=1)
        agent.pause("gpus", inventory.trouble)

    async def run(self) -> None:
        """Ends only by `OutdatedOffer`."""
        while self._inventory.trouble:
            if not (trouble := (await self._ask(detected)).trouble):
                raise OutdatedOffer("the GPU driver answers now")
            self._agent.pause("gpus", trouble)
        while True:
            try:
                if reason := await self._ask(lambda: vanished(self._inventory.gpus)):
                    self._agent.condemn(reason)
                self._agent.pause("gpus", "")
            except NvmlError as error:
                self._agent.pause("gpus", f"the GPUs no longer answer ({error})")

    async def _ask(self, question: Callable[[], T]) -> T:
        await asyncio.sleep(CHECK_SECONDS)
        answer = self._threads.run(question)
        while not (await asyncio.wait([answer], timeout=self._timeout))[0]:
            self._agent.condemn("the GPU driver does not answer")
        return answer.result()
