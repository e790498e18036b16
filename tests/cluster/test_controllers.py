"""Controllers come and go under a running job, by the commands that an operator would use."""

import os
import shlex
import threading
from contextlib import contextmanager

import pytest

from hasched.client.config import ClientConfig
from hasched.client.errors import Refused
from hasched.client.transport import Transport
from hasched.node import pki
from hasched.node.ca import certificate_hosts
from tests.deploy.test_hosts import hosts_in
from tests.support.cluster import Cluster, free_port_run, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@contextmanager
def undisturbed(cluster, folder):
    """A job runs throughout, and a client with the usual patience submits all the while."""
    flag, ids, errors, stop = folder / "flag", [], [], threading.Event()
    job = cluster.submit("--", "sh", "-c", f"until [ -e {flag} ]; do sleep 0.2; done; exit 7")
    cluster.wait_for(job, "running")

    def keep_submitting():
        with Transport(cluster.transport.config) as transport:
            while not stop.wait(0.1):
                try:
                    ids.extend(
                        transport.json("POST", "/v1/jobs", {"jobs": [{"command": ["true"], "hold": True}]})["ids"]
                    )
                except Exception as error:
                    errors.append(error)

    client = threading.Thread(target=keep_submitting)
    client.start()
    try:
        yield
    finally:
        stop.set()
        client.join()
        flag.touch()
    assert errors == []
    ended = cluster.wait_for(job)
    assert (ended["exit_code"], ended["attempt"]) == (7, 1)
    assert cluster.status()["jobs"]["held"] == len(set(ids)) == len(ids) > 0


def roles(cluster):
    return {member["name"]: member["role"] for member in cluster.api("GET", "/v1/controllers")["controllers"]}


def test_a_local_cluster_grows_and_shrinks(tmp_path):
    with Cluster(tmp_path / "local", "--controllers", 1) as cluster, undisturbed(cluster, tmp_path):
        cluster.up("--controllers", 3)
        assert roles(cluster) == {"c1": "leader", "c2": "follower", "c3": "follower"}
        cluster.run("controllers", "remove", "c1")
        wait_until(lambda: cluster.pid("c1") is None, "c1 to stop")
        cluster.up()
        assert (cluster.pid("c1"), len(cluster.endpoints)) == (None, 2)
        cluster.up("--controllers", 1)
        assert roles(cluster) == {"c2": "leader"}
        assert not (cluster.dir / "c3").exists()
        refused = cluster.run("controllers", "remove", "c2", check=False)
        assert refused.returncode and "last voter" in refused.stderr


def test_every_controller_of_a_cluster_on_hosts_is_replaced(tmp_path):
    port = free_port_run(9)
    with hosts_in(tmp_path / "hosts") as hosts:

        def add(name, first_port, folder):
            words = shlex.split(hosts.run("controllers", "add", f"{name}=127.0.0.1:{first_port}").stdout)[1:]
            assert roles(hosts)[name] == "joining"
            hosts.run(*words, "--dir", hosts.dir / folder)
            return words

        hosts.init(f"c1=127.0.0.1:{port}", "--worker", "w1", "--alias", "all.example.org")
        hosts.start_controller("c1")
        hosts.start_worker("w1")
        with undisturbed(hosts, tmp_path):
            join = add("c2", port + 3, "c2")
            assert "all.example.org" in certificate_hosts(hosts.dir / "c2" / pki.CERT_FILE)
            twin = hosts.run(*join, "--dir", tmp_path / "twin", check=False)
            assert "another host has joined as c2" in twin.stderr
            assert not (tmp_path / "twin" / pki.CA_KEY_FILE).exists()
            hosts.start_controller("c2")
            wait_until(lambda: roles(hosts)["c2"] == "follower", "c2 to vote")
            assert [token["role"] for token in hosts.api("GET", "/v1/tokens")["tokens"]] == ["admin"]

            hosts.run("controllers", "remove", "c1")
            assert hosts.processes["c1"].wait(60) == os.EX_CONFIG
            add("c1", port + 6, "new-c1")
            hosts.start_controller("new-c1")
            wait_until(lambda: roles(hosts) == {"c1": "follower", "c2": "leader"}, "the new c1 to vote")

            (hosts.dir / "c1" / "removed").unlink()
            assert hosts.run("controller", "--dir", hosts.dir / "c1", check=False).returncode == os.EX_CONFIG
            assert hosts.run("leader", "transfer", "c1").stdout == "c1\n"

        # Both were given only the address of the first c1.
        hosts.stop("w1")
        hosts.start_worker("w1")
        assert hosts.run("run", "--", "echo", "found").stdout == "found\n"

        plain = ClientConfig([f"https://127.0.0.1:{port + 3}"], hosts.join_token(), hosts.transport.config.ca)
        with Transport(plain) as transport, pytest.raises(Refused, match="joins only with the token"):
            transport.json("POST", "/v1/join/controller", {"key_id": "0" * 64})


@pytest.mark.parametrize(("listener", "offset"), [("api", 0), ("link", 2)])
def test_a_leader_that_listens_where_nobody_dials_hands_over(tmp_path, listener, offset):
    port = free_port_run(9)
    with hosts_in(tmp_path) as hosts:
        hosts.init(*(f"c{n + 1}=127.0.0.1:{port + 3 * n}" for n in range(3)), "--alias", "127.0.0.2")
        hosts.start_controller("c1", f"--bind-{listener}", f"127.0.0.2:{port + offset}")
        hosts.start_controller("c2")
        hosts.start_controller("c3")
        wait_until(lambda: any("cannot reach c1" in each for each in hosts.status()["warnings"]), "a warning")
        hosts.api("POST", "/v1/leader/transfer", {"to": "c1"})
        wait_until(lambda: "It hands over" in (hosts.dir / "c1.log").read_text(), "c1 to hand over")
        wait_until(lambda: hosts.leader() != "c1", "another leader")
        config = hosts.transport.config
        with Transport(ClientConfig([f"https://127.0.0.{2 - offset // 2}:{port}"], ca=config.ca)) as direct:
            answer = direct.ask(direct.endpoints.all[0], "/readyz", 30)
        assert answer.status == 503
        assert f"127.0.0.1:{port + offset}; check its firewall" in answer.body.decode()
