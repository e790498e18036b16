"""Reading arrays: which ids are their elements, and the record of an element that has none of its own."""

from msgspec.structs import replace

from hasched.model import arrays, idsets, lines
from hasched.model.jobs import Array, Job, JobState
from hasched.state.awaiting import AWAITING, is_awaiting


def last_id(job: Job) -> int:
    """The last id that a job takes up, with its elements."""
    return job.id + (job.array.size if job.array else 0)


def element_id(parent: Job, index: int) -> int | None:
    position = arrays.parse_array(parent.spec.array).position_of(index) if parent.array else None
    return None if position is None else parent.id + 1 + position


def waiting_state(array: Array) -> JobState:
    return "held" if array.held else "pending"


def compact_counts(array: Array) -> tuple[tuple[JobState, int], ...]:
    """The elements that have no record, by state."""
    waiting = idsets.count(array.ready) + idsets.count(array.blocked)
    return (waiting_state(array), waiting), ("cancelled", idsets.count(array.cancelled))


def compact_element(parent: Job, id_: int) -> Job | None:
    """None where the element has a record of its own. It lacks the dependencies that go element by element."""
    array = parent.array
    if array is None:
        return None
    cancelled = idsets.contains(array.cancelled, id_)
    if not (cancelled or idsets.contains(array.ready, id_) or idsets.contains(array.blocked, id_)):
        return None
    index = arrays.parse_array(parent.spec.array).index_at(id_ - parent.id - 1)
    page, line = lines.locate(parent.spec.lines, index) if parent.spec.lines else ("", 0)
    return Job(
        id=id_,
        guess=parent.guess,
        soft_limit=parent.soft_limit,
        user=parent.user,
        spec=replace(parent.spec, array="", after=(), singleton=False, lines=(page,) if page else ()),
        state="cancelled" if cancelled else waiting_state(array),
        submitted=parent.submitted,
        env=parent.env,
        script=parent.script,
        waits_for=parent.waits_for,
        parent=parent.id,
        index=index,
        line=line,
        requeued=0 if cancelled else parent.requeued,
        reason=array.cancelled_for if cancelled else AWAITING if is_awaiting(parent) else "",
        ended=array.cancelled_at if cancelled else None,
        halted_by=parent.halted_by,
        pinned=parent.pinned,
        granted=parent.granted,
        defaults=parent.defaults,
        revision=parent.revision,
    )
