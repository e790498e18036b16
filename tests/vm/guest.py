"""A Debian guest under qemu's software emulation, with a worker in the units that `hasched service install` writes.

Its controller runs outside, at full speed, and so outlives the guest's reboots. The guest has no route but to this
machine's loopback, and its disk is thrown away when it ends. To keep one running between test runs:

    python -m tests.vm.guest up DIR &           # until it is killed
    HASCHED_TEST_VM=DIR python -m pytest -m vm  # pushes the checkout's code first, if that has changed
    python -m tests.vm.guest run DIR 'journalctl -u hasched-worker'
"""

import base64
import compileall
import hashlib
import json
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from py_compile import PycInvalidationMode
from typing import NamedTuple

from hasched.client.config import load_config
from hasched.client.transport import Transport
from tests.support.cluster import HASCHED, Cluster, free_port_run, wait_until
from tests.vm.image import ROOT, SITE_PACKAGES, base_image, sh

CPUS = 2
MEMORY_MB = 2048
PATIENCE = 300.0
"""Seconds for anything. Only a failure waits so long."""
WORKER = "w1"
WORKER_DIR = "/var/lib/hasched/worker"
JOBS_CGROUP = "/sys/fs/cgroup/system.slice/hasched-jobs.service"
OUTSIDE = "10.0.2.2"
"""Where qemu shows this machine's loopback to the guest."""
CONFIG = '[cluster]\nsilent_after = "2m"\nlease = "10m"\nlost_after = "30m"\n'

_BOUND = ("setpriv", "--pdeathsig", "KILL")
"""Before a command that must not outlive the tests."""
_KERNEL_OPTIONS = "root=/dev/nvme0n1 rw console=ttyS0 quiet mitigations=off no_timer_check nosoftlockup net.ifnames=0"
_STOP_WORKER = f"""
if systemctl -q is-enabled hasched-worker; then systemctl stop hasched-worker; fi
if keeper=$(pgrep -F {WORKER_DIR}/keeper.pid -f 'hasched[.]worker[.]keeper /'); then
    kill $keeper
    while test -e /proc/$keeper; do sleep 0.1; done
fi
"""
_INSTALL = f"""
rm -rf {WORKER_DIR} {SITE_PACKAGES}/hasched*
tar -xz -C /
cp {WORKER_DIR}/worker.toml worker.toml.default
echo '#!/opt/hasched/bin/python
import sys
from hasched.cli.main import main
sys.exit(main())' | install /dev/stdin /opt/hasched/bin/hasched
hasched service install worker
systemctl enable --now hasched-worker
"""


class Done(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


class Guest:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.cluster = Cluster(self.folder / "cluster")
        """For commands as the admin, from outside: `guest.cluster.run("workers")`."""
        self._controller = None
        self._socket = socket.socket(socket.AF_UNIX)
        wait_until(lambda: self._socket.connect_ex(str(self.folder / "port")) == 0, "qemu to listen", PATIENCE)
        self._received = b""
        self._boot = None
        self.wait_for_boot()

    def close(self):
        self._socket.close()
        if self._controller:
            self.cluster.transport.close()
            self._controller.terminate()
            self._controller.wait()

    def run(self, script, user="root", *, check=True, input=b"", timeout=PATIENCE):
        """Runs a bash script in the user's home. With `check`, each of its commands must succeed."""
        script = f"set -e\n{script}" if check else script
        done = Done(*self._ask("run", script, user, base64.b64encode(input).decode(), timeout=timeout))
        assert not check or done.returncode == 0, f"{script}\nended with {done}"
        return done

    def out(self, script, user="root"):
        return self.run(script, user).stdout.strip()

    def write(self, path, text, mode="644"):
        self.run(f"install -D -m {mode} /dev/stdin {path}", input=text.encode())

    def wait_until(self, script, user="root"):
        """Until the script succeeds."""
        wait_until(lambda: self.run(script, user, check=False).returncode == 0, script, PATIENCE, 0.5)

    def api(self, method, path, body=None):
        return self.cluster.api(method, path, body)

    def submit(self, script, user="alice", **spec):
        """Submits a bash script with these fields of `POST /v1/jobs`. It runs in the user's home."""
        return self.api("POST", "/v1/jobs", {"jobs": [{"command": ["bash", "-c", script]} | spec], "user": user})[
            "ids"
        ][0]

    def job(self, job_id):
        return self.api("GET", f"/v1/jobs/{job_id}")

    def wait_for(self, job_id, *states):
        """The job, once it is in one of `states`; by default, once it has ended."""
        return self.cluster.wait_for(job_id, *states, timeout=PATIENCE)

    def worker(self):
        return self.api("GET", "/v1/workers")["workers"][0]

    def wait_for_worker(self, state="up"):
        """Until the agent that runs now is in step with the leader."""
        wait_until(lambda: self._ask("ready"), "the agent to be in step", PATIENCE, 0.5)
        wait_until(lambda: self.worker()["state"] == state, f"the worker to be {state}", PATIENCE, 0.5)

    def cancel_all(self):
        self.api("POST", "/v1/jobs/cancel", {"states": ["pending", "held", "running", "suspended"]})
        wait_until(lambda: not self.api("GET", "/v1/jobs?state=active")["jobs"], "every job to end", PATIENCE, 0.5)

    def configure_worker(self, toml=""):
        """Starts a new agent and keeper, with these settings on top of the defaults. Running jobs are lost."""
        script = f"cat worker.toml.default - > {WORKER_DIR}/worker.toml\n{_STOP_WORKER}\nsystemctl start hasched-worker"
        self.run(script, input=toml.encode())
        self.wait_for_worker()

    def reboot(self):
        self.run("systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot")
        self.wait_for_boot()

    def wait_for_boot(self):
        """Until it answers, in another boot than the last."""

        def booted():
            with suppress(TimeoutError):
                return (boot := self._ask("boot_id", timeout=5.0)) != self._boot and boot

        self._boot = wait_until(booted, f"the guest to boot; see {self.folder}/console.log", 2 * PATIENCE, 1.0)

    def deploy(self):
        """Starts the controller. Unless the guest has the checkout's code, it gets that, and joins a new cluster."""
        with tempfile.TemporaryDirectory() as staging:
            digest = _stage_checkout(Path(staging))
            if self.run("cat deployed", check=False).stdout.strip() != digest:
                self._bootstrap(Path(staging + WORKER_DIR))
                archive = subprocess.check_output(["tar", "-cz", "-C", staging, "." + SITE_PACKAGES, "." + WORKER_DIR])
                self.run(f"{_STOP_WORKER}{_INSTALL}echo {digest} > deployed", input=archive)
        with (self.folder / "controller.log").open("ab") as log:
            command = [*_BOUND, *HASCHED, "controller", "--dir", self.cluster.dir / "c1"]
            self._controller = subprocess.Popen(command, env=self.cluster.env, stdout=log, stderr=log)
        self.cluster.transport = Transport(load_config(self.cluster.config_file), patience=PATIENCE)
        self.wait_for_worker()

    def logs(self):
        script = f"journalctl -q -n 60 -u 'hasched-*'; tail -n 30 {WORKER_DIR}/keeper.log; dmesg | tail -n 10"
        return self.run(script, check=False).stdout

    def _bootstrap(self, worker_folder):
        folder, config, port = self.cluster.dir, self.folder / "cluster.toml", free_port_run(3)
        shutil.rmtree(folder, ignore_errors=True)
        config.write_text(CONFIG)
        options = ("--worker", WORKER, "--alias", OUTSIDE, "--config", config, "--admin", "admin")
        self.cluster.run("init", "--dir", folder, f"c1=127.0.0.1:{port}", *options)
        (folder / WORKER / "worker.toml").write_text(f'controllers = ["{OUTSIDE}:{port + 2}"]\npin_addresses = true\n')
        shutil.copytree(folder / WORKER, worker_folder)

    def _ask(self, *question, timeout=PATIENCE):
        """A reboot may cut a line short, and the answer to a question that was given up may come late."""
        number = secrets.token_hex(8)
        self._socket.settimeout(timeout)
        self._socket.sendall(f"\n{json.dumps([number, *question])}\n".encode())
        while True:
            while b"\n" not in self._received:
                more = self._socket.recv(1 << 20)
                assert more, f"qemu has ended; see {self.folder}/console.log"
                self._received += more
            line, self._received = self._received.split(b"\n", 1)
            if line.startswith(f'["{number}"'.encode()):
                _, answer, error = json.loads(line)
                assert not error, error
                return answer


def _stage_checkout(root):
    """Unpacks the checkout's wheel under `root`, with bytecode that the guest need not make. Returns its hash."""
    sh(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root, cwd=ROOT)
    wheel, site = next(root.glob("*.whl")), f"{root}{SITE_PACKAGES}"
    with zipfile.ZipFile(wheel) as files:
        files.extractall(site)
    compileall.compile_dir(site, ddir=SITE_PACKAGES, quiet=1, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
    return hashlib.sha256(wheel.read_bytes()).hexdigest()


@contextmanager
def emulator(folder):
    image = base_image()
    command = [
        *(*_BOUND, "qemu-system-x86_64", "-nodefaults", "-display", "none"),
        *("-accel", "tcg", "-cpu", "Westmere,+rdrand", "-smp", CPUS, "-m", MEMORY_MB),
        *("-kernel", image / "vmlinuz", "-append", _KERNEL_OPTIONS),
        *("-drive", f"file={image}/disk.img,format=raw,if=none,id=disk,snapshot=on,cache=unsafe"),
        *("-device", "nvme,drive=disk,serial=1", "-serial", "file:console.log"),
        *("-netdev", "user,id=net,ipv6=off", "-device", "virtio-net-pci,netdev=net,romfile="),
        *("-chardev", "socket,id=port,path=port,server=on,wait=off"),
        *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=port,name=tests"),
    ]
    with subprocess.Popen(list(map(str, command)), cwd=folder, stdin=subprocess.DEVNULL) as qemu:
        try:
            yield qemu
        finally:
            qemu.kill()


def main(action, folder, script=""):
    if action == "up":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        Path(folder).mkdir(parents=True, exist_ok=True)
        with emulator(folder) as qemu:
            return qemu.wait()
    done = Guest(folder).run(script, check=False)
    print(done.stdout, done.stderr, sep="", end="")
    return done.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
