"""Fills the volumes of docker-compose.yml before the nodes start.

The first start bootstraps the cluster. Later ones only equip a node whose volume is empty, which then rejoins.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from hasched.model.tomlfile import read_document

CONTROLLERS, WORKERS = ("c1", "c2", "c3"), ("w1", "w2")
USER = "hasched"


def init(draft: Path, nodes: list[str], *options: str) -> None:
    words = [f"{name}={name}" if name in CONTROLLERS else f"--worker={name}" for name in nodes]
    subprocess.run(["hasched", "init", "--dir", str(draft), *options, *words], check=True, stdout=subprocess.DEVNULL)


def place(source: Path, volume: Path, owner: str) -> None:
    shutil.copytree(source, volume, dirs_exist_ok=True)
    for path in (volume, *volume.iterdir()):
        shutil.chown(path, owner, owner)
    os.sync()
    (volume / ".prepared").touch()


def write_admin_files(draft: Path) -> None:
    """client.toml is for use in the containers, and host.toml through the published ports."""
    admin = draft / "admin"
    admin.mkdir(mode=0o700)
    for name in ("client.toml", "ca.pem"):
        shutil.copy(draft / name, admin)
    token = read_document(draft / "client.toml")["token"]
    endpoints = ", ".join(f'"https://127.0.0.1:{port}"' for port in os.environ["HOST_PORTS"].split())
    (admin / "host.toml").touch(mode=0o600)
    (admin / "host.toml").write_text(f'endpoints = [{endpoints}]\ntoken = "{token}"\nca = "ca.pem"\n')


def main(volumes: Path, draft: Path) -> None:
    nodes = [*CONTROLLERS, *WORKERS]
    empty = [name for name in nodes if not (volumes / name / ".prepared").exists()]
    has_run = [name for name in CONTROLLERS if (volumes / name / "pid").exists()]
    if not has_run and (empty or not (volumes / "admin" / ".prepared").exists()):
        init(draft, nodes, "--admin", USER)
        write_admin_files(draft)
        empty = [*nodes, "admin"]
    elif empty:
        init(draft, empty, "--from", str(volumes / has_run[0]))
    for name in empty:
        place(draft / name, volumes / name, "root" if name in WORKERS else USER)
        print(f"prepared {name}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
