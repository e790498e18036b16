"""The socket for local users: the cluster's HTTP API, with no token.

The kernel says who has connected. Each request goes on to the leader's link port under this host's certificate, with
that user's name in a header that the caller cannot set. The leader decides how far it takes the host's word. Where
every job runs as the worker's own user, the name is that of the owner of the job from which the caller descends.

The agent's loop also starts everybody's jobs, so its time, its memory and its descriptors are shared by uid.
"""

import asyncio
import contextlib
import errno
import os
import pwd
import re
import resource
import socket
import struct
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from urllib.parse import quote

import aiohttp
from aiohttp import web
from yarl import URL

from hasched.model.api import MAX_BODY
from hasched.model.errors import Invalid
from hasched.model.launch import Key
from hasched.model.link import SYSTEM_HEADER, USER_HEADER
from hasched.node.accounts import is_system_account
from hasched.node.sharing import LoopShares, Pool, current_user
from hasched.worker.agent import Agent
from hasched.worker.dial import Dialler, explain
from hasched.worker.finder import Finder
from hasched.worker.keeper.process import procfs
from hasched.worker.logins import OWNERS_PATH

MAX_CONNECTIONS_PER_USER = 4096
MAX_BYTES_PER_USER = 32 * 2**20
"""Of bodies, and as many again of answers that wait to be read."""
_BUFFERED = 384 * 1024
"""For an answer that its client does not read."""
BODY_SECONDS = 30.0
NAME_SECONDS = 60.0
"""For so long a uid's name is not looked up again."""
MAX_ANCESTORS = 200

_REQUEST_HEADERS = ("Accept", "Authorization", "Content-Type", "Idempotency-Key", "Last-Event-ID")
_HOP_HEADERS = frozenset({"connection", "keep-alive", "transfer-encoding", "date", "server"})
_MARKER = re.compile(r"[0-9]+\.([0-9]{1,16})\.([0-9]{1,16})\.")
_STEPS = re.compile(r"/v1/jobs/([0-9]{1,16})/(?:steps/|(?:hosts|attendance)\Z)")


class Relay:
    def __init__(self, name: str, finder: Finder, dialler: Dialler, agent: Agent | None, *, runs_as_self: bool) -> None:
        self._name, self._finder, self._dialler, self._agent = name, finder, dialler, agent
        self._runs_as_self = runs_as_self
        self._names: dict[int, tuple[str, float]] = {}
        self._bodies, self._answers = Pool(MAX_BYTES_PER_USER), Pool(MAX_BYTES_PER_USER)
        self._shares = LoopShares(time.thread_time)

    async def serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        server = web.Server(
            self._admit, access_log=None, handler_cancellation=True, max_headers=64, read_bufsize=32 * 1024
        )
        # A request takes two descriptors, so one user can have a quarter of them.
        most = min(MAX_CONNECTIONS_PER_USER, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        connections: dict[int, list[web.RequestHandler]] = {}
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            _, uid = _peer_of(connection.getsockopt)
            own = connections[uid] = [each for each in connections.get(uid, ()) if each.transport]
            if len(own) >= most:
                connection.close()
                continue
            with contextlib.suppress(OSError):
                own.append((await loop.connect_accepted_socket(server, connection))[1])

    async def _admit(self, request: web.BaseRequest) -> web.StreamResponse:
        pid, uid = _peer_of(request.get_extra_info("socket").getsockopt)
        size = min(request.content_length or MAX_BODY, MAX_BODY) if request.body_exists else 0
        if not self._bodies.take(str(uid), size):
            with contextlib.suppress(TimeoutError, ConnectionError, web.RequestPayloadError):
                async with asyncio.timeout(BODY_SECONDS):
                    await request.release()
            return await self._shares.run((str(uid), "refusal"), self._overloaded())
        try:
            return await self._shares.run((str(uid), request.method), self._handle(request, pid, uid))
        finally:
            self._bodies.give_back(str(uid), size)

    async def _overloaded(self) -> web.Response:
        answer = _error(429, "overloaded", f"{self._name} is passing on too many of your requests; try again shortly")
        answer.headers["Retry-After"] = "1"
        return answer

    async def _pass_on(self, answer: web.StreamResponse, piece: bytes) -> None:
        if not self._answers.take(user := current_user.get(), size := len(piece) + _BUFFERED):
            raise ConnectionError("too many answers wait to be read")
        try:
            await answer.write(piece)
        finally:
            self._answers.give_back(user, size)

    async def _handle(self, request: web.BaseRequest, pid: int, uid: int) -> web.StreamResponse:
        if request.path == OWNERS_PATH and uid in (0, os.geteuid()) and (agent := self._agent):
            return web.json_response({"users": sorted(agent.owners())}) if agent.keeper else self._no_leader()
        if problem := self._dialler.expired():
            # Not 503, on which a client would wait for a cure that cannot come.
            return _error(403, "forbidden", problem)
        if request.path == "/readyz":
            ready = self._agent.in_step if self._agent else self._finder.leader is not None
            return web.json_response({"name": self._name, "ready": True}) if ready else self._no_leader()
        if not request.raw_path.startswith(("/v1/", "/healthz", "/openapi.json")):
            return _error(404, "not_found", "this socket serves only /v1/, /healthz, /readyz and /openapi.json")
        headers = {name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers}
        if "Authorization" not in headers:
            if (owner := await self._owner(pid, uid, request.path)) is None:
                return self._no_leader()
            if (user := owner or await self._user(uid)) is None:
                return _error(403, "forbidden", f"uid {uid} has no user name on {self._name}; use a token")
            headers[USER_HEADER] = quote(user, safe="", errors="replace")
            if is_system_account(user):
                headers[SYSTEM_HEADER] = "1"
        try:
            async with asyncio.timeout(BODY_SECONDS):
                body = await request.clone(client_max_size=MAX_BODY + 1).read()
        except web.HTTPRequestEntityTooLarge:
            return _error(413, "too_large", f"a request's body is at most {MAX_BODY:,} bytes")
        except TimeoutError:
            return _error(408, "timeout", f"the request's body did not arrive in {BODY_SECONDS:g} s")
        return await self._relay(request, headers, body)

    async def _owner(self, pid: int, uid: int, path: str) -> str | None:
        """Whom the worker's own user stands for, where every job runs as that user. None if that is not known yet."""
        if not (self._runs_as_self and uid == os.geteuid() and (agent := self._agent)):
            return ""
        if steps := _STEPS.match(path):
            return agent.owner_of(int(steps[1]))
        if agent.keeper is None:
            return None
        around = await asyncio.to_thread(_attempts_around, pid, agent.keeper.pid)
        return next((agent.owner_of(key[0]) for key in around if agent.is_running(key)), "")

    async def _user(self, uid: int) -> str | None:
        if uid == 0:
            return "root"
        now = asyncio.get_running_loop().time()
        if uid not in self._names or now - self._names[uid][1] > NAME_SECONDS:
            try:
                self._names[uid] = (await asyncio.to_thread(pwd.getpwuid, uid)).pw_name, now
            except KeyError:
                return None
        return self._names[uid][0]

    async def _relay(self, request: web.BaseRequest, headers: dict[str, str], body: bytes) -> web.StreamResponse:
        if (leader := self._finder.leader) is None:
            return self._no_leader()
        url = URL(f"https://{leader}{request.raw_path}", encoded=True)
        answer = web.StreamResponse()
        try:
            async with (
                _until(self._finder.next_change),
                self._dialler.http.request(
                    request.method,
                    url,
                    headers=headers,
                    data=body or None,
                    ssl=self._dialler.tls,
                    allow_redirects=False,
                    skip_auto_headers=("Accept-Encoding", "Content-Type"),
                    trace_request_ctx={"member": leader},
                ) as upstream,
            ):
                answer.set_status(upstream.status)
                answer.headers.extend(item for item in upstream.headers.items() if item[0].lower() not in _HOP_HEADERS)
                await answer.prepare(request)
                async for piece in upstream.content.iter_any():
                    await self._pass_on(answer, piece)
        except aiohttp.ConnectionTimeoutError:
            return await self._overloaded()
        except (aiohttp.ClientError, OSError) as error:
            if not answer.prepared:
                cause = "another leads now" if isinstance(error, TimeoutError) else explain(error)
                return _unavailable(f"{self._name} lost the leader at {leader}: {cause}", request.method != "GET")
            # A broken answer must not look like a whole one.
            if request.transport:
                request.transport.abort()
        return answer

    def _no_leader(self) -> web.Response:
        why = self._finder.why_no_leader() if self._finder.leader is None else "it is getting in step"
        return _unavailable(f"{self._name} has no link to a leader: {why}", False)


@contextlib.asynccontextmanager
async def _until(event: asyncio.Event) -> AsyncIterator[None]:
    """Raises `TimeoutError` in the block once the event is set. A frozen leader would never end it."""
    async with asyncio.timeout(None) as limit:

        async def watch() -> None:
            await event.wait()
            limit.reschedule(0)

        watching = asyncio.create_task(watch())
        try:
            yield
        finally:
            watching.cancel()


def _peer_of(getsockopt: Callable[[int, int, int], bytes]) -> tuple[int, int]:
    """The process id and the uid."""
    layout = "iII"
    pid, uid, _ = struct.unpack(layout, getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize(layout)))
    return pid, uid


def _attempts_around(pid: int, keeper: int) -> list[Key]:
    """Those that a process and its ancestors below the keeper are marked with, the keeper's own child first. Blocks."""
    keys: list[Key] = []
    for _ in range(MAX_ANCESTORS):
        if (process := procfs.stat(pid)) is None:
            break
        if marked := _MARKER.match(procfs.marker(pid)):
            keys.append((int(marked[1]), int(marked[2])))
        if (pid := process.parent) == keeper:
            return keys[::-1]
    return []


def _error(status: int, code: str, message: str) -> web.Response:
    return web.json_response({"error": {"code": code, "message": message}}, status=status)


def _unavailable(message: str, maybe_applied: bool) -> web.Response:
    error = {"code": "unavailable", "message": message, "maybe_applied": maybe_applied}
    return web.json_response({"error": error}, status=503, headers={"Retry-After": "1"})


@contextlib.contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """A socket that every local user may connect to. It stays on disk, so that clients wait out a restart."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if not path.parent.exists():
                path.parent.mkdir(parents=True)
                path.parent.chmod(0o755)
            _bind(listener, path)
            path.chmod(0o666)
        except OSError as error:
            raise Invalid(
                f"cannot listen on {path}: {error.strerror}; set `socket` to another path, or `off`"
            ) from None
        listener.listen(1024)
        listener.setblocking(False)
        yield listener


def _bind(listener: socket.socket, path: Path) -> None:
    # A socket's path holds 107 bytes; one through the folder's descriptor is short wherever the folder is.
    folder = os.open(path.parent, os.O_PATH)
    try:
        short = f"/proc/self/fd/{folder}/{path.name}"
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                if probe.connect_ex(short) != errno.ECONNREFUSED:
                    raise OSError(errno.EADDRINUSE, "another process is listening there")
            path.unlink()
        listener.bind(short)
    finally:
        os.close(folder)
