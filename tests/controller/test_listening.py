"""Where a controller listens."""

import socket

import pytest

from hasched.controller.listening import EVERY_INTERFACE, listen_address
from hasched.controller.settings import Addresses, ControllerSettings


@pytest.mark.parametrize(
    ("host", "resolves_to", "given", "expected"),
    [
        ("ctl1", "127.0.1.1", {}, EVERY_INTERFACE),
        ("ctl1", "::1", {}, EVERY_INTERFACE),
        ("ctl1", "192.0.2.7", {}, "ctl1"),
        ("localhost", "127.0.0.1", {}, "localhost"),
        ("c1.localhost", "127.0.0.1", {}, "c1.localhost"),
        ("127.0.1.1", "127.0.1.1", {}, "127.0.1.1"),
        ("[::1]", "::1", {}, "::1"),
        ("ctl1", "127.0.1.1", {"bind": "ctl1"}, "ctl1"),
        ("ctl1", "192.0.2.7", {"bind": "::"}, EVERY_INTERFACE),
    ],
)
def test_a_name_that_is_loopback_only_on_its_own_host_means_every_interface(
    monkeypatch, host, resolves_to, given, expected
):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", (resolves_to, 0))])
    members = {"c1": Addresses(f"https://{host}:1", f"{host}:2", f"{host}:3")}
    settings = ControllerSettings(name="c1", cluster_id="test", members=members, **given)
    found = [listen_address(settings, listener) for listener in ("api", "raft", "link")]
    assert found == [(expected, port) for port in (1, 2, 3)]
