"""`logs`, `run` and `exec` against a live cluster."""

import hashlib
import json
import random
import signal
import subprocess
import termios

import pytest

from hasched.client.errors import NotFound, Refused
from hasched.client.streams import RemoteStep, placement, read_output
from tests.support.cluster import HASCHED, is_alive, wait_until
from tests.worker.terminals import Watched, after

BOTH_HOSTS = ("-n", 2, "--tasks-per-host", 1)


def submit(cluster, script, **fields):
    return cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["sh", "-c", script], **fields}]})["ids"][0]


def running(cluster, **fields):
    return cluster.wait_for(submit(cluster, "sleep 600", **fields), "running")["id"]


def test_run_keeps_the_streams_apart_and_exits_with_the_jobs_code(cluster):
    done = cluster.run("run", "--", "sh", "-c", "echo out; echo err >&2; printf end; exit 7", check=False)
    assert (done.returncode, done.stdout, done.stderr.splitlines()[-1]) == (7, "out\nend", "err")


def test_run_says_why_a_job_did_not_start(cluster):
    done = cluster.run("run", "--", "no-such-command", check=False)
    assert done.returncode != 0
    assert "no-such-command" in done.stderr


def test_binary_output_and_input_arrive_unchanged(cluster, tmp_path):
    data = random.Random(1).randbytes(5 << 20)
    (tmp_path / "data").write_bytes(data)
    assert cluster.run("run", "--", "cat", tmp_path / "data", text=False).stdout == data
    assert cluster.run("run", "--pipe", "--", "cat", input=data, text=False).stdout == data


@pytest.mark.slow
def test_run_loses_nothing_of_more_output_than_a_worker_keeps(cluster):
    size, digest = 200 << 20, hashlib.sha256()
    script = f"seq 1000000000 | head -c {size}"
    with subprocess.Popen([*HASCHED, "run", "--", "sh", "-c", script], env=cluster.env, stdout=subprocess.PIPE) as run:
        while piece := run.stdout.read(1 << 20):
            digest.update(piece)
    assert run.returncode == 0
    assert digest.hexdigest() == subprocess.check_output(["sh", "-c", f"{script} | sha256sum"], text=True).split()[0]


def test_all_hosts_are_shown_in_whole_lines(cluster):
    script = 'for i in $(seq 200); do printf "%s " $HASCHED_HOST; echo $i; done'
    lines = cluster.run("run", *BOTH_HOSTS, "--launch", "each", "--", "sh", "-c", script).stdout.splitlines()
    assert sorted(lines) == sorted(f"{host} {number}" for host in ("w1", "w2") for number in range(1, 201))


def test_ctrl_c_cancels_a_running_and_a_waiting_job(cluster):
    with Watched(cluster, "run", "--", "sh", "-c", "echo job $HASCHED_JOB_ID; sleep 600") as run:
        job = int(run.expect(r"job (\d+)\n")[1])
        run.process.send_signal(signal.SIGINT)
        assert run.finish() == 130
    assert cluster.job(job)["state"] == "cancelled"
    with Watched(cluster, "run", "--hold", "--", "true") as run:
        job = int(run.expect(r"job (\d+) is waiting")[1])
        run.process.terminate()
        assert run.finish() == 143
    assert cluster.job(job)["state"] == "cancelled"


def test_a_closed_pipe_cancels_the_job(cluster):
    command = [*HASCHED, "run", "--", "sh", "-c", "while echo $HASCHED_JOB_ID; do sleep 0.05; done"]
    with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE) as run:
        job = int(run.stdout.readline())
        run.stdout.close()
    assert run.returncode == 141
    assert cluster.wait_for(job)["state"] == "cancelled"


def test_logs_by_stream_attempt_and_tail(cluster):
    job = submit(cluster, "seq 3; echo attempt $HASCHED_ATTEMPT; echo oops >&2; exit 1", retries=1)
    cluster.wait_for(job)
    done = cluster.run("logs", job)
    assert (done.stdout, done.stderr) == ("1\n2\n3\nattempt 2\n", "oops\n")
    assert cluster.run("logs", job, "--stderr").stdout == "oops\n"
    assert cluster.run("logs", job, "--attempt", 1, "--stdout", "--tail", 2).stdout == "3\nattempt 1\n"
    records = [json.loads(line) for line in cluster.run("logs", job, "--json").stdout.splitlines()]
    assert [(each["stream"], each["attempt"]) for each in records] == [("stdout", 2), ("stderr", 2)]
    assert "no attempt 3" in cluster.run("logs", job, "--attempt", 3, check=False).stderr
    assert "does not run on 'w9'" in cluster.run("logs", job, "--host", "w9", check=False).stderr


def test_follow_waits_for_the_start_and_goes_on_through_a_requeue(cluster, tmp_path):
    job = submit(cluster, f"echo try $HASCHED_ATTEMPT; {after(tmp_path / 'go', 'echo last')}", hold=True)
    with Watched(cluster, "logs", job, "-f") as logs:
        cluster.api("POST", "/v1/jobs/release", {"ids": [job]})
        logs.expect("try 1")
        cluster.api("POST", "/v1/jobs/requeue", {"ids": [job]})
        logs.expect("try 2")
        (tmp_path / "go").touch()
        assert logs.finish() == 0
    assert logs.seen.endswith(b"try 2\nlast\n")


def test_a_jobs_own_files_are_read_once_each(cluster, tmp_path):
    shared = submit(cluster, "echo out; echo err >&2", stdout=f"{tmp_path}/both")
    apart = submit(cluster, "echo rank $HASCHED_RANK", stdout=f"{tmp_path}/%t", tasks=3, launch="each")
    assert b"".join(read_output(cluster.transport, shared, follow=True)) == b"out\nerr\n"
    cluster.wait_for(apart)
    assert b"".join(read_output(cluster.transport, apart)) == b"rank 0\nrank 1\nrank 2\n"
    done = cluster.run("logs", shared)
    assert (done.stdout, done.stderr) == ("out\nerr\n", "")


def test_a_job_with_no_output_says_so(cluster):
    held, array = submit(cluster, "true", hold=True), submit(cluster, "echo $HASCHED_ARRAY_INDEX", array="4-5")
    assert "is held and has no output" in cluster.run("logs", held).stderr
    with pytest.raises(Refused, match="is an array"):
        placement(cluster.transport, array)
    assert b"".join(read_output(cluster.transport, f"{array}_5", follow=True)) == b"5\n"


def test_only_the_owner_enters_and_only_owner_or_admin_reads(cluster):
    ann, bob = (cluster.api("POST", "/v1/tokens", {"user": user})["secret"] for user in ("ann", "bob"))
    job = cluster.http("POST", "/v1/jobs", {"jobs": [{"command": ["sleep", "600"]}]}, token=ann)[1]["ids"][0]
    cluster.wait_for(job, "running")
    step = f"/v1/jobs/{job}/steps/one"

    def statuses(method, path, body=None):
        return [cluster.http(method, path, body, token=token)[0] for token in (ann, bob, cluster.token)]

    assert statuses("GET", f"/v1/jobs/{job}/logs") == statuses("GET", f"/v1/jobs/{job}/hosts") == [200, 403, 200]
    assert statuses("PUT", step, {"command": ["cat"], "input": True}) == [200, 403, 403]
    assert statuses("POST", f"{step}/input", b"x") == statuses("GET", f"{step}/output") == [200, 403, 403]
    assert statuses("POST", f"{step}/control", {"signal": "TERM"}) == [200, 403, 403]


def test_a_repeated_step_request_takes_effect_once(cluster, tmp_path):
    job = running(cluster)
    step = f"/v1/jobs/{job}/steps/once"
    for _ in range(2):
        spec = {"command": ["sh", "-c", f"echo x >> {tmp_path}/ran; cat"], "input": True}
        assert cluster.http("PUT", step, spec, to=cluster.followers()[0])[0] == 200
        assert cluster.http("POST", f"{step}/input?offset=0&wait=5", b"abc")[1]["received"] == 3
    cluster.http("POST", f"{step}/input?offset=3&close=1", b"")
    reader = RemoteStep(cluster.transport, job, 1, "", "once")
    assert (b"".join(data for _, data in reader.output()), reader.exit_code) == (b"abc", 0)
    assert (tmp_path / "ran").read_text() == "x\n"
    assert cluster.http("PUT", f"/v1/jobs/{job}/steps/a%20b", {"command": ["true"]})[0] == 400
    with pytest.raises(NotFound, match="no step"):
        RemoteStep(cluster.transport, job, 1, "", "other").read()


def test_exec_from_outside(cluster):
    job = running(cluster, tasks=2, tasks_per_host=1)
    script = "echo $HASCHED_JOB_ID $HASCHED_HOST; tr a b >&2; exit 3"
    done = cluster.run("exec", "--job", job, "--host", "w2", "--", "sh", "-c", script, input="aa", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (3, f"{job} w2\n", "bb")
    missing = cluster.run("exec", "--job", job, "--", "no-such-command", check=False)
    assert (missing.returncode, "no-such-command" in missing.stderr) == (127, True)
    with Watched(cluster, "exec", "--job", job, "--", "sh", "-c", "echo pid $$; exec sleep 600") as step:
        pid = int(step.expect(r"pid (\d+)\n")[1])
        step.process.send_signal(signal.SIGINT)
        assert step.finish() == 130
    wait_until(lambda: not is_alive(pid))
    cluster.cancel_all()
    assert "only a running job" in cluster.run("exec", "--job", job, "--", "true", check=False).stderr
    assert "not inside a job" in cluster.run("exec", "--", "true", check=False).stderr


def test_exec_from_inside_needs_no_config(cluster):
    inner = "for h in w1 w2; do HASCHED_CONFIG=/nowhere hasched exec --host $h -- printenv HASCHED_HOST; done"
    token = cluster.api("POST", "/v1/tokens", {"user": "ann"})["secret"]
    done = cluster.run("run", *BOTH_HOSTS, "--", "sh", "-c", inner, env={"HASCHED_TOKEN": token})
    assert done.stdout == "w1\nw2\n"


@pytest.mark.parametrize("command", ["run", "exec"])
def test_a_terminal_has_its_size_input_and_ctrl_c(cluster, command):
    where = ("--job", running(cluster)) if command == "exec" else ()
    with Watched(cluster, command, *where, "--pty", "--", "sh", "-c", "stty size; exec sh", size=(33, 101)) as shell:
        shell.expect("33 101")
        shell.resize(20, 50)
        shell.type("until [ \"$(stty size)\" = '20 50' ]; do sleep 0.05; done; echo re''sized\n")
        shell.expect("resized")
        shell.type("sh -c 'echo a\"\"sleep; exec sleep 600'\n")
        shell.expect("asleep")
        shell.type("\x03")
        shell.expect(r"\^C")
        shell.type("echo code $?\n")
        shell.expect("code 130")
        assert termios.tcgetattr(shell.theirs) != shell.modes
        shell.type("exit 5\n")
        assert shell.finish() == 5
        assert termios.tcgetattr(shell.theirs) == shell.modes
