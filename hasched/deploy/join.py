"""A host's side of joining a cluster and of renewing its certificate. Its private key never leaves it."""

import hmac
import json
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import tomli_w

from hasched.client import routes
from hasched.client.config import ClientConfig, Endpoint
from hasched.client.errors import ConfigError, Unavailable
from hasched.client.http import HttpConnection
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.tomlfile import read_document
from hasched.node import pki
from hasched.node.ca import Authority, key_pem, load_key, new_key, public_pem
from hasched.node.datadir import write_file
from hasched.node.renewal import replace_certificate, sign_own

T = TypeVar("T")

TIMEOUT_SECONDS = 10.0
ELECTION_SECONDS, RETRY_SECONDS = 30.0, 0.5
MAX_ANSWER_BYTES = 2**20
_DRAFT_KEY, _DRAFT_CA = "joining-key.pem", "joining-ca.pem"


class Invitation(NamedTuple):
    """A token, with a cluster that has proven to know it."""

    endpoints: Sequence[str]
    token: str
    ca: str
    controller: str
    """The one that the token is for. Empty where it enrolls workers."""
    host: str = ""
    """The one that the token is for, where a pool has made it."""


def invitation(endpoints: Sequence[str], token: str) -> Invitation:
    config = ClientConfig(endpoints, token)
    secret_hash = pki.token_hash(config.token)
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    trust = _ask_any(
        config.endpoints, unverified, routes.TRUST.method, f"{routes.TRUST.path}?token_id={pki.token_id(secret_hash)}"
    )
    ca = str(trust.get("ca"))
    if not hmac.compare_digest(str(trust.get("proof")).encode(), pki.trust_proof(secret_hash, ca).encode()):
        raise Invalid("what answered does not know this token, so it may not be the cluster; check both")
    return Invitation(endpoints, token, ca, str(trust.get("controller", "")), str(trust.get("host", "")))


class _NodeContext(ssl.SSLContext):
    """Asks for the node's own certificate. Of those from the CA, only a controller's is good for a server."""

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        options["server_hostname"] = pki.OWN_CERTIFICATE
        return super().wrap_socket(*args, **options)


def _call(invited: Invitation, ca: Path, request: Callable[[Transport], T]) -> T:
    """The token goes only to one that has a certificate from the CA, even where the API shows another to clients."""
    config = ClientConfig(invited.endpoints, invited.token, str(ca))
    with suppress(ConfigError), Transport(config) as transport:
        return request(transport)
    tls = _NodeContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.load_verify_locations(ca)
    with Transport(config, tls=tls) as transport:
        return request(transport)


def _prepare(folder: Path, invited: Invitation) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The key of an unfinished join is kept, as the cluster may already have pinned the name to it.
    if not (folder / _DRAFT_KEY).exists():
        write_file(folder / _DRAFT_KEY, key_pem(new_key()))
    write_file(folder / _DRAFT_CA, invited.ca, 0o644)


def join_controller(folder: Path, invited: Invitation, aliases: Sequence[str] = ()) -> None:
    """Leaves `folder` ready for `hasched controller`, which starts empty. It can be repeated after any failure."""
    from hasched.controller.settings import ControllerSettings, url_address
    from hasched.persistence.disk import LOG_FILE, SNAPSHOT_FILE

    if any((folder / name).exists() for name in ("controller.toml", LOG_FILE, SNAPSHOT_FILE)):
        raise Invalid(f"{folder} holds a controller already; if that one was removed, delete the folder first")
    _prepare(folder, invited)
    key_id = pki.public_key_id(load_key(folder / _DRAFT_KEY).public_key())
    answer = _call(invited, folder / _DRAFT_CA, lambda way: routes.JOIN_CONTROLLER.call(way, {"key_id": key_id}))
    settings = msgspec.convert(answer, ControllerSettings)
    write_file(folder / pki.CA_KEY_FILE, answer["ca_key"])
    write_file(folder / pki.CA_FILE, invited.ca, 0o644)
    write_file(folder / pki.KEY_FILE, (folder / _DRAFT_KEY).read_bytes())
    hosts = [url_address(settings.advertised.url)[0], *answer["aliases"], *aliases]
    Authority.load(folder).equip(folder, pki.Identity("controller", settings.name), hosts)
    write_file(folder / "controller.toml", tomli_w.dumps(msgspec.to_builtins(settings)))
    for draft in (_DRAFT_KEY, _DRAFT_CA):
        (folder / draft).unlink()


def join_worker(folder: Path, invited: Invitation, name: str, settings: Mapping[str, object]) -> None:
    """Leaves `folder` ready for `hasched worker`. It can be repeated after any failure."""
    draft_key, draft_ca = folder / _DRAFT_KEY, folder / _DRAFT_CA
    _prepare(folder, invited)
    key = public_pem(draft_key)
    answer = _call(invited, draft_ca, lambda way: routes.JOIN.call(way, {"name": name, "public_key": key}))

    path = folder / "worker.toml"
    kept = read_document(path) if path.exists() else {}
    told = {"name": name, "controllers": answer["controllers"], **answer.get("settings", {})}
    write_file(path, tomli_w.dumps(kept | told | dict(settings)))
    write_file(folder / pki.CERT_FILE, answer["certificate"], 0o644)
    draft_ca.replace(folder / pki.CA_FILE)
    draft_key.replace(folder / pki.KEY_FILE)


def renew(folder: Path, hosts: Sequence[str] = ()) -> None:
    """A controller signs its own, adding `hosts` to its names. A worker asks a controller."""
    who, _ = pki.read_certificate(folder / pki.CERT_FILE)
    if who and who.role == "controller":
        replace_certificate(folder, sign_own(folder, who.name, hosts))
        return
    if hosts:
        raise Invalid("only a controller's certificate holds host names")
    from hasched.worker.dial import recall_addresses

    listed = read_document(folder / "worker.toml").get("controllers", [])
    links = [Endpoint(f"https://{link}") for link in dict.fromkeys((*listed, *recall_addresses(folder)))]
    body = {"public_key": public_pem(folder / pki.KEY_FILE)}
    answer = _ask_any(links, pki.client_context(folder), routes.RENEW.method, routes.RENEW.path, body)
    replace_certificate(folder, answer["certificate"])


def _ask_any(
    endpoints: Sequence[Endpoint], tls: ssl.SSLContext, method: str, target: str, body: object = None
) -> dict[str, Any]:
    """For the two requests that carry no token and are not verified as a client's are."""
    deadline = time.monotonic() + ELECTION_SECONDS
    while True:
        try:
            return _ask_each(endpoints, tls, method, target, body)
        except _NoLeader as error:
            if time.monotonic() > deadline:
                raise Unavailable(str(error)) from None
        time.sleep(RETRY_SECONDS)


class _NoLeader(Exception):
    """A controller has answered, so another try may fare better."""


def _ask_each(
    endpoints: Sequence[Endpoint], tls: ssl.SSLContext, method: str, target: str, body: object
) -> dict[str, Any]:
    problems, answered = [], False
    for endpoint in endpoints:
        try:
            status, answer = ask(endpoint, tls, method, target, b"" if body is None else json.dumps(body).encode())
        except (OSError, ValueError) as error:
            problems.append(f"{endpoint.url}: {error}")
            continue
        if status == 200:
            return answer
        detail = answer.get("error")
        message = str(detail.get("message") if isinstance(detail, dict) else f"status {status}")
        if status < 500:
            raise Invalid(message)
        problems.append(f"{endpoint.url}: {message}")
        answered |= status == 503
    raise (_NoLeader if answered else Unavailable)("no controller could serve the request: " + "; ".join(problems))


def ask(
    endpoint: Endpoint,
    tls: ssl.SSLContext,
    method: str,
    target: str,
    body: bytes = b"",
    timeout: float = TIMEOUT_SECONDS,
) -> tuple[int, dict[str, Any]]:
    """One request with no token, and its status and answer. Raises `OSError` or `ValueError`."""
    with closing(HttpConnection(endpoint, timeout)) as connection:
        connection.watch(timeout)
        if endpoint.tls:
            connection.secure(tls)
        connection.send(method, target, {"Content-Type": "application/json"}, body)
        response, data = connection.head(), b""
        for piece in connection.body(response):
            data += piece
            if len(data) > MAX_ANSWER_BYTES:
                raise ValueError("the answer is too long to be a controller's")
    if not isinstance(answer := json.loads(data), dict):
        raise ValueError("the answer is not a controller's")
    return response.status, answer
