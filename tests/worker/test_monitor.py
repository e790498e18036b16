"""The agent's watch over its host."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from hasched.worker import monitor
from hasched.worker.settings import WorkerSettings
from tests.worker.keeper.harness import until


@pytest.fixture
async def watched(tmp_path, monkeypatch):
    """What a running monitor has told its agent."""
    monkeypatch.setattr(monitor, "CHECK_SECONDS", 0.01)
    drains, pauses = [], {}
    agent = SimpleNamespace(keeper=None, pause=pauses.__setitem__, condemn=drains.append, drains=drains, pauses=pauses)
    settings = WorkerSettings(controllers=("c1:1",), script_timeout=0.05, min_free_disk=0)
    task = asyncio.create_task(monitor.Monitor(agent, settings, tmp_path).run())
    yield agent
    assert task.cancel()


async def test_a_full_folder_for_tmpdirs_pauses_the_worker(watched, monkeypatch):
    monkeypatch.setattr(monitor, "short_of_disk", lambda folder, _: "no room" if str(folder) == "/tmp" else "")
    await until(lambda: watched.pauses["host"] == "no room")


async def test_the_watch_goes_on_when_the_host_has_no_process_to_spare(watched, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        patch.setattr(monitor, "short_of_disk", lambda *_: "no room")
        await until(lambda: watched.pauses["host"] == "no room")
