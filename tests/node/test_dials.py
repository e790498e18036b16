import asyncio

import aiohttp
import pytest

from hasched.node import dials


@pytest.fixture
async def mute_member():
    """The URL of a server that never finishes a TLS handshake, and a queue of the connections that it has taken."""
    taken = asyncio.Queue()
    server = await asyncio.start_server(lambda _, writer: taken.put_nowait(writer), "127.0.0.1", 0)
    yield f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}/", taken
    server.close()


async def test_dials_take_turns_and_every_end_frees_one(mute_member, monkeypatch):
    monkeypatch.setattr(dials, "CONNECT_SECONDS", 120)
    url, taken = mute_member
    async with aiohttp.ClientSession(trace_configs=[dials.paced_dials()]) as session:

        def dial(member):
            return asyncio.ensure_future(session.get(url, ssl=False, trace_request_ctx={"member": member}))

        requests = [dial("c1") for _ in range(dials.MAX_DIALS + 2)] + [dial("c2")]
        writers = [await taken.get() for _ in range(dials.MAX_DIALS + 1)]
        assert taken.empty()
        requests[0].cancel()
        writers.append(await taken.get())
        assert taken.empty()
        for writer in writers:
            writer.close()
        (await taken.get()).close()
        outcomes = await asyncio.gather(*requests[1:], return_exceptions=True)
    assert all(isinstance(outcome, aiohttp.ClientError) for outcome in outcomes)


async def test_a_request_whose_turn_never_comes_counts_as_not_sent(mute_member, monkeypatch):
    monkeypatch.setattr(dials, "CONNECT_SECONDS", 0.01)
    monkeypatch.setattr(dials, "MAX_DIALS", 0)
    async with aiohttp.ClientSession(trace_configs=[dials.paced_dials()]) as session:
        with pytest.raises(aiohttp.ConnectionTimeoutError):
            await session.get(mute_member[0], ssl=False, trace_request_ctx={"member": "c1"})
