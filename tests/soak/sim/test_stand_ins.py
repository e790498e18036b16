"""The loop, network and files of the simulation do to a process what real ones would."""

import asyncio
import random
from functools import partial

import pytest

from hasched_soak.evidence import SIGNAL, Evidence, Plan
from hasched_soak.sim.host import File, SimHost, command_of
from hasched_soak.sim.loop import Livelock, Process
from hasched_soak.sim.network import Messages, SimNetwork
from hasched_soak.sim.referee import Referee
from tests.worker.keeper.harness import assignment

PORT = 1


@pytest.fixture
def network():
    network = SimNetwork(random.Random(1), latency=0.01)
    yield network
    network.wind_up()


async def connect(network):
    """A server's process, and both ends of a connection to it."""
    server, accepted = Process(network, "server"), []
    await server.spawn(network.create_server(partial(Messages, accepted.append), "server", PORT))
    near = await Messages.dial("server", PORT)
    await asyncio.sleep(0.1)
    return server, near, accepted[0]


async def arrives(connection, seconds=5):
    try:
        return await asyncio.wait_for(connection.read(), seconds)
    except TimeoutError:
        return "nothing"
    except ConnectionError:
        return "the end"


def test_a_killed_process_never_runs_again_and_a_paused_one_catches_up(network):
    seen = []

    async def work(name):
        try:
            await asyncio.sleep(1)
        finally:
            seen.append((name, network.now))

    async def scenario():
        killed, paused = Process(network, "a"), Process(network, "b")
        killed.spawn(work("killed"))
        paused.spawn(work("paused"))
        await asyncio.sleep(0.5)
        with killed.paused(input_first=True), paused.paused(input_first=True):
            killed.kill()
            await asyncio.sleep(3600)
        await asyncio.sleep(1)

    network.play(scenario())
    assert seen == [("paused", 3600.5)]


@pytest.mark.parametrize(("crash_at", "written"), [(0.5, []), (0.9, ["data"])])
def test_a_crash_may_come_before_a_write_or_between_it_and_its_news(network, crash_at, written):
    disk, told = [], []

    async def write():
        told.append(await network.run_in_executor(None, disk.append, "data"))

    async def scenario():
        process = Process(network, "a", disk_time=lambda: 1.0)
        process.spawn(write())
        await asyncio.sleep(crash_at)
        process.kill()
        await asyncio.sleep(5)

    network.play(scenario())
    assert (disk, told) == (written, [])


def test_work_without_end_is_a_livelock(network):
    async def spin():
        while True:
            await asyncio.sleep(0)

    with pytest.raises(Livelock):
        network.play(spin())


def test_a_one_way_partition_holds_data_up_and_keeps_its_order(network):
    async def scenario():
        _, near, far = await connect(network)
        with network.cut([("client", "server")]):
            near.write(b"1")
            far.write(b"back")
            assert (await arrives(far), await arrives(near)) == ("nothing", b"back")
        near.write(b"2")
        assert (await arrives(far), await arrives(far)) == (b"1", b"2")

    network.play(scenario())


def test_a_reset_loses_what_is_on_its_way(network):
    async def scenario():
        _, near, far = await connect(network)
        near.write(b"1")
        network.reset([("client", "server")])
        assert (await arrives(far), await arrives(near)) == ("the end", "the end")

    network.play(scenario())


@pytest.mark.parametrize(("power", "noticed"), [(False, "the end"), (True, "nothing")])
def test_a_peer_learns_of_a_kill_at_once_and_of_a_power_cut_when_it_sends(network, power, noticed):
    async def scenario():
        server, near, _ = await connect(network)
        network.kill(server, power=power)
        assert await arrives(near) == noticed
        near.write(b"anybody?")
        assert await arrives(near) == "the end"
        with pytest.raises(ConnectionRefusedError):
            await Messages.dial("server", PORT)

    network.play(scenario())


def test_a_power_cut_keeps_what_was_synced_and_any_first_part_of_the_rest():
    found = set()
    for seed in range(100):
        file = File()
        file.replace(b"safe")
        file.data += b"+++"
        file.lose_power(random.Random(seed))
        found.add(bytes(file.data))
    assert found == {b"safe", b"safe+", b"safe++", b"safe+++"}


def test_a_stopped_task_whose_time_is_up_takes_its_signal_before_it_exits(network):
    evidence = Evidence()
    host = SimHost("w1", network, random.Random(1), Referee(network, evidence))

    async def scenario():
        task = host.spawn(assignment(*command_of(Plan(name="j", seconds=0.5))), 0)
        task.pause(True)
        await asyncio.sleep(1)
        task.send(SIGNAL)
        task.pause(False)
        await task.status

    network.play(scenario())
    assert [mark.kind for mark in evidence.marks] == ["start", "signal", "end"]
