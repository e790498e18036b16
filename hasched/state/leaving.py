"""Which ended job leaves memory next, so that one user's flood pushes out only that user's own.

A job that has left can no longer be requeued, nor show its script. Each user's jobs leave in the order of their ends.
"""

from hasched.model import levels
from hasched.model.jobs import Job
from hasched.state.store import State


def next_to_leave(state: State) -> Job | None:
    """For want of bytes, one of the user who takes most. Else the oldest, but all keep half an equal share."""
    oldest = state.overdue_job()
    if oldest is None or state.level < levels.SHARED_ENDINGS or (oldest.ended or 0) < state.header.retention.since:
        return oldest
    by_user = state.space.ended
    if (full := state.space.overfull(state.config.cluster)) and full.by_user:
        return state.jobs[by_user[max(full.by_user, key=lambda user: (full.of(user), user))][0][-1]]
    assured = len(state.finished) // (2 * len(by_user))
    if len(by_user[oldest.user]) > assured:
        return oldest
    return state.jobs[min(own[0] for own in by_user.values() if len(own) > assured)[-1]]
