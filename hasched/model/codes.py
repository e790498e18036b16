"""The codes by which answers tell how a job ended, and why an action passed a job over.

Programs decide by these, and show the sentence that comes with them. A code keeps its meaning for good, and a later
release may add more. None is stored: `hasched.state.codes` works them out from what is.
"""

from typing import Literal

OutcomeCode = Literal[
    "",
    "done",
    "exit_code",
    "signal",
    "no_status",
    "out_of_memory",
    "launch_failed",
    "host_failed",
    "preempted",
    "elements_failed",
    "internal",
    "time_limit",
    "cancelled",
    "dependency_failed",
    "host_lost",
    "lease_expired",
]
"""Empty while the job has not ended."""

SkipCode = Literal[
    "not_found",
    "ended",
    "pending",
    "held",
    "running",
    "suspended",
    "stopping",
    "resuming",
    "admin_order",
    "no_elements",
    "too_many_attempts",
    "not_admitted",
    "in_history",
    "dependency_failed",
    "internal",
]
