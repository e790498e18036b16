import pytest

pytestmark = pytest.mark.clients

SNAKEFILE = """
rule all:
    input: "total"

rule part:
    output: "part-{n}"
    resources: mem_mb=1000, runtime=10, slurm_account="lab"
    shell:
        "touch began-{wildcards.n}; until [ -e go ]; do sleep 0.1; done;"
        "echo {wildcards.n} $SLURM_JOB_ACCOUNT > {output}"

rule total:
    input: expand("part-{n}", n=[1, 2])
    output: "total"
    threads: 2
    resources: mem_mb=1000, runtime=10
    shell: "cat {input} > {output}; echo $SLURM_CPUS_PER_TASK >> {output}"

rule broken:
    output: "never"
    resources: mem_mb=1000, runtime=10
    shell: "exit 3"
"""


@pytest.mark.parametrize(("kind", "variable"), [("SLURMCluster", "SLURM_JOB_ID"), ("LSFCluster", "LSB_JOBID")])
def test_dask_scales_up_computes_and_closes(tool, kind, variable):
    result = tool.start("dask_jobqueue", "with_dask.py", kind, variable).finish()
    assert result["sum"] == sum(n * n for n in range(50))
    assert len(set(result["jobs"])) == len(tool.ended_jobs()) == 2
    # It asks for 1 GB, which it rounds in one way for Slurm and in another for LSF.
    assert {tool.cluster.job(job)["spec"]["mem_per_host_mb"] // 100 for job in result["jobs"]} in ({9}, {10})


def test_submitit_runs_functions_arrays_failures_and_cancels(tool):
    assert tool.start("submitit", "with_submitit.py", "everyday").finish() == {
        "function": [5, "COMPLETED"],
        "array": [0, 2, 4, 6],
        "ranks": [[0, 0], [1, 1]],
        "failure": [True, "FAILED"],
        "cancel": "CANCELLED",
    }


def test_submitit_requeues_a_job_that_has_saved_its_work(tool):
    assert tool.start("submitit", "with_submitit.py", "requeue").finish() == "resumed in attempt 2"
    assert tool.ended_jobs() == [("done", 2)]


def test_submitit_finishes_with_the_leader_killed_half_way(tool):
    tool.start("submitit", "with_submitit.py", "failover").lose_the_leader_at("half-way")
    assert tool.finish() == {"results": [0, 1, 4, 9, 16, 25], "states": ["COMPLETED"] * 6}
    assert tool.ended_jobs() == [("done", 1)] * 6


def test_parsl_runs_apps_in_a_block_of_two_hosts(tool):
    result = tool.start("parsl", "with_parsl.py").finish()
    assert result == {"squares": [n * n for n in range(8)], "nodes": "w[1-2]", "states": ["RUNNING"]}
    assert tool.ended_jobs() == [("cancelled", 1)]


def test_psij_sees_jobs_complete_fail_and_be_cancelled(tool):
    assert tool.start("psij", "with_psij.py").finish() == [["COMPLETED", 0], ["FAILED", 3], ["CANCELED", None]]
    assert sorted((tool.folder / "ranks").read_text().split()) == ["0", "1", "2", "3"]
    assert tool.ended_jobs()[2][0] == "cancelled"


def snakemake(tool, *targets):
    (tool.folder / "Snakefile").write_text(SNAKEFILE)
    options = "--executor slurm --jobs 4 --slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    return tool.start("snakemake snakemake_executor_plugin_slurm", "-m", "snakemake", *targets, *options.split())


def test_snakemake_runs_a_workflow_and_reports_the_rule_that_fails(tool):
    (tool.folder / "go").touch()
    snakemake(tool, "all", "never", "--keep-going").finish(code=1)
    assert (tool.folder / "total").read_text() == "1 lab\n2 lab\n2\n"
    assert "SLURM status is: 'FAILED'" in tool.log
    assert sorted(tool.ended_jobs()) == [("done", 1)] * 3 + [("failed", 1)]


def test_snakemake_finishes_with_the_leader_killed_half_way(tool):
    snakemake(tool).lose_the_leader_at("began-1")
    tool.finish()
    assert (tool.folder / "total").read_text() == "1 lab\n2 lab\n2\n"
    assert tool.ended_jobs() == [("done", 1)] * 3
