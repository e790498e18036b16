"""The output files that a job names. These calls block, so they are for a child that has become the job's user."""

import contextlib
import os
import stat
import time
from typing import Literal

from hasched.model.launch import Failure, Output, ReadOutput
from hasched.model.text import to_bytes
from hasched.worker.keeper.process.become import open_output
from hasched.worker.keeper.process.plan import OutputFile

POLL = 0.2


def append_line(file: OutputFile, line: bytes, may_break: bool) -> bool:
    """On a line of its own, or not at all. It waits for no reader of a named pipe."""
    with open(open_output(file, os.O_NONBLOCK), "wb") as output:
        status = os.fstat(output.fileno())
        if stat.S_ISREG(status.st_mode) and status.st_size:
            with contextlib.suppress(OSError), open(file.path, "rb") as written:
                line = line if os.pread(written.fileno(), 1, status.st_size - 1) == b"\n" else b"\n" + line
        if fits := may_break or not line.startswith(b"\n"):
            output.write(line)
    return fits


def watch(path: str, request: ReadOutput, wait: float) -> Output | Failure:
    deadline = time.monotonic() + wait
    while True:
        reply = _read_part(path, request)
        if isinstance(reply, Failure) or reply.data or time.monotonic() >= deadline:
            return reply
        time.sleep(POLL)


def _read_part(path: str, request: ReadOutput) -> Output | Failure:
    try:
        # Opening anything else may have effects, or wait for good.
        if not stat.S_ISREG(os.stat(to_bytes(path)).st_mode):
            return Output(offset=max(request.offset, 0), path=path)
        with open(to_bytes(path), "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            offset = min(request.offset, size) if request.offset >= 0 else max(0, size + request.offset)
            return Output(os.pread(file.fileno(), min(request.limit, size - offset), offset), offset, size, path=path)
    except (OSError, ValueError) as error:
        code: Literal["forbidden", "not_found"] = "forbidden" if isinstance(error, PermissionError) else "not_found"
        return Failure(code, f"cannot read {path}: {getattr(error, 'strerror', error)}")
