"""Whichever of the harness's two processes is killed, what it started ends, and nothing else does."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.soak.processes import lives
from tests.support.cluster import wait_until

PROGRAM = """
import asyncio, os, subprocess, sys
from hasched_soak.real.lifeline import ENDINGS, run_guarded
from hasched_soak.real.processes import Processes

async def work():
    processes, ended = Processes(), asyncio.Event()
    for number in ENDINGS:
        asyncio.get_running_loop().add_signal_handler(number, ended.set)
    detached = "(setsid sleep 600 & echo $!); kill -STOP $$"
    pid, _ = processes.start(["sh", "-c", detached], os.environ, lambda line: print(pid, int(line), flush=True))
    await ended.wait()
    processes.close()
    return 7

print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
sys.exit(run_guarded(lambda: asyncio.run(work())))
"""


@pytest.mark.parametrize(
    ("victim", "number", "code"),
    [
        ("guard", signal.SIGKILL, -9),
        ("group", signal.SIGKILL, -9),
        ("working process", signal.SIGKILL, 137),
        ("group", signal.SIGINT, 7),
    ],
)
def test_detached_and_stopped_processes_end_and_an_inherited_child_is_spared(victim, number, code):
    tree = []
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, process_group=0) as guard:
        try:
            inherited = psutil.Process(int(guard.stdout.readline()))
            started = [psutil.Process(int(pid)) for pid in guard.stdout.readline().split()]
            tree = [inherited, *started, working := started[0].parent()]
            wait_until(lambda: started[0].status() == psutil.STATUS_STOPPED, "the shell to stop")
            os.kill({"guard": guard.pid, "group": -guard.pid, "working process": working.pid}[victim], number)
            assert guard.wait(30) == code
            wait_until(lambda: not any(map(lives, [*started, working])), "the processes to end")
            assert lives(inherited)
        finally:
            guard.kill()
            for process in tree:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
