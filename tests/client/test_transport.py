import datetime
import io
import ipaddress
import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from hasched.client.config import ClientConfig
from hasched.client.errors import ClientError, ConfigError, NotFound, Refused, Unavailable
from hasched.client.submission import send
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.node.ca import key_pem, new_key
from tests.client.fakes import no_leader
from tests.support.cluster import wait_until


def connect(*controllers, patience=30, ca=""):
    return Transport(ClientConfig([each.url for each in controllers], "secret", ca), patience=patience)


def in_turn(*replies):
    left = list(replies)
    return lambda request: left.pop(0)


def test_it_goes_to_the_leader_next_and_keeps_the_connection(make):
    follower, leader = make(), make()
    follower.leader = leader.leader = leader.url
    transport = connect(follower, leader)
    assert [transport.json("GET", "/x")["from"] for _ in range(3)] == [follower.url, leader.url, leader.url]
    assert leader.requests[0].connection is leader.requests[1].connection
    assert leader.requests[0].headers["Authorization"] == "Bearer secret"


def test_the_token_goes_only_to_configured_endpoints(make, monkeypatch):
    known, stranger = make(), make()
    for variable in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(variable, stranger.url)
    known.leader = stranger.url
    known.reply = in_turn((200, {}), (307, {}, ("Location", stranger.url)))
    transport = connect(known)
    transport.json("GET", "/x")
    with pytest.raises(Refused, match="307"):
        transport.json("GET", "/x")
    assert not stranger.requests


def test_every_try_of_a_write_has_one_key_and_the_next_write_another(make):
    flaky = make()
    flaky.reply = in_turn(no_leader(), b"", (429, {}, ("Retry-After", 1)), (200, {}), (200, {}))
    transport = connect(make(dead=True), flaky)
    transport.json("POST", "/x", {})
    transport.json("POST", "/x", {})
    *tries, other = flaky.keys()
    assert len(tries) == 4
    assert len(set(tries)) == 1
    assert other != tries[0]
    assert other.startswith("auto-")


@pytest.mark.parametrize("named", [True, False], ids=["the leader is a configured endpoint", "it has another address"])
def test_it_leaves_a_frozen_controller(make, named):
    frozen, other = make(), make()
    frozen.freeze()
    other.leader = other.url if named else "https://elsewhere.invalid:1"
    assert connect(frozen, other).json("POST", "/x", {})["from"] == other.url
    wait_until(frozen.keys)
    assert frozen.keys() == other.keys()


def test_it_stays_with_a_silent_leader_until_the_others_name_a_new_one(make):
    old, new = make(), make()
    old.freeze()
    new.leader = old.url
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(connect(old, new).json, "POST", "/x", {})
        with pytest.raises(TimeoutError):
            answer.result(0.7)
        assert not new.requests
        new.leader = new.url
        assert answer.result(30)["from"] == new.url


def test_a_leader_that_only_we_cannot_reach_is_spoken_to_through_a_follower(make):
    leader, follower = make(), make()
    leader.freeze()
    follower.leader = leader.url
    transport = connect(leader, follower)
    assert [transport.json("GET", "/x")["from"] for _ in range(3)] == [follower.url] * 3
    assert len(leader.requests) == 1


def test_a_long_poll_stays_with_a_live_follower(make):
    follower, leader = make(), make()
    follower.leader = leader.leader = leader.url
    follower.reply = lambda request: time.sleep(1.3) or (200, {"from": follower.url})
    assert connect(follower, leader).json("GET", "/x", timeout=30)["from"] == follower.url


def test_a_slow_answer_from_a_live_controller_is_awaited(make):
    slow = make()
    slow.reply = lambda request: time.sleep(0.8) or (200, {"ok": True})
    assert connect(slow, patience=0.1).json("GET", "/x") == {"ok": True}
    assert len(slow.requests) == 1


@pytest.mark.parametrize(
    ("reply", "maybe", "words"),
    [
        (no_leader(), False, "no quorum. Nothing was changed"),
        (no_leader(maybe_applied=True), True, "no quorum. The request may have taken effect"),
        (b"", True, "the connection was closed.*may have taken effect"),
    ],
)
def test_without_a_leader_it_says_why_and_whether_the_write_may_have_happened(make, reply, maybe, words):
    survivor = make()
    survivor.reply = lambda request: reply
    with pytest.raises(Unavailable, match=words) as caught:
        connect(make(dead=True), survivor, patience=0.2).json("POST", "/x", {})
    assert caught.value.maybe_applied is maybe


def test_it_gives_up_on_controllers_that_are_all_frozen_or_dead(make):
    frozen, dead = make(), make(dead=True)
    frozen.freeze()
    with pytest.raises(Unavailable, match=f"{dead.url}: connection refused; {frozen.url}: no answer"):
        connect(dead, frozen, patience=0.3).json("GET", "/x")


@pytest.mark.parametrize(("status", "kind"), [(400, Refused), (404, NotFound), (429, Refused), (500, Refused)])
def test_a_refusal_is_not_retried(make, status, kind):
    controller = make()
    controller.reply = lambda request: (status, {"error": {"code": "why", "message": "no"}})
    with pytest.raises(kind, match="no") as caught:
        connect(controller).json("POST", "/x", {})
    assert (caught.value.status, caught.value.code, len(controller.requests)) == (status, "why", 1)


def test_a_connection_that_was_closed_while_idle_costs_no_patience(make):
    controller = make()
    controller.reply = lambda request: b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n7"
    transport = connect(controller, patience=0)
    assert [transport.json("GET", "/x") for _ in range(3)] == [7, 7, 7]


@pytest.mark.parametrize(
    "answer",
    [
        b"SSH-2.0-server\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: many\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{}",
        b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>",
        b"x" * 100_000,
    ],
    ids=range(5),
)
def test_something_else_on_the_port_is_a_clear_error(make, answer):
    other = make()
    other.reply = lambda request: answer
    with pytest.raises(ClientError):
        connect(other, patience=0).json("GET", "/x")


def test_a_download_that_breaks_off_starts_afresh(make):
    head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    controller, file = make(), io.BytesIO()
    controller.reply = in_turn(head + b"9\r\nold parts\r\n", head + b"2\r\nab\r\n1;x\r\nc\r\n0\r\n\r\n")
    connect(controller).download("/x", file)
    assert file.getvalue() == b"abc"


def test_users_text_cannot_leave_its_query_value_or_header(make):
    controller = make()
    transport = connect(controller)
    transport.json("GET", "/x", query={"name": "a&b c\r\n", "ids": [1, 2], "on": True, "off": False, "zero": 0})
    assert controller.requests[0].path == "/x?name=a%26b%20c%0D%0A&ids=1%2C2&on=1&zero=0"
    with pytest.raises(Invalid, match="request key"):
        transport.json("POST", "/x", key="a\r\nOther: header")


def test_threads_get_their_own_answers(make):
    controller, gate = make(), threading.Barrier(4)
    controller.reply = lambda request: (gate.wait(30), (200, request.path))[1]
    transport, paths = connect(controller), [f"/{number}" for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda path: transport.json("GET", path), paths)) == paths


def test_a_unix_socket_at_a_path_too_long_for_an_address(make, tmp_path, monkeypatch):
    (tmp_path / ("x" * 120)).mkdir()
    monkeypatch.chdir(tmp_path / ("x" * 120))
    controller = make(path="socket")
    controller.url = f"unix:{tmp_path}/{'x' * 120}/socket"
    assert connect(controller).json("GET", "/x")["from"] == controller.url


def certificate(path, address):
    key, name = new_key(), x509.Name.from_rfc4514_string("CN=test")
    start, end = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end).add_extension(names, False)
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM) + key_pem(key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


def test_tls_needs_the_right_authority_and_the_right_name(make, tmp_path):
    right, wrong = tmp_path / "right.pem", tmp_path / "wrong.pem"
    good, misnamed = make(tls=certificate(right, "127.0.0.1")), make(tls=certificate(wrong, "127.0.0.2"))
    for controller, ca in ((good, wrong), (good, ""), (misnamed, wrong)):
        with pytest.raises(ConfigError, match="is not trusted"):
            connect(controller, ca=str(ca)).json("GET", "/x")
    assert not good.requests + misnamed.requests
    assert connect(misnamed, good, ca=str(right)).json("POST", "/x", "x" * 2**20)["from"] == good.url


def test_many_jobs_go_in_bounded_batches_and_a_failure_names_those_that_went(make):
    controller = make()
    controller.reply = in_turn(
        (200, {"ids": [1], "warnings": []}), (200, {"ids": [2], "warnings": []}), (400, {"error": {"message": "no"}})
    )
    small, large = {"command": ["true"]}, {"command": ["x" * 2**21]}
    with pytest.raises(Refused, match="were submitted") as caught:
        send(connect(controller), [*[small] * 1001, large, large], key="k")
    assert caught.value.submitted == (1, 2)
    assert [len(json.loads(request.body)["jobs"]) for request in controller.requests] == [1000, 2, 1]
    assert controller.keys() == ["k", "k/1", "k/2"]


@pytest.mark.parametrize(("distinct", "sizes"), [(True, [31, 9]), (False, [40])])
def test_a_batch_fits_one_entry_of_the_log_where_equal_scripts_count_once(make, distinct, sizes):
    controller = make()
    controller.reply = lambda *_: (200, {"ids": [1], "warnings": []})
    jobs = [{"command": ["s"], "script": f"{number * distinct:02}" * 65_000} for number in range(40)]
    send(connect(controller), jobs)
    assert [len(json.loads(request.body)["jobs"]) for request in controller.requests] == sizes
