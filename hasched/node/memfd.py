"""Files in memory, which can be handed to a child and need no room on any disk."""

import ctypes
import os
from io import FileIO

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> FileIO:
    # conda's builds of Python have no `os.memfd_create`.
    descriptor = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return FileIO(descriptor, "r+")
