"""The codes of `hasched.model.codes`, worked out from a job's record or a command's result.

How a job that ran ended follows from its decisive exit and its stop order. The exit's `reason` is never looked at,
since it may quote a path or a command of the user's.

Two things are stored only as a sentence: who or what cancelled a job, and why an action skipped one. Those sentences
are spelled here, for `apply` to write and for this module to read back. They are part of the stored format, so they
never change, and nothing that a user wrote comes at their start.
"""

from typing import get_args

from hasched.model.codes import OutcomeCode, SkipCode
from hasched.model.commands import Action
from hasched.model.jobs import ENDED, TRANSITIONS, Exit, Job, JobState
from hasched.state.attempts import last_word
from hasched.state.endings import NEVER_MET
from hasched.state.orders import HALTED

CANCELLED = "cancelled"
PREEMPTED = "preempted"

NO_SUCH_JOB = "there is no such job"
IN_HISTORY = "it has ended and moved to the history"
STOPPING = "it is being stopped"
RESUMING = "it resumes by itself as soon as its CPUs are free"
NOT_ADMITTED = "the config no longer admits it: "
MAX_ATTEMPTS = 1000
"""Bounds the record of a job that people, or the job itself, requeue again and again."""
TOO_MANY_ATTEMPTS = f"it has had {MAX_ATTEMPTS} attempts; submit it again"
ARRAY_IN_HISTORY = "its array has moved to the history; submit it again"
DEPENDENCY_IN_HISTORY = "a job that it depends on has moved to the history; submit it again"
TEXTS_DROPPED = "the history no longer has all of its script, environment, lines or options; submit it again"
STOPPED_FOLLOWING = "it was cancelled while it followed another array; submit it again"


def by(user: str, verb: str) -> str:
    return f"{verb} by {user}" if user else verb


def wrong_state(state: JobState) -> str:
    return f"it has ended {state}" if state in ENDED else f"it is {state}"


def no_element(action: Action) -> str:
    return f"it has no element to {action}"


_SKIPS: dict[str, SkipCode] = {
    NO_SUCH_JOB: "not_found",
    IN_HISTORY: "ended",
    STOPPING: "stopping",
    RESUMING: "resuming",
    HALTED: "admin_order",
    TOO_MANY_ATTEMPTS: "too_many_attempts",
    ARRAY_IN_HISTORY: "in_history",
    DEPENDENCY_IN_HISTORY: "in_history",
    TEXTS_DROPPED: "in_history",
    STOPPED_FOLLOWING: "dependency_failed",
    **{wrong_state(state): "ended" for state in ENDED},
    **{wrong_state(state): state for state in get_args(SkipCode) if state in TRANSITIONS},
    **{no_element(action): "no_elements" for action in get_args(Action)},
}
_FAILURES: dict[str, OutcomeCode] = {
    "memory": "out_of_memory",
    "launch_failed": "launch_failed",
    "host_failed": "host_failed",
    "stopped": "preempted",
}
"""By the outcome of a failed job's decisive exit. Of all stop orders, only a preemption leaves a job `failed`."""


def skip_code(why: str) -> SkipCode:
    """For a value of `Done.skipped`."""
    if why.startswith(NOT_ADMITTED):
        return "not_admitted"
    return "dependency_failed" if why.startswith(NEVER_MET) else _SKIPS.get(why, "internal")


def outcome_code(job: Job) -> OutcomeCode:
    match job.state:
        case "done":
            return "done"
        case "timeout":
            return "time_limit"
        case "cancelled" if job.reason.startswith(PREEMPTED):
            return "preempted"
        case "cancelled":
            return "dependency_failed" if job.reason.startswith(NEVER_MET) else "cancelled"
        case "lost":
            return "lease_expired" if last_word(job).outcome == "fenced" else "host_lost"
        case "failed" if job.array:
            return "elements_failed"
        case "failed":
            # A job that failed while it waited was let down by the controller, whatever its earlier attempts did.
            return _failure(last_word(job)) if job.attempts and job.attempts[-1].ended == job.ended else "internal"
    return ""


def _failure(exit_: Exit) -> OutcomeCode:
    if exit_.outcome in _FAILURES:
        return _FAILURES[exit_.outcome]
    return "signal" if exit_.signal else "no_status" if exit_.exit_code is None else "exit_code"


def cancelled_by(job: Job) -> str:
    """The user who cancelled the job; empty where nobody did."""
    start = f"{CANCELLED} by "
    return job.reason.removeprefix(start) if job.state == "cancelled" and job.reason.startswith(start) else ""
