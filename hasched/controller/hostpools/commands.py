"""Runs a pool's `start` or `stop`, so that it goes on, and stays bounded, whatever becomes of the controller.

`timeout` kills its process group at the deadline, which a new leader relies on. `tail` takes its output, so it can
print without end, and what it leaves in the background can keep the pipe, and neither meets a closed one.
"""

import asyncio
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, Protocol

from hasched.model.text import printable, to_bytes

KEPT_BYTES = 2000
OUTPUT_SECONDS = 2.0
_CANNOT_RUN = {126: "could not be run", 127: "was not found"}


class Trouble(NamedTuple):
    how: str
    """It names neither the command nor its output, which may hold secrets, so anybody may see it."""
    output: str = ""


class Running(Protocol):
    async def ended(self) -> Trouble | None: ...

    def spare(self) -> None:
        """Lifts the deadline, for a command that turns out to be the host's worker itself."""

    def kill(self) -> None:
        """Of a command that has not ended."""


Runner = Callable[[tuple[str, ...], Mapping[str, str], float], Running]
"""Takes the command, its variables, and the seconds from now at which it is killed."""


class SiteCommand:
    def __init__(self, command: tuple[str, ...], variables: Mapping[str, str], seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._timer: Future[subprocess.Popen[bytes]] = Future()
        self._outcome: Future[Trouble | None] = Future()
        self._outcome.set_running_or_notify_cancel()
        self._spared = False
        env = {name: os.environ[name] for name in ("PATH", "HOME", "LANG", "TZ") if name in os.environ}
        # The loop's way to spawn copies this large process, and the shared threads carry the raft log.
        threading.Thread(target=self._run, args=(command, env | dict(variables)), name="pool", daemon=True).start()

    async def ended(self) -> Trouble | None:
        return await asyncio.wrap_future(self._outcome)

    def spare(self) -> None:
        self._spared = True
        self._timer.add_done_callback(lambda timer: self._signal(timer.result().pid))

    def kill(self) -> None:
        self._timer.add_done_callback(lambda timer: self._signal(-timer.result().pid))

    def _signal(self, pid: int) -> None:
        """`timeout` is reaped only after the outcome is set, so until then its id is nobody else's."""
        if not self._outcome.done():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)

    def _run(self, command: tuple[str, ...], env: dict[str, str]) -> None:
        pipe, keep = subprocess.PIPE, ["tail", "-c", str(KEPT_BYTES)]
        try:
            with subprocess.Popen(keep, stdin=pipe, stdout=pipe, cwd="/", start_new_session=True) as tail:
                self._outcome.set_result(self._attend(command, env, tail))
                if self._timer.done():
                    self._timer.result().wait()
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            self._outcome.set_result(Trouble(f"could not be run: {cause}"))

    def _attend(self, command: tuple[str, ...], env: dict[str, str], tail: "subprocess.Popen[bytes]") -> Trouble | None:
        if (seconds := self._deadline - time.monotonic()) < 0.001:
            return Trouble("was not run, as its time had passed")
        words = [b"timeout", b"-s", b"KILL", b"%.3f" % seconds, *map(to_bytes, command)]
        out = tail.stdin
        timer = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=out, stderr=out, env=env, cwd="/", start_new_session=True
        )
        self._timer.set_result(timer)
        ending = os.waitid(os.P_PID, timer.pid, os.WEXITED | os.WNOWAIT)
        assert ending
        code = ending.si_status if ending.si_code == os.CLD_EXITED else -ending.si_status
        if self._spared and code == -signal.SIGKILL:
            tail.communicate()
            return None
        if code == 0:
            return None
        self._signal(-timer.pid)
        try:
            output = tail.communicate(timeout=OUTPUT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            tail.kill()
            output = b""
        lines = output.decode(errors="replace").splitlines()
        return Trouble(self._worded(code), " | ".join(printable(line.strip()) for line in lines if line.strip()))

    def _worded(self, code: int) -> str:
        if time.monotonic() >= self._deadline:
            return "ran out of time"
        return f"was killed by signal {-code}" if code < 0 else _CANNOT_RUN.get(code, f"exited with {code}")
