"""What a job that came through `sbatch` gets, and the commands about users and shares, on a live cluster."""

import json
import os
import re
import time

from hasched.client import routes
from hasched.client.errors import Refused
from hasched.compat.slurm import sinfo, squeue
from tests.support.cluster import wait_until

SITE = """
[queues.main]
default = true
default_time = "1h"
[queues.short]
default_time = "5m"
max_time = "2h"
[projects.lab]
shares = 3
[projects.other]
users = ["bob"]
[users.ann]
project = "lab"
[qos.high]
priority = 5
[limits.each]
per = ["user"]
cpus = 6
jobs = 40
"""


def test_a_job_has_only_the_variables_that_it_asked_for(call, tmp_path):
    def variables(options):
        call(f"sbatch -W -o out {options} --wrap env")
        pairs = (line.partition("=")[::2] for line in (tmp_path / "out").read_text().splitlines())
        return {
            name[6:]: value for name, value in pairs if re.match("SLURM_(NTASKS|MEM|CPUS_PER|GPUS$|DIST|TASKS)", name)
        }

    # As in a job that submits another.
    os.environ.update(SLURM_JOB_ID="1", SLURM_NTASKS="9", SLURM_GPUS="9", SLURM_DISTRIBUTION="cyclic")
    assert variables("--exclusive -c2") == {"CPUS_PER_TASK": "2", "TASKS_PER_NODE": "2"}
    assert variables("-G1 --cpus-per-gpu=2") == {"GPUS": "1", "CPUS_PER_GPU": "2", "TASKS_PER_NODE": "2"}
    assert variables("-N2 -n9 -O --mem=50 -m plane=2") == {
        "NTASKS": "9",
        "TASKS_PER_NODE": "5,4",
        "MEM_PER_NODE": "50",
        "DISTRIBUTION": "plane",
        "DIST_PLANESIZE": "2",
    }


def test_a_login_shell_keeps_the_commands(sh, tmp_path, bin_folder):
    (tmp_path / ".bash_profile").write_text("PATH=/usr/bin:/bin\nactivate() { echo active; }\n")
    (tmp_path / "a.sh").write_text('#!/bin/bash -l\nactivate; type -p srun; echo "$1" ${0##*/} $LINENO\n')
    (tmp_path / "b.sh").write_text("#!/bin/bash\n. /etc/profile; PATH=/usr/bin:/bin\nscontrol show hostnames n1\n")
    sh("export HOME=$PWD; sbatch -W -o a a.sh 'x y' & sbatch -W -o b b.sh; wait")
    assert (tmp_path / "a").read_text().splitlines() == ["active", f"{bin_folder}/srun", "x y a.sh 2"]
    assert (tmp_path / "b").read_text() == "n1\n"


def test_without_the_submitters_variables_a_job_has_those_of_a_login(sh, tmp_path, bin_folder):
    (tmp_path / ".bash_profile").write_text(
        "echo banner; read; cd /; export A=login B='two\nlines' PATH=/opt/x:/usr/bin:/bin\n"
        "module() { echo loaded $1; }; export -f module\n"
    )
    (tmp_path / "a.sh").write_text("#!/bin/bash\nmodule m; echo $A $B ${C-no} $PWD $PATH | cut -d: -f1,2; cat\n")
    sh("echo input > in; C=1 HOME=$PWD SHELL=/bin/bash sbatch -W -i in -o out --export=A=named a.sh")
    assert (tmp_path / "out").read_text().splitlines() == [
        *("loaded m", f"named two lines no {tmp_path} {bin_folder}:/opt/x", "input")
    ]


def test_a_script_that_asks_whether_it_is_sourced_is_not(sh, tmp_path):
    (tmp_path / "a.sh").write_text("#!/bin/bash -l\n(return 0 2>/dev/null) || scontrol show hostnames n1\n")
    sh("HOME=$PWD sbatch -W -o out a.sh")
    assert (tmp_path / "out").read_text() == "n1\n"


def test_the_submitters_tmpdir_is_kept_where_it_can_be(call, tmp_path):
    def tmpdir(**variables):
        os.environ.update(variables)
        call("""sbatch -W -o out --wrap '[ $TMPDIR = $HASCHED_TMPDIR ] && echo private || ls -d $TMPDIR'""")
        return (tmp_path / "out").read_text().strip()

    assert tmpdir(TMPDIR=f"{tmp_path}/new") == f"{tmp_path}/new"
    assert tmpdir(TMPDIR="/tmp/") == tmpdir(TMPDIR="/dev/null/no") == "private"
    assert tmpdir(TMPDIR=f"{tmp_path}/new", HASCHED_TMPDIR=f"{tmp_path}/new") == "private"


def test_no_line_is_lost_where_an_array_writes_one_file(call, tmp_path):
    assert "put %a in its name" in call("sbatch -W -a 1-4%1 -o out --wrap 'echo $SLURM_ARRAY_TASK_ID'").err
    assert (tmp_path / "out").read_text().split() == ["1", "2", "3", "4"]


def test_a_range_of_hosts_takes_what_is_free(call, cluster):
    cluster.wait_for(call.sbatch("-w w1 -c4 --wrap 'exec sleep 99'"), "running")
    job = call.sbatch("-H -N 1-40 --ntasks-per-node=3 --tmp=1M --wrap true")
    assert "NumNodes=1-40" in call(f"scontrol show job {job}").out
    call(f"scontrol release {job}")
    assert [(share["host"], share["tasks"]) for share in cluster.wait_for(job)["allocation"]] == [("w2", 3)]


def test_whole_hosts_come_with_their_gpus_within_the_limits(call, cluster):
    cluster.apply_config("[limits.gpus]\ngpus = 3")
    first = cluster.wait_for(call.sbatch("--exclusive --wrap 'exec sleep 99'"), "running")
    second = call.sbatch("--exclusive --gres=gpu:1 --wrap true")
    assert first["gpus"] == 2
    wait_until(lambda: call(f"squeue -hj {second} -o %r").out == "AssociationResourceLimit\n")


def test_no_time_limit_is_the_most_that_the_queue_allows(call, cluster):
    cluster.apply_config(SITE)
    jobs = [call.sbatch(f"-H {options} --wrap true") for options in ("", "-t 0", "-t UNLIMITED -p short")]
    listing = f"squeue -h -S i -o %l -j {','.join(map(str, jobs))}"
    assert call(listing).lines == ["1:00:00", "UNLIMITED", "2:00:00"]
    call(f"scontrol update JobId={jobs[0]} TimeLimit=UNLIMITED")
    assert call(listing).lines[0] == "UNLIMITED"


def test_a_job_that_ended_long_ago_is_known_only_to_sacct(call, monkeypatch):
    job = call.sbatch("-W --wrap true")
    call(f"squeue -j {job}")
    later = time.time() + 301
    monkeypatch.setattr("time.time", lambda: later)
    for command in (f"squeue -j {job}", f"squeue -t all -j {job}", f"scontrol show job {job}"):
        assert "Invalid job id specified" in call(command, 1).err
    assert call(f"sacct -nXP -j {job} -o state").lines == ["COMPLETED"]


def test_an_admins_hold_is_told_from_a_users(call, cluster):
    (job,) = cluster.api("POST", "/v1/jobs", {"user": "ann", "jobs": [{"command": ["true"], "hold": True}]})["ids"]
    assert call(f"squeue -hj {job} -o %r").lines == ["JobHeldUser"]
    call(f"scontrol hold {job}")
    assert call(f"squeue -hj {job} -o %r").lines == ["JobHeldAdmin"]


def test_updates_keep_what_is_shown_true(call, cluster):
    job = call.sbatch("-H --mem-per-cpu=100 --gres=gpu:1 --tmp=1M --wrap true")
    call(f"scontrol update JobId={job} CPUsPerTask=3 Gres=gpu:2")
    assert call(f"squeue -hj {job} -o '%m %b %d'").out == "100M gres:gpu:2 1M\n"
    assert [cluster.job(job)[key] for key in ("mem_mb", "gpus")] == [300, 2]
    cluster.api("PATCH", f"/v1/jobs/{job}", {"changes": {"mem_mb": 70}})
    assert "MinMemoryNode=70M" in call(f"scontrol show job {job}").out


def test_a_requeued_job_can_be_held_and_its_attempts_listed(call, cluster):
    job = call.sbatch("--wrap 'exec sleep 99'")
    cluster.wait_for(job, "running")
    call(f"scontrol requeuehold {job}")
    cluster.wait_for(job, "held")
    assert call(f"sacct -nXPD -j {job} -o state").lines == ["REQUEUED", "PENDING"]


def test_scancel_narrows_by_options_and_variables(call, cluster):
    jobs = [call.sbatch(f"-H -A {account} -J {name} --wrap true") for account, name in ("ax", "ay", "bx")]
    os.environ["SCANCEL_NAME"] = "x"
    assert call("scancel -v -A a").err == f"scancel: Terminating job {jobs[0]}\n"
    assert "no cluster other" in call(f"scancel -M other {jobs[2]}", 1).err
    call("scancel -A nobody")
    assert [cluster.job(job)["state"] for job in jobs] == ["cancelled", "held", "held"]


def test_sbatch_works_with_a_controller_that_knows_no_options_as_given(call, cluster, monkeypatch):
    submit = routes.SUBMIT.call

    def as_before(transport, body, **options):
        if b'"as_given"' in body:
            raise Refused("Object contains unknown field `as_given` - at `$.jobs[0]`", 400, "invalid")
        return submit(transport, body, **options)

    monkeypatch.setattr(routes.SUBMIT, "call", as_before)
    assert cluster.job(call.sbatch("-H -c2 --mem-per-cpu=10 --wrap true"))["mem_mb"] == 20


def test_every_field_and_json(call, cluster):
    ended, running = call.sbatch("--wrap 'exit 3'"), call.sbatch("-G1 --wrap 'exec sleep 99'")
    waiting = call.sbatch("-H -a 1-3 -N1-2 --wrap true")
    cluster.wait_for(ended), cluster.wait_for(running, "running")
    ids = f"{ended},{running},{waiting}"
    assert len(call(f"squeue -h -t all -j {ids} -O {','.join(squeue.FIELDS)}").lines) == 3
    assert len(call(f"sinfo -hN -O {','.join(sinfo.FIELDS)}").lines) == 2
    queued = {job["job_id"]: job for job in json.loads(call(f"squeue --json -j {ids}").out)["jobs"]}
    assert (queued[ended]["exit_code"], queued[waiting]["array_task_string"]) == (3 << 8, "1-3")
    assert re.fullmatch(r"gpu:1\(IDX:[01]\)", *queued[running]["gres_detail"])
    (recorded,) = json.loads(call(f"sacct --json -j {ended}").out)["jobs"]
    assert recorded["exit_code"] == {"status": "ERROR", "return_code": 3} == recorded["steps"][0]["exit_code"]
    assert sum(node["alloc_cpus"] for node in json.loads(call("sinfo --json").out)["nodes"]) == 1


def test_accounts_and_shares_come_from_the_config(call, cluster):
    assert call("sacctmgr -n -s list user format=account%256").out == call("sshare -nU -o Account").out == ""
    cluster.apply_config(SITE)
    assert call("sacctmgr -nP show assoc user=ann,bob format=Account,User,GrpTRES,MaxJobs,QOS").lines == [
        *("|bob|cpu=6|40|high,normal", "lab|ann|cpu=6|40|high,normal"),
        *("lab|bob|cpu=6|40|high,normal", "other|bob|cpu=6|40|high,normal"),
    ]
    assert call("sacctmgr -nP show user ann format=User,DefaultAccount").lines == ["ann|lab"]
    assert call("sacctmgr -nP show qos format=Name,Priority").lines == ["normal|0", "high|5"]
    call("sbatch -W -A lab -c4 --wrap 'sleep 1'")
    account, own = (line.split("|") for line in call("sshare -nP -A lab").lines)
    assert account[:4] == ["lab", "", "3", "0.750000"] and int(own[4]) >= 4 and float(own[6]) < 0.5
    assert int(call("sreport -nP -t sec user top start=now-1hour end=now+1 accounts=lab format=Used").out) >= 4
    assert "Jobs running:   0" in call("sdiag").out


def test_sprio_gives_the_schedulers_order(call, cluster):
    cluster.wait_for(call.sbatch("-N2 -c4 --wrap 'exec sleep 99'"), "running")
    late, early = call.sbatch("--nice --wrap true"), call.sbatch("--wrap true")
    wait_until(lambda: call("sprio -h -S -Y -o '%i %Y %N'").lines == [f"{early} 2 0", f"{late} 1 100"], timeout=10)


def test_the_line_of_wrap_stays_with_the_job(call, cluster):
    short, long = call.sbatch("-H --wrap 'echo a=b; ls'"), call.sbatch(f"-H --wrap 'echo {'x' * 5000}'")
    call(f"scontrol update JobId={short} Nice=5")
    assert call(f"sacct -XnP -j {short} -o SubmitLine").out == "sbatch --wrap 'echo a=b; ls'\n"
    assert cluster.job(long)["as_given"] == [f"wrap=echo {'x' * 995}..."]
