"""The last release, installed from this repository's history into an environment of its own.

It gets the versions of its dependencies that it pinned, so its nodes are those that a site runs today.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import hasched
from hasched_soak.real.processes import Processes
from hasched_soak.real.rig import Broken, clean_environment

VERSION = "0.1.0"
COMMIT = "ffc649ecffabaea4073eb6250c97a8ab28dec69a"
LEVEL = 1
CHECKOUT = Path(hasched.__file__).parents[1]


def why_unavailable() -> str:
    """Empty where the release can be installed."""
    if not shutil.which("git"):
        return f"it takes release {VERSION} from the history, and git is not installed"
    if subprocess.run(
        ["git", "-C", CHECKOUT, "cat-file", "-e", f"{COMMIT}^{{commit}}"], capture_output=True
    ).returncode:
        return f"it takes release {VERSION} from the history, and {CHECKOUT} is no git checkout with that commit"
    return ""


async def install(folder: Path) -> Path:
    """Returns the interpreter that has it. No rig may be running."""
    source, python = folder / "source", folder / "venv" / "bin" / "python"
    source.mkdir(parents=True)
    pip = (python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    steps: list[tuple[str | Path, ...]] = [
        ("git", "-C", CHECKOUT, "archive", "--output", folder / "source.tar", COMMIT),
        ("tar", "-xf", folder / "source.tar", "-C", source),
        (sys.executable, "-m", "venv", folder / "venv"),
        (*pip, "-c", source / "constraints.txt", source),
    ]
    processes = Processes()
    try:
        for number, step in enumerate(steps, 1):
            code, errors = await processes.run(
                list(map(str, step)), clean_environment(released=True), folder / f"step{number}.out"
            )
            if code:
                raise Broken("run", "cannot_install", f"cannot install release {VERSION}: {errors[-500:]}")
    finally:
        processes.close()
    return python
