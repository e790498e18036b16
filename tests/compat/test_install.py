import os
import subprocess
import sys

import pytest

from hasched.cli.compat import program
from hasched.cli.main import main
from hasched.compat import commands
from tests.client.fakes import FakeController


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_each_command_is_written_and_has_help_with_an_example(bin_folder, capsys, name):
    assert os.access(bin_folder / name, os.X_OK)
    assert commands.run(name, ["--help"]) == 0
    shown = "srun" if name == "sattach" else name  # It is refused, and its help shows what to use.
    assert f"example:\n  {shown} " in capsys.readouterr().out


def test_another_program_is_not_replaced_unasked(tmp_path, capsys):
    assert main(["compat", "install", str(tmp_path)]) == 0
    (tmp_path / "squeue").write_text("the real one")
    assert main(["compat", "install", str(tmp_path)]) == 2
    assert "has another squeue;" in capsys.readouterr().err
    assert (tmp_path / "squeue").read_text() == "the real one"
    assert main(["compat", "install", "--force", str(tmp_path)]) == 0
    assert sorted(os.listdir(tmp_path)) == sorted([*commands.COMMANDS, "lsf.conf"])


def test_a_python_with_a_space_in_its_path_and_a_foreign_pythonpath(tmp_path):
    (tmp_path / "my env").symlink_to(sys.prefix)
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    (tmp_path / "sinfo").write_text(program("sinfo", sys.executable.replace(sys.prefix, str(tmp_path / "my env"))))
    (tmp_path / "sinfo").chmod(0o755)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([tmp_path / "sinfo", "-V"], env=env, cwd=tmp_path) == b"slurm 22.05.0\n"


def test_the_commands_that_tools_call_in_loops_import_nothing_heavy():
    modules = ", ".join(
        f"hasched.compat.{name}"
        for name in ("slurm.sbatch", "slurm.squeue", "slurm.sacct", "slurm.srun", "lsf.bsub", "lsf.bjobs", "lsf.bkill")
    )
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not {"msgspec", "aiohttp", "asyncio", "rich", "ssl", "tomllib", "hasched.client.answers"} & set(
        loaded.split()
    )


def imported_by(*words, env, cwd):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *words], env=env, cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_sbatch_through_the_socket_imports_no_more_than_it_must(bin_folder, tmp_path):
    """Each module costs about a hundredth of Python's start-up, and some of the standard library's far more."""
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH -c 2 --mem=1G -t 10:00 -o out\ntrue\n")
    around = {"env": {"HOME": str(tmp_path), "HASCHED_SOCKET": str(tmp_path / "socket")}, "cwd": tmp_path}
    worker = FakeController(tmp_path / "socket")
    worker.reply = lambda request: (200, {"ids": [7], "warnings": []})
    try:
        said, loaded = imported_by(bin_folder / "sbatch", "job.sh", **around)
    finally:
        worker.close()
    assert said == "Submitted batch job 7\n"
    loaded -= imported_by("-c", "import __future__, _socket, collections.abc, gc, json, resource", **around)[1]
    own = {
        "client": "config endpoints errors http routes submission transport",
        "compat": "commands line slurm slurm.sbatch submitting",
        "console": "errors process",
        "model": "errors given hostnames mailtypes rlimits text units",
        "options": "containers native scripts slurm slurm_shape slurm_times table translate",
        "version": "",
    }
    modules = {f"hasched.{package}.{name}" for package, names in own.items() for name in names.split()}
    assert loaded == {"hasched", *(f"hasched.{package}" for package in own), *modules}
