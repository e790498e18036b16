"""The network, on loopback."""

import asyncio
import socket
import ssl
import struct
from contextlib import suppress

import msgspec
import pytest

from hasched_raft import TlsNetwork, connection, tls
from hasched_raft.protocols import MAX_MESSAGE_BYTES
from tests.raft.real import Authority, common_name, eventually, free_address


class Heard:
    def __init__(self):
        self.events = []
        self.messages = []

    def connected(self, peer):
        self.events.append(("connected", peer))

    def disconnected(self, peer):
        self.events.append(("disconnected", peer))

    def received(self, peer, message):
        self.messages.append((peer, message))


class Bench:
    def __init__(self, folder):
        self.authority = Authority(folder)
        self.addresses = {name: free_address() for name in "ab"}
        self.networks = []
        self.writers = []

    async def start(self, name, *, cluster="one", contexts=None, peers=None, **options):
        contexts = contexts or self.authority.contexts(name)
        network = TlsNetwork(
            name, cluster, self.addresses[name], peers or self.addresses, *contexts, common_name, **options
        )
        heard = Heard()
        await network.start(heard)
        self.networks.append(network)
        return network, heard

    async def call_a(self, *, cluster="one", name="b", versions=(1,), session="first", greet=True):
        """A hand-driven connection with b's certificate."""
        reader, writer = await asyncio.open_connection(*self.addresses["a"], ssl=self.authority.contexts("b")[1])
        self.writers.append(writer)
        if greet:
            hello = connection.Hello(list(versions), cluster, name, session)
            writer.write(frame(connection.HELLO, msgspec.json.encode(hello)))
        return reader, writer


@pytest.fixture
async def bench(tmp_path):
    bench = Bench(tmp_path)
    yield bench
    for writer in bench.writers:
        writer.transport.abort()
    for network in bench.networks:
        await network.stop()


def frame(kind, body):
    return struct.pack("!IB", len(body), kind) + body


async def until_closed(reader):
    async with asyncio.timeout(60):
        with suppress(OSError):
            await reader.read()


def has_ipv6():
    try:
        return bool(free_address("::1"))
    except OSError:
        return False


@pytest.mark.parametrize(
    "host", ["localhost", pytest.param("::1", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback"))]
)
async def test_messages_and_info_go_both_ways_in_order(bench, host):
    bench.addresses = {name: free_address(host) for name in "ab"}
    a, at_a = await bench.start("a", info=lambda: b"about a")
    b, at_b = await bench.start("b")
    await eventually(lambda: at_a.events and b.link("a").info)
    sent = [b"", b"small", bytes(MAX_MESSAGE_BYTES), b"last"]
    for message in sent:
        a.send("b", message)
    b.send("a", b"back")
    await eventually(lambda: len(at_b.messages) == 4 and at_a.messages)
    assert at_b.messages == [("a", message) for message in sent]
    assert at_a.messages == [("b", b"back")]
    assert b.link("a").info == b"about a"
    first = b.link("a").info_at
    await eventually(lambda: b.link("a").info_at > first)
    await b.stop()
    await eventually(lambda: at_a.events[-1] == ("disconnected", "b"))
    assert not a.link("b").connected


async def test_a_peer_is_found_at_an_address_given_later(bench):
    nowhere = {name: free_address() for name in "ab"}
    a, _ = await bench.start("a", peers=nowhere)
    await bench.start("b", peers=nowhere)
    assert f"port {nowhere['b'][1]}" in await eventually(lambda: a.link("b").problem)
    a.set_address("b", bench.addresses["b"])
    await eventually(lambda: a.link("b").connected)


async def test_a_host_name_is_looked_up_for_each_dial(bench, monkeypatch):
    loop, lookups = asyncio.get_running_loop(), []

    async def getaddrinfo(host, port, **options):
        lookups.append(host)
        if len(lookups) < 3:
            raise socket.gaierror("not known yet")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))]

    await bench.start("b", peers={"a": free_address()})
    await asyncio.sleep(0)
    real = loop.getaddrinfo
    monkeypatch.setattr(
        loop, "getaddrinfo", lambda host, *a, **k: (getaddrinfo if host == "localhost" else real)(host, *a, **k)
    )
    a, _ = await bench.start("a", peers={"b": ("localhost", bench.addresses["b"][1])})
    await eventually(lambda: a.link("b").connected)
    assert len(lookups) == 3


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [
        ("cluster", "belongs to cluster 'two'"),
        ("name", "certificate is for worker"),
        ("authority", "verify failed"),
        ("members", "lists the members"),
    ],
)
async def test_a_peer_that_is_not_the_member_is_refused_with_a_reason(bench, tmp_path, theirs, reason):
    options = {
        "cluster": {"cluster": "two"},
        "members": {"peers": bench.addresses | {"c": free_address()}},
        "name": {"contexts": bench.authority.contexts("worker")},
        "authority": {"contexts": Authority(tmp_path / "other").contexts("b", trusting=bench.authority)},
    }
    await bench.start("b", **options[theirs])
    a, heard = await bench.start("a")
    await eventually(lambda: reason in (a.link("b").problem or ""))
    assert heard.events == []


@pytest.mark.parametrize("remedy", ["in place", "removed"])
@pytest.mark.parametrize("handshake", [{"cluster": "two"}, {"name": "c"}, {"versions": [2]}], ids=str)
async def test_nothing_is_heard_before_the_caller_is_checked(bench, monkeypatch, handshake, remedy):
    if remedy == "removed":
        monkeypatch.setattr(TlsNetwork, "_refusal", lambda *args: None)
    _, heard = await bench.start("a", peers=bench.addresses | {"c": free_address()})
    reader, writer = await bench.call_a(**handshake)
    writer.write(frame(connection.MESSAGE, b"unchecked"))
    if remedy == "removed":
        await eventually(lambda: heard.messages)
    else:
        await until_closed(reader)
        assert heard.messages == heard.events == []


async def test_a_caller_without_a_certificate_hears_nothing(bench):
    await bench.start("a")
    context = ssl.create_default_context(cadata=bench.authority.pem)
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
    received = b""
    with suppress(ConnectionError, ssl.SSLEOFError):
        reader, writer = await asyncio.open_connection(*bench.addresses["a"], ssl=context)
        bench.writers.append(writer)
        with suppress(ssl.SSLError):
            received = await reader.read(1)
    assert received == b""


async def test_only_the_given_address_is_bound_and_a_busy_one_is_an_error(bench):
    a, _ = await bench.start("a")
    assert [listening.getsockname() for listening in a._server.sockets] == [bench.addresses["a"]]
    with pytest.raises(OSError, match="in use"):
        await bench.start("a")


async def test_contexts_that_ask_for_no_certificate_are_refused(bench):
    server, client = bench.authority.contexts("a")
    server.verify_mode = ssl.CERT_OPTIONAL
    with pytest.raises(ValueError, match="CERT_REQUIRED"):
        await bench.start("a", contexts=(server, client))


@pytest.mark.parametrize(
    ("greet", "data"),
    [
        (False, b"GET / HTTP/1.1\r\n\r\n"),
        (False, frame(connection.MESSAGE, b"early")),
        (False, frame(connection.HELLO, b"{broken")),
        (True, struct.pack("!IB", MAX_MESSAGE_BYTES + 1, connection.MESSAGE)),
    ],
    ids=["another protocol", "no handshake", "a broken handshake", "an oversized frame"],
)
async def test_bad_framing_ends_the_connection(bench, monkeypatch, greet, data):
    monkeypatch.setattr(tls, "MAX_SILENT_TICKS", 1000)
    _, heard = await bench.start("a")
    reader, writer = await bench.call_a(greet=greet)
    writer.write(data)
    await until_closed(reader)
    assert heard.messages == []


async def test_a_silent_connection_is_closed(bench, monkeypatch):
    monkeypatch.setattr(tls, "TICK_SECONDS", 0.05)
    _, heard = await bench.start("a")
    reader, _ = await bench.call_a()
    await until_closed(reader)
    await eventually(lambda: heard.events == [("connected", "b"), ("disconnected", "b")])


async def test_a_restarted_peer_replaces_its_half_open_connection_at_once(bench, monkeypatch):
    monkeypatch.setattr(tls, "MAX_SILENT_TICKS", 1000)
    a, heard = await bench.start("a")
    old, _ = await bench.call_a()
    await eventually(lambda: heard.events)
    new, writer = await bench.call_a(session="second")
    writer.write(frame(99, b"from a later release") + frame(connection.MESSAGE, b"hello"))
    await until_closed(old)
    a.send("b", b"for the new one")
    await new.readuntil(b"for the new one")
    await eventually(lambda: heard.messages == [("b", b"hello")])
    assert heard.events == [("connected", "b")] * 2


async def test_what_a_peer_does_not_read_does_not_pile_up(bench, monkeypatch):
    monkeypatch.setattr(connection, "MAX_UNSENT_BYTES", 1 << 20)
    monkeypatch.setattr(tls, "MAX_SILENT_TICKS", 1000)
    a, heard = await bench.start("a")
    await bench.call_a()
    await eventually(lambda: heard.events)
    for _ in range(64):
        a.send("b", bytes(1 << 20))
    await eventually(lambda: heard.events[-1] == ("disconnected", "b"))
