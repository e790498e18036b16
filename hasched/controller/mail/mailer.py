"""Starts and stops the sending of mail, as the leadership and the config change."""

import asyncio
import importlib
import logging
from typing import TYPE_CHECKING

from hasched.controller.parts import Parts
from hasched.controller.service.jobs import JobService
from hasched.model.config import Mail
from hasched.state import Changes

if TYPE_CHECKING:
    from hasched.controller.mail.outbox import Outbox
    from hasched.controller.mail.reminders import Reminders

log = logging.getLogger(__name__)

RECEIVER = "[mail]"
"""Its name among the receivers' problems, which no receiver can have."""
RESTART_SECONDS = 5.0


class Mailer:
    def __init__(self, parts: Parts, problems: dict[str, str]) -> None:
        self._parts, self._replica, self._problems = parts, parts.replica, problems
        self._jobs = JobService(parts.replica, parts.supervisor)
        self._outdated = asyncio.Event()
        self._settings = Mail()
        self._listeners: tuple[Outbox | Reminders, ...] = ()
        parts.replica.listen(self)

    def applied(self, index: int, changes: Changes) -> None:
        if changes.configs and self._replica.state.config.mail != self._settings:
            self._outdated.set()
        for listener in self._listeners:
            listener.applied(changes)

    def reloaded(self) -> None:
        self._outdated.set()

    def leadership(self, leading: bool) -> None:
        self._outdated.set()

    async def run(self) -> None:
        while True:
            self._outdated.clear()
            self._settings = self._replica.state.config.mail
            serving = asyncio.create_task(self._keep_serving())
            try:
                await self._outdated.wait()
            finally:
                serving.cancel()
                self._listeners = ()
                self._report("")

    async def _keep_serving(self) -> None:
        """No fault in mail may stop a controller."""
        while self._replica.leading and self._settings.server:
            try:
                await self._serve()
            except Exception:
                log.exception("sending mail failed, and starts again")
                self._listeners = ()
                self._report("it failed; see the controller's log")
                await asyncio.sleep(RESTART_SECONDS)

    async def _serve(self) -> None:
        # An import on the loop would hold up the heartbeats of a leader that has just been elected.
        await asyncio.to_thread(importlib.import_module, "hasched.controller.mail.smtp")
        from hasched.controller.mail.outbox import Outbox
        from hasched.controller.mail.output import Outputs
        from hasched.controller.mail.reminders import Reminders
        from hasched.controller.mail.smtp import Smtp

        outputs = Outputs(self._replica, self._jobs.find, self._parts.hub.call)
        outbox = Outbox(self._replica, self._settings, Smtp(self._settings).send, outputs.tails, self._report)
        self._listeners = outbox, (reminders := Reminders(self._replica))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(outbox.run())
            tasks.create_task(reminders.run())

    def _report(self, problem: str) -> None:
        if problem:
            self._problems[RECEIVER] = problem
        else:
            self._problems.pop(RECEIVER, None)
