import shlex
import signal
from functools import partial
from types import SimpleNamespace

import pytest

from hasched.compat import commands
from tests.compat import installed


@pytest.fixture(scope="session")
def bin_folder(tmp_path_factory):
    return installed.install(tmp_path_factory.mktemp("compat-bin"))


@pytest.fixture
def sh(cluster, bin_folder, tmp_path):
    """Runs a line of bash with the installed commands."""
    return partial(installed.shell, installed.environment(cluster, bin_folder), tmp_path)


@pytest.fixture
def call(cluster, bin_folder, tmp_path, monkeypatch, capsys):
    """Runs one command in this process, which is far cheaper than starting one."""
    monkeypatch.setattr("os.environ", installed.environment(cluster, bin_folder))
    monkeypatch.chdir(tmp_path)
    before = signal.getsignal(signal.SIGTERM)

    def run(line, code=0):
        name, *words = shlex.split(line)
        capsys.readouterr()
        returned = commands.run(name, words)
        out, err = capsys.readouterr()
        assert returned == code, f"{line}: {out}{err}"
        return SimpleNamespace(out=out, err=err, lines=out.splitlines())

    run.sbatch = lambda options: int(run(f"sbatch --parsable {options}").out)
    yield run
    signal.signal(signal.SIGTERM, before)
