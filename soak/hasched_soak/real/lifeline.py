"""Keeps a suite's processes from outliving it, even when it is killed with no chance to clean up.

The command's process only stands guard, and a child of it does the work. Both are subreapers, and the child has a
session of its own, so that a signal to the command's process group spares it. Whichever is killed, the other ends what
is left, which it knows by descent alone.
"""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection
from typing import NoReturn

import psutil

from hasched.console.errors import guarded
from hasched_soak.real.processes import adopt_orphans, end_with, kill_descendants

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_guarded(work: Callable[[], int]) -> int:
    """The exit code of `work`, which gets SIGTERM if this process dies. After a signal it is as a shell gives it."""
    # A shell that execs the command leaves it its own children.
    guard, inherited = os.getpid(), psutil.Process().children(recursive=True)
    adopt_orphans()
    sys.stdout.flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDINGS)
    if not (child := os.fork()):
        _work(work, guard, mask)
    handlers = {number: signal.signal(number, lambda number, _: os.kill(child, number)) for number in ENDINGS}
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        # Not yet reaped, so that no signal can be passed on to an id that is free.
        ending = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        assert ending is not None
        for number in ENDINGS:
            signal.signal(number, signal.SIG_IGN)
        os.waitpid(child, 0)
        if ending.si_code == os.CLD_EXITED:
            return ending.si_status
        kill_descendants(lambda: _reap_all_but(inherited), inherited)
        return 128 + ending.si_status
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _reap_all_but(spared: Collection[psutil.Process]) -> None:
    for child in psutil.Process().children():
        if child not in spared:
            os.waitpid(child.pid, os.WNOHANG)


def _work(work: Callable[[], int], guard: int, mask: Collection[int]) -> NoReturn:
    code = 1
    try:
        os.setsid()
        end_with(guard, signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        code = guarded("hasched", lambda _: work(), [])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
