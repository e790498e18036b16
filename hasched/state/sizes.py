"""What a job takes of a controller's memory, and so what each change to it costs to sum, store and pass on.

These are estimates, but part of the rules: replicas must agree on them, and a change needs a level.
"""

import msgspec

from hasched.model import idsets
from hasched.model.arrays import parse_array
from hasched.model.jobs import Array, Bitmap, Job, JobSpec

USUAL_SPEC = 512
"""A job records the size of its spec only above this."""
USUAL_JOB = 1200
"""So much of each job is free, and counts only towards `max_pending`."""
WORD, DEPENDENCY, LINK, NOTE, SHARE, STEP, RANGE, PAGE = 56, 90, 120, 200, 700, 600, 120, 1100
_DEPENDENCY_TEXT = _PAGE_NAME_TEXT = 40

_encode = msgspec.json.Encoder().encode


def spec_bytes(spec: JobSpec) -> int:
    """As `Job.spec_bytes` has it. Raises `Invalid` for bad indexes."""
    text = _encode(spec)
    # One wide character makes Python keep four bytes for each character of its string, and the UTF-8 too.
    size = len(text) if text.isascii() else 5 * len(text)
    hosts = len(spec.only_hosts) + len(spec.include_hosts) + len(spec.exclude_hosts)
    size += WORD * (len(spec.command) + hosts + len(spec.gpu_models) + len(spec.lines)) + DEPENDENCY * len(spec.after)
    if spec.array:
        size += WORD * parse_array(spec.array).parts
    return size if size > USUAL_SPEC else 0


def element_bytes(array: Job) -> int:
    """The same for its elements, which have neither indexes nor dependencies. Found without reading the spec."""
    if not array.spec_bytes:
        return 0
    spec = array.spec
    own = len(spec.array) + WORD * parse_array(spec.array).parts + (DEPENDENCY + _DEPENDENCY_TEXT) * len(spec.after)
    own += (WORD + _PAGE_NAME_TEXT) * len(spec.lines[1:])
    return size if (size := array.spec_bytes - own) > USUAL_SPEC else 0


def bulk(job: Job) -> int:
    """The bytes that it takes beyond a usual job."""
    size = job.spec_bytes + LINK * len(job.waits_for) + NOTE * len(job.notes) - USUAL_JOB
    if job.attempts:
        size += SHARE * len(job.attempts) * len(job.attempts[-1].allocation.shares)
        for attempt in job.attempts:
            for exit_ in attempt.exits:
                size += STEP * len(exit_.steps.records) if exit_.steps else 0
    if job.upcoming:
        size += job.upcoming.spec_bytes
    if job.array:
        size += _sets_bytes(job.array)
    return size if size > 0 else 0


def _sets_bytes(array: Array) -> int:
    if array.awaits:
        # The array that it follows may scatter its sets at any time, which nobody can refuse, so it pays beforehand.
        return (3 + len(array.awaits)) * (array.size // 4 + RANGE * min(array.size // 2, idsets.MAX_RANGES))
    sets = array.ready, array.cancelled
    return sum(idsets.pieces(ids) * (PAGE if isinstance(ids, Bitmap) else RANGE) for ids in sets)
