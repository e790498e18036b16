import gzip
from datetime import datetime, timedelta

import pytest

from hasched.migrate.importer import import_slurm
from hasched.sim.sacct import FORMAT, read_sacct

SLURM_CONF = """
NodeName=c[1-2] CPUs=4 RealMemory=8000 Feature=x
NodeName=g1 CPUs=4 RealMemory=8000 Gres=gpu:a100:2
Licenses=lic:1
PartitionName=cpu Nodes=c[1-2] Default=YES
PartitionName=gpu Nodes=g1
"""


def at(seconds):
    return (datetime(2031, 5, 4, 12) + timedelta(seconds=seconds)).isoformat()


def job(number, submit, start, run, tres="cpu=4,node=1", **fields):
    times = {"Submit": at(submit), "Eligible": at(submit), "Start": at(start), "End": at(start + run)}
    times["Elapsed"] = f"00:{run // 60:02}:{run % 60:02}"
    plain = {"User": "ada", "Partition": "cpu", "NodeList": "c1", "State": "COMPLETED", "Timelimit": "01:00:00"}
    return {"JobID": str(number), "ReqTRES": tres, "AllocTRES": tres} | times | plain | fields


def sacct(*jobs, columns=FORMAT, end=""):
    names = columns.split(",")
    return "".join("|".join(row) + end + "\n" for row in [names, *([j.get(n, "") for n in names] for j in jobs)])


GPU = {"tres": "cpu=1,gres/gpu:a100=2,gres/gpu=2,mem=1G,node=1", "Partition": "gpu", "NodeList": "g1", "User": "bo"}
HISTORY = (
    job(1, 0, 0, 600),
    job("1.batch", 0, 0, 600, User=""),
    job("2_1", 0, 600, 600, JobName="a|b"),
    job(3, 0, 30, 100, **GPU),
    job(4, 10, 400, 100, Constraints="", **GPU),
    job("5_[1-9%2]", 10, 0, 0, Start="Unknown", End="Unknown", State="PENDING"),
    job(6, 10, 20, 0, State="CANCELLED by 7", NodeList="None assigned"),
)


def waits(sim, *jobs, **options):
    result = sim.json(sim.file(sacct(*jobs, **options)), "--config", sim.file(SLURM_CONF, "slurm.conf"))
    assert result["waiting"] == 0 and result["started"] == result["runs"][0]["started"], result["warnings"]
    return [run["max_wait"] for run in result["runs"]]


def test_the_waits_that_users_had_stand_beside_those_they_would_have(sim):
    history, conf = sim.file(sacct(*HISTORY)), sim.file(SLURM_CONF, "slurm.conf")
    result = sim.json(history, "--config", conf)
    had, would = result["runs"]
    assert (result["source"], result["skipped"], had["label"], would["label"]) == ("history", 2, "Slurm", "hasched")
    assert [run["users"]["ada"]["mean_wait"] for run in (had, would)] == [300, 0]
    assert [run["queues"]["gpu"]["mean_wait"] for run in (had, would)] == [210, 45]
    assert sim.json(history, "--config", sim.file(import_slurm(conf).text, "cluster.toml")) == result
    report = history.with_name("report.html")
    rows = [line.split() for line in sim.run(history, "--config", conf, "--report", report).out.splitlines()]
    assert ["bo", "2", "3m30s", "45s", "6m30s", "1m30s"] in rows and ["cpu", "2", "5m", "0s", "10m", "0s"] in rows
    assert "Slurm" in report.read_text()


def test_another_policy_is_one_more_run(sim):
    conf = sim.file(SLURM_CONF, "slurm.conf")
    result = sim.json(sim.file(sacct(*HISTORY)), "--config", conf, "--compare", "queues.cpu.hosts=c1")
    assert [run["queues"]["cpu"]["max_wait"] for run in result["runs"]] == [600, 0, 600]


def test_jobs_that_the_config_would_refuse_are_counted_but_unknown_groups_refuse_none(sim):
    conf = sim.file(SLURM_CONF.replace("Nodes=g1", "Nodes=g1 AllowGroups=no-such-group"), "slurm.conf")
    result = sim.json(sim.file(sacct(*HISTORY)), "--config", conf, "--set", "queues.cpu.max_time=5m")
    assert [sorted(run["users"]) for run in result["runs"]] == [["ada", "bo"], ["bo"]]
    assert any("refused 2 jobs: the time limit 1h is above" in each for each in result["warnings"])


def test_a_wait_for_a_limit_is_pointed_out(sim):
    conf = sim.file(SLURM_CONF, "slurm.conf")
    result = sim.json(sim.file(sacct(*HISTORY)), "--config", conf, "--set", "limits.one={jobs=1}")
    assert any("some jobs waited for more than room" in each and "limit one" in each for each in result["warnings"])


def test_without_a_config_the_hosts_are_guessed(sim):
    result = sim.json(sim.file(sacct(*HISTORY)))
    assert [run["queues"]["cpu"]["max_wait"] for run in result["runs"]] == [600, 600]
    assert any("guessed 2 hosts with 5 CPUs" in each for each in result["warnings"])
    bare = sim.file(sacct(*HISTORY[:3], columns="JobID,Submit,Start,End,AllocTRES"))
    assert (sim.json(bare)["max_wait"], sim.json(bare, "--cpus", 8)["max_wait"]) == (600, 0)


@pytest.mark.parametrize(
    "saved",
    [
        sacct(*HISTORY, columns=",".join(reversed(FORMAT.split(",")))),
        sacct(*HISTORY, end="|"),
        sacct(*HISTORY[:4]) + sacct(*HISTORY[2:]),
        "$ sacct -P\n" + sacct(*HISTORY),
        sacct(*HISTORY).replace("|", ";"),
        "".join('"' + line.replace("|", '","') + '"\n' for line in sacct(*HISTORY).splitlines()),
        sacct(*HISTORY).replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(sacct(*HISTORY).encode()),
    ],
    ids=["order", "parsable", "overlap", "prompt", "delimiter", "csv", "utf-16", "gzip"],
)
def test_an_export_reads_alike_in_any_form(sim, saved):
    assert sim.json(sim.file(saved)) == sim.json(sim.file(sacct(*HISTORY), "plain"))


@pytest.mark.parametrize(
    ("tres", "fields", "wait"),
    [
        ("cpu=1,node=1", {}, 0),
        ("cpu=1,mem=5G,node=1", {}, 100),
        ("cpu=1,mem=7.82G,node=1", {}, 100),
        ("cpu=1,license/lic=1,node=1", {}, 200),
        ("cpu=6,mem=6G,node=2", {}, 200),
        ("cpu=1,mem=8000M,node=1", {"AllocTRES": "cpu=1,node=1"}, 0),
        ("", {"NCPUS": "2", "NNodes": "1", "ReqMem": "2500Mc"}, 100),
        ("", {"NCPUS": "2", "NNodes": "1", "ReqMem": "2500Mn"}, 0),
        ("cpu=4,node=1", {"Constraints": "x|x", "JobName": "|"}, 100),
    ],
)
def test_jobs_take_what_they_took_in_slurm(sim, tres, fields, wait):
    jobs = [job(number, 0, 0, 100, tres, **fields) for number in (1, 2, 3)]
    assert waits(sim, *jobs, columns=FORMAT + ",NCPUS,NNodes,ReqMem") == [0, wait]


def test_a_wait_counts_from_when_the_job_was_eligible(sim):
    assert waits(sim, job(1, 0, 500, 10, Eligible=at(480))) == [20, 0]


def test_each_run_of_a_requeued_job_counts_and_one_that_goes_on_is_cut():
    first, second = job(1, 0, 0, 100, State="REQUEUED"), job(1, 0, 130, 0, State="RUNNING", End="Unknown", Elapsed="")
    history = read_sacct(sacct(first, second, job(2, 0, 0, 600), {"JobID": "3"}) + "4|cut", "h")
    start = history.runs[0].ready
    runs = [(run.job, run.ready - start, run.seconds) for run in history.runs]
    assert runs == [("1", 0, 100), ("2", 0, 600), ("1", 100, 470)]
    assert history.skipped == {"no start": 1, "fields that do not match the header": 1}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (sacct(*HISTORY, columns="JobID,JobName,State,NCPUS"), "lacks the columns Submit, Start, End; export it with"),
        (sacct(*HISTORY).partition("\n")[2], "has no header"),
        ("JobID           JobName  Partition\n------------ ----------\n", "--parsable2"),
        (sacct(job(1, 0, 0, 1, Start="4 May 12:00")), "line 2: '4 May 12:00' is no time"),
        (sacct(job(1, 0, 0, 1, "cpu=many")), "line 2: 'many' is no count"),
        (sacct(), "holds no job that started"),
    ],
)
def test_a_bad_export_is_refused_with_its_cause(sim, text, said):
    assert said in sim.refusal(sim.file(text))
