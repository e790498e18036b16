import json
import os
import re
import shlex
import sys

from hasched.worker.facts import host_type
from tests.support.cluster import wait_until


def submitted(output, queue="default queue"):
    return int(re.match(rf"Job <(\d+)> is submitted to {queue} <\w+>\.\n", output)[1])


def test_bsub_takes_a_script_on_standard_input_or_by_name(sh, cluster, tmp_path):
    (tmp_path / "j.sh").write_text(
        "#BSUB -J fit -n 2 -W 10:00\n#BSUB -o %J.out\necho $LSB_JOBNAME $LSB_JOBID; exit 4\n"
    )
    for line in ("bsub -K < j.sh", "bsub -K j.sh"):
        job = submitted(sh(line, code=4).stdout)
        assert (tmp_path / f"{job}.out").read_text() == f"fit {job}\n"
        assert cluster.job(job)["time_limit"] == 36000


def test_a_command_is_a_line_for_the_shell(call, tmp_path):
    call("bsub -K 'echo a | tr a b > one'")
    call("bsub -K printf [%s] 'x  y' z '>' two")
    assert ((tmp_path / "one").read_text(), (tmp_path / "two").read_text()) == ("b\n", "[x  y][z]")
    assert "Job submission failed" in call("bsub -n 999 true", 255).err


def test_an_interactive_job(sh):
    assert sh("bsub -I 'tr a b; exit 3'", given="aa\n", code=3).stdout.endswith(">.\nbb\n")


def test_bjobs_and_bkill(call, cluster):
    cluster.apply_config("[queues.main]\ndefault = true\n")
    assert call("bjobs").err == "No unfinished job found\n"
    job = submitted(call("bsub -q main -n 2 -m w1 -J a-rather-long-name exec sleep 99").out, "queue")
    array = submitted(call("bsub -H -J 'part[1-3]' true").out)
    cluster.wait_for(job, "running")
    header, first, *_ = call("bjobs").lines
    assert header == "JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME"
    assert re.fullmatch(rf"{job} .* RUN   main  .* 2\*w1        \*long-name \w\w\w [ \d]\d \d\d:\d\d", first)
    assert " a-rather-long-name " in call(f"bjobs -w {job}").out
    assert call(f"bkill {array}[2]").out == f"Job <{array}[2]> is being terminated\n"
    assert call(f"""bjobs -noheader -o "id stat name delimiter=','" {array}""").lines == [
        *(f"{array},PSUSP,part[1]", f"{array},EXIT,part[2]", f"{array},PSUSP,part[3]")
    ]
    assert json.loads(call("bjobs -r -json -o jobid").out)["RECORDS"] == [{"JOBID": str(job)}]
    assert "must be specified" in call("bkill -q main ''", 255).err
    assert call("bkill -J 'pa*'").out == f"Job <{array}> is being terminated\n"
    assert call("bkill 0").out == f"Job <{job}> is being terminated\n"
    cluster.wait_for(job)
    assert call(f"bkill {job}", 255).err == f"Job <{job}>: Job has already finished\n"
    assert call("bjobs 99999999", 255).err == "Job <99999999> is not found\n"
    assert call("bkill 99999999", 255).err == "Job <99999999>: No matching job found\n"


def test_an_empty_condition_does_not_widen_bkill(call, cluster):
    job = submitted(call("bsub -H true").out)
    for line in ("bkill -q '' 0", "bkill -u '' 0", "bkill -J '' 0", "bkill -q '' -u all"):
        assert call(line, 255).err == "No matching job found\n"
    assert cluster.job(job)["state"] == "held"


def test_an_unknown_queue_is_named(call):
    for line in ("bjobs -q nope", "bkill -q nope 0"):
        assert call(line, 255).err == "nope: No such queue\n"
    assert call("bjobs -q normal").err == "No unfinished job found\n"


def held(call, options=""):
    return submitted(call(f"bsub -H {options} true").out)


def test_a_job_may_use_more_than_it_reserved_up_to_its_limit(call, cluster):
    eat = shlex.quote(f"{sys.executable} -IS -c 'import time; x = b\"x\" * (60 << 20); time.sleep({{}})'")
    options = ("-R rusage[mem=20]", "-R rusage[mem=20] -M 200", "-R rusage[mem=20] -M 40", "-M 40")
    jobs = [submitted(call(f"bsub {each} {eat.format(30 if '-M 40' in each else 1.2)}").out) for each in options]
    ended = [cluster.wait_for(job) for job in jobs]
    assert [(job["outcome_code"], job["mem_mb"]) for job in ended] == [
        *(("done", 20), ("done", 20), ("out_of_memory", 20), ("out_of_memory", 40))
    ]
    account = call(f"bjobs -UF {jobs[2]}").out
    assert "Status <EXIT>" in account and "TERM_MEMLIMIT" in account and "\n MEMLIMIT\n 40 M\n" in account
    assert "memory limit of 40M" in account
    assert call(f"bjobs -l {jobs[2]}").out.replace("\n" + " " * 21, "") == account
    assert "a number alone is in MB" in call("bsub -K -M 4000000 -R select[type==any] true").err


def test_hosts_have_a_type(call):
    call(f"bsub -K -R 'select[type=={host_type()}]' true")
    assert "type==SUN4" in call("bsub -R 'select[type==SUN4]' true", 255).err


def test_dependencies_by_name_and_with_alternatives(call, cluster):
    one, two, array = held(call, "-J step,1"), held(call, "-J step,1"), held(call, "-J steps[1-3]")

    def condition(text):
        job = held(call, f"-w {shlex.quote(text)}")
        return call(f"bjobs -noheader -o dependency {job}").out.strip()

    assert condition('"step,1"') == f"done({one}) && done({two})"
    assert condition("ended(step*)") == f"ended({one}) && ended({two}) && ended({array})"
    assert condition("steps[1-3]") == condition(f'"{array}"') == f"done({array})"
    assert (
        condition(f"exit(steps[2]) && {array}[1,3]") == f"exit({array + 2}) && done({array + 1}) && done({array + 3})"
    )
    assert condition('"step,1" || steps') == f"(done({one}) || done({array})) && (done({two}) || done({array}))"
    assert "no job named 'step'" in call("bsub -w done(step) true", 255).err
    assert "4" in call("bsub -w steps[3-4] true", 255).err
    either = submitted(call(f"bsub -w '{one} || {two}' true").out)
    call(f"bkill {one}")
    assert f"PENDING REASONS:\n it depends on job {two};" in call(f"bjobs -l {either}").out
    call(f"bresume {two}")
    assert cluster.wait_for(either)["state"] == "done"


def test_a_job_is_stopped_looked_at_resumed_and_ended_as_done(call, cluster):
    cluster.apply_config("[queues.own]\ndefault = true\nmax_time = '1h'\n")
    job = submitted(call("bsub -n 2 -m w1 'echo out; echo err >&2; exec sleep 99'").out)
    array = submitted(call(f"bsub -w {job} -J a[1-3] true").out)
    cluster.wait_for(job, "running")
    both = "<< output from stdout >>\nout\n\n<< output from stderr >>\nerr\n"
    wait_until(lambda: call("bpeek").out == both, "its output")
    assert call(f"bpeek {array}[1]", 255).err == f"Job <{array}[1]> : Not yet started.\n"
    assert call("bqueues own").lines == [
        "QUEUE_NAME      PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN  SUSP",
        "own                0 Open:Active       -    -    -    -     5     3     2     0",
    ]
    assert "RUNLIMIT\n 60.0 min" in call("bqueues -l -m w1 own").out
    for _ in range(2):
        assert call(f"bstop {job} {array}").lines == [f"Job <{each}> is being stopped" for each in (job, array)]
    assert call("bjobs -q own -noheader -o stat").lines == ["USUSP", "PSUSP", "PSUSP", "PSUSP"]
    assert call("bhosts -noheader -o 'hname status njobs run ususp' w1").out == "w1 ok 2 0 2\n"
    assert "Reserved" in call("bhosts -l").out and call("bhosts").out.startswith("HOST_NAME ")
    assert call("bresume -q own 0").lines == [f"Job <{each}> is being resumed" for each in (job, array)]
    cluster.wait_for(job, "running")
    assert call(f"bresume {job}", 255).err == f"Job <{job}>: it is running\n"
    assert call("bkill -d -m w1").out == f"Job <{job}> is being terminated\n"
    assert cluster.wait_for(array)["state"] == "done"
    _, header, row = call(f"bhist {job}").lines
    assert header.split() == ["JOBID", "USER", "JOB_NAME", "PEND", "PSUSP", "RUN", "USUSP", "SSUSP", "UNKWN", "TOTAL"]
    assert sum(map(int, row.split()[3:-1])) == int(row.split()[-1])
    assert re.search(r"(?s)suspended by.*Done successfully.*Summary", call(f"bhist -UF {job}").out)
    assert "Bad host name" in call("bhosts nope", 255).err and "No such queue" in call("bqueues nope", 255).err


def test_bmod_changes_options_and_takes_them_back(call, cluster):
    job = held(call, f"-n 1,2 -M 100 -W 5 -w {held(call)} -J a[1-4] -R span[hosts=1]")

    def after(options, *fields):
        assert call(f"bmod {options} {job}").out == f"Parameters of job <{job}> are being changed\n"
        return [cluster.job(job)["spec"][name] for name in fields]

    assert after("-n 3 -Jb -W 9", "tasks", "max_tasks", "name", "time_limit") == [3, None, "b", 540]
    assert after("-M 200", "mem_limit", "mem_per_host_mb") == ["200M/host", 200]
    assert after("-gpu gmem=1G", "requests") == [["span[hosts=1]", "select[gpu_mem>=1024MB]"]]
    assert after("-R rusage[mem=5]", "requests", "mem_per_host_mb") == [
        *(["rusage[mem=5]", "select[gpu_mem>=1024MB]"], None)
    ]
    assert after("-Mn -Rn -gpun -wn", "mem_limit", "requests", "gpus_per_host", "after") == ["", [], 0, []]
    after("-J %2")
    assert cluster.job(job)["array"]["throttle"] == 2
    assert "-w is not supported" in call(f"bmod -w 1 {job}", 255).err
    assert "Job not modified" in call(f"bmod -q nope {job}", 255).err
    assert "No matching job" in call("bmod -W 1 99999999", 255).err


def test_another_user_sees_a_job_and_can_do_nothing_with_it(call, cluster):
    job = submitted(call("bsub -J mine 'echo secret; exec sleep 99'").out)
    cluster.wait_for(job, "running")
    os.environ["HASCHED_TOKEN"] = cluster.api("POST", "/v1/tokens", {"user": "bob"})["secret"]
    assert "secret" not in call(f"bjobs -UF {job}").out + call(f"bhist -UF {job}").out
    for line in ("bkill -d", "bstop", "bmod -Jd x", "bpeek"):
        refusal = call(f"{line} {job}", 255)
        assert refusal.err and "secret" not in refusal.out and "is being" not in refusal.out
    assert "no job named 'mine'" in call("bsub -w mine true", 255).err
    assert (cluster.job(job)["state"], cluster.job(job)["stopping"]) == ("running", False)
