"""What `srun` and `salloc` share while they wait for a job of their own."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from hasched.client import routes
from hasched.client.errors import ClientError
from hasched.client.jobs import WAITING
from hasched.client.streams import POLL, placement
from hasched.client.transport import Transport
from hasched.compat.line import complain
from hasched.compat.slurm.srun_options import exit_code_from
from hasched.console.attach import ENDING_SIGNALS, QUIET_START
from hasched.console.terminal import supervise
from hasched.model.errors import Invalid

if TYPE_CHECKING:
    from hasched.client.answers import Placement

T = TypeVar("T")

CANCEL_PATIENCE = 10.0
"""After that, the leader will find the job abandoned."""


class NotAtOnce(Invalid):
    """The time of `--immediate` has passed."""


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        self.number = number


def interruptible(work: Callable[[], T]) -> T:
    """Raises `Interrupted` on a signal that ends processes, so that the caller can give back what it holds."""

    def give_up(number: signal.Signals) -> None:
        raise Interrupted(number)

    return supervise(work, dict.fromkeys(ENDING_SIGNALS, give_up))


def with_exit_codes(program: str, command: Callable[[], int]) -> int:
    """Slurm lets a script choose the code for `--immediate`, to tell it from those of the tasks."""
    try:
        return command()
    except Interrupted as signalled:
        return 128 + signalled.number
    except NotAtOnce as error:
        if (code := exit_code_from("SLURM_EXIT_IMMEDIATE")) is None:
            raise
        complain(program, str(error))
        return code


def cancel(transport: Transport, job: int, patience: float = CANCEL_PATIENCE) -> None:
    with contextlib.suppress(ClientError):
        routes.CONTROL.at("cancel").call(transport, {"ids": [job]}, patience=patience)


@contextlib.contextmanager
def cancelled_on_failure(transport: Transport, job: int) -> Iterator[None]:
    try:
        yield
    except BaseException:
        cancel(transport, job)
        raise


def await_allocation(transport: Transport, job: int, most: float | None, on_wait: Callable[[], None]) -> Placement:
    """Returns once the job has started, and raises if it ends first or `most` seconds pass."""

    def wait() -> Placement:
        deadline = time.monotonic() + (most or float("inf"))
        now = placement(transport, job, wait=QUIET_START)
        if now["state"] in WAITING and deadline > time.monotonic():
            on_wait()
        while now["state"] in WAITING:
            if (left := deadline - time.monotonic()) <= 0:
                raise NotAtOnce("Unable to allocate resources: Requested nodes are busy")
            now = placement(transport, job, wait=min(POLL, max(left, 0.01)))
        if not now["attempt"]:
            raise ClientError(f"Job allocation {job} has been revoked: {now['reason']}")
        return now

    return interruptible(wait)
