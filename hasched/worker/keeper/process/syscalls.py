"""The system calls that Python does not wrap."""

import ctypes
import errno
import os
import signal
from typing import Literal

_NUMBERS = {
    "x86_64": {"add_key": 248, "keyctl": 250, "bpf": 321},
    "aarch64": {"add_key": 217, "keyctl": 219, "bpf": 280},
    "riscv64": {"add_key": 217, "keyctl": 219, "bpf": 280},
    "ppc64le": {"add_key": 269, "keyctl": 271, "bpf": 361},
    "s390x": {"add_key": 278, "keyctl": 280, "bpf": 351},
}.get(os.uname().machine, {})

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_CHILD_SUBREAPER = 1, 4, 36

_libc = ctypes.CDLL(None, use_errno=True)
_syscall = _libc.syscall
_syscall.restype = ctypes.c_long


def call(name: Literal["add_key", "keyctl", "bpf"], *arguments: int | bytes) -> int:
    """Bytes are passed by address. Raises `OSError`."""
    if name not in _NUMBERS:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in (_NUMBERS[name], *arguments)]
    if (result := int(_syscall(*words))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> None:
    """Raises `OSError`."""
    if _libc.prctl(option, ctypes.c_ulong(value), None, None, None):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def end_with(parent: int) -> None:
    """Has this process killed when its parent ends, or now if that has. A change of user undoes it."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)
