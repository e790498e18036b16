"""What a client learns of the controllers, and what it refuses to."""

import os

import pytest

from hasched.client.config import ClientConfig
from hasched.client.endpoints import Endpoints
from tests.client.test_transport import connect

A, B, C, PROXY = (f"https://{host}:7700" for host in ("a", "b", "c", "proxy"))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "hasched"


def urls(endpoints):
    return [endpoint.url for endpoint in endpoints]


def told(configured, listed, by=0):
    endpoints = Endpoints(ClientConfig(configured))
    endpoints.learn(" ".join(listed), endpoints.all[by])
    return endpoints


def test_the_next_process_tries_the_present_controllers_first():
    told([A, B], [C, B], by=1)
    assert urls(Endpoints(ClientConfig([A, B])).all) == [B, C, A]
    assert urls(Endpoints(ClientConfig([A])).all) == [A]
    told([A, B], [])
    assert urls(Endpoints(ClientConfig([A, B])).all) == [A, B]


def test_a_learned_address_that_another_cluster_has_taken_is_passed_over(make):
    old, new = make(), make()
    old.reply = lambda request: (200, {}, ("X-Hasched-Controllers", new.url))
    connect(old).json("GET", "/x")
    old.reply = lambda request: (503, {})
    new.reply = lambda request: (200, {"from": "new"}, ("X-Hasched-Controllers", new.url))
    assert connect(old).json("GET", "/x") == {"from": "new"}

    old.leader, old.reply = old.url, lambda request: (200, {"from": "old"})
    new.reply = lambda request: (401, {}, ("X-Hasched-Controllers", f"{new.url} http://127.0.0.1:1"))
    assert connect(old).json("GET", "/x") == {"from": "old"}
    assert (len(new.requests), urls(connect(old).endpoints.all)) == (2, [old.url])


def test_a_list_that_adds_nothing_to_the_config_is_not_kept(cache):
    assert (urls(told([A, B], [B, A]).all), cache.exists()) == ([A, B], False)


def test_behind_a_proxy_they_are_only_a_last_resort():
    endpoints = told([PROXY], [A, B])
    assert (urls(endpoints.preferred), urls(endpoints.all)) == ([PROXY], [PROXY, A, B])


@pytest.mark.parametrize(
    ("configured", "listed"),
    [(A, "http://127.0.0.1:1"), (A, "unix:/tmp/socket"), (A, "nonsense"), ("http://127.0.0.1:1", "http://far:1")],
)
def test_nothing_less_safe_than_the_config_is_learned(configured, listed):
    assert urls(told([configured], [configured, listed]).all) == [configured]


def test_a_cache_that_is_broken_unwritable_or_another_users_is_passed_over(cache, monkeypatch):
    told([A], [A, B])
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert urls(Endpoints(ClientConfig([A])).all) == [A]
    (file,) = cache.iterdir()
    for text in ("[]", "{", '{"config": 1}'):
        file.write_text(text)
        assert urls(Endpoints(ClientConfig([A])).all) == [A]
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert urls(told([A], [A, C]).all) == [A, C]
