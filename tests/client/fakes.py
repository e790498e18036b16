"""Stand-ins for controllers, on real sockets, that answer as a test tells them to."""

import json
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def answer(self):
        fake = self.server.fake
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = SimpleNamespace(path=self.path, headers=self.headers, body=body, connection=self.connection)
        if self.path != "/healthz":
            fake.requests.append(request)
        fake.thawed.wait()
        reply = (200, fake.health) if self.path == "/healthz" else fake.reply(request)
        if isinstance(reply, bytes):
            self.wfile.write(reply)
            self.close_connection = True
            return
        status, document, *headers = reply
        data = json.dumps(document).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(data)), ("X-Hasched-Leader", fake.leader), *headers]:
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


class FakeController:
    """`reply(request)` gives (status, JSON, headers...), or raw bytes after which the connection closes."""

    def __init__(self, path=None, tls=None):
        kind = socketserver.ThreadingUnixStreamServer if path else socketserver.ThreadingTCPServer
        self.server = kind(str(path) if path else ("127.0.0.1", 0), _Handler)
        self.server.daemon_threads, self.server.fake, self.server.handle_error = True, self, lambda *_: None
        if tls:
            self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        self.url = f"unix:{path}" if path else f"http{'s' * bool(tls)}://127.0.0.1:{self.server.server_address[1]}"
        self.leader = ""
        self.health = {}
        self.requests = []
        self.reply = lambda request: (200, {"from": self.url})
        self.thawed = threading.Event()
        self.thawed.set()
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def freeze(self):
        self.thawed.clear()

    def keys(self):
        return [request.headers["Idempotency-Key"] for request in self.requests]

    def close(self):
        self.thawed.set()
        self.server.shutdown()
        self.server.server_close()


def no_leader(maybe_applied=False):
    return 503, {"error": {"code": "unavailable", "message": "no quorum", "maybe_applied": maybe_applied}}


class DeadEndpoint:
    """A port that is ours, and refuses connections."""

    def __init__(self):
        self.socket = socket.socket()
        self.socket.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.close = self.socket.close
