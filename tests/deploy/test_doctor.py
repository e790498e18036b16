"""Each check of `hasched doctor`, made to fail."""

import json
import os
import pwd
import shutil
import socket
import threading
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from hasched.cli.deploy import init
from hasched.cli.doctor import main
from hasched.client import config
from hasched.deploy.doctor import cluster as of_cluster
from hasched.deploy.doctor import findings, host, network, nodes, survey
from hasched.node import pki
from hasched.node.ca import Authority
from tests.support.cluster import free_port_run
from tests.worker.nvml import Driver


@pytest.fixture
def doctor(monkeypatch, capsys, tmp_path):
    """What is not ok, a line each."""
    for variable in ("HASCHED_CONFIG", "HASCHED_TOKEN", "HASCHED_SOCKET"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(config, "SITE_FILE", str(tmp_path / "site.toml"))
    monkeypatch.setattr(config, "DEFAULT_SOCKET", str(tmp_path / "socket"))
    monkeypatch.setattr(survey, "STATUS_SECONDS", 0.1)
    monkeypatch.setattr(nodes, "UNITS", tmp_path)

    def run(folder):
        capsys.readouterr()
        code = main(["--dir", str(folder), "--json"])
        found = [each for each in json.loads(capsys.readouterr().out)["findings"] if each["result"] != "ok"]
        assert all(each["fix"] for each in found) and code == any(each["result"] == "failed" for each in found)
        return "".join(f"{each['result']} {each['topic']}: {each['text']}\n" for each in found)

    return run


@pytest.fixture
def controller(tmp_path):
    """One that has not been started, and its API's port."""
    init(["--dir", str(tmp_path / "new"), f"c1=127.0.0.1:{(port := free_port_run(3))}"])
    return tmp_path / "new/c1", port


@pytest.fixture
def worker(cluster, tmp_path):
    """Makes a worker's folder with these settings."""

    def make(*lines, link=None, authority=None):
        (folder := tmp_path / "worker").mkdir(exist_ok=True)
        (authority or Authority.load(cluster.dir / "c1")).equip(folder, pki.Identity("worker", "new"))
        link = link or cluster.status()["controllers"][0]["link"]
        (folder / "worker.toml").write_text("\n".join([f"controllers = ['{link}']", *lines]))
        return folder

    return make


def mount(monkeypatch, *pairs):
    mounts = [SimpleNamespace(mountpoint=str(place), fstype=kind) for place, kind in (("/", "ext4"), *pairs)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)


def resolve(monkeypatch, **names):
    """No name server is asked."""
    real = socket.getaddrinfo

    def look_up(name, *rest, **options):
        return real(names.get(name, name), *rest[:4], **options | {"flags": socket.AI_NUMERICHOST})

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


def test_a_sound_cluster_fails_nothing_until_this_hosts_clock_or_release_differs(cluster, doctor, worker, monkeypatch):
    monkeypatch.setattr(survey, "STATUS_SECONDS", 30)
    assert "failed" not in (said := doctor(cluster.dir)) and "warning gpus: 2 GPUs of this host are made up" in said
    monkeypatch.setattr(network, "time", SimpleNamespace(time=lambda: time.time() + 3630))
    monkeypatch.setattr(network, "__version__", "0.0.1")
    for said in (doctor(cluster.dir), doctor(worker())):
        assert "failed clocks: this host is 1h" in said and "warning versions: this host has 0.0.1, and c1 runs" in said


def test_other_nodes_clocks_releases_cgroups_names_and_drains(cluster, monkeypatch):
    resolve(monkeypatch, w1="127.0.0.1")
    status, (one, two) = cluster.status(), cluster.api("GET", "/v1/workers")["workers"]
    status |= {"controllers": status["controllers"][:2], "warnings": ["the worker w9 is lost"]}
    one |= {"address": "w1", "clock_skew": -90.0, "version": "0.1.0", "unenforced": ["memory is polled"]}
    two |= {"address": "w2", "drain": "the health check failed", "unenforced": []}
    said = {(each.topic, each.text) for each in of_cluster.overview(status, [one, two]) if each.fix}
    assert sorted((topic, text[:17]) for topic, text in said) == [
        ("cgroups", "not enforced on w"),
        ("clocks", "w1 is 1m30s behin"),
        ("cluster", "the worker w9 is "),
        ("cluster", "with 2 controller"),
        ("names", "w2 cannot be reso"),
        ("nodes", "w2 takes no jobs:"),
        ("versions", "0.1.0 on w1; " + two["version"][:4]),
    ]


def test_a_client_with_a_wrong_port_or_token_or_no_queue(cluster, doctor, tmp_path, monkeypatch):
    def said(url, token):
        (tmp_path / "client.toml").write_text(f"endpoints = ['{url}']\ntoken = '{token}'")
        return doctor(tmp_path)

    link = cluster.status()["controllers"][0]["link"]
    assert "does not answer as a controller's API" in said(f"http://{link}", cluster.token)
    assert "failed names: the certificate of" in said(f"https://{link}", cluster.token)
    assert "failed settings:" in said("no url", cluster.token)
    monkeypatch.setattr(survey, "STATUS_SECONDS", 30)
    assert "failed users: the token is unknown" in said(cluster.urls[cluster.leader()], "wrong")
    cluster.apply_config("[queues.normal]\nhosts = ['elsewhere']")
    assert "warning users: a plain job of" in said(cluster.endpoints[0], cluster.token)


def test_a_controller_that_is_down_or_whose_port_is_taken(controller, doctor):
    folder, port = controller
    assert "failed nodes: the controller of" in (said := doctor(folder)) and "ports" not in said
    assert f"failed ports: the API at 127.0.0.1:{port} refuses connections" in doctor(folder.parent)
    with socket.create_server(("127.0.0.1", port + 1)):
        assert f"failed ports: c1's raft port cannot listen on {port + 1}" in doctor(folder)


def test_a_controller_on_the_wrong_host_or_with_an_unknown_name(controller, doctor, monkeypatch):
    settings = controller[0] / "controller.toml"
    settings.write_text(settings.read_text().replace("127.0.0.1", "ctl1"))
    resolve(monkeypatch)
    assert "failed names: the name ctl1 does not resolve" in doctor(controller[0])
    resolve(monkeypatch, ctl1="192.0.2.1")
    assert "is not an address of this host" in doctor(controller[0])


def test_a_port_whose_packets_are_dropped(monkeypatch):
    monkeypatch.setattr(network, "CONNECT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        assert "firewall on the way" in network.reach("it", full.getsockname()).fix


def test_a_worker_with_the_wrong_port_cluster_or_name(cluster, worker, doctor, monkeypatch):
    api = cluster.endpoints[0].removeprefix("http://")
    assert "does not answer this node as a controller's link port" in doctor(worker(link=api))
    assert "failed ports: the certificate at" in doctor(worker(authority=Authority.create()))
    assert "failed settings:" in doctor(worker("cpu = 4"))
    assert "has no socket" in doctor(worker("socket = 'off'"))
    resolve(monkeypatch, debian="127.0.1.1")
    said = doctor(worker("address = 'debian'", link="ctl1:7702"))
    assert "failed names: the name ctl1 does not" in said and "warning names: debian is 127.0.1.1 here" in said
    assert "name node7 does not resolve" in doctor(worker("address = 'node7'", link="ctl1:7702"))


def test_a_running_worker_whose_socket_is_dead(worker, doctor, monkeypatch):
    monkeypatch.setattr(nodes, "running_pid", lambda folder: 1)
    assert "failed nodes: the socket" in doctor(worker("socket = 'gone'"))


def test_an_expired_certificate_and_a_public_key(controller, doctor, monkeypatch):
    folder = controller[0]
    monkeypatch.setattr(nodes, "time", SimpleNamespace(time=lambda: time.time() + 1e9))
    assert "failed clocks: the certificate" in (said := doctor(folder)) and "can read the key" not in said
    (folder / pki.CA_KEY_FILE).chmod(0o644)
    assert "can read the key" not in doctor(folder)
    monkeypatch.setattr(type(folder), "parents", ())
    assert "every user can read the key" in doctor(folder)


@pytest.mark.skipif(os.geteuid() != 0, reason="giving files away needs root")
def test_a_folder_that_its_controller_does_not_own(controller, doctor, tmp_path):
    folder = controller[0]
    for user, words in (("no-such-user", "who has no account"), ("nobody", "who does not own")):
        (tmp_path / "hasched-controller.service").write_text(f"User={user}\nExecStart=hasched --dir {folder}\n")
        assert words in doctor(folder)
    shutil.chown(folder, "nobody")
    assert "does not belong to the folder's owner" in (said := doctor(folder)) and "who does not own" not in said


def test_users_with_no_account_no_home_or_another_uid(cluster, worker, doctor, monkeypatch):
    homes = {"homeless": "/absent", "renumbered": "/home"}
    made = [cluster.api("POST", "/v1/tokens", {"user": user})["id"] for user in ("stranger", *homes)]
    monkeypatch.setattr(survey, "STATUS_SECONDS", 30)
    monkeypatch.setattr(pwd, "getpwnam", lambda user: SimpleNamespace(pw_dir=homes[user], pw_uid=1001))
    monkeypatch.setattr(host, "os", SimpleNamespace(path=os.path, stat=lambda path: SimpleNamespace(st_uid=1002)))
    monkeypatch.setenv("HASCHED_CONFIG", str(cluster.config_file))
    said = doctor(worker())
    for id_ in made:
        cluster.api("DELETE", f"/v1/tokens/{id_}")
    assert "failed users: stranger has no account" in said and "warning users: homeless's home" in said
    assert "failed users: renumbered has the uid 1001 here, and their home belongs to 1002" in said


def test_an_installation_that_users_cannot_read(doctor, tmp_path, monkeypatch):
    (tmp_path / "python").touch(0o755)
    tmp_path.chmod(0o700)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    assert f"failed users: users cannot read {tmp_path}/python" in doctor(tmp_path)


@pytest.mark.parametrize(("kind", "result"), [("nfs4", "failed"), ("fuse.glusterfs", "failed"), ("tmpfs", "warning")])
def test_a_folder_on_the_network_or_in_memory(doctor, tmp_path, monkeypatch, kind, result):
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to("data")
    mount(monkeypatch, (tmp_path / "data", "autofs"), (tmp_path / "data", kind))
    assert f"{result} folders: {tmp_path}/link/new is on {kind}" in doctor(tmp_path / "link/new")
    assert kind not in doctor(tmp_path / "database")
    monkeypatch.setattr(host, "LEAST_FREE_MB", 2**40)
    assert "has only" in doctor(tmp_path)


def test_cgroups(doctor, tmp_path, monkeypatch):
    mount(monkeypatch)
    assert "warning cgroups: this host has no cgroup v2" in doctor(tmp_path)
    mount(monkeypatch, (tmp_path, "cgroup2"))
    (tmp_path / "cgroup.controllers").write_text("cpuset pids\n")
    assert "lacks the controllers memory," in doctor(tmp_path)
    (tmp_path / "cgroup.controllers").write_text("cpuset memory pids\n")
    assert "cgroups:" not in doctor(tmp_path)


def test_a_broken_driver_and_a_gpu_with_no_device(worker, doctor, tmp_path, monkeypatch):
    assert "the device /absent of a GPU" in doctor(worker("gpus = [{model = 'MI250', files = ['/absent']}]"))
    Driver(monkeypatch.setattr).error = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    assert "failed gpus: the GPUs cannot be detected" in doctor(worker())


def test_a_check_that_hangs_or_breaks_fails_alone(monkeypatch):
    monkeypatch.setattr(findings, "PATIENCE", 0.5)
    stuck, fine = threading.Event(), findings.Finding("ok", "a", "fine")
    found = findings.run_checks({"x": lambda: stuck.wait() and (), "y": lambda: [fine], "z": lambda: 1 / 0})
    stuck.set()
    assert [each.text for each in found] == ["checking x took over 0.5 s", "fine", "cannot check z: division by zero"]
