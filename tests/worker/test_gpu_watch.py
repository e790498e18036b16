"""What the agent is told when the GPU driver fails."""

import asyncio
import threading
from types import SimpleNamespace

import pynvml
import pytest

from hasched.worker.gpus import inventory, watch
from tests.worker.keeper.harness import until
from tests.worker.nvml import Driver


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(watch, "CHECK_SECONDS", 0.01)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Driver(monkeypatch.setattr)


def watching(timeout=60):
    """What a running watch has told its agent."""
    drains, pauses = [], {}
    agent = SimpleNamespace(pause=pauses.__setitem__, condemn=drains.append, drains=drains, pauses=pauses)
    agent.task = asyncio.create_task(watch.GpuWatch(agent, inventory.detected(), timeout).run())
    return agent


async def test_an_error_pauses_the_worker_until_it_passes(driver):
    agent, driver.error = watching(), pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    await until(lambda: "version mismatch" in agent.pauses["gpus"])
    driver.error = 0
    await until(lambda: not agent.pauses["gpus"])
    assert not agent.drains and agent.task.cancel()


async def test_an_error_at_the_start_pauses_at_once_and_its_end_calls_for_a_new_offer(driver):
    driver.error = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    agent = watching()
    assert "version mismatch" in agent.pauses["gpus"]
    driver.error = 0
    with pytest.raises(watch.OutdatedOffer):
        await agent.task


async def test_a_driver_that_hangs_drains_the_host(driver, monkeypatch):
    agent, release = watching(timeout=0.05), threading.Event()
    monkeypatch.setattr(watch, "vanished", lambda _: release.wait() and "")
    try:
        await until(lambda: "the GPU driver does not answer" in agent.drains)
    finally:
        release.set()
        agent.task.cancel()


async def test_a_gpu_that_vanishes_drains_a_host_that_has_no_process_to_spare(driver, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    agent, driver.fallen = watching(), {1}
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        await until(lambda: "GPU 1 (GPU-1abc) has vanished" in agent.drains)
    assert agent.task.cancel()
