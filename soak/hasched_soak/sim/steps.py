"""The numbered steps of a simulated attempt, in the keeper's real table.

One ends by itself. The next has no client, so it lasts until the leader ends it or the job is over.
"""

from collections.abc import Callable

from msgspec.structs import replace

from hasched.model.jobs import StepHistory
from hasched.model.launch import (
    Assignment,
    AttemptUsage,
    CloseStep,
    Failure,
    FindStep,
    ListSteps,
    Reply,
    Request,
    StepGrant,
    StepList,
    StepState,
    StopTasks,
    TasksStopped,
)
from hasched.model.steps import StepAsk, StepEnding
from hasched.worker.keeper.steps.roster import KILLED
from hasched.worker.keeper.steps.table import StepTable
from hasched_soak.evidence import STEP_CODE


class SimSteps:
    def __init__(self, job: Assignment, clock: Callable[[], float]) -> None:
        self._job, self._clock, self._began = job, clock, clock()
        self._table = StepTable()

    def begin(self) -> None:
        self._open("first")
        self._close("first", StepEnding(exit_code=STEP_CODE))
        self._open("second")

    def usage(self) -> AttemptUsage:
        usage = AttemptUsage(*self._job.key, mem_mb=10)
        return replace(usage, step_count=self._table.count, open_steps=tuple(self._table.open))

    def answer(self, request: Request) -> Reply:
        match request:
            case ListSteps():
                return StepList(self._table.history(), usage=self.usage())
            case FindStep() if step := self._table.find(request.step):
                return StepGrant(step.id, step.record.number, step.shares)
            case StopTasks():
                return TasksStopped(KILLED)
            case CloseStep():
                self._close(request.step, request.ending)
                return StepState(closed=True)
        return Failure("not_found", "there is no such step")

    def conclude(self) -> StepHistory | None:
        self._close("second", KILLED)
        return self._table.history() if self._table.count else None

    def _open(self, id_: str) -> None:
        self._table.try_to_open(id_, StepAsk(), [self._job.share], self._clock() - self._began)

    def _close(self, id_: str, ending: StepEnding) -> None:
        self._table.close(id_, ending, self._clock() - self._began)
