import asyncio
import threading
from types import SimpleNamespace

from hasched.controller.api import cluster
from hasched.state import State


async def test_digests_that_nobody_waits_for_do_not_pile_up(monkeypatch):
    began, go, calls = threading.Event(), threading.Event(), []

    def slow_digest(rows):
        calls.append(rows)
        began.set()
        go.wait(60)
        return "hash"

    monkeypatch.setattr(cluster, "state_digest", slow_digest)
    context = SimpleNamespace(parts=SimpleNamespace(replica=SimpleNamespace(name="c1", applied=1, state=State())))
    try:
        abandoned = [asyncio.create_task(cluster.digest(context)) for _ in range(5)]
        await asyncio.to_thread(began.wait, 60)
        for task in abandoned:
            task.cancel()
        await asyncio.wait(abandoned)
    finally:
        go.set()
    assert (await cluster.digest(context)).digest == "hash"
    assert len(calls) == 2
