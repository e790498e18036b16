"""Tells the cluster that this command is still there, and ends its job or step at once if it is killed.

A forked *deputy* does both. It has a session of its own and no part in the command's output, so Ctrl-Z or a reader that
does not read never looks like a death. It learns of a real one from the end of a pipe. If both are killed, or their
host goes down, the leader notices the silence.
"""

import contextlib
import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from hasched.client import routes
from hasched.client.errors import ClientError, Unavailable
from hasched.client.transport import Transport

EVERY = 7.0
"""A sixth of the silence that the leader bears."""
PATIENCE = 30.0


def attending_job(transport: Transport, job: int, step: str = "") -> contextlib.AbstractContextManager[None]:
    def cancel() -> None:
        routes.CONTROL.at("cancel").call(transport, {"ids": [job]}, patience=PATIENCE)

    return attending(transport, job, step, cancel, whole=True)


@contextlib.contextmanager
def attending(
    transport: Transport, job: int, step: str, last_wish: Callable[[], object], *, whole: bool = False
) -> Iterator[None]:
    """`last_wish` is carried out if this process dies within the block. Enter it before any thread is started."""
    over = threading.Event()

    def speak() -> None:
        # A step is known to be there when it opens. A job is attached only by the first word.
        pause = 0.0 if whole else EVERY
        while not over.wait(pause):
            began = time.monotonic()
            try:
                routes.ATTENDANCE.at(job).call(transport, {"job": whole, "step": step}, key="", patience=PATIENCE)
            except Unavailable:
                began -= EVERY - 1
            except ClientError:
                pass  # An older controller has no such route, and ends nothing.
            pause = max(began + EVERY - time.monotonic(), 0.5)

    def stand_in() -> None:
        with contextlib.suppress(ChildProcessError):
            if deputy:
                os.waitid(os.P_PID, deputy, os.WEXITED | os.WNOWAIT)
        speak()

    watched, held = os.pipe()
    # Neither the deputy nor the thread may take a signal that is meant for the command.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        deputy = 0
        with contextlib.suppress(OSError):
            deputy = os.fork() or _deputize(transport, watched, speak, last_wish)
        threading.Thread(target=stand_in, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(watched)
    try:
        yield
    finally:
        over.set()
        with contextlib.suppress(OSError):
            if deputy:
                os.kill(deputy, signal.SIGKILL)
                os.waitpid(deputy, 0)
        os.close(held)


def _deputize(
    transport: Transport, watched: int, speak: Callable[[], None], last_wish: Callable[[], object]
) -> NoReturn:
    try:
        os.setsid()
        transport.close()
        transport.on_outage = None
        os.dup2(watched, 0)
        os.dup2(nothing := os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(nothing, 2)
        os.closerange(3, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        threading.Thread(target=speak, daemon=True).start()
        os.read(0, 1)
        last_wish()
    finally:
        os._exit(0)
