"""Runs a module of the product under a wall clock that the harness can move, and with any bugs that it wants planted.

It is called as the interpreter would be: `python -m hasched_soak.real.launcher -P -m hasched controller ...`. It also
stands in for `sys.executable`, so the scheduler and the keeper get the same treatment as their parents.
"""

import logging
import mmap
import os
import runpy
import struct
import sys
import time
from pathlib import Path
from typing import Any

CLOCK = "HASCHED_SOAK_CLOCK"
"""Names a file that holds the seconds to add to the wall clock."""
PYTHON = "HASCHED_SOAK_PYTHON"
BUGS = "HASCHED_SOAK_BUGS"
SKEW = struct.Struct("d")


def _shift_clock(path: str) -> None:
    with open(path, "rb") as file:
        shared = mmap.mmap(file.fileno(), SKEW.size, prot=mmap.PROT_READ)
    true_time, make_record = time.time, logging.getLogRecordFactory()

    def record_with_true_time(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        record.created = true_time()
        return record

    time.time = lambda: true_time() + SKEW.unpack(shared)[0]
    # The logs of all nodes must line up.
    logging.setLogRecordFactory(record_with_true_time)


def main() -> None:
    if sys.argv[1:3] != ["-P", "-m"]:
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    module, sys.argv = sys.argv[3], sys.argv[3:]
    # Before the product is imported, since it binds `time.time` as a default.
    _shift_clock(os.environ[CLOCK])
    sys.executable = os.environ[PYTHON]
    if names := os.environ.get(BUGS):
        from hasched_soak.real.bugs import plant

        plant(names.split(","), sys.argv[1] if module == "hasched" else module.rpartition(".")[2])
    # After the bugs, since some of those change what the product reads when it is imported.
    if module == "hasched" and sys.argv[1] == "controller":
        from hasched_soak.real import probes

        probes.install(Path(os.environ[CLOCK]))
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
