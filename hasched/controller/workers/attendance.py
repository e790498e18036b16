"""Ends the attached jobs and the numbered steps whose clients are gone.

Such a client says every few seconds that it is there. That is soft state: a new leader gives everybody the full time
again. Time counts only while this process runs and leads, and for a step only while its job runs and the job's first
host is connected, since a client inside the job speaks through that host.
"""

import asyncio
import logging

from hasched.controller.replication.replica import Replica
from hasched.controller.workers.liveness import Liveness
from hasched.controller.workers.steps import Call, end_step
from hasched.model import commands

log = logging.getLogger(__name__)

GONE_AFTER = 42.0
"""With a sweep and the default `kill_grace`, the allocation is free within a minute."""
SWEEP_EVERY = 2.0
MAX_JOBS_A_SWEEP = 1000
MAX_ENDING = 64

_Client = tuple[int, str]
"""A job, and the id of one of its steps or else nothing."""


class Attendance:
    """For one term of leadership."""

    def __init__(self, replica: Replica, hosts: Liveness, call: Call) -> None:
        self._replica, self._hosts, self._call = replica, hosts, call
        self._silent: dict[_Client, float] = {}
        self._swept = hosts.now()
        self._ending: dict[_Client, asyncio.Task[object]] = {}

    def heard(self, job: int, step: str = "") -> None:
        """The count starts again at the next sweep, since the time before this call was no silence."""
        self._silent.pop((job, step), None)

    def sweep(self) -> None:
        """To be called at least every second."""
        now, state = self._hosts.now(), self._replica.state
        if now - self._swept < SWEEP_EVERY:
            return
        passed, self._swept = min(now - self._swept, 2 * SWEEP_EVERY), now
        clients = [(id_, "") for id_ in sorted(state.attached)]
        for host in self._hosts.known.values():
            for usage in (each for each in host.usage.values() if each.open_steps and host.ready):
                job = state.jobs.get(usage.job)
                if job and job.state == "running" and job.attempts[-1].number == usage.attempt:
                    clients += ((usage.job, step) for step in usage.open_steps)
        self._silent = {client: self._silent.get(client, -passed) + passed for client in clients}
        gone = [client for client, seconds in self._silent.items() if seconds >= GONE_AFTER]
        self._abandon([id_ for id_, step in gone if not step])
        for client in (each for each in gone if each[1] and each not in self._ending):
            if len(self._ending) < MAX_ENDING:
                log.info("the client of a step of job %d is gone", client[0])
                task = self._ending[client] = asyncio.create_task(
                    end_step(self._call, state.jobs[client[0]], client[1])
                )
                task.add_done_callback(lambda _, client=client: self._ending.pop(client))  # type: ignore[misc]

    def _abandon(self, ids: list[int]) -> None:
        attempts = ((id_, self._replica.state.jobs[id_].live_attempt) for id_ in ids)
        ids = [id_ for id_, live in attempts if not (live and live.stop and live.stop.then == "cancel")]
        if ids:
            log.info("the clients of %d attached jobs are gone", len(ids))
            proposed = self._replica.propose(commands.Call(commands.Abandon(tuple(ids[:MAX_JOBS_A_SWEEP]))))
            proposed.add_done_callback(lambda done: done.cancelled() or done.exception())
