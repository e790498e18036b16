"""Room for a new connection is made among the strangers', or among those of the user who has the most."""

import asyncio
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest
import uvloop
from aiohttp import web

from hasched.controller.api import connections


async def greet(request):
    request.protocol.used_by(request.path[1:])
    return web.Response()


async def still_open(users, most, tls=None):
    """Each user connects in turn, and sends a request unless the name is empty."""
    loop, port = asyncio.get_running_loop(), connections.Port(web.Server(greet), tls, most)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    async with port.listening(*address):
        with ExitStack() as stack:
            clients = []
            for user in users:
                clients.append(client := stack.enter_context(socket.create_connection(address)))
                client.setblocking(False)
                if user:
                    client.send(f"GET /{user} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
                    assert (await loop.sock_recv(client, 4096)).startswith(b"HTTP/1.1 200")
            for _ in range(20):
                await asyncio.sleep(0.001)
            return [at for at, client in enumerate(clients) if is_open(client)]


def is_open(client):
    with suppress(ConnectionError):
        try:
            client.recv(1)
        except BlockingIOError:
            return True
    return False


@pytest.fixture(autouse=True)
def _few(monkeypatch):
    monkeypatch.setattr(connections, "MAX_STRANGERS", 2)
    monkeypatch.setattr(connections, "MAX_FOR_A_USER", 3)


@pytest.mark.parametrize(
    ("users", "most", "kept"),
    [
        (["bob", "", "", "", ""], 100, [0, 3, 4]),
        (["bob", *["ann"] * 7], 100, [0, 1, 2, 3, 6, 7]),
        (["bob", "ann", "ann", "ann", "cy"], 4, [0, 2, 3, 4]),
    ],
    ids=["strangers", "one user", "full"],
)
def test_whose_connection_goes(users, most, kept):
    assert uvloop.run(still_open(users, most)) == kept


def test_a_connection_that_never_begins_its_handshake_goes_too():
    assert uvloop.run(still_open([""] * 5, 100, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))) == [3, 4]
