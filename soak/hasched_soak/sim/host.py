"""What a keeper finds on its host: a boot-time clock, the journal's file with its page cache, and jobs' processes.

A process here is a timer. It writes its marks for the checker as a real one would, and one more at the instant at which
it is killed, so its lifetime is known exactly.
"""

import asyncio
import random
import signal
from collections.abc import Callable

import msgspec

from hasched.model.jobs import Fault
from hasched.model.launch import Assignment
from hasched_soak.evidence import SIGNAL, Mark, MarkKind, Plan
from hasched_soak.sim.loop import Loop, Process
from hasched_soak.sim.referee import Moment, Referee

DRIFT = 0.01
"""How far the rate of a host's clock may be off."""
DYING_SECONDS = 0.05
MARK_SECONDS = 1.0
DEAF = 0.3
"""The fraction of processes that no signal ends but KILL."""


def command_of(plan: Plan) -> list[str]:
    return ["task", msgspec.json.encode(plan).decode()]


class File:
    def __init__(self) -> None:
        self.data = bytearray()
        self.durable = 0
        self.full = False

    def replace(self, data: bytes) -> None:
        self.data, self.durable = bytearray(data), len(data)

    def lose_power(self, rng: random.Random) -> None:
        """None, all or a torn part of what was not synced is kept."""
        kept = rng.choice((self.durable, self.durable, len(self.data), rng.randint(self.durable, len(self.data))))
        self.replace(bytes(self.data[:kept]))

    def damage(self, rng: random.Random) -> None:
        start = rng.randrange(len(self.data) or 1)
        self.data[start : start + 32] = bytes(len(self.data[start : start + 32]))


class SimTask:
    def __init__(self, host: "SimHost", job: Assignment, local_rank: int) -> None:
        self.status: asyncio.Future[tuple[int, int | None]] = host.loop.create_future()
        """Its exit code as a shell gives it, and the signal that ended it."""
        self._host, self._job, self._rank = host, job, job.first_rank + local_rank
        self._deaf = host.rng.random() < DEAF
        each = len(job.share.gpus) // job.share.tasks
        self._gpus = tuple(use.index for use in job.share.gpus[local_rank * each : (local_rank + 1) * each])
        self.plan = plan = msgspec.json.decode(job.command[1], type=Plan)
        self._left, self._code = plan.seconds + 0.01, plan.exit_code(job.attempt)
        self._paused = False
        self._on_waking: dict[Callable[[], None], None] = {}
        self._name = f"job {job.job} attempt {job.attempt} rank {self._rank}"
        self.mark("start")
        host.tell(self._name, "starts", "start")
        self._sleep()

    def send(self, name: str) -> None:
        if name == SIGNAL:
            self._when_running(self._note_signal)
        elif name == "KILL" or not self._deaf:
            number = signal.Signals[f"SIG{name}"].value
            self._host.after(self._host.rng.uniform(0, DYING_SECONDS), self.end, 128 + number, number)

    def pause(self, paused: bool) -> None:
        if paused != self._paused and self in self._host.tasks:
            self._host.tell(self._name, "is stopped" if paused else "goes on")
        self._paused = paused
        waiting, self._on_waking = self._on_waking, {}
        # The kernel delivers a pending signal before the process takes another step.
        for action in sorted(waiting, key=lambda each: each != self._note_signal):
            self._host.after(0, self._when_running, action)

    def _when_running(self, action: Callable[[], None]) -> None:
        if self._paused:
            self._on_waking[action] = None
        elif self in self._host.tasks:
            action()

    def _note_signal(self) -> None:
        self.mark("signal")
        self._host.tell(self._name, f"gets {SIGNAL}")

    def _sleep(self) -> None:
        seconds = min(self._left, MARK_SECONDS)
        self._left -= seconds
        self._host.after(seconds, self._when_running, self._tick)

    def _tick(self) -> None:
        if self._left:
            self.mark("alive")
            self._sleep()
        else:
            self.end(self._code)

    def end(self, code: int, number: int | None = None) -> None:
        if self in self._host.tasks:
            del self._host.tasks[self]
            self.mark("alive") if number else self.mark("end", code)
            self._host.tell(self._name, f"is killed by signal {number}" if number else f"exits with {code}", "end")
            self.status.set_result((code, number))

    def mark(self, kind: MarkKind, code: int | None = None) -> None:
        job, host = self._job, self._host
        index = job.element.index if job.element else None
        host.note(
            Mark(kind, host.loop.now, job.name, job.job, job.attempt, host.name, self._rank, index, self._gpus, code)
        )


class SimHost:
    def __init__(self, name: str, loop: Loop, rng: random.Random, referee: Referee) -> None:
        self.name, self.loop, self.rng, self.note = name, loop, rng, referee.note
        self._referee = referee
        self.journal = File()
        self.tasks: dict[SimTask, None] = {}
        self.rate = 1 + rng.uniform(-DRIFT, DRIFT)
        self.boots = 1
        self.troubles: list[Fault] = []
        """Why it cannot start jobs."""
        self.files_in_memory: list[int] = []
        """In MiB."""
        self._booted = -rng.uniform(0, 1000)
        self._kernel = Process(loop, name, "kernel")

    def clock(self) -> float:
        return (self.loop.now - self._booted) * self.rate

    def tell(self, task: str, what: str, moment: Moment | None = None) -> None:
        self._referee.say(self.name, f"{task} {what}")
        if moment:
            self._referee.happened(moment)

    def after(self, seconds: float, callback: Callable[..., object], *args: object) -> None:
        self._kernel.deliver(self.loop.now + seconds, callback, *args)

    def spawn(self, job: Assignment, local_rank: int) -> SimTask:
        self.tasks[task := SimTask(self, job, local_rank)] = None
        return task

    def kill_tasks(self) -> None:
        for task in list(self.tasks):
            task.end(128 + signal.SIGKILL, signal.SIGKILL)

    def lose_power(self) -> None:
        self.kill_tasks()
        self.journal.lose_power(self.rng)
        self.boots += 1
        self._booted = self.loop.now
