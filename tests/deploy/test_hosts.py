"""A cluster as operators make one on plain hosts: `init`, TLS, join tokens, renewal and replacement."""

import json
import shutil
import signal
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from hasched.cli.deploy import init
from hasched.client.config import load_config
from hasched.client.transport import Transport
from hasched.deploy.bootstrap import write_client_file
from hasched.model.errors import Invalid
from hasched.model.proof import blinded
from hasched.node import pki
from hasched.node.ca import Authority, key_pem
from hasched.node.datadir import running_pid
from tests.support.cluster import HASCHED, Cluster, free_port_run, wait_until


class Hosts(Cluster):
    """Nodes in the foreground, as systemd would run them."""

    def __init__(self, folder):
        super().__init__(folder)
        self.processes = {}

    def init(self, *words):
        self.run("init", "--dir", self.dir, *words)
        self.transport = Transport(load_config(self.config_file), patience=60)

    def start(self, name, *words, env=None):
        with (self.dir / f"{name}.log").open("ab") as log:
            command = [*HASCHED, *map(str, words)]
            self.processes[name] = subprocess.Popen(command, env=self.env | (env or {}), stdout=log, stderr=log)

    def start_controller(self, name, *words, folder=None, env=None):
        self.start(name, "controller", "--dir", folder or self.dir / name, *words, env=env)

    def join(self, name, token, *words):
        url = self.transport.config.endpoints[-1].url
        return self.run("join", url, "--token", token, "--name", name, "--dir", self.dir / name, *words, check=False)

    def start_worker(self, name):
        self.start(name, "worker", "--dir", self.dir / name, "--run-as", "self")
        self.wait_for_worker(name)

    def wait_for_worker(self, name):
        wait_until(lambda: {"name": name, "state": "up"} in self.status()["workers"], f"{name} to be up")

    def join_token(self):
        return self.json("token", "create", "--role", "join")["secret"]

    def stop(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def roles(self):
        return sorted(member["role"] for member in self.status()["controllers"])


@contextmanager
def hosts_in(folder):
    hosts = Hosts(folder)
    try:
        yield hosts
    finally:
        for name in list(hosts.processes):
            hosts.stop(name)
        for lock in folder.glob("*/keeper.pid"):
            if running_pid(lock.parent, lock.name):
                hosts.kill(lock.parent.name, "keeper", signal.SIGTERM)


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    port = free_port_run(9)
    with hosts_in(tmp_path_factory.mktemp("hosts")) as hosts:
        hosts.init(f"c1=localhost:{port}", f"c2=127.0.0.1:{port + 3}", f"c3=127.0.0.3:{port + 6}")
        shutil.copytree(hosts.dir / "c3", hosts.dir / "unused-c3")
        hosts.start_controller("c1", "--bind", "127.0.0.1")
        hosts.start_controller("c2", env={"HASCHED_CONTROLLER_LOG_FORMAT": "json"})
        hosts.start_controller("c3")
        wait_until(lambda: hosts.roles() == ["follower", "follower", "leader"], "every member")
        hosts.token = hosts.join_token()
        url = f"https://127.0.0.3:{port + 6}"
        words = ("join", url, "--name", "node1", "--dir", hosts.dir / "node1", "--run")
        hosts.start("node1", *words, env={"HASCHED_TOKEN": hosts.token, "HASCHED_WORKER_RUN_AS": "self"})
        hosts.wait_for_worker("node1")
        yield hosts


def test_a_worker_that_joined_with_one_command_runs_a_job_over_tls(hosts):
    assert hosts.run("run", "--", "printenv", "HASCHED_HOST").stdout == "node1\n"
    assert all(member["url"].startswith("https://") for member in hosts.status()["controllers"])
    assert not (hosts.dir / "node1" / pki.CA_KEY_FILE).exists()


def test_logs_are_json_on_request_and_hold_no_secret(hosts):
    lines = [json.loads(line) for line in (hosts.dir / "c2.log").read_text().splitlines()]
    assert {line["node"] for line in lines} == {"c2"}
    logs = "".join(path.read_text() for path in hosts.dir.glob("*.log"))
    assert hosts.token not in logs
    assert hosts.transport.config.token not in logs


def test_a_join_needs_a_join_token_and_a_free_name(hosts, tmp_path):
    user_token = hosts.json("token", "create", "--role", "user", "--user", "ada")["secret"]
    for token in ("hs_wrong", user_token):
        refused = hosts.join("node2", token)
        assert refused.returncode != 0
        assert "no join token of this cluster" in refused.stderr
    taken = hosts.join("node1", hosts.token, "--dir", tmp_path)
    assert taken.returncode != 0
    assert "node1" in taken.stderr
    assert not (tmp_path / pki.CERT_FILE).exists()


def days_left(folder):
    return (pki.read_certificate(folder / pki.CERT_FILE)[1] - time.time()) / 86400


@pytest.mark.slow
def test_controllers_workers_and_login_hosts_renew_their_certificates_or_say_why_not(hosts):
    def warned():
        return [each for each in hosts.status()["warnings"] if "certificate" in each]

    def whoami():
        return hosts.run("whoami", env={"HASCHED_CONFIG": "", "HASCHED_SOCKET": str(path)}, check=False, timeout=20)

    authority, login, path = Authority.load(hosts.dir / "c1"), hosts.dir / "login1", hosts.dir / "login1.sock"
    assert hosts.join("login1", hosts.token, "--login-only").returncode == 0
    authority.equip(login, pki.Identity("worker", "login1"), days=200)
    hosts.start("login1", "worker", "--dir", login, "--socket", path)
    authority.equip(hosts.dir / "c3", pki.Identity("controller", "c3"), ["127.0.0.3"], days=3)
    authority.equip(hosts.dir / "node1", pki.Identity("worker", "node1"), days=3)
    wait_until(lambda: all(days_left(hosts.dir / name) > 700 for name in ("c3", "node1", "login1")), "the renewals")
    wait_until(lambda: min(each["cert_expires"] for each in hosts.status()["controllers"]) > time.time() + 6e7)
    assert hosts.transport.ask(hosts.transport.config.endpoints[2]).status == 200

    hosts.run("workers", "revoke", "login1")
    authority.equip(login, pki.Identity("worker", "login1"), days=3)
    wait_until(lambda: any("login1 expires in" in each for each in warned()), "a warning about the login host")
    wait_until(lambda: "cannot renew the certificate" in (hosts.dir / "login1.log").read_text(), "it to say why")
    authority.equip(login, pki.Identity("worker", "login1"), days=-1)
    wait_until(lambda: "certificate expired at" in whoami().stderr, "its users to be told")
    hosts.stop("login1")
    wait_until(lambda: not warned(), "the warnings to go")


def test_a_certificate_is_renewed_on_request_too(hosts):
    for name in ("c3", "node1"):
        before = (hosts.dir / name / pki.CERT_FILE).read_bytes()
        hosts.run("cert", "renew", "--dir", hosts.dir / name)
        assert (hosts.dir / name / pki.CERT_FILE).read_bytes() != before
    hosts.wait_for_worker("node1")


def test_a_revoked_worker_can_neither_renew_nor_work_until_it_joins_again(hosts):
    assert hosts.join("node3", hosts.token).returncode == 0
    hosts.start_worker("node3")
    hosts.run("workers", "revoke", "node3")
    wait_until(lambda: "revoked" in hosts.run("cert", "renew", "--dir", hosts.dir / "node3", check=False).stderr)
    wait_until(lambda: "revoked" in (hosts.dir / "node3.log").read_text(), "the worker to say why")
    hosts.stop("node3")
    assert hosts.join("node3", hosts.token).returncode == 0
    hosts.start_worker("node3")
    assert hosts.run("run", "--only-hosts", "node3", "--", "printenv", "HASCHED_HOST").stdout == "node3\n"


def test_a_dead_controller_is_replaced_at_a_new_address(hosts, tmp_path):
    held = hosts.submit("--hold", "--", "true")
    hosts.stop("c2")
    shutil.rmtree(hosts.dir / "c2")
    place = f"127.0.0.4:{free_port_run(3)}"
    hosts.run("init", "--from", hosts.dir / "c1", "--dir", tmp_path, f"c2={place}")
    assert not (tmp_path / "c2" / "raft.db").exists()

    hosts.start_controller("c2", folder=tmp_path / "c2")

    def replaced():
        member = hosts.status()["controllers"][1]
        return (member["url"], member["role"]) == (f"https://{place}", "follower")

    wait_until(replaced, "c2 to follow from its new address")
    hosts.run("leader", "transfer", "c2")
    wait_until(lambda: hosts.leader() == "c2", "the others to forward to the new address")
    hosts.run("release", held)
    assert hosts.wait_for(held)["state"] == "done"

    wait_until((hosts.dir / "c1" / "moved.json").exists, "c1 to note the move")
    hosts.run("init", "--from", hosts.dir / "c1", "--dir", tmp_path, "c3=127.0.0.5")
    assert f"https://{place}" in (tmp_path / "c3" / "controller.toml").read_text()


def test_a_kept_copy_of_a_bootstrap_folder_rejoins_before_it_votes(hosts):
    hosts.stop("c3")
    hosts.start_controller("c3", folder=hosts.dir / "unused-c3")
    wait_until(lambda: "an unused copy" in (hosts.dir / "c3.log").read_text(), "c3 to be found out", timeout=40)
    wait_until(lambda: "c3 is rejoining" in (hosts.dir / "c3.log").read_text(), "c3 to start empty")
    wait_until(lambda: hosts.roles() == ["follower", "follower", "leader"], "c3 to catch up")


def test_a_renewal_by_another_user_leaves_the_controller_its_keys(tmp_path):
    init(["--dir", str(tmp_path), "c1=localhost"])
    files = sorted((tmp_path / "c1").glob("*.pem"))
    before = [file.stat().st_ino for file in files]
    subprocess.run([*HASCHED, "cert", "renew", "--dir", tmp_path / "c1"], umask=0o077, check=True)
    assert [file.name for file, inode in zip(files, before, strict=True) if file.stat().st_ino != inode] == ["cert.pem"]
    assert (tmp_path / "c1" / "cert.pem").stat().st_mode & 0o444 == 0o444


@pytest.mark.slow
def test_a_new_api_certificate_is_taken_up_only_with_its_key(tmp_path):
    port, folder = free_port_run(3), tmp_path / "c1"
    with hosts_in(tmp_path) as hosts:
        hosts.init(f"c1=127.0.0.1:{port}")
        for age in ("old", "new"):
            # Unlike the node's own key, as most that are bought: a server can hold one certificate of each kind.
            key = rsa.generate_private_key(65537, 2048)
            certificate = Authority.load(folder).sign(pki.Identity("controller", age), key.public_key())
            (tmp_path / age).mkdir()
            (tmp_path / age / "key.pem").write_bytes(key_pem(key))
            (tmp_path / age / "cert.pem").write_bytes(certificate)
        shutil.copytree(tmp_path / "old", folder / "api")
        hosts.start_controller("c1", "--api-cert", "api/cert.pem", "--api-key", "api/key.pem")
        hosts.status()

        def serves(age):
            return ssl.get_server_certificate(("127.0.0.1", port)) == (tmp_path / age / "cert.pem").read_text()

        assert serves("old")
        shutil.copy(tmp_path / "new" / "cert.pem", folder / "api")
        wait_until(lambda: "cannot load api_cert" in (tmp_path / "c1.log").read_text(), "the complaint")
        assert serves("old")
        shutil.copy(tmp_path / "new" / "key.pem", folder / "api")
        wait_until(lambda: serves("new"), "the new certificate")


@pytest.mark.slow
def test_binding_every_ipv6_address_leaves_no_port_closed_to_ipv4(tmp_path):
    if not has_ipv6():
        pytest.skip("needs IPv6 on loopback")
    port = free_port_run(3)
    with hosts_in(tmp_path) as hosts:
        hosts.init(f"c1=127.0.0.1:{port}")
        hosts.start_controller("c1", "--bind", "::")
        hosts.status()
        for host in ("127.0.0.1", "::1"):
            for offset in range(3):
                socket.create_connection((host, port + offset)).close()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "host"), [(1, "127.0.0.1"), (5, "127.0.0.1"), (3, "[::1]")])
def test_other_sizes_and_ipv6_outlive_a_minority(tmp_path, size, host):
    if ":" in host and not has_ipv6():
        pytest.skip("needs IPv6 on loopback")
    port = free_port_run(3 * size)
    with hosts_in(tmp_path) as hosts:
        hosts.init(*(f"c{n + 1}={host}:{port + 3 * n}" for n in range(size)), "--worker", "w1")
        for n in range(size):
            hosts.start_controller(f"c{n + 1}")
        hosts.start_worker("w1")
        wait_until(lambda: hosts.roles() == ["follower"] * (size - 1) + ["leader"], "every member")
        for _ in range(size // 2):
            hosts.stop(hosts.leader())
        assert hosts.run("run", "--", "echo", "alive").stdout == "alive\n"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ((), "name the controllers"),
        (("a=h", "a=g"), "two controllers are named a"),
        (("a=h:7700", "b=h:7701"), "at least 3 apart"),
        (("../a=h",), "cannot name a node"),
        (("a=h:port",), "not an address"),
    ],
)
def test_a_bad_init_names_the_cause_and_writes_nothing(tmp_path, words, complaint):
    with pytest.raises(Invalid, match=complaint):
        init(["--dir", str(tmp_path / "new"), *words])
    assert not list(tmp_path.glob("new/*"))


def test_a_cluster_is_bootstrapped_once(tmp_path):
    init(["--dir", str(tmp_path), "c1=localhost"])
    before = (tmp_path / "c1" / "raft.db").read_bytes(), (tmp_path / "client.toml").read_text()
    with pytest.raises(Invalid, match="bootstrapped once"):
        init(["--dir", str(tmp_path), "c1=localhost"])
    assert ((tmp_path / "c1" / "raft.db").read_bytes(), (tmp_path / "client.toml").read_text()) == before


@pytest.mark.slow
def test_after_a_restore_under_a_new_authority_a_worker_joins_again_from_its_folder_with_no_revoke(tmp_path):
    place = f"c1=127.0.0.1:{free_port_run(3)}"
    with hosts_in(tmp_path / "old") as old, hosts_in(tmp_path / "new") as new:
        old.init(place)
        old.start_controller("c1")
        old.status()
        token = old.join_token()
        assert old.join("node1", token).returncode == 0
        old.start_worker("node1")
        (tmp_path / "backup.db").write_bytes(old.run("backup", "-", text=False).stdout)
        old.stop("c1")
        old.run("restore", tmp_path / "backup.db", "--dir", new.dir, place)
        new.transport = Transport(load_config(new.config_file), patience=60)
        new.start_controller("c1")
        new.status()
        assert new.join("node1", new.join_token(), "--dir", old.dir / "node1").returncode == 0
        assert new.run("run", "--", "printenv", "HASCHED_HOST").stdout == "node1\n"


@pytest.mark.slow
def test_a_controller_and_a_worker_join_where_the_api_has_a_certificate_of_another_authority(tmp_path):
    port, bought = free_port_run(9), tmp_path / "bought"
    with hosts_in(tmp_path) as hosts:
        hosts.init(f"c1=127.0.0.1:{port}")
        bought.mkdir()
        Authority.create().equip(bought, pki.Identity("controller", "shop"))
        shutil.copy(bought / pki.CA_FILE, tmp_path / pki.CA_FILE)
        own = ("--api-cert", bought / pki.CERT_FILE, "--api-key", bought / pki.KEY_FILE)
        hosts.start_controller("c1", *own)
        hosts.status()
        for number in (2, 3):
            added = hosts.json("controllers", "add", f"c{number}=127.0.0.1:{port + 3 * (number - 1)}")
            hosts.run(*added["command"].split()[1:], "--dir", tmp_path / f"c{number}")
            hosts.start_controller(f"c{number}", *own * (number == 2))
            wait_until(lambda: "joining" not in hosts.roles(), "it to vote")
        assert hosts.join("node1", hosts.join_token()).returncode == 0
        hosts.start_worker("node1")
        assert hosts.run("run", "--", "printenv", "HASCHED_HOST").stdout == "node1\n"


@pytest.mark.slow
def test_a_client_and_a_worker_that_list_one_controller_outlast_its_removal(tmp_path):
    port = free_port_run(9)
    with hosts_in(tmp_path) as hosts:
        hosts.init(*(f"c{n + 1}=127.0.0.1:{port + 3 * n}" for n in range(3)), "--worker", "w1")
        for name in ("c1", "c2", "c3"):
            hosts.start_controller(name)
        (tmp_path / "w1" / "worker.toml").write_text(f'controllers = ["127.0.0.1:{port + 2}"]')
        write_client_file(tmp_path / "one.toml", [f"https://127.0.0.1:{port}"], hosts.transport.config.token, "ca.pem")
        user = {"HASCHED_CONFIG": str(tmp_path / "one.toml"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        hosts.start_worker("w1")
        hosts.run("jobs", env=user)
        hosts.api("DELETE", "/v1/controllers/c1")
        hosts.processes["c1"].wait(60)
        hosts.stop("w1")
        hosts.start_worker("w1")
        assert hosts.run("run", "--", "printenv", "HASCHED_HOST", env=user).stdout == "w1\n"


@pytest.mark.slow
def test_a_backup_token_gets_no_hash_that_a_proof_is_made_with_and_the_tokens_can_still_be_kept(tmp_path):
    port, file = free_port_run(6), tmp_path / "backup.db"
    with hosts_in(tmp_path) as old, hosts_in(tmp_path / "new") as new:
        old.init(f"c1=127.0.0.1:{port}")
        old.start_controller("c1")
        secrets = [old.api("POST", "/v1/tokens", {"role": role})["secret"] for role in ("backup", "join", "user")]
        old.run("backup", file, env={"HASCHED_TOKEN": secrets[0]})
        hashes = [pki.token_hash(secret) for secret in (*secrets, old.transport.config.token)]
        assert [each for each in hashes if each.encode() in file.read_bytes()] == []
        assert "only over TLS" in old.run("restore", file, "--dir", new.dir, "--keep-tokens", check=False).stderr
        old.run("restore", file, "--dir", new.dir, "--keep-tokens", f"c1=127.0.0.1:{port + 3}")
        new.start_controller("c1")
        new.transport = Transport(load_config(new.config_file), patience=60)
        new.status()
        assert new.json("whoami", env={"HASCHED_TOKEN": secrets[2]})["role"] == "user"
        assert "from before the restore" in new.join("w1", secrets[1]).stderr
        for guess in (hashes[2], blinded(hashes[2])):
            assert new.run("whoami", env={"HASCHED_TOKEN": guess}, check=False).returncode != 0
