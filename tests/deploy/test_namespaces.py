"""Controllers on hosts of their own, as far as the network and /etc/hosts go, each of which calls itself 127.0.1.1."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.cluster import HASCHED, clean_environment, wait_until

pytestmark = pytest.mark.slow

ADDRESSES = {"ctl1": "10.77.0.1", "ctl2": "10.77.0.2", "ctl3": "10.77.0.3", "desk": "10.77.0.4"}


class Host:
    """A process that holds a network and a mount namespace open. No link leads from it to the real network."""

    def __init__(self, pid):
        self.pid = pid
        self.enter = ["nsenter", "--target", str(pid), "--net", "--mount"]

    def run(self, *words, **options):
        return subprocess.run([*self.enter, *map(str, words)], capture_output=True, text=True, timeout=120, **options)

    def ip(self, line):
        self.run("ip", *line.split(), check=True)


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def new_host(stack):
    command = ["unshare", "--net", "--mount", "sh", "-c", "echo ready; exec cat"]
    holder = stack.enter_context(running(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    if holder.stdout.readline() != b"ready\n":
        pytest.skip("namespaces cannot be made here")
    return Host(holder.pid)


@pytest.fixture
def hosts(tmp_path):
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("needs root, iproute2 and util-linux")
    with ExitStack() as stack:
        switch, hosts = new_host(stack), {name: new_host(stack) for name in ADDRESSES}
        switch.ip("link add name lan up type bridge")
        for name, host in hosts.items():
            switch.ip(f"link add name {name} master lan up type veth peer name eth0 netns {host.pid}")
            for line in (f"address add {ADDRESSES[name]}/24 dev eth0", "link set eth0 up", "link set lo up"):
                host.ip(line)
            known = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}
            (file := tmp_path / f"{name}.hosts").write_text("".join(f"{at} {each}\n" for each, at in known.items()))
            host.run("mount", "--bind", file, "/etc/hosts", check=True)
            assert host.run("getent", "ahostsv4", name).stdout.startswith("127.0.1.1")
        yield hosts


def test_each_is_reached_from_elsewhere_and_one_that_is_bound_to_loopback_hands_over(hosts, tmp_path):
    env = clean_environment(HASCHED_CONFIG=str(tmp_path / "client.toml"))

    def hasched(*words):
        return hosts["desk"].run(*HASCHED, *words, env=env)

    def controller(name, *options):
        command = [*hosts[name].enter, *HASCHED, "controller", "--dir", tmp_path / name, *options]
        return running(command, env=env, stderr=subprocess.DEVNULL)

    def leads(name):
        return f"{name} leader" in " ".join(hasched("controllers").stdout.split())

    assert hasched("init", "--dir", tmp_path, "ctl1", "ctl2", "ctl3").returncode == 0
    with controller("ctl1"), controller("ctl2"):
        with controller("ctl3"):
            for name in ("ctl1", "ctl2", "ctl3"):
                wait_until(lambda name=name: hasched("leader", "transfer", name) and leads(name), f"{name} to lead")
        with controller("ctl3", "--bind", "127.0.1.1"):
            wait_until(lambda: "ctl3" in hasched("leader", "transfer", "ctl3").stdout or leads("ctl3"), pause=1)
            wait_until(lambda: "cannot reach ctl3" in hasched("status").stderr, "it to hand over", 120, pause=1)
            assert not leads("ctl3")
