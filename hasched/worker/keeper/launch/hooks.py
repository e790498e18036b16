"""The operator's prolog, epilog and health check. They never run as a job's user or with its variables."""

import logging
import os
import signal
import time
from collections.abc import Callable

from hasched.model.text import printable, to_bytes
from hasched.worker.keeper.launch import environment
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.plan import SHORTAGES, Plan, SpawnError
from hasched.worker.keeper.process.procfs import MARKER
from hasched.worker.keeper.process.spawn import Child, Spawner
from hasched.worker.keeper.process.tracking import HOOK_MARKER, send
from hasched.worker.keeper.streams.pipes import PipeReader
from hasched.worker.waiting import Condition

log = logging.getLogger(__name__)

KEPT = 4096
RETRY_SECONDS = 0.5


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
        """Why it failed, or nothing. A script that has become `unwanted` is killed, and has not failed.

        While the keeper is short of descriptors or processes, the script waits for them, for at most its `timeout`.
        """
        name, tail, condition = f"the {kind} {argv[0]}", _Tail(), condition or Condition()
        env = environment.login(self._account) | environment.encoded(variables | {MARKER: HOOK_MARKER})
        began, waited = time.monotonic(), False
        while True:
            try:
                child = await self._run_once(argv, env, tail, timeout, condition, unwanted)
                break
            except (OSError, SpawnError) as error:
                said = error.strerror if isinstance(error, OSError) else str(error)
                if error.errno not in SHORTAGES or time.monotonic() > began + timeout:
                    return f"cannot run {name}: {said}"
                if not waited:
                    log.warning("%s waits: %s", name, said)
            waited = True
            if await condition.within(RETRY_SECONDS, unwanted):
                return ""
        if child.status is None:
            send([-child.pid], signal.SIGKILL)
            return "" if unwanted() else f"{name} took more than {timeout:g} s"
        said = tail.last_line()
        return f"{name} exited with code {child.exit_code}" + (said and f": {said}") if child.status else ""

    async def _run_once(
        self,
        argv: tuple[str, ...],
        env: dict[bytes, bytes],
        tail: _Tail,
        timeout: float,
        condition: Condition,
        unwanted: Callable[[], bool],
    ) -> Child:
        ours, theirs = os.pipe()
        reader = PipeReader(ours, [tail], condition)
        try:
            plan = Plan([to_bytes(word) for word in argv], env, b"/", self._nothing, theirs, theirs, self._account)
            child = await self._spawner.spawn(plan, None, condition.notify)
            await condition.within(timeout, lambda: child.status is not None or unwanted())
        finally:
            os.close(theirs)
            reader.close()
        return child
