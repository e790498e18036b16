"""Schedules on a live cluster: the command, the Python client and `scrontab`."""

import subprocess

import pytest

from hasched import Client, NotFound
from hasched.compat.slurm.scrontab import _job
from hasched.options.crontab import read_crontab
from tests.compat import installed
from tests.support.cluster import wait_until

pytestmark = pytest.mark.slow
EACH_SECOND = "* * * * * *"


@pytest.fixture
def client(cluster):
    with Client(cluster.config_file) as client:
        yield client
        cluster.api("PUT", "/v1/crontab", {"text": "", "entries": []})
        for each in client.schedules.list():
            client.schedules.delete(each.name)


def test_the_command(cluster, client, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#HASCHED -t 5m\necho $WORD $1 > out; exec sleep 600\n")
    words = ["schedule", "create", "tick", "--cron", EACH_SECOND, "job.sh", "there"]
    made = cluster.run(*words, cwd=tmp_path, env={"WORD": "hello", "TZ": "Asia/Tokyo"})
    assert "Asia/Tokyo" in made.stdout
    wait_until(lambda: (tmp_path / "out").exists() and (tmp_path / "out").read_text() == "hello there\n", "the job")
    wait_until(lambda: client.schedules.list()[0].outcome == "skipped", "a due time to be skipped")
    cluster.run("schedule", "pause", "tick")
    (job,) = client.list(name="tick")
    assert job.raw["time_limit"] == 300
    assert {"paused", "skipped", str(job.id)} <= set(cluster.run("schedule", "list").stdout.split())
    cluster.apply_config('[queues.normal]\ndefault = true\nmax_time = "1m"')
    cluster.run("schedule", "resume", "--all")
    wait_until(lambda: client.schedules.list()[0].problem, "the refusal")
    listed = cluster.run("schedule")
    assert "not submitted" in listed.stdout and "tick: the time limit" in listed.stderr
    cluster.run("schedule", "delete", "tick")
    assert (client.schedules.list(), client.get(job.id).state) == ([], "running")
    nameless = cluster.run(*words, cwd=tmp_path, env={"TZ": "XYZ-3:17"}, check=False)
    assert nameless.returncode and "has no name" in nameless.stderr


def test_the_python_client(client):
    made = client.schedules.create("py", EACH_SECOND, "echo hi", tz="UTC", cpus=2)
    assert (made.command, made.paused, made.last_job) == ("sh -c 'echo hi'", False, None)
    job = wait_until(lambda: client.schedules.list()[0].last_job, "a job")
    client.schedules.pause("py")
    assert (client.wait(job).ok, client.logs(job), client.schedules.list()[0].due) == (True, "hi\n", None)
    client.schedules.resume("py")
    assert client.schedules.list()[0].due
    with pytest.raises(NotFound):
        client.schedules.delete("absent")


def test_scrontab(cluster, client, tmp_path):
    env = installed.environment(cluster, installed.install(tmp_path / "bin")) | {"TMPDIR": str(tmp_path)}

    def scrontab(*words, code=0, **variables):
        options = {"env": env | variables, "cwd": tmp_path, "stdin": subprocess.DEVNULL}
        done = subprocess.run(["scrontab", *words], capture_output=True, text=True, **options)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    assert "no crontab" in scrontab("-l", code=1)
    text = "# mine\nW=grüß\n#SCRON -o /dev/null\n@yearly echo $W\n"
    (tmp_path / "tab").write_bytes(text.replace("\n", "\r\n").rstrip().encode("utf-16"))
    scrontab("tab")
    assert scrontab("-l") == text

    assert "line 5: '61 * * * *' is not" in scrontab("-e", code=1, VISUAL="echo '61 * * * * true' >>")
    (kept,) = tmp_path.glob("scrontab-*")
    assert (kept.read_text(), scrontab("-l")) == (text + "61 * * * * true\n", text)
    assert "is empty" in scrontab(code=1)
    scrontab("-e", VISUAL="echo '@daily true' >>")
    assert len(client.schedules.list()) == 2
    scrontab("-r")
    assert client.schedules.list() == []


def test_the_job_of_an_entry_has_a_logins_variables_and_the_slurm_commands(cluster, client, tmp_path, monkeypatch):
    """It is submitted here at once, since an entry is due once a minute at most."""
    monkeypatch.setattr("hasched.compat.line.installed_in", str(folder := installed.install(tmp_path / "bin")))
    monkeypatch.setenv("SECRET", "of this shell")
    text = f"W=hi\n#SCRON -o {tmp_path}/out --export=B=2\n"
    text += '@daily echo $W "$SECRET" $B $SLURM_JOB_NAME $(command -v squeue); [ . -ef "$HOME" ]\n'
    (id_,) = cluster.api("POST", "/v1/jobs", {"jobs": [_job(*read_crontab(text)[0])]})["ids"]
    assert client.wait(id_).ok
    assert (tmp_path / "out").read_text() == f"hi  2 echo {folder}/squeue\n"
