"""Every process of a run is a descendant of the harness, which is a subreaper, so that none can get away from it."""

import asyncio
import ctypes
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
END_SECONDS = 20.0
DESCRIPTORS = 16_384


class Processes:
    """Reaps every child of this process, so nothing else here may start one while it is open."""

    def __init__(self) -> None:
        adopt_orphans()
        # The proxies take two descriptors for each connection of the cluster.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, DESCRIPTORS), most))
        self._loop = asyncio.get_running_loop()
        self._started: dict[int, tuple[subprocess.Popen[bytes], asyncio.Future[int]]] = {}
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self, argv: Sequence[str], env: Mapping[str, str], output: Callable[[bytes], object]
    ) -> "tuple[int, asyncio.Future[int]]":
        """Its id and its exit code to come. Output goes through a pipe, which a limit on file sizes leaves alone."""
        ours, theirs = os.pipe()
        try:
            process = subprocess.Popen(
                argv, cwd="/", env=env, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, start_new_session=True
            )
        finally:
            os.close(theirs)
        self._loop.add_reader(ours, self._read, ours, output)
        self._started[process.pid] = (process, ended := self._loop.create_future())
        return process.pid, ended

    async def run(self, argv: Sequence[str], env: Mapping[str, str], out: Path) -> tuple[int, str]:
        """Runs a command to its end, with its standard output in `out`. Returns its exit code and standard error."""
        errors = out.with_suffix(".errors")
        with out.open("wb") as stdout, errors.open("wb") as stderr:
            process = subprocess.Popen(
                argv, env=env, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
        self._started[process.pid] = (process, ended := self._loop.create_future())
        return await asyncio.shield(ended), errors.read_text(errors="replace").strip()

    def close(self) -> None:
        """Kills all descendants. It never yields, so a second Ctrl-C cannot cut it short."""
        kill_descendants(self._reap)
        self._loop.remove_signal_handler(signal.SIGCHLD)

    def _read(self, descriptor: int, output: Callable[[bytes], object]) -> None:
        if data := os.read(descriptor, 1 << 16):
            output(data)
        else:
            self._loop.remove_reader(descriptor)
            os.close(descriptor)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                if started := self._started.pop(reaped[0], None):
                    process, ended = started
                    process.returncode = os.waitstatus_to_exitcode(reaped[1])
                    ended.set_result(process.returncode)


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot keep track of the suite's processes")


def adopt_orphans() -> None:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def end_with(parent: int, number: int) -> None:
    """This process gets the signal when its parent ends, or at once if that has happened."""
    _prctl(PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        signal.raise_signal(number)


def kill_descendants(reap: Callable[[], object], spared: Collection[psutil.Process] = ()) -> None:
    """Of a subreaper, but for the children in `spared` and theirs. The killed hand their own children up to it."""
    deadline = time.monotonic() + END_SECONDS
    while time.monotonic() < deadline:
        if not (children := [child for child in psutil.Process().children() if child not in spared]):
            return
        for child in children:
            with suppress(psutil.Error):
                for process in (*child.children(recursive=True), child):
                    with suppress(psutil.Error):
                        process.kill()
        time.sleep(0.02)
        reap()


def send(pids: Iterable[int | None], number: int) -> None:
    for pid in filter(None, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def descendants(pid: int | None) -> list[int]:
    with suppress(psutil.Error):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)] if pid else []
    return []


def running(script: Path) -> list[list[str]]:
    """The command lines of this process's descendants that run the script."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if str(script) in (words := process.cmdline())[:3]:
                found.append(words)
    return found
