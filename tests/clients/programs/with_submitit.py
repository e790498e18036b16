import json
import operator
import os
import sys
import time
from pathlib import Path

import submitit

executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
executor.update_parameters(timeout_min=30, mem_gb=0.5, slurm_array_parallelism=3)


def until(condition):
    while not condition():
        time.sleep(0.3)


def final_state(job):
    until(lambda: job.get_info(mode="force")["State"] not in ("PENDING", "RUNNING"))
    return job.state.split()[0]


def place():
    job = submitit.JobEnvironment()
    return job.global_rank, job.node


def everyday():
    function, failure = executor.submit(operator.add, 2, 3), executor.submit(operator.truediv, 1, 0)
    array = executor.map_array(operator.mul, range(4), [2] * 4)
    result = {"function": [function.result(), final_state(function)], "array": [job.result() for job in array]}
    result["failure"] = ["ZeroDivisionError" in str(failure.exception()), final_state(failure)]
    endless = executor.submit(time.sleep, 999)
    until(lambda: endless.get_info(mode="force")["State"] == "RUNNING")
    endless.cancel()
    executor.update_parameters(nodes=2, tasks_per_node=1)
    return result | {"ranks": executor.submit(place).results(), "cancel": final_state(endless)}


class Training:
    def __call__(self, resumed=False):
        if resumed:
            return f"resumed in attempt {int(os.environ['SLURM_RESTART_COUNT']) + 1}"
        Path("training").touch()
        return time.sleep(999)

    def checkpoint(self, resumed=False):
        return submitit.helpers.DelayedSubmission(self, resumed=True)


def requeue():
    job = executor.submit(Training())
    until(Path("training").exists)
    job._interrupt()
    return job.result()


def square_after_the_kill(n):
    Path("half-way").touch()
    until(Path("go").exists)
    return n * n


def failover():
    jobs = executor.map_array(square_after_the_kill, range(5))
    until(Path("go").exists)
    jobs.append(executor.submit(square_after_the_kill, 5))
    return {"states": [final_state(job) for job in jobs], "results": [job.result() for job in jobs]}


Path("result.json").write_text(json.dumps(globals()[sys.argv[1]]()))
