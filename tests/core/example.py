"""The example plugin package."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def install_example(folder):
    """Builds the example's wheel and unpacks it, as an installer would. Returns the environment that sees it."""
    build = f"import hatchling.build as backend; print(backend.build_wheel({str(folder)!r}))"
    built = subprocess.run([sys.executable, "-c", build], cwd=ROOT / "examples/plugin", capture_output=True, check=True)
    with zipfile.ZipFile(folder / built.stdout.decode().strip()) as wheel:
        wheel.extractall(folder / "site")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))}
