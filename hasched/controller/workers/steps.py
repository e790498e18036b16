"""Asks all the hosts of a numbered step at once: to signal it, or to end it for a client that cannot."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from hasched.model import levels
from hasched.model.jobs import Attempt, Job
from hasched.model.launch import (
    CloseStep,
    ControlStep,
    Failure,
    FindStep,
    Reply,
    Request,
    StepGrant,
    StopTasks,
    TasksStopped,
)
from hasched.model.steps import StepEnding
from hasched.state import State

Call = Callable[[str, Request], Awaitable[Reply]]

AT_ONCE = 64
"""Of the hosts of one step, so that a wide one does not hold up the leader's loop."""
DYING_SECONDS = 5.0


def keeps_steps(state: State, attempt: Attempt) -> bool:
    """Whether its hosts understand requests about numbered steps. An older agent would hang up on one."""
    workers = (state.workers.get(share.host) for share in attempt.allocation.shares)
    return state.level >= levels.NUMBERED_STEPS and all(
        worker and worker.facts.level >= levels.NUMBERED_STEPS for worker in workers
    )


async def ask_all(call: Call, hosts: Iterable[str], request: Request) -> list[Reply]:
    names = list(hosts)
    replies: list[Reply] = []
    for start in range(0, len(names), AT_ONCE):
        replies += await asyncio.gather(*(call(host, request) for host in names[start : start + AT_ONCE]))
    return replies


async def signal_step(call: Call, job: Job, step: str, signal: str) -> Failure | None:
    """`step` is an id or a number."""
    attempt = job.attempts[-1]
    found = await call(attempt.allocation.shares[0].host, FindStep(job=job.id, attempt=attempt.number, step=step))
    if not isinstance(found, StepGrant):
        return _failure([found])
    request: Request = ControlStep(job=job.id, attempt=attempt.number, step=found.step, signal=signal)
    if signal == "KILL":
        request = StopTasks(job=job.id, attempt=attempt.number, step=found.step, wait=DYING_SECONDS)
    replies = await ask_all(call, (share.host for share in found.shares), request)
    # A part that is over, or has yet to start, has nothing to signal.
    return _failure(each for each in replies if not (isinstance(each, Failure) and each.code == "not_found"))


async def end_step(call: Call, job: Job, step: str) -> Failure | None:
    """What it holds is freed only once its processes are dead on every host."""
    attempt = job.attempts[-1]
    first, ending = attempt.allocation.shares[0].host, StepEnding()
    found = await call(first, FindStep(job=job.id, attempt=attempt.number, step=step))
    if isinstance(found, StepGrant):
        step = found.step
        stop = StopTasks(job=job.id, attempt=attempt.number, step=step, forget=True, wait=DYING_SECONDS)
        replies = await ask_all(call, (share.host for share in found.shares), stop)
        if failure := _failure(each for each in replies if isinstance(each, Failure) and each.code == "unavailable"):
            return failure
        ending = _together([each.ending for each in replies if isinstance(each, TasksStopped)])
    elif isinstance(found, Failure) and found.code == "unavailable":
        return found
    return _failure([await call(first, CloseStep(job=job.id, attempt=attempt.number, step=step, ending=ending))])


def _together(endings: list[StepEnding]) -> StepEnding:
    return StepEnding(
        exit_code=max((each.exit_code for each in endings), default=0),
        signal=max((each.signal for each in endings), default=9),
        cause=max((each.cause for each in endings), default=""),
        used=tuple(used for each in endings for used in each.used),
    )


def _failure(replies: Iterable[Reply]) -> Failure | None:
    return next((each for each in replies if isinstance(each, Failure)), None)
