"""The scheduler process: a blocking loop between the driver and the socket that is its standard input.

It ends when its controller does: by the socket closing, or by the kernel's signal where a plugin has it stuck.
"""

import contextlib
import ctypes
import gc
import logging
import mmap
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path

import msgspec

from hasched.core import plugins
from hasched.core.world.attention import Attention
from hasched.node.logs import set_up_logging
from hasched.scheduler import protocol
from hasched.scheduler.driver import CoreDriver
from hasched.scheduler.launch import READ_SIZE, Options
from hasched.scheduler.recording import FOLDER, FolderStore, Recorder

LONGEST_SLEEP = 60.0
LONGEST_CATCH_UP = 0.25
"""For so long a flood of events is taken in without a round, which would let the backlog grow."""
_PR_SET_PDEATHSIG = 1


def serve(link: socket.socket, driver: CoreDriver) -> None:
    link.sendall(protocol.encode(protocol.Hello(plugins.available())))
    caught_up = time.monotonic()
    while True:
        wait = driver.wait(time.time())
        data = b""
        if select.select([link], [], [], LONGEST_SLEEP if wait is None else min(wait, LONGEST_SLEEP))[0]:
            data = link.recv(READ_SIZE)
            if not data:
                return
        behind = len(data) > READ_SIZE // 8 and time.monotonic() < caught_up + LONGEST_CATCH_UP
        if replies := driver.step(data, time.time(), behind=behind):
            link.sendall(replies)
        if not behind:
            caught_up = time.monotonic()


def main() -> int:
    options = msgspec.json.decode(sys.argv[1], type=Options)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Ctrl-C reaches the whole process group; the controller decides when its scheduler ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    set_up_logging(f"{options.name}/scheduler", options.log_format, options.log_level)
    store = FolderStore(Path(options.folder, FOLDER), options.recording_mb << 20) if options.recording_mb else None
    recorder = Recorder(store, options.name)
    # Between an upgrade's install and its restart, an older controller starts this code, and shares no memory.
    attention = Attention(memoryview(mmap.mmap(int(sys.argv[2]), 0)).cast("q") if sys.argv[2:] else None)
    driver = CoreDriver(plugins.discover(), recorder, attention, time.process_time)
    # The core's tables are large and hold few cycles, so frequent collections would only add pauses.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    try:
        with contextlib.suppress(ConnectionError):
            link = socket.socket(fileno=sys.stdin.fileno())
            link.setblocking(True)
            serve(link, driver)
    except Exception:
        logging.getLogger("hasched.scheduler").exception("the scheduler failed")
        return 1
    finally:
        recorder.flush()
    return 0


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    # Freeing a million jobs one by one would only delay the restart.
    os._exit(code)
