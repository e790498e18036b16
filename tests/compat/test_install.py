import os
import subprocess
import sys

import pytest

from hasched.cli.compat import program
from hasched.cli.main import main
from hasched.compat import commands


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_each_command_is_written_and_has_help_with_an_example(bin_folder, capsys, name):
    assert os.access(bin_folder / name, os.X_OK)
    assert commands.run(name, ["--help"]) == 0
    assert f"example:\n  {name} " in capsys.readouterr().out


def test_another_program_is_not_replaced_unasked(tmp_path, capsys):
    assert main(["compat", "install", str(tmp_path)]) == 0
    (tmp_path / "squeue").write_text("the real one")
    assert main(["compat", "install", str(tmp_path)]) == 2
    assert "has another squeue;" in capsys.readouterr().err
    assert (tmp_path / "squeue").read_text() == "the real one"
    assert main(["compat", "install", "--force", str(tmp_path)]) == 0
    assert sorted(os.listdir(tmp_path)) == sorted(commands.COMMANDS)


def test_a_python_with_a_space_in_its_path_and_a_foreign_pythonpath(tmp_path):
    (tmp_path / "my env").symlink_to(sys.prefix)
    (tmp_path / "json.py").write_text("raise SystemExit(9)")
    (tmp_path / "sinfo").write_text(program("sinfo", sys.executable.replace(sys.prefix, str(tmp_path / "my env"))))
    (tmp_path / "sinfo").chmod(0o755)
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([tmp_path / "sinfo", "-V"], env=env, cwd=tmp_path) == b"slurm 22.05.0\n"


def test_the_commands_that_tools_call_in_loops_import_nothing_heavy():
    modules = ", ".join(
        f"hasched.compat.{name}" for name in ("slurm.sbatch", "slurm.squeue", "slurm.sacct", "slurm.srun", "lsf")
    )
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not {"msgspec", "aiohttp", "asyncio", "rich", "ssl"} & set(loaded.split())
