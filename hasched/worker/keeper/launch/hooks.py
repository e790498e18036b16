"""The operator's prolog, epilog and health check. They never run as a job's user or with its variables."""

import os
import signal
from collections.abc import Callable

from hasched.model.text import printable, to_bytes
from hasched.worker.keeper.launch import environment
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.procfs import MARKER
from hasched.worker.keeper.process.spawn import Plan, Spawner, SpawnError
from hasched.worker.keeper.process.tracking import HOOK_MARKER, send
from hasched.worker.keeper.streams.pipes import PipeReader
from hasched.worker.waiting import Condition

KEPT = 4096


class _Tail:
    full = False

    def __init__(self) -> None:
        self._data = b""

    def write(self, data: bytes) -> None:
        self._data = (self._data + data)[-KEPT:]

    def last_line(self) -> str:
        return printable(self._data.decode(errors="replace").strip().rpartition("\n")[2].strip())[-200:]


class Hooks:
    def __init__(self, spawner: Spawner, account: Account, nothing: int) -> None:
        self._spawner = spawner
        self._account = account
        self._nothing = nothing

    async def run(
        self,
        kind: str,
        argv: tuple[str, ...],
        variables: dict[str, str],
        timeout: float,
        condition: Condition | None = None,
        unwanted: Callable[[], bool] = lambda: False,
    ) -> str:
        """Why it failed, or nothing. A script that has become `unwanted` is killed, and has not failed."""
        name, tail, condition = f"the {kind} {argv[0]}", _Tail(), condition or Condition()
        env = environment.login(self._account) | environment.encoded(variables | {MARKER: HOOK_MARKER})
        try:
            ours, theirs = os.pipe()
        except OSError as error:
            return f"cannot run {name}: {error.strerror}"
        reader = PipeReader(ours, [tail], condition)
        try:
            plan = Plan([to_bytes(word) for word in argv], env, b"/", self._nothing, theirs, theirs, self._account)
            child = await self._spawner.spawn(plan, None, condition.notify)
            await condition.within(timeout, lambda: child.status is not None or unwanted())
        except SpawnError as error:
            return f"cannot run {name}: {error}"
        finally:
            os.close(theirs)
            reader.close()
        if child.status is None:
            send([-child.pid], signal.SIGKILL)
            return "" if unwanted() else f"{name} took more than {timeout:g} s"
        said = tail.last_line()
        return f"{name} exited with code {child.exit_code}" + (said and f": {said}") if child.status else ""
