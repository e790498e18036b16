"""docker-compose.yml, really run. No image is pulled: the base is made with debootstrap, and holds the wheels."""

import hashlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from hasched.client.config import load_config
from hasched.client.transport import Transport
from tests.support.cluster import CONTROLLERS, ENDED, Cluster, wait_until

ROOT = Path(__file__).parents[2]
NODES = (*CONTROLLERS, "w1", "w2")
pytestmark = [pytest.mark.compose, pytest.mark.timeout(2400)]


def sh(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, f"{words}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def works(*words):
    return bool(shutil.which(words[0])) and subprocess.run(words, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def base_image(tmp_path_factory):
    if not works("docker", "info"):
        pytest.skip("needs a Docker engine")
    if given := os.environ.get("HASCHED_BASE_IMAGE"):
        return given
    if os.geteuid() or not shutil.which("debootstrap") or sys.version_info[:2] != (3, 11):
        pytest.skip("needs HASCHED_BASE_IMAGE, or root, debootstrap and Python 3.11 to make one")
    needs = (ROOT / "constraints.txt").read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    image = f"hasched-test-base:{hashlib.sha256(needs).hexdigest()[:12]}"
    if not works("docker", "image", "inspect", image):
        tree = tmp_path_factory.mktemp("base")
        sh("debootstrap", "--variant=minbase", "--include=python3,python3-venv", "bookworm", tree)
        sh(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "-q",
            "-w",
            tree / "wheels",
            "-c",
            ROOT / "constraints.txt",
            ROOT,
            "hatchling",
        )
        next((tree / "wheels").glob("hasched-*")).unlink()
        (tree / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
        archive = tmp_path_factory.mktemp("archive") / "base.tar"
        sh("tar", "-C", tree, "--exclude=./var/cache/apt", "--exclude=./usr/share/doc", "-cf", archive, ".")
        sh("docker", "import", "--change", "ENV PATH=/usr/sbin:/usr/bin", archive, image)
        shutil.rmtree(tree)
        archive.unlink()
    return image


@pytest.fixture(scope="module")
def image(base_image):
    """Built once. Compose's own build then finds every layer in the cache."""
    name = f"haschedtest{secrets.token_hex(3)}"
    sh("docker", "build", "--build-arg", f"BASE_IMAGE={base_image}", "--tag", name, ROOT)
    yield name
    sh("docker", "rmi", name)


class Stack:
    def __init__(self, base_image, folder):
        self.project, self.folder = f"haschedtest{secrets.token_hex(3)}", folder
        self.network = f"{self.project}_default"
        self.tool = ["docker", "compose"] if works("docker", "compose", "version") else ["docker-compose"]
        with ExitStack() as probes:
            sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in CONTROLLERS]
            ports = {f"HASCHED_PORT_{n}": str(probe.getsockname()[1]) for n, probe in enumerate(sockets, 1)}
        self.env = os.environ | ports | {"HASCHED_BASE_IMAGE": base_image}

    def compose(self, *words):
        return sh(*self.tool, "-p", self.project, *words, cwd=ROOT, env=self.env)

    def up(self):
        self.compose("up", "-d")
        self.containers = {name: self.compose("ps", "-q", name).strip() for name in NODES}
        wait_until(
            lambda: all(self.inspect(n)["State"]["Health"]["Status"] == "healthy" for n in NODES), "health", 240, 1
        )
        sh("docker", "cp", f"{self.containers['c1']}:/admin/.", self.folder)
        self.api = Transport(load_config(self.folder / "host.toml"), patience=60).json

    def inspect(self, name):
        return json.loads(sh("docker", "inspect", self.containers[name]))[0]

    def address(self, name):
        return self.inspect(name)["NetworkSettings"]["Networks"][self.network]["IPAddress"]

    def status(self):
        return self.api("GET", "/v1/status")

    def run_jobs(self, count):
        job = {"command": ["sh", "-c", 'echo "$HASCHED_JOB_ID" >> /tmp/ledger']}
        ids = self.api("POST", "/v1/jobs", {"jobs": [job] * count})["ids"]
        wait_until(lambda: all(self.api("GET", f"/v1/jobs/{id}")["state"] in ENDED for id in ids), "the jobs", 120, 0.2)
        return ids

    def wait_until_whole(self):
        def whole():
            status = self.status()
            roles = sorted(member["role"] for member in status["controllers"] if member["lag"] == 0)
            return roles == ["follower", "follower", "leader"] and [w["state"] for w in status["workers"]] == ["up"] * 2

        wait_until(whole, "every node to be back", 120, 0.2)


@pytest.fixture
def stack(base_image, image, tmp_path):
    if not works("docker", "compose", "version") and not shutil.which("docker-compose"):
        pytest.skip("needs Docker Compose")
    stack = Stack(base_image, tmp_path)
    try:
        yield stack
    finally:
        print(stack.compose("logs", "--no-color", "--tail", 40))
        stack.compose("down", "--volumes", "--rmi", "local", "--timeout", 5)


def test_the_compose_cluster_survives_kills_cuts_new_addresses_and_restarts(stack):
    stack.up()
    assert stack.compose("exec", "-T", "c1", "id", "-u").strip() != "0"
    assert stack.compose("exec", "-T", "c1", "hasched", "run", "--", "id", "-un") == "hasched\n"
    published = [
        port
        for name in NODES
        for ports in stack.inspect(name)["NetworkSettings"]["Ports"].values()
        for port in ports or ()
    ]
    assert [port["HostIp"] for port in published] == ["127.0.0.1"] * 3
    ids = stack.run_jobs(20)

    killed = stack.status()["leader"]
    addresses = {name: stack.address(name) for name in CONTROLLERS}
    with ExitStack() as squatters:

        def take_the_freed_address():
            image = stack.env["HASCHED_BASE_IMAGE"]
            squatter = sh("docker", "run", "-d", "--network", stack.network, image, "sleep", 600).strip()
            squatters.callback(sh, "docker", "rm", "-f", squatter)

        sh("docker", "kill", stack.containers[killed])
        ids += stack.run_jobs(20)
        take_the_freed_address()
        sh("docker", "start", stack.containers[killed])
        stack.wait_until_whole()
        assert stack.address(killed) != addresses[killed]

        cut = stack.status()["leader"]
        old_address = stack.address(cut)
        sh("docker", "network", "disconnect", stack.network, stack.containers[cut])
        ids += stack.run_jobs(20)
        assert stack.status()["leader"] != cut
        take_the_freed_address()
        sh("docker", "network", "connect", "--alias", cut, stack.network, stack.containers[cut])
        stack.wait_until_whole()
        assert stack.address(cut) != old_address

    ledgers = [stack.compose("exec", "-T", name, "sh", "-c", "cat /tmp/ledger || true") for name in ("w1", "w2")]
    assert sorted(map(int, "".join(ledgers).split())) == ids

    stack.compose("down")
    sh("docker", "volume", "rm", f"{stack.project}_c2")
    stack.up()
    stack.wait_until_whole()
    assert {stack.api("GET", f"/v1/jobs/{id}")["state"] for id in ids} == {"done"}
    assert min(stack.run_jobs(2)) > max(ids)


def test_the_docker_example_of_a_host_pool_grows_and_shrinks(image, tmp_path):
    name, examples = image, ROOT / "examples" / "pools"
    text = (examples / "docker.toml").read_text().replace("/opt/site", str(examples)).replace('"hasched"', f'"{name}"')
    text = text.replace("pools.docker", f"pools.{name}").replace('idle_after = "2m"', "idle_after = 1")

    def containers():
        return sh("docker", "ps", "--all", "--quiet", "--filter", f"name=hasched-{name}").split()

    with ExitStack() as cleanup:
        cleanup.callback(lambda: [sh("docker", "rm", "--force", each) for each in containers()])
        cluster = cleanup.enter_context(Cluster(tmp_path, "--controllers", 1, "--workers", 0))
        cluster.apply_config(text)
        job = {"command": ["test", "-e", "/.dockerenv"], "tasks": 2, "cpus": 2, "launch": "each"}
        (id_,) = cluster.api("POST", "/v1/jobs", {"jobs": [job]})["ids"]
        wait_until(lambda: len(containers()) == 2, "two containers", pause=0.5)
        cluster.wait_for(id_, "done", timeout=120)
        wait_until(lambda: not containers(), "the containers to be removed", pause=0.5)
        assert not cluster.status()["workers"] and not cluster.status()["warnings"]
        sh(examples / "docker-stop", env=os.environ | {"HASCHED_HOST": f"{name}-1"})
