"""How the dashboard sends its token over plain HTTP: encrypted, so that only one controller process can read it.

A browser does not say which connection a request takes, so the port may change hands between a proof and the request
that follows it. The key takes the token's hash and a salt that the process draws at its start and gives with each
proof. So whoever catches a sealed token cannot read it, and no other process, a later one on that port included, takes
it.
"""

import hmac
from collections.abc import Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hasched.model.cluster import Token
from hasched.model.proof import token_hash


def opened(sealed: str, salt: str, tokens: Mapping[str, Token]) -> str:
    """The secret in `ID.NONCE.CIPHERTEXT`, all in hex. Empty unless it was sealed with this salt."""
    try:
        id_, nonce, ciphertext = sealed.split(".")
        hashed = tokens[id_].hash
        key = hmac.digest(hashed.encode(), f"seal\0{salt}".encode(), "sha256")
        secret = AESGCM(key).decrypt(bytes.fromhex(nonce), bytes.fromhex(ciphertext), None).decode()
    except (ValueError, KeyError, InvalidTag):
        return ""
    return secret if token_hash(secret) == hashed else ""
