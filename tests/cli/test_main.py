import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from hasched.cli import completion, output
from hasched.cli.main import COMMANDS
from hasched.version import __version__
from tests.client.fakes import DeadEndpoint, FakeController, no_leader
from tests.support.cluster import HASCHED, clean_environment, wait_until
from tests.support.pipes import interrupt_write


@pytest.fixture
def fake(tmp_path):
    """A stand-in controller, and in `env` what points a command at it."""
    controller = FakeController()
    (tmp_path / "client.toml").write_text(f'endpoints = [\n    "{controller.url}",\n]\ntoken = "t"\n')
    controller.env = clean_environment(HASCHED_CONFIG=str(tmp_path / "client.toml"))
    yield controller
    controller.close()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(offline, command):
    text = offline(command, "--help").out
    assert f"hasched {command}" in " ".join(text.lower().split()).partition("example")[2]


def test_the_overview_and_the_version(offline):
    assert all(f"\n  {command} " in offline("--help").out for command in ("submit", "status"))
    assert offline("--version").out == f"hasched {__version__}\n"
    assert offline("help", "wait").out == offline("wait", "--help").out


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["sumbit"], "did you mean 'submit'?"),
        (["jobs", "--stat", "done"], "did you mean '--state'?"),
        (["jobs", "--state", "runing"], "did you mean 'running'?"),
        (["config", "aply"], "did you mean 'apply'?"),
        (["submit", "--cpu", "2", "--", "true"], "did you mean '--cpus'?"),
        (["submit", "hostname"], "put -- before it"),
        (["submit", "-c", "2"], "nothing to submit"),
        (["cancel"], "say which jobs"),
        (["cancel", "--name", ""], "empty"),
        (["show", "4x"], "not a job id"),
        (["signal", "42"], "name the signal"),
        (["signal", "9", "42"], "its number with -s"),
        (["workers", "remove", ""], "empty"),
        (["workers", "drain", ""], "empty"),
        (["token", "revoke", ""], "empty"),
        (["reservation", "delete", ""], "empty"),
        (["reservation", "create", "--duration", "1h", "--hosts", ""], "--hosts is empty"),
        (["token", "create", "--expires", "0"], "--expires: it must be above zero"),
        (["dashboard", "--for", "0"], "--for: it must be above zero"),
        (["down", "--dir", "~no-such-user/x"], "no local cluster in"),
        (["init", "c1=localhost", "--admin", "\udcff"], "not a user name"),
        (["restore", "backup.db", "--admin", "ada,bo"], "not a user name"),
        (["sh\x1b[2Jow"], "sh\\x1b[2Jow"),
    ],
)
def test_a_mistake_gets_a_hint(offline, words, hint):
    done = offline(*words, code=2)
    assert hint in done.err
    assert not done.out


def test_a_dry_run_needs_no_cluster_and_shows_no_environment(offline, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hunter2")
    (tmp_path / "job.sh").write_text("#SBATCH -t 10:00 --mem 2g --hint x\ntrue\n")
    done = offline("submit", "--dry-run", "job.sh", "a b")
    assert ["time", "limit", "10m"] in done.rows
    assert ["mem", "per", "host", "2G"] in done.rows
    assert "job.sh 'a b'" in done.out
    assert "warning: job.sh:1: --hint is ignored" in done.err
    text = offline("submit", "--dry-run", "--json", "job.sh").out
    assert json.loads(text)["time_limit"] == 600
    assert "hunter2" not in text + done.out


def loaded_by(code, env):
    report = "print(*sorted(set(sys.modules) - before), file=sys.stderr)"
    program = f"import sys; before = set(sys.modules); {code}; {report}"
    return set(
        subprocess.run(
            [sys.executable, "-c", program], env=env, capture_output=True, check=True, text=True
        ).stderr.split()
    )


def test_submit_and_the_client_load_no_server_code_and_no_other_package(fake, tmp_path):
    fake.reply = lambda request: (200, {"ids": [1], "warnings": []})
    (tmp_path / "job.sh").write_text("#SBATCH -n 2\ntrue\n")
    by_submit = loaded_by(f"from hasched.cli.main import main; main(['submit', '{tmp_path}/job.sh'])", fake.env)
    by_client = loaded_by("from hasched import Client; Client().submit(['true'])", fake.env)
    assert len(fake.requests) == 2
    for name in by_submit | by_client:
        package, part, *_ = [*name.split("."), ""]
        assert package in sys.stdlib_module_names or package in ("hasched", "webencodings"), name
        assert package != "hasched" or part in ("", "cli", "client", "console", "model", "options", "version"), name
    assert not by_submit & {"argparse", "dataclasses", "http", "ssl", "asyncio"}
    assert loaded_by("import hasched", fake.env) == {"hasched"}


def test_a_closed_pipe_and_ctrl_c_end_quietly(fake):
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run([*HASCHED, "submit", "--help"], stdout=write_end, stderr=subprocess.PIPE, env=fake.env)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (141, b"")
    fake.freeze()
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  A background shell ignores it.
    with subprocess.Popen([*HASCHED, "wait", "1"], stderr=subprocess.PIPE, env=fake.env, preexec_fn=restore) as waiting:
        wait_until(lambda: fake.requests)
        waiting.send_signal(signal.SIGINT)
        assert (waiting.wait(30), waiting.stderr.read()) == (130, b"")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_is_whole_though_the_command_is_suspended_while_it_writes(fake, unbuffered):
    text = "# a comment\n" * 50_000
    fake.reply = lambda request: (200, {"text": text, "version": 1})
    env = fake.env | {"PYTHONUNBUFFERED": unbuffered}
    with subprocess.Popen([*HASCHED, "config", "show"], env=env, stdout=subprocess.PIPE) as command:
        interrupt_write(command)
        assert len(command.stdout.read()) == len(text)


def test_with_no_leader_status_shows_each_members_view_and_listings_print_nothing(offline, fake, tmp_path, monkeypatch):
    dead = DeadEndpoint()
    (tmp_path / "no-client.toml").write_text(f'endpoints = ["{fake.url}", "{dead.url}"]\ntoken = "t"')
    monkeypatch.setattr("hasched.cli.status._ELECTION", 0.05)
    fake.reply, fake.health = lambda request: no_leader(), {"name": "c1", "role": "candidate", "term": 9}
    answer = offline.json("status", code=1)
    assert [(each["name"], each["role"]) for each in answer["controllers"]] == [
        ("c1", "candidate"),
        (None, "unreachable"),
    ]
    assert answer["leader"] is None
    done = offline("status", code=1)
    assert ["c1", "candidate", "9"] in [row[:3] for row in done.rows]
    assert "no quorum" in done.err
    fake.reply = lambda request: (403, {"error": {"message": "no"}})
    assert offline("jobs", "--json", code=1).out == ""
    dead.close()


def test_tables_keep_a_row_on_one_line_and_its_columns_in_place(capsys):
    output.print_table(["a", "b"], [["x\n\x1b[31m", None], ["\u65e5\u672c", 1.5]])
    assert capsys.readouterr().out.splitlines() == ["A            B", "x\\n\\x1b[31m  -", "\u65e5\u672c         1.5"]


def test_text_stays_text_in_a_spreadsheet(capsys):
    output.print_csv(["a"], [["=1+1", " @x", "-2", -2, 'a,"b"', "\t=1", None]])
    assert list(csv.reader(io.StringIO(capsys.readouterr().out)))[1] == [
        "'=1+1",
        "' @x",
        "'-2",
        "-2",
        'a,"b"',
        "\\t=1",
        "",
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("his", ["history"]),
        ("submit --after-a", ["--after-any"]),
        ("submit --launch ", ["each", "mpi", "once"]),
        ("submit ", []),
        ("submit -- ls --", []),
        ("config r", ["rollback"]),
        ("config apply --n", ["--note"]),
        ("workers --j", ["--json"]),
        ("token create --role a", ["admin"]),
        ("completion ", ["bash", "fish", "zsh"]),
        ("signal ", []),
        ("nonsense --", []),
    ],
)
def test_completion(line, expected):
    *typed, current = line.split(" ")
    assert completion.candidates(typed, current) == expected


@pytest.mark.parametrize(
    ("shell", "program"),
    [
        ("bash", 'COMP_WORDS=(hasched config ap); COMP_CWORD=2; _hasched hasched; echo "${COMPREPLY[@]}"'),
        ("zsh", "compadd() { print ${(P)2} }; words=(hasched config ap); CURRENT=3; _hasched"),
        ("fish", "complete -C 'hasched config ap'"),
    ],
)
def test_completion_in_the_shell(offline, shell, program):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    script = ("compdef() { }\n" if shell == "zsh" else "") + offline("completion", shell).out + program
    done = subprocess.run([shell, "-c", script], env=clean_environment(), capture_output=True, text=True)
    assert done.stdout == "apply\n", done.stderr


@pytest.mark.parametrize("option", ["--config", "--compare"])
def test_a_report_does_not_overwrite_a_config(offline, option):
    assert "would overwrite" in offline("sim", "today.rec", option, "c.toml", "--report", "./c.toml", code=2).err


def test_a_uid_without_a_name_is_asked_for_an_admin(offline, monkeypatch):
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 1_987_654_321)
    assert "give --admin" in offline("init", "c1=localhost", code=2).err


@pytest.mark.parametrize(
    "command",
    [
        *(f"{name} --{option}" for name in ("jobs", "history") for option in ("user", "queue", "project", "name")),
        *(f"jobs --{option}" for option in ("host", "search", "state", "since", "until")),
        *(f"usage --{option}" for option in ("user", "queue", "project")),
        *(f"cancel 1 --{option}" for option in ("user", "queue", "name", "state")),
        "events --user",
    ],
)
def test_an_empty_filter_is_a_mistake(offline, command):
    assert command.split()[-1] in offline(*command.split(), "", code=2).err


def test_a_list_of_nothing_but_commas_is_empty(offline):
    assert "empty" in offline("jobs", "--user", " , ", code=2).err


@pytest.mark.parametrize(
    "command",
    [
        "config check",
        "config apply",
        "up --dir here --config",
        "init c1=localhost --admin ada --config",
        "sim",
        "sim one.swf --config",
        "sim one.swf --compare",
        "restore --admin ada",
        "submit",
    ],
)
def test_a_file_that_cannot_be_read_is_a_mistake_on_the_command_line(offline, tmp_path, command):
    (tmp_path / "one.swf").write_text("; MaxProcs: 1\n1 0 0 1 1 -1 -1 1 1 -1 1 1 1 -1 1 -1 -1 -1\n")
    assert "absent.toml" in offline(*command.split(), "absent.toml", code=2).err
