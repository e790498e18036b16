import json
import sys
from pathlib import Path

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.executors.high_throughput.executor import DEFAULT_LAUNCH_CMD
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider

PARTS = "parsl.executors.high_throughput"


@parsl.python_app
def square(n):
    return n * n


@parsl.python_app
def node_list():
    import os

    return os.environ["SLURM_JOB_NODELIST"]


if __name__ == "__main__":
    provider = SlurmProvider(
        nodes_per_block=2, init_blocks=1, walltime="00:10:00", launcher=SrunLauncher(), cmd_timeout=90
    )
    executor = HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=1,
        provider=provider,
        # By module, since Parsl's own scripts are on PATH only in an activated environment.
        launch_cmd=DEFAULT_LAUNCH_CMD.replace(
            "process_worker_pool.py", f"{sys.executable} -m {PARTS}.process_worker_pool"
        ),
        interchange_launch_cmd=[sys.executable, "-m", f"{PARTS}.interchange"],
    )
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0, strategy_period=1)):
        result = {"squares": [app.result() for app in list(map(square, range(8)))], "nodes": node_list().result()}
        result["states"] = [status.state.name for status in provider.status(list(provider.resources))]
    Path("result.json").write_text(json.dumps(result))
