"""The commands that users run, on a live cluster."""

import csv
import io
import json
import os
import pty
import re
import subprocess
import time
from contextlib import suppress

import pytest

from hasched import Client
from hasched.state.store import KEEP_ENDED
from tests.support.cluster import HASCHED, Cluster, clean_environment, wait_until

SLEEP = ("--", "sleep", "600")
FAIL = ("--", "sh", "-c", "exit 3")


def shell(line):
    return "--", "sh", "-c", line


def gate(name):
    """A command that runs until the file `name` exists."""
    return shell(f"until [ -e {name} ]; do sleep 0.05; done")


def test_arguments_and_surroundings_reach_the_job_unchanged(cluster, tmp_path):
    odd = b"a b\n'\"$x\xff\xe6\x97\xa5"
    line = 'printf "%s|" "$1" "$ODD" "$PWD" "$(umask)" "${HASCHED_TOKEN-none}"'
    env = {"ODD": os.fsdecode(odd), "HASCHED_TOKEN": cluster.token}
    done = cluster.run("run", *shell(line), "sh", odd, env=env, cwd=tmp_path, umask=0o027, text=False)
    assert done.stdout == b"|".join([odd, odd, bytes(tmp_path), b"0027", b"none", b""])


def test_run_exits_with_the_jobs_code(cluster):
    done = cluster.run("run", *shell("echo out; echo err >&2; exit 7"), check=False)
    assert (done.returncode, done.stdout) == (7, "out\n")
    assert "err\n" in done.stderr


def test_run_says_once_why_a_job_could_not_start(cluster):
    done = cluster.run("run", "--", "no-such-command", check=False)
    assert (done.returncode, done.stderr.count("command not found")) == (127, 1)


def test_run_can_pass_its_input_on(cluster):
    assert cluster.run("run", "--pipe", "--", "tr", "a-z", "A-Z", input="abc").stdout == "ABC"


def test_a_script_with_slurm_directives(cli, tmp_path):
    script = tmp_path / "job.sh"
    script.write_bytes(
        b"\xef\xbb\xbf#!/bin/sh\r\n#SBATCH -J fit -c 2 # two\r\necho $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $1\r\n"
    )
    job = cli.submit("--wait", "-c", "3", "job.sh", "arg")
    assert (tmp_path / f"slurm-{job}.out").read_text() == "fit 3 arg\n"
    assert cli("show", job, "--script").out.startswith("#!/bin/sh\n#SBATCH")


def test_a_script_with_lsf_directives(cli, tmp_path):
    (tmp_path / "job.sh").write_text(
        '#BSUB -J "part[4-5]" -o out.%J.%I\n#BSUB -R "span[hosts=1]"\necho $LSB_JOBINDEX\n'
    )
    job = cli.submit("--wait", "job.sh")
    assert [(tmp_path / f"out.{job}.{index}").read_text() for index in (4, 5)] == ["4\n", "5\n"]


def test_the_cluster_takes_what_the_translators_make(cli, cluster, tmp_path):
    cluster.apply_config('[resources.matlab]\nscope = "shared"\ntotal = 4\n[resources.fpga]\ntotal = 2\n')
    (tmp_path / "job.sh").write_text("#SBATCH -N2 -n3 --gres=gpu:1,fpga:2 -L matlab:3 --mem=100M -w w[1-2]\ntrue\n")
    job = cli.json("show", cli.submit("--wait", "job.sh"))
    assert [(len(share["gpus"]), share["mem_mb"], share["amounts"]["fpga"]) for share in job["allocation"]] == [
        (1, 100, 2)
    ] * 2
    assert (job["tasks"], job["attempts"][0]["shared"]) == (3, {"matlab": 3})


def test_a_key_a_dry_run_and_a_job_that_never_fits(cli):
    first = cli.submit("--key", "once", "--hold", *SLEEP)
    assert cli.submit("--key", "once", "--hold", *SLEEP) == first
    assert "once" in cli("submit", "--key", "once", *FAIL, code=1).err
    assert "sleep 600" in cli("submit", "--dry-run", *SLEEP).out
    assert "nosuch" in cli("submit", "--dry-run", "-q", "nosuch", *SLEEP, code=1).err
    cli("submit", "--strict", "-c", "99", *SLEEP, code=1)
    accepted = cli("submit", "-c", "99", *SLEEP)
    assert accepted.out == f"{first + 1}\n"
    assert accepted.err.startswith("warning: ")
    wait_until(lambda: "never_fits" in cli("why", first + 1).out)


def test_wait_tells_how_jobs_ended(cli):
    good, bad, held = cli.submit("--", "true"), cli.submit(*FAIL), cli.submit("--hold", *SLEEP)
    assert cli("wait", good).err == ""
    assert f"job {bad} ended failed: exit code 3" in cli("wait", good, bad, code=1).err
    assert cli.json("wait", good, held, "--timeout", "0.1s", code=124)["counts"] == {"done": 1, "held": 1}
    assert "999999999" in cli("wait", 999999999, code=1).err


def test_wait_draws_a_bar_on_a_terminal(cli, cluster):
    job = cli.submit("--array", "1-3", "--", "true")
    ours, theirs = pty.openpty()
    with subprocess.Popen([*HASCHED, "wait", str(job)], env=cluster.env | {"TERM": "xterm"}, stderr=theirs) as waiting:
        os.close(theirs)
        drawn = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                drawn += data
    os.close(ours)
    assert waiting.returncode == 0
    assert b"3/3" in drawn


def test_arrays(cli, cluster):
    job = cli.submit("--array", "1-7:2%1", "--hold", *shell("echo part $HASCHED_ARRAY_INDEX"))
    assert [row[0] for row in cli("jobs").rows] == ["ID", f"{job}_[1-7:2%1]"]
    assert [row[0] for row in cli("jobs", "--expand", "--no-header").rows] == [
        f"{job}_{index}" for index in (1, 3, 5, 7)
    ]
    cli("cancel", f"{job}_3")
    cli("release", job)
    assert cli.json("wait", job, code=1)["counts"] == {"done": 3, "cancelled": 1}
    assert cluster.run("logs", f"{job}_5").stdout == "part 5\n"
    assert f"element 5 of array {job}" in cli("show", f"{job}_5").out


def test_dependencies(cli, cluster):
    bad = cli.submit("--hold", *FAIL)
    kinds = ("--after", "--after-failed", "--after-any", "--after-started")
    jobs = [cli.submit(kind, bad, "--", "true") for kind in kinds]
    wait_until(lambda: "dependency" in cli("why", jobs[0]).out)
    cli("release", bad)
    assert [cluster.wait_for(job)["state"] for job in jobs] == ["cancelled", "done", "done", "done"]
    assert str(bad) in cluster.job(jobs[0])["reason"]
    assert "999999999" in cli("submit", "--after", 999999999, "--", "true", code=1).err


def test_dependencies_on_elements(cli):
    first = cli.submit("--array", "0-1", *shell("exit $HASCHED_ARRAY_INDEX"))
    second = cli.submit("--array", "0-1", "--after-each", first, "--", "true")
    cli("wait", cli.submit("--after", f"{first}_0", "--", "true"), f"{second}_0")
    assert "cancelled" in cli("wait", f"{second}_1", code=1).err


def test_a_singleton_waits_for_its_namesake(cli, cluster, tmp_path):
    first = cli.submit("--name", "only", *gate("go"))
    second = cli.submit("--name", "only", "--singleton", "--", "true")
    cli("wait", cli.submit("--", "true"))
    assert cluster.job(second)["state"] == "pending"
    (tmp_path / "go").touch()
    cli("wait", first, second)


def test_retries_a_begin_time_and_a_time_limit(cli, cluster):
    begin = time.time() + 1
    later = cli.submit("--begin", f"@{begin}", "--", "true")
    limited = cli.submit("-t", "1s", *SLEEP)
    lucky = cli.submit("--retries", "5", *shell("[ $HASCHED_ATTEMPT = 3 ]"))
    unlucky = cli.submit("--retries", "1", *FAIL)
    ends = [cluster.wait_for(job) for job in (later, limited, lucky, unlucky)]
    assert [(job["state"], job["attempt"]) for job in ends] == [("done", 1), ("timeout", 1), ("done", 3), ("failed", 2)]
    assert ends[0]["started"] >= begin - 0.001


def test_hold_update_and_release(cli, cluster):
    job = cli.submit("-n", "2", "--begin", "now+1d", "--", "true")
    cli("hold", job)
    assert cli("why", job).out.startswith(f"Job {job} is held")
    cli("update", job, "--begin", "now", "-c", "2", "--name", "renamed")
    cli("release", job)
    ended = cluster.wait_for(job, "done")
    assert (ended["name"], ended["tasks"], ended["cpus"]) == ("renamed", 2, 4)
    assert f"job {job} was not held" in cli("hold", job, code=1).err
    assert "is not waiting" in cli("why", job).out
    assert "has ended" in cli("cancel", job).err
    assert "999999999" in cli("cancel", job, 999999999, code=1).err


def test_an_update_can_lift_a_throttle_or_a_dependency_and_restate_memory(cli, cluster):
    held = cli.submit("--hold", *SLEEP)
    job = cli.submit("--array", "1-2%1", "--after", held, "--mem-per-host", "1G", *SLEEP)
    cli("update", job, "--throttle", "0", "--no-dependencies", "--mem", "50M")
    assert [cluster.wait_for(f"{job}_{index}", "running")["mem_mb"] for index in (1, 2)] == [50, 50]


def test_signal_suspend_resume_requeue_and_cancel(cli, cluster, tmp_path):
    job = cli.submit(*shell("trap 'touch got' USR1; touch ready$HASCHED_ATTEMPT; while :; do sleep 0.05; done"))
    wait_until((tmp_path / "ready1").exists)
    cli("signal", "USR1", job, "--to", "main")
    wait_until((tmp_path / "got").exists)
    cli("suspend", job)
    cluster.wait_for(job, "suspended")
    cli("resume", job)
    cluster.wait_for(job, "running")
    cli("requeue", job)
    wait_until((tmp_path / "ready2").exists)
    lingered = cli("cancel", job)
    assert cluster.job(job)["state"] == "cancelled" or "still being stopped" in lingered.err
    assert cluster.wait_for(job)["attempt"] == 2
    events = cli("show", job).out.partition("Events:")[2].lower()
    assert all(word in events for word in ("submitted", "suspended", "requeue", "cancel"))


def test_a_selection_spares_other_users_unless_it_names_them(cli, cluster):
    cluster.apply_config("[queues.normal]\ndefault = true\n[queues.other]\n")
    options = (["--name", "x"], ["-q", "other"], [], ["--name", "x", "--user", "ada"], ["--user", "bo"])
    jobs = [cli.submit("--hold", *each, *SLEEP) for each in options]
    for selection, job in zip(
        (["--name", "x"], ["-q", "other"], ["--mine"], ["-u", "ada"], ["--all-users"]), jobs, strict=True
    ):
        assert cli.json("cancel", *selection)["ids"] == [job]
    assert cli("cancel", "--mine").out == "0 jobs cancelled\n"


def test_listings_keep_hostile_text_harmless(cli, cluster):
    name = "=cmd|'x',\x1b[2J\nend"
    good, bad = cli.submit("--name", name, "--", "true"), cli.submit("--name", name, *FAIL)
    cli("wait", good, bad, code=1)
    for words in (["history", "--name", name], ["jobs", good, bad], ["show", good]):
        text = cli(*words).out
        assert "\\x1b[2J\\nend" in text
        assert "\x1b" not in text
    assert [job["id"] for job in cli.json("history", "--name", name, "--since", "1h")["jobs"]] == [bad, good]
    (row,) = csv.DictReader(io.StringIO(cli("history", "--name", name, "--state", "failed", "--mine", "--csv").out))
    assert (row["id"], row["exit_code"], row["name"][:5]) == (str(bad), "3", "'=cmd")
    assert cli("history", "--name", name, "--until", "1h", "--quiet").out == ""
    assert cli("history", "--name", name, "--user", "nobody", "--quiet").out == ""
    assert cli("jobs", "--name", name, "--quiet").out == ""
    assert "no job 999999999" in cli("jobs", good, 999999999, code=1).err


def test_a_long_listing_is_paged(cli, cluster):
    ids = []
    for count in (1000, 5):
        ids += cluster.api("POST", "/v1/jobs", {"jobs": [{"command": ["true"], "hold": True}] * count})["ids"]
    assert [job["id"] for job in json.loads(cli("jobs", "--json").out)["jobs"]] == ids
    assert cli("jobs", "--quiet", *ids).out.split() == list(map(str, ids))
    assert cli("jobs", "--quiet", "--limit", 300, *ids).out.split() == list(map(str, ids[:300]))
    assert len(cli("jobs", "--limit", 1002).rows) == 1003


@pytest.mark.slow
def test_jobs_that_have_left_memory_can_be_read_and_depended_on(offline, tmp_path, monkeypatch):
    with Cluster(tmp_path / "cluster") as cluster:
        monkeypatch.setenv("HASCHED_CONFIG", str(cluster.config_file))
        good, bad = offline.submit("--", "true"), offline.submit(*FAIL)
        array = offline.submit("--array", "0-1", *shell("exit $HASCHED_ARRAY_INDEX"))
        offline("wait", good, bad, array, code=1)
        later = Client(cluster.config_file).submit_many([["true"]] * KEEP_ENDED, hold=True, env=None)
        offline("cancel", "--mine")
        offline("wait", *later, code=1)

        assert "exit code 3" in offline("show", bad).out
        assert offline("history", "--state", "done", "--quiet").out.split()[-1] == str(good)
        offline.submit("--wait", "--after", f"{good},{array}_0", "--after-failed", bad, "--", "true")
        assert "cancelled" in offline("submit", "--wait", "--after", bad, "--", "true", code=1).err
        twins = offline.submit("--array", "0-1", "--after-each", array, "--", "true")
        offline("wait", f"{twins}_0")
        assert "cancelled" in offline("wait", f"{twins}_1", code=1).err


@pytest.mark.parametrize(
    ("line", "code", "out", "err"),
    [
        ("submit - <&-", 2, "", "hasched: the script in standard input is empty.*"),
        ("compat run sbatch <&-", 1, "", "sbatch: error: the script in standard input is empty"),
        ("run --pipe -- sh -c 'cat; echo end' <&-", 0, "end", "(hasched: job .* is waiting.*)?"),
        ("jobs >&-", 0, "", ""),
        ("submit -t 5 -- true 2>&-", 0, "[0-9]+", ""),
    ],
)
def test_a_closed_standard_stream_is_like_dev_null(cluster, line, code, out, err):
    words = ["sh", "-c", f'exec "$@" {line}', "sh", *HASCHED]
    env = clean_environment(HASCHED_CONFIG=str(cluster.config_file))
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == code, done.stderr
    assert re.fullmatch(out, done.stdout.strip())
    assert re.fullmatch(err, done.stderr.strip())


def test_an_element_may_be_named_with_leading_zeroes(cli):
    array = cli.submit("--hold", "--array", "1-9", "--", "true")
    assert cli("jobs", f"{array}_007", "--no-header").rows[0][0] == f"{array}_7"


def test_a_listing_names_the_jobs_that_do_not_exist_whatever_its_filters(cli):
    held = cli.submit("--hold", "--array", "1-2", *SLEEP)
    for words in (["history"], ["history", "--json"], ["jobs", "--state", "done"], ["jobs", "--expand"]):
        assert cli(*words, held, 999999999, f"{held}_7", code=1).err.endswith(f"no job 999999999, {held}_7\n")
        assert cli(*words, held, f"{held}_2").err == ""


def test_only_a_line_feed_ends_a_line(cli, cluster, tmp_path):
    (tmp_path / "job.sh").write_text("printf 'a\\n\\n1%%\\r2%%\\r\\nb\\rc\\n' # \f\nprintf 'a\\nb\\rc' >&2\n")
    job = cli.submit("--wait", "job.sh")
    tails = [cluster.run("logs", job, "--tail", lines, text=False) for lines in (1, 3, 9)]
    assert [done.stdout for done in tails] == [b"b\rc\n", b"\n1%\r2%\r\nb\rc\n", b"a\n\n1%\r2%\r\nb\rc\n"]
    assert [done.stderr for done in tails] == [b"b\rc", b"a\nb\rc", b"a\nb\rc"]
    assert "2 lines" in cli("submit", "--dry-run", "job.sh").out
