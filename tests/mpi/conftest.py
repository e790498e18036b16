"""The real MPI libraries, as `.ci/install-mpi` leaves them."""

import glob
import importlib.util
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.compat import installed

WHEELS = Path(__file__).parents[2] / ".venv" / "mpi"
LIBRARIES = {"mpich": "MPICH", "impi-rt": "Intel", "openmpi4": "Open MPI v4", "openmpi": "Open MPI v5"}
"""With how each one's `MPI_Get_library_version` begins."""


def module_load(name):
    """The variables that a site's module would set."""
    if not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs mpi4py; make test-mpi installs it")
    if name == "openmpi4":
        found = glob.glob("/usr/lib/*/libmpi.so.40.30.*")
        if not (found and shutil.which("orterun")):
            pytest.skip("needs Open MPI 4 as Debian 12's openmpi-bin; make test-mpi installs it as root")
        return {"MPI4PY_LIBMPI": found[0], "MPI_BIN": "/usr/bin"}
    home = WHEELS / name
    if not (found := [*home.glob("lib/libmpi.so.[0-9][0-9]")]):
        pytest.skip(f"needs the wheel {name}; make test-mpi installs it where there is one for this machine")
    intel = {"I_MPI_ROOT": str(home), "FI_PROVIDER_PATH": f"{home}/lib/libfabric"} if name == "impi-rt" else {}
    return {"MPI4PY_LIBMPI": str(found[0]), "MPI_BIN": f"{home}/bin"} | intel


@pytest.fixture(scope="session")
def commands(tmp_path_factory):
    return installed.install(tmp_path_factory.mktemp("mpi-bin"))


@pytest.fixture
def shell_with(cluster, commands, tmp_path):
    """Gives a function that runs a line of bash, with this library loaded, in a folder that has `./prog`."""
    program = tmp_path / "prog"
    program.write_text(f"#!{sys.executable}\n" + (Path(__file__).parent / "prog.py").read_text())
    program.chmod(0o755)

    def make(library=None):
        env = installed.environment(cluster, commands)
        if library:
            env |= module_load(library) | {"EXPECTED_MPI": LIBRARIES[library]}
            # The workers offer more CPUs than a small machine has.
            env["OMPI_MCA_mpi_yield_when_idle"] = "1"
            env["PATH"] = os.pathsep.join([str(commands), env["MPI_BIN"], env["PATH"]])
        return partial(installed.shell, env, tmp_path, timeout=60)

    return make


@pytest.fixture(params=LIBRARIES)
def sh(request, shell_with):
    return shell_with(request.param)
