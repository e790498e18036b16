"""`hasched service install`. What the units do under a real systemd is in tests/vm."""

import getpass
import shlex
import subprocess

import pytest

from hasched.cli.service import main
from hasched.model.errors import Invalid


def setting(unit, name):
    return next(line.partition("=")[2] for line in unit.read_text().splitlines() if line.startswith(f"{name}="))


def test_a_worker_gets_two_units_that_run_this_installation(tmp_path):
    main(["install", "worker", "--unit-dir", str(tmp_path), "--dir", "/srv/50% für jobs"])
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {
        "hasched-worker.service": 0o644,
        "hasched-jobs.service": 0o644,
    }
    *hasched, role, _, folder = shlex.split(setting(tmp_path / "hasched-worker.service", "ExecStart"))
    assert (role, folder) == ("worker", "/srv/50%% für jobs")
    assert subprocess.check_output([*hasched, "--version"], text=True).startswith("hasched ")


@pytest.mark.parametrize("role", [["worker"], ["controller", "--user", getpass.getuser()]])
def test_only_a_worker_keeps_logind_from_removing_shared_memory(tmp_path, role):
    (units := tmp_path / "systemd/system").mkdir(parents=True)
    main(["install", *role, "--unit-dir", str(units)])
    written = [setting(each, "RemoveIPC") for each in tmp_path.glob("systemd/logind.conf.d/*.conf")]
    assert written == ["no"] * (role == ["worker"])


def test_a_controller_may_write_to_its_folder_as_its_user(tmp_path):
    main(["install", "controller", "--unit-dir", str(tmp_path), "--user", getpass.getuser()])
    unit = tmp_path / "hasched-controller.service"
    assert setting(unit, "User") == getpass.getuser()
    assert setting(unit, "ReadWritePaths") == "/var/lib/hasched/controller"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["controller", "--user", "no-such-user"], "there is no user 'no-such-user'"),
        (["worker", "--user", "root"], "--user is for a controller"),
        (["worker", "--dir", "/srv/a\nUser=x"], "cannot name"),
        (["worker", "--dir", "/srv/$HOME"], "cannot name"),
        (["worker", "--unit-dir", "/no/such/folder"], "cannot write /no/such/folder/hasched-worker.service"),
        (["scheduler"], "invalid choice"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, words, message):
    with pytest.raises(Invalid, match=message):
        main(["install", "--unit-dir", str(tmp_path), *words])
    assert not list(tmp_path.iterdir())
