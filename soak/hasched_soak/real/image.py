"""A tiny container image made of this machine's busybox, for jobs that need no registry."""

import hashlib
import io
import json
import platform
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from hasched.model.containers import RUNTIMES
from hasched.worker import runtimes

MARK = "/etc/image"
"""A file that only the image has. It holds the word `tiny`."""
VARIABLES = {"PATH": "/bin:/of-the-image", "IN_BOTH": "image", "CHOSEN": "image", "CUDA_VISIBLE_DEVICES": "all"}


def static_busybox() -> str | None:
    path = shutil.which("busybox")
    return path if path and b"/ld-linux" not in Path(path).read_bytes()[:4096] else None


def why_unavailable() -> str:
    return "" if static_busybox() and runtimes.detect(RUNTIMES) else "needs busybox-static, and Apptainer or Podman"


def _fill(root: Path, busybox: str) -> None:
    root.chmod(0o755)
    for name in ("bin", "etc", "tmp", "var/tmp", "proc", "sys", "dev"):
        (root / name).mkdir(parents=True)
    shutil.copy(busybox, root / "bin")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / MARK[1:]).write_text("tiny\n")


def make_archive(path: Path) -> Path:
    """The image as `docker save` writes one, which both runtimes take. Its entry point and user must not count."""
    layer = io.BytesIO()
    with tempfile.TemporaryDirectory() as root, tarfile.open(fileobj=layer, mode="w") as tar:
        _fill(Path(root), static_busybox() or "")
        tar.add(root, ".")
        theirs = tarfile.TarInfo("etc/of-another-user")
        theirs.uid = theirs.gid = 123
        tar.addfile(theirs)
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Env": [f"{k}={v}" for k, v in VARIABLES.items()], "Entrypoint": ["false"], "User": "123"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": ["localhost/tiny:latest"], "Layers": ["layer.tar"]}]
    files = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    with tarfile.open(path, "w") as tar:
        for name, data in (files | {"layer.tar": layer.getvalue()}).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path
