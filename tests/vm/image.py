"""The guest's disk and kernel: Debian 12 with systemd, two users and hasched's dependencies, but not hasched.

There are two layers in the user's cache folder: the Debian tree, and the disk that is made from it. Each is named by a
hash of what goes into it and appears whole or not at all, so checkouts can share them.
"""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from tests.support.containers import APPTAINER_HOME

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hasched" / "vm"
SERVER = Path(__file__).with_name("server.py")
KEPT_FOR = 7 * 86400
"""Seconds from a layer's last use."""
RELEASE = "bookworm"
PACKAGES = "systemd,systemd-sysv,libpam-systemd,udev,dbus,kmod,python3,iproute2,procps,keyutils"
PACKAGES += ",podman,crun,catatonit,containernetworking-plugins"
KERNEL = "linux-image-cloud-amd64"
"""It has NVMe and ext4 built in, and so boots with no initrd."""
USERS = ("alice", "bob")
SITE_PACKAGES = "/opt/hasched/lib/python3.11/site-packages"
NEEDLESS_UNITS = ("getty.target", "serial-getty@.service", "timers.target", "e2scrub_reap.service", "modprobe@.service")

SERVER_UNIT = """\
[Unit]
DefaultDependencies=no
After=multi-user.target

[Service]
ExecStartPre=/sbin/modprobe -a virtio_pci virtio_console virtio_net
ExecStartPre=/bin/ip address replace 10.0.2.15/24 dev eth0
ExecStartPre=/bin/ip link set eth0 up
ExecStart=/usr/bin/python3 /opt/server.py
Restart=always
OOMScoreAdjust=-1000
OOMPolicy=continue
"""


def missing():
    """Why this machine cannot run the guest, if it cannot."""
    if platform.machine() != "x86_64" or os.geteuid() or sys.version_info[:2] != (3, 11):
        return "needs root, and the guest's own Python 3.11 on x86-64"
    absent = [tool for tool in ("qemu-system-x86_64", "debootstrap", "mke2fs", "unshare") if not shutil.which(tool)]
    return f"needs {', '.join(absent)}" if absent else ""


def sh(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0, f"{words}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def base_image():
    """A folder with `disk.img` and `vmlinuz`."""
    debian = _cached("debian", (RELEASE, PACKAGES, KERNEL), _make_debian)
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    sources = [path.read_text() for path in (ROOT / "constraints.txt", Path(__file__), SERVER)]
    return _cached(
        "disk", (debian.name, needs, sources, APPTAINER_HOME.exists()), lambda folder: _make_disk(folder, debian, needs)
    )


def _cached(kind, inputs, make):
    folder = CACHE / f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{kind}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = CACHE / f"{kind}.draft"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            make(draft)
            draft.rename(folder)
        folder.touch()
        for other in CACHE.glob(f"{kind}-*"):
            if other.stat().st_mtime < time.time() - KEPT_FOR:
                shutil.rmtree(other)
    return folder


def _mirror():
    """Where this machine's apt gets the release. With none, debootstrap knows a default."""
    if not shutil.which("apt-get"):
        return []
    return sh("apt-get", "indextargets", "--format", "$(REPO_URI)", f"Codename: {RELEASE}", "Label: Debian").split()[:1]


def _make_debian(tree):
    # In a mount namespace of its own, so that an interrupted run leaves nothing mounted.
    sh("unshare", "--mount", "debootstrap", "--variant=minbase", f"--include={PACKAGES}", RELEASE, tree, *_mirror())
    # The host's apt, with its proxies, on the tree's lists. The kernel is only unpacked, which builds no initrd.
    apt = ("-o", f"Dir::State={tree}/var/lib/apt", "-o", f"Dir::Cache={tree}/var/cache/apt")
    apt += ("-o", f"Dir::Etc::SourceList={tree}/etc/apt/sources.list", "-o", "Dir::Etc::SourceParts=-")
    apt += ("-o", f"Dir::Etc::TrustedParts={tree}/etc/apt/trusted.gpg.d")
    sh("apt-get", *apt, "update")
    version = re.search(r"Depends: linux-image-(\S+)", sh("apt-cache", *apt, "depends", KERNEL))[1]
    sh("apt-get", *apt, "download", f"linux-image-{version}", cwd=tree / "tmp")
    sh("chroot", tree, "sh", "-c", "dpkg-deb --fsys-tarfile /tmp/*.deb | tar -x --keep-directory-symlink")
    sh("chroot", tree, "depmod", version)
    sh(
        "chroot",
        tree,
        "sh",
        "-c",
        "rm -r /tmp/*.deb /var/cache/apt /var/lib/apt/lists /usr/share/doc",
    )


def _make_disk(folder, debian, needs):
    tree = folder / "tree"
    sh("cp", "-a", debian, tree)
    sh("chroot", tree, "/usr/bin/python3", "-m", "venv", "--without-pip", "/opt/hasched")
    pip = (sys.executable, "-m", "pip", "install", "--no-compile")
    sh(*pip, "--target", f"{tree}{SITE_PACKAGES}", "-c", ROOT / "constraints.txt", *needs)
    sh("chroot", tree, "/usr/bin/python3", "-m", "compileall", "-q", "-x", "/tests/", SITE_PACKAGES)
    if APPTAINER_HOME.exists():
        sh("cp", "-a", APPTAINER_HOME, tree / "opt")
    for user in USERS:
        sh("chroot", tree, "useradd", "--create-home", "--shell", "/bin/bash", user)
    shutil.copy(SERVER, tree / "opt/server.py")
    units = tree / "etc/systemd/system"
    (units / "test-server.service").write_text(SERVER_UNIT)
    (units / "multi-user.target.wants/test-server.service").symlink_to("../test-server.service")
    for name in NEEDLESS_UNITS:
        (units / name).symlink_to("/dev/null")
    # An emulated CPU on a busy host can take minutes for what takes a second.
    with (tree / "etc/systemd/system.conf").open("a") as file:
        file.write("DefaultTimeoutStartSec=600\nDefaultTimeoutStopSec=600\n")
    (tree / "etc/hostname").write_text("guest\n")
    (tree / "etc/hosts").write_text("127.0.0.1 localhost guest\n")
    shutil.copy(next((tree / "boot").glob("vmlinuz-*")), folder / "vmlinuz")
    sh("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", tree, folder / "disk.img", "3G")
    shutil.rmtree(tree)
