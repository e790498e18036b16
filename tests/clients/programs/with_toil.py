import json
import os
from pathlib import Path

from toil.common import Toil
from toil.job import Job

SMALL = {"memory": "500M", "cores": 1, "disk": "1M"}


def count_gpus():
    return len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))


def without_and_with(job):
    return [count_gpus(), job.addChildFn(count_gpus, accelerators=2, **SMALL).rv()]


if __name__ == "__main__":
    options = "--batchSystem slurm --retryCount 0 --statePollingWait 1 --publishWorkflowMetrics no --caching false"
    # Toil would run the child within its parent's job, without looking at the GPUs that it asks for.
    options += " --disableChaining true"
    with Toil(Job.Runner.getDefaultArgumentParser().parse_args(["store", *options.split()])) as toil:
        Path("result.json").write_text(json.dumps(toil.start(Job.wrapJobFn(without_and_with, **SMALL))))
