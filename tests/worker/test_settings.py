import os
import resource
from pathlib import Path

import pytest

from hasched.model.errors import Invalid
from hasched.node.settings import read_settings
from hasched.worker import monitor
from hasched.worker.dial import ADDRESS_FILE, recall_addresses, remember_addresses
from hasched.worker.facts import host_type
from hasched.worker.settings import WorkerSettings

FULL = """\
controllers = ["ctl1:7702", "[::1]:7702"]
cpus = 8
mem = "2G"
numa = 2
gpus = [{model = "A100", mem_mb = 40960}, {model = "T4"}]
tags = ["fast"]
attributes = {rack = "r1", ssd = true, speed = 3}
resources = {scratch = 500}
prolog = "/opt/my\\\\ prolog --now 'a b'"
epilog = ["/opt/epilog", "$HOME"]
script_timeout = "2m"
"""


def read(folder, text, **overrides):
    (folder / "worker.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_settings(WorkerSettings, folder / "worker.toml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_is_declared_is_offered(tmp_path, encoding):
    settings = read(tmp_path, FULL.replace("\n", "\r\n").encode(encoding))
    offer = settings.offer(gpus := settings.gpu_inventory())
    assert (offer.cpus, offer.mem_mb, offer.numa) == (8, 2048, ((0, 1, 2, 3), (4, 5, 6, 7)))
    assert [(gpu.index, gpu.model, gpu.numa) for gpu in offer.gpus] == [(0, "A100", 0), (1, "T4", 1)]
    assert offer.attributes == {"type": host_type(), "rack": "r1", "ssd": True, "speed": 3}
    assert offer.resources == {"scratch": 500}
    keeper = settings.for_keeper("w1", tmp_path, offer, gpus)
    assert (keeper.prolog, keeper.epilog) == (("/opt/my prolog", "--now", "a b"), ("/opt/epilog", "$HOME"))
    assert keeper.script_timeout == 120


def test_flags_take_the_plain_forms(tmp_path):
    settings = read(tmp_path, FULL, gpus="4", mem="512", prolog="/bin/true -x", health_interval="30s", sensors="a 1,b")
    assert (len((offer := settings.offer(settings.gpu_inventory())).gpus), offer.mem_mb) == (4, 512)
    assert (settings.prolog, settings.seconds("health_interval")) == ("/bin/true -x", 30)
    assert settings.sensors == ("a 1", "b")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cpu = 4", "did you mean 'cpus'"),
        ('mem = "lots"', "mem: 'lots' is not a size"),
        ("gpus = -1", "gpus must be from 0"),
        ("gpus = [{index = 1}, {}]", "same index"),
        ("gpus = [{links = [0]}, {}]", "each of the 2 GPUs"),
        ('gpus = [{files = ["nvidia0"]}]', "files"),
        ('tmp_dir = "tmp"', "tmp_dir must be an absolute path"),
        (f'tmp_dir = "/{"x" * 40}"', "at most 40 bytes"),
        ("health_interval = 0", "health_interval must be above zero"),
        ("resources = {a = nan}", "finite"),
        ("resources = {a = -1}", "negative"),
        ('prolog = "a \'b"', "no closing quotation"),
        ('sensors = [""]', "sensor is empty"),
        ('run_as = "root"', "run_as"),
    ],
)
def test_bad_settings_are_named(tmp_path, line, words):
    with pytest.raises(Invalid, match=words):
        read(tmp_path, f'controllers = ["c:1"]\n{line}\n')


@pytest.mark.parametrize(("text", "words"), [("", "needs the key 'controllers'"), ('controllers = ["c"]', "HOST:PORT")])
def test_controllers_are_required(tmp_path, text, words):
    with pytest.raises(Invalid, match=words):
        read(tmp_path, text)


def test_only_a_hosts_own_worker_takes_the_well_known_socket(tmp_path, monkeypatch):
    def path(uid, **fields):
        monkeypatch.setattr(os, "geteuid", lambda: uid)
        return WorkerSettings(controllers=("c:1",), **fields).socket_path(tmp_path)

    assert path(0) == Path("/run/hasched/socket")
    assert path(0, run_as="self") == path(1000) == tmp_path / "socket"
    assert path(0, socket="off") is None


def test_remembered_addresses_are_only_a_hint(tmp_path):
    remember_addresses(tmp_path, ("a:1", "b:2"))
    assert recall_addresses(tmp_path) == ("a:1", "b:2")
    for damage in (b"", b"\xff\0", b'{"format": 1, "controllers": ["no port"]}'):
        (tmp_path / ADDRESS_FILE).write_bytes(damage)
        assert recall_addresses(tmp_path) == ()


def test_shortages_are_found(tmp_path):
    assert monitor.short_of_disk(tmp_path / "not yet made", 0) == ""
    assert "less than" in monitor.short_of_disk(tmp_path, 2**40)
    assert monitor.short_of_descriptors("agent", os.getpid()) == ""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 5, hard))
    try:
        assert "short of file descriptors" in monitor.short_of_descriptors("agent", os.getpid())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_small_moves_of_a_gauge_are_not_news():
    before = {"mem": 10_000.0, "ut": 0.5}
    assert not monitor.moved(before, {"mem": 10_100.0, "ut": 0.52})
    assert monitor.moved(before, {"mem": 9_000.0, "ut": 0.5})
    assert monitor.moved(before, {"mem": 10_000.0, "ut": 0.6})
