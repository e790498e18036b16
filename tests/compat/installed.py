"""The Slurm and LSF commands, installed and on PATH as a user has them."""

import os
import subprocess

from hasched.cli.compat import main


def install(folder):
    assert main(["install", str(folder)]) == 0
    return folder


def environment(cluster, folder):
    """For a login on `cluster` that has the commands of `folder`, and is inside no job."""
    foreign = ("SLURM", "SBATCH_", "SALLOC_", "SRUN_", "SQUEUE_", "SACCT_", "SINFO_", "LSB_", "LSF_")
    env = {name: value for name, value in cluster.env.items() if not name.startswith(foreign)}
    return env | {"PATH": f"{folder}{os.pathsep}{env['PATH']}", "LSF_ENVDIR": str(folder)}


def shell(env, cwd, line, *, code=0, given=None, timeout=120):
    streams = {"stdin": subprocess.DEVNULL} if given is None else {"input": given}
    done = subprocess.run(
        ["bash", "-c", line], env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout, **streams
    )
    assert done.returncode == code, f"{line}: {done.stdout}{done.stderr}"
    return done
