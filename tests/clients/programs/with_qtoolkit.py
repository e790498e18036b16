import json
import time
from pathlib import Path

from qtoolkit import QResources, QState
from qtoolkit.io.slurm import SlurmIO
from qtoolkit.manager import QueueManager

manager = QueueManager(SlurmIO())
resources = QResources(job_name="a-fit", processes=2, memory_per_thread=100, time_limit=600)
job = manager.submit("sleep 999", resources, work_dir=Path.cwd()).job_id
while (shown := manager.get_job(job)).state != QState.RUNNING:
    time.sleep(0.2)
[listed] = manager.get_jobs_list([job])
cancelled = manager.cancel(job)
result = {
    "shown": [shown.name, shown.info.cpus, shown.info.time_limit],
    "listed": [listed.name, listed.info.cpus, listed.info.time_limit],
    "cancelled": [cancelled.status.value, cancelled.job_id == job],
}
Path("result.json").write_text(json.dumps(result))
