import json
import re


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
