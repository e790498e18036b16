"""Starts a keeper: `python -m hasched.worker.keeper FOLDER`, with its settings as JSON on standard input.

It detaches, puts right whatever it inherited that its jobs must not, and closes its standard output once it has
written there either `ready` or why it cannot start.
"""

import asyncio
import contextlib
import ctypes
import gc
import os
import resource
import signal
import sys
import warnings
from pathlib import Path

import msgspec

from hasched.model.errors import Invalid
from hasched.node.datadir import lock_folder
from hasched.node.logs import set_up_logging
from hasched.worker.keeper.daemon import Keeper
from hasched.worker.keeper.process import procfs, syscalls
from hasched.worker.keeper.protocol import PID_FILE, KeeperSettings

RT_SIGACTION = {"x86_64": 13, "aarch64": 134, "riscv64": 134, "ppc64le": 173, "s390x": 174}
DESCRIPTORS = 16_384


def main() -> None:
    folder = Path(sys.argv[1]).absolute()
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=KeeperSettings)
    if os.fork():
        os._exit(0)
    _settle_in()
    set_up_logging(f"{settings.name}/keeper", settings.log_format)
    # The standard loop, because libuv wants to reap children itself.
    asyncio.run(_keep(folder, settings))


async def _keep(folder: Path, settings: KeeperSettings) -> None:
    try:
        keeper = Keeper(folder, settings, lock_folder(folder, PID_FILE))
        await keeper.listen()
    except (Invalid, OSError) as error:
        # The pipe stays open until the exit, so its reader never finds the lock still held.
        _say(str(error))
        os._exit(1)
    _say("ready")
    _close_pipes()
    gc.freeze()
    await keeper.run()
    # A thread may hang on a file server for good.
    os._exit(0)


def _restore_reserved_signals() -> None:
    """glibc's posix_spawn, which make uses, leaves two internal signals ignored, and its sigaction refuses them."""
    if (call := RT_SIGACTION.get(os.uname().machine)) is None:
        return
    with open("/proc/self/status", "rb") as status:
        ignored = next(int(line.split()[1], 16) for line in status if line.startswith(b"SigIgn:"))
    for number in (32, 33):
        if ignored >> (number - 1) & 1:
            # An action of all zeroes is the default one.
            ctypes.CDLL(None).syscall(call, number, bytes(64), None, ctypes.c_size_t(8))


def _settle_in() -> None:
    os.setsid()
    os.chdir("/")
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)
    # Python ignores these two for itself, and the spawner restores them.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    _restore_reserved_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, DESCRIPTORS)), hard))
    procfs.keep_spares()
    # Forked children only make system calls, and take no lock that another thread could hold.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(1, os.fsencode(text))


def _close_pipes() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)
    os.close(nothing)


if __name__ == "__main__":
    main()
