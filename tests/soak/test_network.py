import asyncio

import pytest

from hasched_soak.real.network import ProxyNetwork


@pytest.fixture
async def line():
    """The network, and both ends of a connection that `a` dialled to `b` through it."""
    network, accepted = ProxyNetwork(), asyncio.Queue()
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
    host, _, port = (await network.route("a", "b", server.sockets[0].getsockname()[1])).rpartition(":")
    a = await asyncio.open_connection(host, int(port))
    b = await accepted.get()
    yield network, a, b
    for _, writer in (a, b):
        writer.close()
    await network.close()
    server.close()


async def test_a_cut_holds_one_direction_back_until_the_last_cut_ends(line):
    network, (a_hears, a_says), (b_hears, b_says) = line
    heard = asyncio.create_task(b_hears.readexactly(4))
    with network.cut([("a", "b")]):
        with network.cut([("a", "b")]):
            a_says.write(b"late")
        for _ in range(5):
            b_says.write(b"back")
            assert await a_hears.readexactly(4) == b"back"
        assert not heard.done()
    assert await heard == b"late"


async def test_a_drop_loses_what_was_held(line):
    network, (a_hears, a_says), (b_hears, b_says) = line
    with network.cut([("a", "b")]):
        a_says.write(b"lost")
        b_says.write(b"sync")
        await a_hears.readexactly(4)
        network.drop([("b", "a")])
    assert await b_hears.read() == b""


async def test_a_delay_delays(line):
    network, (_, a_says), (b_hears, _) = line
    clock = asyncio.get_running_loop().time
    with network.delay([("a", "b")], 0.1):
        began = clock()
        a_says.write(b"x")
        await b_hears.readexactly(1)
        assert clock() - began >= 0.099
