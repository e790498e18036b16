"""The agent's watch over its host."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from hasched.model.cluster import Gpu
from hasched.worker import monitor
from hasched.worker.settings import WorkerSettings
from tests.worker.keeper.harness import until


@pytest.fixture
async def watched(tmp_path, monkeypatch):
    """What a running monitor has told its agent."""
    monkeypatch.setattr(monitor, "CHECK_SECONDS", 0.01)
    monkeypatch.setattr(monitor, "GPU_SECONDS", 0.01)
    monkeypatch.setattr(monitor, "missing_gpus", lambda _: "")
    drains, pauses = [], {}
    agent = SimpleNamespace(keeper=None, pause=pauses.__setitem__, condemn=drains.append, drains=drains, pauses=pauses)
    settings = WorkerSettings(controllers=("c1:1",), script_timeout=0.05, min_free_disk=0)
    task = asyncio.create_task(monitor.Monitor(agent, settings, tmp_path, (Gpu(0, uuid="GPU-0"),)).run())
    yield agent
    assert task.cancel()


async def test_a_driver_that_hangs_drains_the_host(watched, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(monitor, "missing_gpus", lambda _: release.wait() and "")
    try:
        await until(lambda: "the GPU driver does not answer" in watched.drains)
    finally:
        release.set()


async def test_the_watch_goes_on_when_the_host_has_no_process_to_spare(watched, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        patch.setattr(monitor, "missing_gpus", lambda _: "GPU 0 has vanished")
        patch.setattr(monitor, "short_of_disk", lambda *_: "no room")
        await until(lambda: "GPU 0 has vanished" in watched.drains and watched.pauses["host"] == "no room")
