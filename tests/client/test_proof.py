"""Over plain HTTP, a token goes only to what has proven to be the cluster."""

import json
import urllib.error
import urllib.request
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from hasched.client.config import ClientConfig
from hasched.client.errors import ClientError, Refused, Unavailable
from hasched.client.transport import Transport
from hasched.model import proof


def connect(token, *urls, source=""):
    return Transport(ClientConfig(urls, token, source=source), patience=0 if len(urls) == 1 else 30)


def saw_no_token(fake):
    return bool(fake.requests) and not any("Authorization" in request.headers for request in fake.requests)


@pytest.mark.parametrize("reply", [(200, {}), (200, {"proof": "0" * 64}), (200, {"proof": 7}), (404, {}), (401, {})])
def test_another_listener_gets_neither_the_token_nor_the_request(make, reply):
    other = make()
    other.reply = lambda request: reply
    transport = connect("hs_secret", other.url)
    transport.ask(transport.config.endpoints[0])
    with pytest.raises(ClientError) as caught:
        transport.json("POST", "/x", {})
    assert saw_no_token(other) and all(request.path.startswith(proof.PATH) for request in other.requests)
    assert not getattr(caught.value, "maybe_applied", False)


def test_a_proof_is_good_once_and_for_one_connection(make):
    controller, proofs = make(), []

    def reply(request):
        if not (asked := dict(parse_qsl(urlsplit(request.path).query))):
            return 200, request.headers["Authorization"]
        proofs.append(proof.server_proof(proof.token_hash("hs_a"), asked["nonce"], asked["host"], int(asked["port"])))
        return 200, {"proof": proofs[0]}

    controller.reply = reply
    transport = connect("hs_a", controller.url)
    assert ([transport.json("GET", "/x") for _ in range(2)], len(proofs)) == (["Bearer hs_a"] * 2, 1)
    transport.close()
    with pytest.raises(Unavailable, match="the token was not sent"):
        transport.json("GET", "/x")


def test_the_real_controllers_are_found_behind_another_listener(make, cluster):
    other = make()
    other.reply = lambda request: (401, {})
    assert connect(cluster.token, other.url, *cluster.endpoints).json("GET", "/v1/whoami")["role"] == "admin"
    assert saw_no_token(other)
    with pytest.raises(Refused, match="unknown") as caught:
        connect("hs_unknown", *cluster.endpoints).json("GET", "/v1/whoami")
    assert caught.value.status == 401


def test_a_controller_gives_no_proof_for_anothers_port_but_does_for_a_tunnel(cluster):
    def status(host, port):
        query = {"token_id": proof.token_id(proof.token_hash(cluster.token)), "nonce": "n", "host": host, "port": port}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"{cluster.endpoints[0]}{proof.PATH}?{urlencode(query)}") as answer:
                return len(json.load(answer)["proof"])
        except urllib.error.HTTPError as error:
            error.close()
            return error.code

    own, other = (urlsplit(url).port for url in cluster.endpoints[:2])
    asked = (("127.0.0.1", own), ("127.0.0.1", 1), ("127.0.0.1", other), ("::1", own))
    assert [status(*address) for address in asked] == [64, 64, 403, 403]


@pytest.mark.parametrize("running", [True, False])
def test_a_controller_that_has_no_proof_counts_while_its_folder_is_in_use(make, cluster, tmp_path, running):
    old = make()
    old.reply = lambda request: (404, {}) if request.path.startswith(proof.PATH) else (200, "served")
    (tmp_path / "cluster.toml").write_text(f"ports.c1 = [{urlsplit(old.url).port}, 1, 2]")
    transport = connect("hs_secret", old.url, source=str(tmp_path / "client.toml"))
    if running:
        (tmp_path / "c1").symlink_to(cluster.dir / "c1")
        assert transport.json("GET", "/x") == "served"
    else:
        with pytest.raises(Unavailable):
            transport.json("GET", "/x")
        assert saw_no_token(old)
