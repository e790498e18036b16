"""The formats, states and exit codes that scripts parse, on a live cluster."""

import json
import os
import re
import socket

import pytest

from hasched import Client
from hasched.compat import line
from tests.support.cluster import wait_until

QUEUES = """
[queues.main]
default = true
max_time = "1d"
[queues.small]
hosts = ["w2"]
"""


def test_sbatch_runs_a_script_with_its_arguments_and_variables(sh, tmp_path):
    (tmp_path / "e.sh").write_bytes(
        b"\xef\xbb\xbf#!/bin/bash\r\n#SBATCH -J inscript -A lab # why not\r\n#SBATCH -c 2 --mem=200M --hint=x\r\n"
        b'greet "$@" $SLURM_JOB_NAME $SLURM_JOB_ACCOUNT $SLURM_CPUS_PER_TASK $SLURM_JOBID\r\nexit 7\r\n'
    )
    done = sh(
        'greet() { echo "$*"; }; export -f greet; SBATCH_ACCOUNT=env SBATCH_JOB_NAME=env sbatch -W -J cli e.sh a b',
        code=7,
    )
    job = re.fullmatch(r"Submitted batch job (\d+)\n", done.stdout)[1]
    assert "sbatch: warning: e.sh:3: --hint is ignored" in done.stderr
    assert (tmp_path / f"slurm-{job}.out").read_text() == f"a b cli env 2 {job}\n"


def test_a_script_on_standard_input_finds_the_commands_without_the_submitters_environment(sh, tmp_path):
    sh("A=1 sbatch -W --export=NONE -N2 -o out", given='echo "[$A]"; scontrol show hostnames\n')
    assert sorted((tmp_path / "out").read_text().split()) == ["[]", "w1", "w2"]


def test_soft_limits_follow_the_submitter_and_then_the_script(sh, tmp_path):
    script = 'ulimit -n; ulimit -s; ulimit -S -n 555; srun bash -c "ulimit -n"'
    sh(f"ulimit -S -n 777 -s 4000; sbatch -W --export=NONE -o out --wrap '{script}'")
    assert (tmp_path / "out").read_text().split() == ["777", "4000", "555"]
    sh("ulimit -S -n 777 -s 4000; sbatch -W --propagate=STACK -o out --wrap 'ulimit -n; ulimit -s'")
    files, stack = (tmp_path / "out").read_text().split()
    assert (files != "777", stack) == (True, "4000")
    assert (
        sh("ulimit -S -n 777; hasched run --no-env -- sh -c 'ulimit -n; env | grep -c RLIMITS; true'").stdout
        == "777\n0\n"
    )


def test_a_job_does_not_get_the_srun_of_another_scheduler(sh, bin_folder, tmp_path):
    sh(f"cp /bin/false srun; PATH=$PWD:$PATH {bin_folder}/sbatch -W -o out --wrap 'srun echo ours'")
    assert (tmp_path / "out").read_text() == "ours\n"


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("-c99", 1, "Batch job submission failed"),
        ("--mem=100T", 1, "Batch job submission failed"),
        ("-N9", 1, "it needs 9 hosts, and 2 of 2 hosts could run it"),
        ("-pnope", 1, "nope"),
        ("-Cnope", 1, "nope"),
        ("-wnope", 1, "Batch job submission failed"),
        ("-tabc", 255, "not a time limit"),
        ("--bogus", 255, "unknown option --bogus"),
        ("--reboot", 255, "--reboot is not supported"),
    ],
)
def test_sbatch_refuses(call, options, code, message):
    done = call(f"sbatch {options} --wrap true", code)
    assert (done.out, done.err[:15]) == ("", "sbatch: error: ")
    assert message in done.err


def test_test_only_submits_nothing(call):
    assert call("sbatch --test-only -H -J tested --wrap true").out == ""
    assert call("squeue -h -n tested").out == ""


def test_waiting_gives_the_highest_code_of_an_array(call):
    call("sbatch -W -a 1-3 --wrap 'exit $SLURM_ARRAY_TASK_ID'", 3)


def test_how_jobs_ended(call, cluster, tmp_path):
    (tmp_path / "late.sh").write_text("#HASCHED -t 1s\nexec sleep 99")
    options = ["--wrap true", "--wrap 'exit 3'", "--wrap 'kill -9 $$'", "late.sh"]
    done, failed, killed, late = jobs = [call.sbatch(f"-A lab {each}") for each in options]
    for job in jobs:
        cluster.wait_for(job)
    ids = ",".join(map(str, jobs))
    assert call(f"sacct -nPj {ids} -o jobid,state,exitcode").lines == [
        *(f"{done}|COMPLETED|0:0", f"{done}.batch|COMPLETED|0:0", f"{failed}|FAILED|3:0", f"{failed}.batch|FAILED|3:0"),
        *(
            f"{killed}|FAILED|0:9",
            f"{killed}.batch|CANCELLED|0:9",
            f"{late}|TIMEOUT|0:0",
            f"{late}.batch|CANCELLED|0:15",
        ),
    ]
    queue = cluster.job(failed)["queue"]
    assert call(f"sacct -X -j {failed}").lines == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        f"{failed:<12}       wrap {queue:>10}        lab          1     FAILED      3:0 ",
    ]
    assert call(f"sacct -nXj {ids} -s F,TO -o jobidraw%-1").out.count("\n") == 3
    assert call(f"squeue -hj {done}").out == ""
    rows = [row.split() for row in call("squeue -O JobArrayID,StateCompact,Reason -t all --me").lines]
    assert all(len(row) == 3 for row in rows)
    assert [row[1:] for row in rows if row[0] in ids.split(",")] == [
        *(["CD", "None"], ["F", "NonZeroExitCode"], ["F", "JobLaunchFailure"], ["TO", "TimeLimit"])
    ]


def test_a_job_that_ran_out_of_memory(call, cluster):
    job = call.sbatch("""--mem=20M --wrap 'python -c "import time; a = b\\"x\\" * 10**8; time.sleep(99)"'""")
    cluster.wait_for(job)
    assert call(f"sacct -nXPj {job} -o state").lines == ["OUT_OF_MEMORY"]


def test_a_users_words_do_not_change_the_state_that_is_shown(call, cluster):
    job = call.sbatch("-o '/dev/null/its memory/out' --wrap true")
    follower = call.sbatch(f"-d afterok:{job} --wrap true")
    ended = cluster.wait_for(job)
    assert "its memory" in ended["reason"] and ended["outcome_code"] == "launch_failed"
    cluster.wait_for(follower)
    assert call(f"sacct -nXPj {job},{follower} -o state,reason").lines == [
        "FAILED|JobLaunchFailure",
        "CANCELLED|DependencyNeverSatisfied",
    ]


def test_a_controller_that_gives_no_codes_is_understood(call, cluster, monkeypatch):
    """As one of 0.1.0 does, in a rolling upgrade."""
    codes = ("outcome_code", "cancelled_by", "skipped_codes")

    def decode(response):
        return json.loads(response.body, object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k not in codes})

    monkeypatch.setattr("hasched.client.transport.decode", decode)
    failed, held = call.sbatch("--wrap 'exit 3'"), call.sbatch("-H --wrap true")
    assert "outcome_code" not in cluster.wait_for(failed)
    call(f"scancel {failed} {held}")
    assert call(f"sacct -nXPj {failed},{held} -o state,reason").lines == ["FAILED|NonZeroExitCode", "CANCELLED|None"]
    assert "it has ended failed" in call(f"scontrol hold {failed}", 1).err
    with Client(cluster.config_file) as client:
        assert (client.wait(failed).exit_code, client.get(failed).outcome_code) == (3, "")


def test_every_field_can_be_shown_for_every_kind_of_job(call, cluster):
    ended, running = call.sbatch("--wrap true"), call.sbatch("-N2 --gres=gpu:1 --mem=1G -t5 --wrap 'sleep 99'")
    waiting = call.sbatch(f"-N2 -a 1-3 -d afterok:{running} --wrap true")
    cluster.wait_for(ended), cluster.wait_for(running, "running")
    ids = f"{ended},{running},{waiting}"
    assert len(call(f"squeue -h -t all -j {ids} -o %all").lines) == 3
    assert len(call(f"sacct -nP -j {ids} -o {','.join(call('sacct -e').lines)}").lines) == 5
    assert len(call("sinfo -hN -o %all").lines) == 2
    assert call(f"squeue -hj {ids} -o '%i %D %b %m %l %E'").lines == [
        f"{waiting}_[1-3] 2 N/A 0 UNLIMITED afterok:{running}(unfulfilled)",
        f"{running} 2 gres:gpu:1 1G 5:00 (null)",
    ]
    assert call(f"squeue -hj {ids} -o %A -S -t").lines == [str(running), str(waiting)]


def test_an_array_waits_in_one_row_and_runs_in_many(call, cluster):
    array = call.sbatch("-J 'a b' -a 1-9:2%2 --wrap 'exec sleep 99'")
    expected = [f"{array}_[5,7,9%2] PD JobArrayTaskLimit", f"{array}_1 R None", f"{array}_3 R None"]
    wait_until(lambda: call("squeue -h -o '%i %t %r'").lines == expected, "two elements to run")
    header, first, *_ = call("squeue").lines
    assert header == "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)"
    assert first.endswith(" PD       0:00      1 (JobArrayTaskLimit)")
    call(f"scancel {array}_[7-11] {array}_99 99999999")
    assert call(f"squeue -hr -j {array} -o %K").lines == ["5", "1", "3"]
    assert call(f"sacct -nXP -j {array}_7 -o jobid,jobidraw").lines == [f"{array}_7|{array + 4}"]
    assert call(f"sacct -nXP -j {array} -s CA -o jobid").lines == [f"{array}_7", f"{array}_9"]
    call("scancel -n 'a b'")
    cluster.wait_for(array)
    assert call(f"sacct -nXP -j {array} -o state").lines == [f"CANCELLED by {os.getuid()}"] * 5
    assert call(f"sacct -nX -j {array}_1 -o state").lines == ["CANCELLED+ "]


def test_a_huge_array_is_listed_without_fetching_its_elements(call, cluster):
    array = call.sbatch("-a 0-199999%1 --wrap 'exec sleep 99'")
    cluster.wait_for(array + 1, "running")
    assert call("squeue -h -o '%i %t'").lines == [f"{array}_[1-199999%1] PD", f"{array}_0 R"]


def test_hold_release_update_requeue_and_show(call, cluster, tmp_path):
    job = call.sbatch("-H -J 'x\x1b' -o %j.log --wrap 'echo try $SLURM_RESTART_COUNT; exec sleep 99'")
    assert call(f"squeue -hj {job} -o '%T %r %j'").out == "PENDING JobHeldUser x\\x1b\n"
    call(f"scontrol hold {job}")
    call(f"scontrol update JobId={job} TimeLimit=23:00:00")
    call(f"scontrol update JobId={job} TimeLimit=+60")
    call(f"scontrol release {job}")
    log = tmp_path / f"{job}.log"
    wait_until(lambda: log.exists() and log.read_text() == "try\n")
    call(f"scontrol hold {job}")
    shown = call(f"scontrol show job {job}").out
    assert shown.startswith(f"JobId={job} JobName=x\\x1b\n   UserId=")
    assert {"JobState=RUNNING", "TimeLimit=1-00:00:00", "Requeue=1", "Restarts=0", f"StdOut={log}"} <= {*shown.split()}
    call(f"scontrol requeue {job}")
    wait_until(lambda: log.read_text().endswith("try 1\n"))
    first, notice, _ = log.read_text().splitlines()
    assert first == "try" and f"JOB {job} ON w" in notice and "DUE TO JOB REQUEUE" in notice
    assert "Restarts=1" in call(f"scontrol -o show jobid={job}").lines[0]


def test_jobs_that_do_not_exist(call):
    assert call("squeue -j 99999999", 1).err == "slurm_load_jobs error: Invalid job id specified\n"
    assert call("scontrol show job 99999999", 1).err == "slurm_load_jobs error: Invalid job id specified\n"
    assert "no such job" in call("scontrol requeue 99999999", 1).err
    assert call("sacct -nj 99999999").out == call("sacct -nj 1.0").out == call("sacct -n --job ''").out == ""


def test_scancel_takes_no_more_than_it_is_told_to(call, cluster):
    held, running = call.sbatch("-H --wrap true"), call.sbatch("--wrap 'exec sleep 99'")
    cluster.wait_for(running, "running")
    for nothing in ("scancel", "scancel ''", "scancel -u ''", "scancel -t ''"):
        assert "No job identification" in call(nothing, 1).err
    for nothing in ("scancel --me -n ''", "scancel --me -t CD", "scancel -u somebody-else", "scancel --me -p other"):
        call(nothing)
    assert cluster.job(held)["state"] == "held"
    call("scancel --me -t PD")
    assert (cluster.job(held)["state"], cluster.job(running)["stopping"]) == ("cancelled", False)
    call(f"scancel -Q {held}")


def test_another_users_job_is_not_cancelled_in_silence(call, cluster):
    job = call.sbatch("-H --wrap true")
    os.environ["HASCHED_TOKEN"] = cluster.api("POST", "/v1/tokens", {"user": "guest"})["secret"]
    for command, code in ((f"scancel {job}", 1), (f"scontrol release {job}", 1), (f"bkill {job}", 255)):
        assert "belongs to" in call(command, code).err
    assert call("squeue -h --me").out == call("sacct -n").out == ""


def test_sinfo_and_what_scontrol_shows_of_the_cluster(call, cluster):
    cluster.apply_config(QUEUES)
    assert call("sinfo").lines == [
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
        "main*        up 1-00:00:00      2   idle w[1-2]",
        "small        up   infinite      1   idle w2",
    ]
    cluster.wait_for(call.sbatch("-p small --wrap 'exec sleep 99'"), "running")
    assert call("sinfo -o %P").lines == ["PARTITION", "main*", "small"]
    assert call("sinfo -h -o '%D %C'").lines == ["2 1/7/0/8"]
    assert call("sinfo -hN -p main -o '%N %T %G'").lines == ["w1 idle gpu:2", "w2 mixed gpu:2"]
    assert "MaxTime=1-00:00:00" in call("scontrol show partition main").out
    assert "CPUAlloc=1 CPUEfctv=4 CPUTot=4" in call("scontrol show node w2").out
    assert re.search(r"^MinJobAge +=\ \d+ sec$", call("scontrol show config").out, re.MULTILINE)
    assert call("scontrol show hostnames n[08-10],x").lines == ["n08", "n09", "n10", "x"]
    assert call("scontrol show hostlist n1,n2,n3").lines == ["n[1-3]"]


@pytest.mark.parametrize("command", ["squeue", "squeue -hj 1", "sacct -X", "sinfo", "scancel 1", "bjobs"])
def test_without_a_leader_a_command_fails_and_lists_nothing(call, tmp_path, monkeypatch, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (tmp_path / "c.toml").write_text(f'endpoints = ["http://127.0.0.1:{closed.getsockname()[1]}"]\ntoken = "t"\n')
        os.environ["HASCHED_CONFIG"] = str(tmp_path / "c.toml")
        monkeypatch.setattr(line, "PATIENCE", 0.05)
        assert call(command, 255 if command == "bjobs" else 1).out == ""


def test_elements_that_overtook_a_long_array_are_not_listed_as_waiting(call, cluster):
    array = call.sbatch("-H -a 1-3000 -o /dev/null --wrap true")
    call(f"scontrol release {array}_[2-3]")
    for element in (array + 2, array + 3):
        cluster.wait_for(element, "done")
    assert call(f"squeue -hj {array} -o %i").lines == [f"{array}_[1,4-3000]"]
    assert call(f"sacct -nXP -j {array} -o jobid").lines == [f"{array}_[1,4-3000]", f"{array}_2", f"{array}_3"]


def test_naming_a_batch_step_hides_no_other_job(call):
    ended, held = call.sbatch("-W --wrap true"), call.sbatch("-H --wrap true")
    for jobs, expected in (
        (f"{ended}.batch", [f"{ended}.batch"]),
        (f"{ended}.batch,{held}", [f"{ended}.batch", f"{held}"]),
        (f"{ended} -j {ended}.batch", [f"{ended}", f"{ended}.batch"]),
    ):
        assert call(f"sacct -nP -o jobid -j {jobs}").lines == expected


def test_squeue_sorts_amounts_by_size(call):
    jobs = ",".join(str(call.sbatch(f"-H -t {minutes} --wrap true")) for minutes in (10, 0, 100, 9))
    for letter in "lL":
        rising = ["9:00", "10:00", "1:40:00", "UNLIMITED"]
        assert call(f"squeue -hj {jobs} -o %{letter} -S {letter}").lines == rising
        assert call(f"squeue -hj {jobs} -o %{letter} --sort -{letter}").lines == rising[::-1]
    array = call.sbatch("-H -a 9-10 --wrap true")
    assert call(f"squeue -hrj {array} -o %K -S K").lines == ["9", "10"]


def test_an_update_that_makes_no_sense_changes_nothing(call):
    job = call.sbatch("-H -t 10 --comment kept --wrap true")
    for change, cause in (
        ("Comment", "'Comment' has no value"),
        ("TimeLimit=-10", "has a time limit of 00:10:00"),
        ("TimeLimit=+UNLIMITED", "is not a time limit"),
    ):
        assert cause in call(f"scontrol update JobId={job} {change}", 1).err
    assert call(f"squeue -hj {job} -o '%k %l'").out == "kept 10:00\n"


@pytest.mark.parametrize(
    "command",
    [
        *(f"squeue -h -{letter}" for letter in "jutpnAw"),
        *(f"sacct -n {option}" for option in ("-j", "-u", "-s", "-r", "--name", "-A", "-N")),
        *(f"bjobs -{letter}" for letter in "uqPJ"),
        "squeue -h --me -u",
    ],
)
def test_an_empty_filter_matches_no_job(call, command):
    call.sbatch("-H --wrap true")
    assert call(f"{command} ''").out == ""


@pytest.mark.parametrize("entity", ["job", "node", "partition"])
def test_an_empty_name_shows_nothing(call, entity):
    call.sbatch("-H --wrap true")
    assert "is empty" in call(f"scontrol show {entity} ''", 1).err


def test_sinfo_takes_slurms_states_and_no_others(call, cluster):
    assert "'bogus' is not a state of a host" in call("sinfo -t idle,bogus", 1).err
    assert "did you mean 'idle'?" in call("sinfo -t ilde", 1).err
    cluster.wait_for(call.sbatch("-w w2 -c 4 --wrap 'exec sleep 99'"), "running")
    for states, hosts in (("IDLE", ["w1"]), ("allo,maint", ["w2"]), ("all", ["w[1-2]"]), ("down,resv", []), ("''", [])):
        assert call(f"sinfo -h -o %N -t {states}").lines == hosts


def test_several_names_pick_the_jobs_of_each(call):
    jobs = [str(call.sbatch(f"-H -J {name} --wrap true")) for name in ("one", "two", "three")]
    assert call("squeue -h -n one,two -o %i").lines == jobs[:2]
    assert call(f"sacct -nXP -j {','.join(jobs)} --name one --name three -o jobid").lines == jobs[::2]


def test_a_name_cannot_add_a_field_to_a_line_that_programs_split(call, cluster):
    spec = {"command": ["true"], "hold": True, "name": "a|COMPLETED;b"}
    (job,) = cluster.api("POST", "/v1/jobs", {"jobs": [spec]})["ids"]
    assert call(f"sacct -nXP -j {job} -o JobName,State").out == "a\\x7cCOMPLETED;b|PENDING\n"
    assert call(f"sacct -nXP --delimiter ';' -j {job} -o JobName,State").out == "a|COMPLETED\\x3bb;PENDING\n"
    assert call(f"squeue -hj {job} -o '%j|%T'").out == "a\\x7cCOMPLETED;b|PENDING\n"
    assert call(f"""bjobs -noheader -o "job_name stat delimiter='|'" {job}""").out == "a\\x7cCOMPLETED;b|PSUSP\n"
