"""A site's groups, projects, budgets and queue defaults on a live cluster, through both sets of commands."""

import grp
import os
import pwd

from tests.support.cluster import wait_until

ME = pwd.getpwuid(os.getuid())
SITE = f"""
[queues.normal]
hosts = "w[2-11]"
users = ["@{grp.getgrgid(ME.pw_gid).gr_name}"]
default_on_lost = "fence"
default_mem_per_cpu = "64M"
max_hosts = 4
[projects.science]
[projects.physics]
parent = "science"
[budgets.grant]
projects = ["science"]
cpu_hours = 1e-5
period = "ever"
"""


def test_a_sites_config_holds(call, sh, cluster):
    cluster.apply_config(SITE)
    unsaid, said = (cluster.submit("--hold", *words, "--", "true") for words in ((), ("--on-lost", "fail")))
    jobs = [unsaid, said, call.sbatch("-H --wrap true"), call.sbatch("-H --requeue --wrap true")]
    assert [cluster.job(job)["spec"]["on_lost"] for job in jobs] == ["fence", "fail", "fence", "requeue"]
    first = call.sbatch("-W -A physics -c2 --wrap 'sleep 0.1'")
    assert [(share["host"], share["mem_mb"]) for share in cluster.job(first)["allocation"]] == [("w2", 128)]
    second = call.sbatch("-A physics --wrap true")
    wait_until(lambda: "budget grant is spent" in cluster.run("why", second).stdout)
    assert [(row["budget"], row["left"]) for row in cluster.json("shares")["budgets"]] == [("grant", 0)]
    rows = call("sacctmgr -nP show account withassoc format=Account,ParentName,GrpTRESMins").lines
    assert {"science|root|cpu=0", "physics|science|"} <= set(rows)
    assert "DefMemPerCPU=64 MaxMemPerNode=UNLIMITED" in call("scontrol show partition").out
    assert call("sinfo -h -o %s").lines == ["1-4"]
    assert "JobRequeue              = 1" in call("scontrol show config").lines
    assert sh("srun sh -c 'echo $SLURM_MEM_PER_CPU/$SLURM_MEM_PER_NODE'").stdout == "64/\n"
    assert sh("srun --mem 80 sh -c 'echo $SLURM_MEM_PER_CPU/$SLURM_MEM_PER_NODE'").stdout == "/80\n"
    cluster.apply_config(SITE.replace("1e-5", "10").replace("fence", "fail"))
    assert "JobRequeue              = 0" in call("scontrol show config").lines
    cluster.wait_for(second, "done")
    assert call("sshare -nP -A science -o GrpTRESMins").lines == ["cpu=600"]
