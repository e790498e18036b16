"""HTTP on bare keep-alive sockets. The load generator shares its cores with the cluster, so it must cost little."""

import itertools
import os
import re
import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Self

import msgspec

from hasched.deploy.local import HOST
from hasched_soak.bench.figures import Spoiled

PATIENCE = 120.0
MAX_REPEATS = 60
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_keys = itertools.count()


def request(token: str, method: str, path: str, body: object = None) -> bytes:
    """Each carries a new request key, as those of the real client do, so it may be sent again."""
    data = b"" if body is None else msgspec.json.encode(body)
    return (
        f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {token}\r\n"
        f"Idempotency-Key: auto-{os.getpid():016x}{next(_keys):016x}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    ).encode() + data


class Declined(Spoiled):
    """The answer was not a success."""


class BareConnection:
    def __init__(self, port: int, timeout: float = PATIENCE) -> None:
        self.socket = socket.create_connection((HOST, port), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._asked = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def ask(self, message: bytes) -> Any:
        self.send(message)
        return self.answer()

    def send(self, message: bytes) -> None:
        self._asked = message
        self.socket.sendall(message)

    def answer(self) -> Any:
        """A request that meets an election is sent again. The controller paces that, as it waits before it says 503."""
        status, body = self._read()
        for _ in range(MAX_REPEATS):
            if status != 503:
                break
            self.socket.sendall(self._asked)
            status, body = self._read()
        if status >= 300:
            raise Declined(f"the answer was {status}: {body[:300].decode(errors='replace')}")
        return msgspec.json.decode(body)

    def _read(self) -> tuple[int, bytes]:
        data = self._more()
        while (split := data.find(b"\r\n\r\n")) < 0:
            data += self._more()
        length = _LENGTH.search(data, 0, split)
        while length and len(data) < split + 4 + int(length[1]):
            data += self._more()
        return int(data[9:12]), data[split + 4 :]

    def _more(self) -> bytes:
        if data := self.socket.recv(1 << 16):
            return data
        raise ConnectionError("the controller hung up")


def flood(port: int, messages: Iterable[bytes], clients: int) -> Iterator[Any]:
    """The answers, as they come. Each client has one request in flight, and sends the next when it is answered."""
    unsent = iter(messages)
    with ExitStack() as stack:
        poller = stack.enter_context(select.epoll())
        busy: dict[int, BareConnection] = {}
        for first in itertools.islice(unsent, clients):
            connection = stack.enter_context(BareConnection(port))
            busy[connection.socket.fileno()] = connection
            poller.register(connection.socket, select.EPOLLIN)
            connection.send(first)
        while busy:
            if not (ready := poller.poll(PATIENCE)):
                raise Spoiled(f"no answer came for {PATIENCE:.0f} s")
            for descriptor, _ in ready:
                yield busy[descriptor].answer()
                if message := next(unsent, None):
                    busy[descriptor].send(message)
                else:
                    poller.unregister(descriptor)
                    del busy[descriptor]
