import json
from pathlib import Path

from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.slurm import SlurmExecutorConfig

config = SlurmExecutorConfig(work_directory=Path("work").resolve(), queue_polling_interval=1)
executor = JobExecutor.get_instance("slurm", config=config)
ranks = JobSpec(
    executable="printenv",
    arguments=["SLURM_PROCID"],
    stdout_path=Path("ranks").resolve(),
    launcher="srun",
    resources=ResourceSpecV1(node_count=2, processes_per_node=2),
    inherit_environment=False,
)
jobs = [
    Job(ranks),
    Job(JobSpec(executable="/bin/sh", arguments=["-c", "exit 3"])),
    Job(JobSpec(executable="sleep", arguments=["999"])),
]
for job in jobs:
    executor.submit(job)
jobs[2].wait(target_states=[JobState.ACTIVE])
assert jobs[2].native_id in executor.list()
jobs[2].cancel()
statuses = [job.wait() for job in jobs]
Path("result.json").write_text(json.dumps([[str(status.state), status.exit_code] for status in statuses]))
