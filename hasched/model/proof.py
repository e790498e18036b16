"""How a controller shows, over plain HTTP, that it knows a token which it has not been sent.

Any local user can listen on the port of a local cluster that is down. So the client names its token by id, and gets
back a keyed hash that takes the token's own hash to make. It covers a nonce, so it cannot be recorded, and the address
that the client dialled, so it cannot be fetched from another controller and passed on.
"""

import hashlib
import hmac

PATH = "/v1/proof"
BLINDED = "blinded:"


def token_hash(secret: str) -> str:
    """A secret holds 256 random bits, so a plain hash is enough."""
    return hashlib.sha256(secret.encode("utf-8", "surrogatepass")).hexdigest()


def blinded(secret_hash: str) -> str:
    """Enough to check a secret, but not to make a proof, with which one could pose as the cluster and be sent it."""
    return secret_hash if secret_hash.startswith(BLINDED) else BLINDED + token_hash(secret_hash)


def token_id(secret_hash: str) -> str:
    return secret_hash[:12]


def server_proof(secret_hash: str, nonce: str, host: str, port: int) -> str:
    return hmac.new(secret_hash.encode(), f"server\0{nonce}\0{host}\0{port}".encode(), "sha256").hexdigest()
