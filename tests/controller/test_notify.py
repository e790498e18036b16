import asyncio
import json
import sys
from contextlib import suppress

import pytest
from aiohttp import web

from hasched.controller import notify
from hasched.controller.notify import Notifier, Undelivered, deliver
from hasched.model.config import Receiver
from tests.state.harness import Machine
from tests.support.cluster import is_alive

EVENT = {"id": "1-7", "event": "job_ended", "name": "$(x)\n\0'", "host": None}


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class FakeReplica(Machine):
    leading = True

    def listen(self, listener):
        self.listeners.append(lambda changes: listener.applied(0, changes))

    def propose(self, call):
        done = asyncio.get_running_loop().create_future()
        done.set_result(self.apply(call)[0])
        return done


@pytest.fixture
async def notifying(monkeypatch):
    monkeypatch.setattr(notify, "FIRST_RETRY_SECONDS", 0.001)
    tasks = []

    def start(m, send):
        notifier = Notifier(m, send)
        tasks.append(asyncio.create_task(notifier.run()))
        return notifier

    yield start
    for task in tasks:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def test_a_failing_or_stuck_receiver_holds_up_no_other(notifying):
    m = FakeReplica(notify={name: {"url": name} for name in ("stuck", "flaky")} | {"bad": {"events": ["job_failed"]}})
    heard, failures = {"flaky": [], "": []}, [1, 2, 3]

    async def send(receiver, event):
        if receiver.url == "stuck":
            await asyncio.Event().wait()
        if receiver.url == "flaky" and event["job"] == 2 and failures:
            raise Undelivered(f"failure {failures.pop()}")
        heard[receiver.url].append(event["id"])

    notifier = notifying(m, send)
    for code in (0, 1, 0):
        m.run(m.submit(), code)
    await until(lambda: m.state.delivered == {"stuck": 0, "flaky": 3, "bad": 3})
    assert heard == {"flaky": ["1-1", "1-2", "1-3"], "": ["1-2"]}
    assert (len(m.state.notices), notifier.problems) == (3, {})


async def test_only_a_leader_delivers_and_it_goes_on_from_the_committed_cursor(notifying):
    m, heard, broken = FakeReplica(notify={"hook": {"url": "u"}}), [], {2}

    async def send(receiver, event):
        assert m.leading
        if event["job"] in broken:
            raise Undelivered("down")
        heard.append(event["job"])

    m.run(m.submit()), m.run(m.submit())
    notifier = notifying(m, send)
    await until(lambda: m.state.delivered["hook"] == 1 and notifier.problems)
    m.leading = False
    notifier.leadership(False)
    await until(lambda: not notifier.problems)
    broken.clear()
    m.leading = True
    notifier.leadership(True)
    await until(lambda: not m.state.notices)
    assert heard == [1, 2]


async def test_a_command_gets_the_event_as_data_and_none_of_the_controllers_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HASCHED_TOKEN", "secret")
    script = "import json, os, sys; json.dump([json.load(sys.stdin), dict(os.environ)], open(sys.argv[1], 'w'))"
    await deliver(Receiver(command=(sys.executable, "-c", script, str(tmp_path / "out"))), EVENT)
    event, env = json.loads((tmp_path / "out").read_text())
    assert event == EVENT
    assert {name: value for name, value in env.items() if name.startswith("HASCHED")} == {
        "HASCHED_EVENT": "job_ended",
        "HASCHED_EVENT_ID": "1-7",
        "HASCHED_EVENT_NAME": "$(x)\\n\\x00'",
        "HASCHED_EVENT_HOST": "",
    }


@pytest.mark.parametrize(("command", "words"), [(("false",), "exited with 1"), (("/no/such",), "could not be started")])
async def test_a_command_that_fails(command, words):
    with pytest.raises(Undelivered, match=words):
        await deliver(Receiver(command=command), EVENT)


async def test_a_command_over_its_time_is_killed_with_its_children(tmp_path):
    command = ("sh", "-c", 'sleep 60 & echo $! > "$0"; wait', str(tmp_path / "pid"))
    with pytest.raises(Undelivered, match="more than 1 s"):
        await deliver(Receiver(command=command, timeout=1), EVENT)
    await until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


async def test_a_webhook():
    heard, statuses = [], [204, 302, 500]

    async def hook(request):
        heard.append((request.headers["X-Hasched-Event-Id"], await request.json()))
        return web.Response(status=statuses.pop(), headers={"Location": "/secret"})

    runner = web.ServerRunner(web.Server(hook))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    receiver = Receiver(url=f"http://127.0.0.1:{runner.addresses[0][1]}/secret")
    try:
        for status in (500, 302):
            with pytest.raises(Undelivered, match=f"answered {status}"):
                await deliver(receiver, EVENT)
        await deliver(receiver, EVENT)
    finally:
        await runner.cleanup()
    assert heard == [("1-7", EVENT)] * 3
    with pytest.raises(Undelivered, match="could not be reached") as caught:
        await deliver(receiver, EVENT)
    assert "secret" not in str(caught.value)
