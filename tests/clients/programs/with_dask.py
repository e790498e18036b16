import json
import os
import sys
from pathlib import Path

import dask_jobqueue
from distributed import Client

kind, variable = sys.argv[1:]
options = {
    "cores": 2,
    "processes": 1,
    "memory": "1GB",
    "walltime": "00:10:00" if kind == "SLURMCluster" else "00:10",
    "log_directory": "logs",
    "local_directory": "scratch",
    "nanny": False,
    "scheduler_options": {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "worker_extra_args": ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
}
with getattr(dask_jobqueue, kind)(**options) as cluster, Client(cluster) as client:
    cluster.scale(jobs=2)
    client.wait_for_workers(2, timeout=150)
    total = client.submit(sum, client.map(lambda n: n * n, range(50))).result()
    jobs = client.run(os.getenv, variable)
Path("result.json").write_text(json.dumps({"sum": total, "jobs": list(jobs.values())}))
