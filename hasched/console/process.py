"""A command as a whole process. A short one spends a fifth of its time on collecting garbage and on tearing down."""

import gc
import os
import sys
from collections.abc import Callable

YOUNG_OBJECTS = 20_000
"""More than the imports of a short command make, none of which is garbage."""


def as_process(command: Callable[[], int]) -> int:
    """Ends the process with the command's exit code, unless there may be threads to wait for."""
    gc.set_threshold(YOUNG_OBJECTS)
    code = command()
    if "threading" in sys.modules:
        return code
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            return code
    os._exit(code)
