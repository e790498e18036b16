"""The container runtimes of this machine, and images for them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from hasched.worker import runtimes
from hasched_soak.real import image

APPTAINER_HOME = Path("/opt/apptainer")
"""Where `.ci/run` puts it."""
APPTAINER = shutil.which("apptainer", path=f"{os.environ['PATH']}:{APPTAINER_HOME}/bin") or "apptainer"


def runtime(name):
    """As a worker finds it. Skips the test where there is none."""
    found = runtimes.detect([APPTAINER if name == "apptainer" else name])
    return found[0] if found else pytest.skip(f"needs {name}")


def make_archive(path):
    return image.make_archive(path) if image.static_busybox() else pytest.skip("needs busybox-static")


def make_sif(path):
    """The same as Apptainer's own kind of file."""
    program, archive = runtime("apptainer").program, make_archive(path.with_suffix(".tar"))
    env = {"PATH": f"{Path(program).parent}:/usr/bin:/bin", "APPTAINER_DISABLE_CACHE": "1"}
    env["APPTAINER_CONFIGDIR"] = str(path.with_suffix(".config"))
    subprocess.run([program, "--silent", "build", path, f"docker-archive:{archive}"], env=env, check=True)
    return path
