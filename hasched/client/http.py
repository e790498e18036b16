"""Just enough HTTP/1.1 to talk to a controller.

`http.client` takes longer to import than a whole submission may last, and cannot look around while it waits. Here
every wait is cut into slices, and between them the connection calls its `watch`, which raises to give up. Proxy
variables play no part. Sockets are those of `_socket`: all that `socket` would add is enums, which take a quarter as
long to build as Python takes to start.
"""

from __future__ import annotations

import _socket as socket
import os
from collections.abc import Callable, Iterator

from hasched.client.config import Endpoint
from hasched.client.errors import ConfigError
from hasched.model.hostnames import is_loopback

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from typing import TypeVar

    T = TypeVar("T")

_MAX_HEAD_BYTES = 1 << 16
_PIECE_BYTES = 1 << 18
_UNRESERVED = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~")


class BadAnswer(OSError):
    """What came back is not HTTP, or stops short."""


def quote(text: str) -> str:
    """Text as one segment of a path, or one value of a query."""
    data = text.encode("utf-8", "surrogateescape")
    return "".join(chr(byte) if byte in _UNRESERVED else f"%{byte:02X}" for byte in data)


def tls_context(ca: str) -> ssl.SSLContext:
    import ssl

    try:
        return ssl.create_default_context(cafile=ca or None)
    except OSError as error:
        raise ConfigError(f"cannot use {ca} as the cluster's CA certificate: {error.strerror}") from None


def _give_up() -> float:
    raise TimeoutError("no answer")


class Response:
    """An answer. Header names are in lower case; `body` stays empty where the answer is streamed."""

    def __init__(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.status = status
        self.headers = headers
        self.body = body


class HttpConnection:
    """One socket, for one request at a time. `reusable` says that the last answer was read to its end."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self.reusable = False
        self.proven = endpoint.tls or bool(endpoint.path)
        """Whether a token may go over it."""
        self._watch: Callable[[], float] = _give_up
        self._buffer = bytearray()
        self._socket = _connect(endpoint, timeout)

    def watch(self, first_slice: float, watch: Callable[[], float] | None = None) -> None:
        """After `first_slice` seconds of silence, calls `watch`, which gives the length of the next slice."""
        self._socket.settimeout(first_slice)
        self._watch = watch or _give_up

    def secure(self, context: ssl.SSLContext) -> None:
        import ssl

        secured = context.wrap_socket(
            self._socket,  # type: ignore[arg-type]
            server_hostname=self.endpoint.host,
            do_handshake_on_connect=False,
        )
        self._socket = secured
        try:
            self._patiently(secured.do_handshake)
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(
                f"the certificate of {self.endpoint.url} is not trusted ({error.verify_message}); "
                "set ca in client.toml to the cluster's ca.pem, and use a name that the certificate holds"
            ) from None

    def peer(self) -> tuple[str, int]:
        host, port = self._socket.getpeername()[:2]
        return host, port

    def close(self) -> None:
        self.reusable = False
        self._socket.close()

    def send(self, method: str, target: str, headers: dict[str, str], body: bytes = b"") -> None:
        self.reusable = False
        lines = [f"{method} {target} HTTP/1.1", f"Host: {self.endpoint.authority}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        if body or method != "GET":
            lines.append(f"Content-Length: {len(body)}")
        left = memoryview("\r\n".join([*lines, "", ""]).encode() + body)
        try:
            while left:
                left = left[self._patiently(self._socket.send, left[:_PIECE_BYTES]) :]
        except (BrokenPipeError, ConnectionResetError):
            pass  # A refusal can come before the whole body has gone. Reading finds it, or fails too.

    def head(self) -> Response:
        first, *lines = self._until(b"\r\n\r\n").decode("latin-1").split("\r\n")
        if not (first.startswith("HTTP/1.") and first[9:12].isdecimal()):
            raise BadAnswer("the answer is not HTTP")
        fields = (line.partition(":") for line in lines)
        return Response(int(first[9:12]), {name.lower(): value.strip() for name, _, value in fields})

    def body(self, response: Response) -> Iterator[bytes]:
        """The body, in pieces as they arrive."""
        if response.status in (204, 304):
            pass
        elif "chunked" in response.headers.get("transfer-encoding", "").lower():
            while size := _length(self._until(b"\r\n").partition(b";")[0], 16):
                yield from self._exactly(size)
                self._until(b"\r\n")
            while self._until(b"\r\n"):
                pass
        elif "content-length" in response.headers:
            yield from self._exactly(_length(response.headers["content-length"], 10))
        else:
            yield bytes(self._buffer)
            yield from iter(lambda: self._patiently(self._socket.recv, _PIECE_BYTES), b"")
            return
        self.reusable = not self._buffer and response.headers.get("connection", "").lower() != "close"

    def _until(self, mark: bytes) -> bytes:
        while (end := self._buffer.find(mark)) < 0:
            if len(self._buffer) > _MAX_HEAD_BYTES:
                raise BadAnswer("the answer is not HTTP")
            self._fill()
        found = bytes(self._buffer[:end])
        del self._buffer[: end + len(mark)]
        return found

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size:
            if not self._buffer:
                self._fill()
            piece = bytes(self._buffer[:size])
            del self._buffer[:size]
            size -= len(piece)
            yield piece

    def _fill(self) -> None:
        data = self._patiently(self._socket.recv, _PIECE_BYTES)
        if not data:
            raise BadAnswer("the connection was closed")
        self._buffer += data

    def _patiently(self, operation: Callable[..., T], *arguments: object) -> T:
        while True:
            try:
                return operation(*arguments)
            except TimeoutError as error:
                if error.errno:  # The kernel has given the connection up; a slice that ends has no errno.
                    raise
            self._socket.settimeout(self._watch())


def _length(text: str | bytes, base: int) -> int:
    try:
        return abs(int(text, base))
    except ValueError:
        raise BadAnswer("the answer is not HTTP") from None


def _connect(endpoint: Endpoint, timeout: float) -> socket.socket:
    if endpoint.path:
        return _dial_path(endpoint.path, timeout)
    failure = OSError(f"{endpoint.host} is not a loopback address here")
    # As bytes, the name needs no IDNA codec, which is slow to import.
    for family, _, _, _, address in socket.getaddrinfo(endpoint.host.encode(), endpoint.port, 0, socket.SOCK_STREAM):
        if endpoint.tls or is_loopback(str(address[0])):
            try:
                return _dial(family, address, timeout)
            except OSError as error:
                failure = error
    raise failure


def _dial_path(path: str, timeout: float) -> socket.socket:
    """By way of its folder's descriptor, since a socket's address holds only 107 bytes."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        return _dial(socket.AF_UNIX, f"/proc/self/fd/{folder}/{os.path.basename(path)}", timeout)
    finally:
        os.close(folder)


def _dial(family: int, address: str | tuple[object, ...], timeout: float) -> socket.socket:
    dialled = socket.socket(family, socket.SOCK_STREAM)
    try:
        if family != socket.AF_UNIX:
            dialled.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        dialled.settimeout(timeout)
        dialled.connect(address)
    except BaseException:
        dialled.close()
        raise
    return dialled
