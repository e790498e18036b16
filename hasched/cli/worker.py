"""`hasched worker`: runs a worker's agent in the foreground."""

from hasched.node import loops
from hasched.node.settings import load_settings
from hasched.worker.daemon import run_worker
from hasched.worker.settings import WorkerSettings


def main(argv: list[str]) -> int:
    description = "Runs a worker's agent in the foreground. Its jobs go on when it ends."
    loops.run(run_worker(*load_settings(WorkerSettings, "worker", argv, description)))
    return 0
