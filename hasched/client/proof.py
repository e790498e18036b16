"""Makes sure of a controller before a token goes to it over plain HTTP. See `hasched.model.proof`.

The proof holds for one connection, and costs one round trip on it. TLS and Unix sockets need none.
"""

import hmac
import json
import os
from contextlib import suppress

from hasched.client.config import ClientConfig
from hasched.client.http import BadAnswer, HttpConnection, Response, quote
from hasched.model import proof
from hasched.model.errors import Invalid
from hasched.model.tomlfile import read_document


def challenge(connection: HttpConnection, config: ClientConfig) -> Response | None:
    """None where the other end has proven itself. Else its answer, of which nothing can be trusted."""
    hashed, nonce, (host, port) = proof.token_hash(config.token), os.urandom(16).hex(), connection.peer()
    query = f"token_id={proof.token_id(hashed)}&nonce={nonce}&host={quote(host)}&port={port}"
    connection.send("GET", f"{proof.PATH}?{query}", {})
    response = connection.head()
    response.body = b"".join(connection.body(response))
    wanted = proof.server_proof(hashed, nonce, host, port)
    if not (_has(response, wanted) or (response.status == 404 and _is_own_process(config.source, port))):
        return response
    if not connection.reusable:
        raise BadAnswer("the connection was closed")
    return None


def _has(response: Response, wanted: str) -> bool:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return hmac.compare_digest(json.loads(response.body)["proof"], wanted)
    return False


def _is_own_process(source: str, port: int) -> bool:
    """A controller of 0.1.0 has no proof to give. But the port is its own while it runs, which its folder tells."""
    from pathlib import Path

    from hasched.node.datadir import running_pid

    folder = Path(source).parent
    with suppress(Invalid, LookupError):
        ports = read_document(folder / "cluster.toml")["ports"] if source else {}
        return any(own[0] == port and running_pid(folder / name) for name, own in ports.items())
    return False
