"""A sealed token serves at the one controller that it was sealed for."""

import hmac
from urllib.parse import urlsplit

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hasched.model import proof
from tests.support.cluster import CONTROLLERS


def seal(cluster, name, token, content=None):
    hashed, port = proof.token_hash(token), urlsplit(cluster.urls[name]).port
    id_, nonce = proof.token_id(hashed), bytes(12)
    path = f"{proof.PATH}?token_id={id_}&nonce=n&host=127.0.0.1&port={port}"
    salt = cluster.http("GET", path, to=name, token="")[1]["salt"]
    key = hmac.digest(hashed.encode(), f"seal\0{salt}".encode(), "sha256")
    return f"{id_}.{nonce.hex()}.{AESGCM(key).encrypt(nonce, content or token.encode(), None).hex()}"


def whoami(cluster, name, sealed):
    status, answer, _ = cluster.http("GET", "/v1/whoami", to=name, headers={"Authorization": f"Sealed {sealed}"})
    return answer["role"] if status == 200 else (status, "not sealed for this" in answer["error"]["message"])


@pytest.mark.parametrize("own", CONTROLLERS)
def test_leader_and_followers_take_only_their_own_seals(cluster, own):
    sealed = seal(cluster, own, cluster.token)
    found = {name: whoami(cluster, name, sealed) for name in CONTROLLERS}
    assert found == dict.fromkeys(CONTROLLERS, (503, True)) | {own: "admin"}


def test_a_seal_that_is_broken_or_lacks_the_token_is_refused(cluster):
    good = seal(cluster, "c1", cluster.token)
    id_, nonce, ciphertext = good.split(".")
    broken = [
        "x",
        "..",
        good[:-2],
        f"{good}.00",
        f"{id_}..{ciphertext}",
        f"{id_}.{nonce}.zz",
        f"0.{nonce}.{ciphertext}",
    ]
    broken += [seal(cluster, "c1", cluster.token, content) for content in (b"hs_other", b"\xff", b"a\r\nb: c")]
    assert [whoami(cluster, "c1", each) for each in broken] == [(503, True)] * len(broken)
