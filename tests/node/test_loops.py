"""A connection that ends at an awkward moment is no fault, and must not look like one in a daemon's log."""

import asyncio
import contextlib
import gc
import socket
import ssl

import pytest
import uvloop

from hasched.node import loops


async def give_up_dials():
    """At each of the first steps of a dial, to a peer that hangs up."""
    loop, tls = asyncio.get_running_loop(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        for turns in range(1, 6):
            near = socket.create_connection(server.getsockname())
            server.accept()[0].close()
            dial = loop.create_task(loop.create_connection(asyncio.Protocol, sock=near, ssl=tls, server_hostname="c1"))
            for _ in range(turns):
                await asyncio.sleep(0)
            dial.cancel()
            with contextlib.suppress(asyncio.CancelledError, OSError):
                await dial
            del dial
    for _ in range(5):
        await asyncio.sleep(0)
    gc.collect()


def errors(caplog):
    return [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.skipif(uvloop.__version__.startswith("0.21."), reason="this uvloop reports nothing to filter")
def test_a_dial_that_is_given_up_logs_no_error(caplog):
    uvloop.run(give_up_dials())
    assert errors(caplog), "uvloop no longer reports this, so the filter can go"
    caplog.clear()
    loops.run(give_up_dials())
    assert not errors(caplog)


def test_an_error_of_the_product_is_still_reported(caplog):
    def fail():
        raise ConnectionResetError

    async def work():
        asyncio.get_running_loop().call_soon(fail)
        await asyncio.sleep(0)

    loops.run(work())
    assert [record.exc_info[0] for record in errors(caplog)] == [ConnectionResetError]
