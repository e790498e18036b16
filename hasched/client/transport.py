"""Requests that find the leader and ride out a failover.

A request goes to the controller that was last known to lead. If that fails, the others are tried at once, and then
all of them again, with pauses, until the request's patience ends. Every try of a write carries the same request key,
so it takes effect once.

A dead controller refuses the connection, but a frozen one is just silent, like a busy one. So while an answer is
overdue, the transport asks the other controllers who leads, and moves on as soon as they name another.

Over plain HTTP, a token goes only to a controller that has shown on that connection that it knows it.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping

from hasched.client.config import ClientConfig, Endpoint, load_config
from hasched.client.endpoints import Endpoints
from hasched.client.errors import ClientError, ConfigError, NotFound, Refused, Unavailable
from hasched.client.http import HttpConnection, Response, quote, tls_context
from hasched.model.errors import Invalid
from hasched.model.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ssl
    from typing import Any, BinaryIO

Query = Mapping[str, object]

PATIENCE = 8.0
"""Seconds for which a request is retried: several elections, but soon enough to tell a person that quorum is lost."""
LONG_PATIENCE = 3600.0
"""For those who wait for a job or follow its output."""
_WRITE_PATIENCE = 300.0
"""Half the lifetime of a request key that the client made up."""
_TIMEOUT = 60.0
_OVERDUE = 0.2
_LONG_POLL_OVERDUE = 1.0
_PROBE_TIMEOUT = 0.25
_SILENCE = 2.0
_SHUN = 10.0
"""For so long, a leader that could not be reached is spoken to through a follower."""
_MAX_IDLE = 32
HEALTH_PATH = "/healthz"
_SECRET_PREFIX = "hs_"
"""What lacks it is no token of any cluster, and needs no guarding."""
_LEADER_HEADER = "x-hasched-leader"
_CONTROLLERS_HEADER = "x-hasched-controllers"


class _Retry(Exception):
    """A controller cannot serve just now, or a whole round has failed."""


class _Unproven(OSError):
    """What listens at an endpoint has not shown that it knows the token."""

    def __init__(self, response: Response, endpoint: Endpoint) -> None:
        said = _error_in(response, endpoint)["message"] if response.status in (401, 403, 503) else ""
        super().__init__(printable(said[:300]) or "it did not prove to be this cluster, so the token was not sent")
        self.response = response


class _Call:
    """One request, over all its tries."""

    def __init__(self, method: str, target: str, headers: dict[str, str], body: bytes, timeout: float | None) -> None:
        self.method, self.target, self.headers, self.body = method, target, headers, body
        self.timeout = timeout or _TIMEOUT
        self.overdue = _LONG_POLL_OVERDUE if timeout else _OVERDUE
        self.streamed = False
        self.deadline = float("inf")
        self.rounds = 0
        self.maybe_applied = False
        self.verdict = ""
        """What a controller last said about why it cannot serve."""
        self.failures: dict[str, str] = {}

    def allowance(self, least: float) -> float:
        """A short timeout grows with each round, so that a slow network or a busy host gets through in the end."""
        return min(least * (1 + self.rounds), _SILENCE)


class Transport:
    """The way to a cluster's leader. Thread-safe, and safe across a fork. Commands call it through `routes`.

    A request is made of rounds, and a round tries each endpoint once, beginning with the likeliest leader. Every answer
    names the leader, which the next try goes to. A 503, a broken connection or a silence ends a try; any other answer
    ends the request. The request remembers whether any try may have reached a leader, which `Unavailable` then tells.
    Connections are kept for the next request.
    """

    def __init__(
        self, config: ClientConfig | None = None, *, patience: float = PATIENCE, tls: ssl.SSLContext | None = None
    ) -> None:
        self._idle: dict[Endpoint, list[HttpConnection]] = {}
        self.config = config or load_config()
        self.patience = patience
        self.on_outage: Callable[[str], None] | None = None
        """Told once, with the reason, when a request goes on trying beyond the usual patience."""
        self.endpoints = Endpoints(self.config)
        self._first = self.endpoints.all[0]
        self._shunned: dict[Endpoint, float] = {}
        self._pid = os.getpid()
        self._tls = tls

    def __enter__(self) -> Transport:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        idle, self._idle = self._idle, {}
        for connections in list(idle.values()):
            for connection in connections:
                connection.close()

    def json(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        key: str | None = None,
        timeout: float | None = None,
        patience: float | None = None,
    ) -> Any:
        """The decoded answer. Raises `Refused` or `Unavailable`.

        A long poll gives `timeout`, the most that one answer may take. `patience` bounds the retries. Anything but a
        GET gets a request key: `key`, else one made up here; the empty key marks a POST that changes nothing.
        """
        return decode(self.raw(method, path, body, query, key, timeout, patience))

    def raw(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        key: str | None = None,
        timeout: float | None = None,
        patience: float | None = None,
    ) -> Response:
        """Like `json`, with the answer as it came. A `body` of bytes is JSON that is already encoded."""
        connection, response = self._perform(self._request(method, path, body, query, key, timeout), patience)
        self._release(connection)
        return response

    def stream(
        self,
        path: str,
        query: Query | None = None,
        timeout: float | None = None,
        patience: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[Response, Iterator[bytes]]:
        """A GET whose body comes in pieces, `timeout` apart at most. If it breaks off, they end in `Unavailable`."""
        request = self._request("GET", path, None, query, None, timeout or _TIMEOUT)
        request.streamed = True
        request.headers |= {name: _header_value(value, f"the {name}") for name, value in (headers or {}).items()}
        connection, response = self._perform(request, patience)

        def pieces() -> Iterator[bytes]:
            try:
                for piece in connection.body(response):
                    yield piece
                    connection.watch(request.overdue, self._watcher(request, connection.endpoint))
            except OSError as error:
                raise Unavailable(f"the answer of {connection.endpoint.url} broke off: {_cause(error)}") from None
            finally:
                self._release(connection)

        return response, pieces()

    def download(self, path: str, file: BinaryIO, query: Query | None = None, timeout: float = 600.0) -> Response:
        """Writes the answer to a GET into `file`, which must be seekable: one that breaks off is fetched afresh."""
        start, tries_left = file.tell(), 3
        while True:
            response, pieces = self.stream(path, query, timeout)
            try:
                file.writelines(pieces)
                return response
            except Unavailable:
                if not (tries_left := tries_left - 1):
                    raise
                file.seek(start)
                file.truncate()

    def ask(self, endpoint: Endpoint, path: str = HEALTH_PATH, timeout: float = _SILENCE) -> Response:
        """One GET to one controller, with no token and no retry, whatever the status. Raises `Unavailable`."""
        request = _Call("GET", path, {}, b"", None)
        request.overdue = timeout
        try:
            connection, response = self._exchange(request, endpoint, timeout, None)
        except OSError as error:
            raise Unavailable(_cause(error)) from None
        self._release(connection)
        return response

    def _request(
        self, method: str, path: str, body: object, query: Query | None, key: str | None, timeout: float | None
    ) -> _Call:
        headers = {"Authorization": f"Bearer {self.config.token}"} if self.config.token else {}
        if method != "GET" and key != "":
            headers["Idempotency-Key"] = _header_value(key or f"auto-{os.urandom(16).hex()}", "the request key")
        data = b""
        if body is not None:
            headers["Content-Type"] = "application/json"
            data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
        return _Call(method, path + _encode_query(query or {}), headers, data, timeout)

    def _perform(self, request: _Call, patience: float | None) -> tuple[HttpConnection, Response]:
        patience = self.patience if patience is None else patience
        if "Idempotency-Key" in request.headers:
            patience = min(patience, _WRITE_PATIENCE)
        try:
            return self._round(request, patience)
        except _Retry:
            pass
        import tenacity  # Only failures pay for the import.

        told = False

        def pause(state: tenacity.RetryCallState) -> float:
            nonlocal told
            outage = state.seconds_since_start or 0.0
            if outage > PATIENCE and self.on_outage and not told:
                told = True
                self.on_outage(self._reason(request))
            # Brisk for as long as an election may take, then ever slower.
            longest = 0.04 if outage < _SILENCE else min(outage / 8, _SILENCE)
            return min(tenacity.wait_random(longest / 4, longest)(state), max(request.deadline - time.monotonic(), 0))

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Retry),
            wait=pause,
            stop=lambda _: time.monotonic() >= request.deadline,
        )
        try:
            return retrying(self._round, request, patience)
        except tenacity.RetryError:
            raise self._unavailable(request) from None

    def _round(self, request: _Call, patience: float) -> tuple[HttpConnection, Response]:
        """Tries each controller once at most, always the likeliest leader next."""
        untried, unproven = list(self.endpoints.all), dict[Endpoint, _Unproven]()
        while untried and (not request.rounds or time.monotonic() < request.deadline):
            first = self._first
            endpoint = first if first in untried else untried[0]
            untried.remove(endpoint)
            began = time.monotonic()
            try:
                return self._try(request, endpoint)
            except (OSError, _Retry, ConfigError) as error:
                request.failures[endpoint.url] = _cause(error)
                if isinstance(error, _Unproven):
                    unproven[endpoint] = error
                if not isinstance(error, _Retry):
                    self._shunned[endpoint] = time.monotonic() + _SHUN
                # Time spent in a healthy long poll is no part of the outage.
                request.deadline = min(request.deadline, max(began, time.monotonic() - _SILENCE) + patience)
                if isinstance(error, ConfigError) and not untried and not request.verdict and not request.maybe_applied:
                    raise
        self._raise_if_unknown(request, unproven)
        request.rounds += 1
        raise _Retry

    def _raise_if_unknown(self, request: _Call, unproven: dict[Endpoint, _Unproven]) -> None:
        """A follower may lag, so its word that the token is unknown is final only where no other has more to say."""
        in_doubt = request.verdict or any(each.response.status == 503 for each in unproven.values())
        for endpoint, error in unproven.items():
            leads = error.response.headers.get(_LEADER_HEADER, "").lower().rstrip("/") == endpoint.url
            if error.response.status == 401 and self.endpoints.is_configured(endpoint) and (leads or not in_doubt):
                raise Refused(f"{error}{self._config_hint()}", 401, "unauthorized")

    def _config_hint(self) -> str:
        return f" (the client config is {self.config.source})" if self.config.source else ""

    def _try(self, request: _Call, endpoint: Endpoint) -> tuple[HttpConnection, Response]:
        timeout = request.allowance(0.4) if len(self.endpoints.all) > 1 else _SILENCE
        connection, response = self._exchange(request, endpoint, timeout, self._watcher(request, endpoint))
        listed, is_configured = response.headers.get(_CONTROLLERS_HEADER, ""), self.endpoints.is_configured(endpoint)
        if response.status == 401 and self.config.token and not (is_configured or self.endpoints.are_known(listed)):
            self._release(connection)
            raise ConnectionError("it does not know the token, so another cluster may have taken the address over")
        # A list is forgotten only on the word of a configured endpoint, since the client then needs none.
        if listed or (is_configured and response.status < 300 and _leader_url(response) == endpoint.url):
            self.endpoints.learn(listed, endpoint)
        self._first = self._leader_in(response) or endpoint
        if 200 <= response.status < 300:
            return connection, response
        self._release(connection)
        error = _error_in(response, endpoint)
        if response.status in (502, 503, 504) or (response.status == 429 and "retry-after" in response.headers):
            request.verdict = error["message"]
            request.maybe_applied |= response.status in (502, 504) or bool(error.get("maybe_applied"))
            if response.status == 429:
                time.sleep(request.allowance(0.05))
            raise _Retry(request.verdict)
        kind = NotFound if response.status == 404 else Refused
        hint = self._config_hint() if response.status == 401 else ""
        raise kind(error["message"] + hint, response.status, str(error.get("code", "")))

    def _exchange(
        self, request: _Call, endpoint: Endpoint, timeout: float, watch: Callable[[], float] | None
    ) -> tuple[HttpConnection, Response]:
        kept = self._kept(endpoint)
        connection = kept or HttpConnection(endpoint, timeout)
        sent = False
        try:
            connection.watch(request.overdue, watch)
            if endpoint.tls and not kept:
                self._tls = self._tls or tls_context(self.config.ca)
                connection.secure(self._tls)
            if not connection.proven and "Authorization" in request.headers:
                self._prove(connection)
            sent = True
            connection.send(request.method, request.target, request.headers, request.body)
            response = connection.head()
            if not request.streamed or response.status >= 300:
                response.body = b"".join(connection.body(response))
            return connection, response
        except BaseException as error:
            connection.close()
            request.maybe_applied |= sent
            if not kept or not isinstance(error, OSError) or isinstance(error, TimeoutError | _Unproven):
                raise
        # The controller may just have closed connections that were idle.
        while stale := self._kept(endpoint):
            stale.close()
        return self._exchange(request, endpoint, timeout, watch)

    def _prove(self, connection: HttpConnection) -> None:
        if self.config.token.startswith(_SECRET_PREFIX):
            from hasched.client.proof import challenge  # Only a local cluster's clients pay for the import.

            if response := challenge(connection, self.config):
                raise _Unproven(response, connection.endpoint)
        connection.proven = True

    def _watcher(self, request: _Call, endpoint: Endpoint) -> Callable[[], float]:
        """What to do each time that `endpoint` has been silent for a while: wait on, or raise."""
        began = alive = time.monotonic()

        def watch() -> float:
            nonlocal alive
            waited = time.monotonic() - began
            if waited > request.timeout:
                raise TimeoutError(f"no answer in {request.timeout:g} s")
            # During an election the others know best, and a probe of a frozen leader would only lose time.
            urgent = request.overdue == _OVERDUE and waited < _SILENCE
            if endpoint.path or self._worth_waiting_for(request, endpoint, urgent):
                alive = time.monotonic()
            now = time.monotonic()
            if now - alive > (_OVERDUE if now > request.deadline else request.overdue + _SILENCE):
                raise TimeoutError("no answer")
            return _OVERDUE / 4 if urgent else _LONG_POLL_OVERDUE

        return watch

    def _worth_waiting_for(self, request: _Call, endpoint: Endpoint, urgent: bool) -> bool:
        """Whether a silent controller is alive. Raises `TimeoutError` where another is the better bet."""
        if not urgent and self._probe(request, endpoint):
            return True
        for other in self.endpoints.preferred:
            if other is endpoint or not (answer := self._probe(request, other)):
                continue
            leader = self._leader_in(answer)
            if urgent and (leader is endpoint or (not leader and self._probe(request, endpoint))):
                return True
            self._first = leader if leader and leader is not endpoint else other
            raise TimeoutError("no answer")
        return urgent and bool(self._probe(request, endpoint))

    def _probe(self, request: _Call, endpoint: Endpoint) -> Response | None:
        try:
            return self.ask(endpoint, timeout=request.allowance(_PROBE_TIMEOUT))
        except ClientError:
            return None

    def _leader_in(self, response: Response) -> Endpoint | None:
        """Only an endpoint that the client may use anyway is followed."""
        url = _leader_url(response)
        leader = next((endpoint for endpoint in self.endpoints.preferred if endpoint.url == url), None)
        return leader if leader and self._shunned.get(leader, 0.0) <= time.monotonic() else None

    def _kept(self, endpoint: Endpoint) -> HttpConnection | None:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self.close()
        try:
            return self._idle[endpoint].pop()
        except LookupError:
            return None

    def _release(self, connection: HttpConnection) -> None:
        idle = self._idle.setdefault(connection.endpoint, [])
        if connection.reusable and len(idle) < _MAX_IDLE:
            connection.watch(_PROBE_TIMEOUT)  # The old watch would keep its request alive.
            idle.append(connection)
        else:
            connection.close()

    def _reason(self, request: _Call) -> str:
        if request.verdict:
            return request.verdict.rstrip(".")
        return "no controller answers (" + "; ".join(f"{url}: {why}" for url, why in request.failures.items()) + ")"

    def _unavailable(self, request: _Call) -> Unavailable:
        message = self._reason(request)
        if not request.verdict:
            message += ". Start the controllers ('hasched up' for a local cluster)"
            message += f", or check {self.config.source}" if self.config.source else ""
        if "Idempotency-Key" not in request.headers:
            return Unavailable(message)
        if not request.maybe_applied:
            return Unavailable(f"{message}. Nothing was changed.")
        if request.headers["Idempotency-Key"].startswith("auto-"):
            return Unavailable(f"{message}. The request may have taken effect: check before you repeat it.", True)
        return Unavailable(f"{message}. The request may have taken effect; repeating it with its key is safe.", True)


def decode(response: Response) -> Any:
    try:
        return json.loads(response.body) if response.body else None
    except ValueError:
        raise ClientError("the answer is not JSON; check that the endpoints are those of hasched controllers") from None


def _leader_url(response: Response) -> str:
    return response.headers.get(_LEADER_HEADER, "").lower().rstrip("/")


def _error_in(response: Response, endpoint: Endpoint) -> dict[str, Any]:
    try:
        error = dict(json.loads(response.body)["error"])
        return error | {"message": str(error["message"])}
    except (ValueError, LookupError, TypeError):
        return {"message": f"{endpoint.url} answered with HTTP status {response.status}"}


def _header_value(text: str, what: str) -> str:
    if not (text.isascii() and text.isprintable() and text == text.strip()):
        raise Invalid(f"{what} {text!r} must be printable ASCII, with no space at either end")
    return text


def _cause(error: Exception) -> str:
    return (error.strerror.lower() if isinstance(error, OSError) and error.strerror else "") or str(error)


def _encode_query(query: Query) -> str:
    """Leaves out what is None, false or empty. A list is joined with commas, but for names, which may hold some."""
    pairs: list[str] = []
    for name, value in query.items():
        if name == "name" and isinstance(value, list | tuple):
            pairs += (f"name={quote(each)}" for each in value)
            continue
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if value is not None and value is not False and value != "":
            pairs.append(f"{name}={'1' if value is True else quote(str(value))}")
    return "?" + "&".join(pairs) if pairs else ""
