"""What the history keeps of a very large job, since its own bound only counts rows."""

from msgspec.structs import replace

from hasched.model.jobs import Job
from hasched.state.sizes import spec_bytes

LARGE_BYTES = 32 * 1024
"""Of a stored record. A smaller one is kept whole."""
COMMAND_BYTES = 16 * 1024
LIST_ITEMS = 100
_LISTS = ("only_hosts", "include_hosts", "exclude_hosts", "gpu_models", "after")


def abridged(job: Job) -> Job:
    lists = {name: getattr(job.spec, name)[:LIST_ITEMS] for name in _LISTS}
    spec = replace(job.spec, command=_shortened(job.spec.command), **lists)
    return replace(job, spec=spec, waits_for=job.waits_for[:LIST_ITEMS])


def whole_name(id_: int) -> str:
    """Under which the history's texts have the record of a job that was abridged."""
    return f"job {id_}"


def may_be_abridged(job: Job) -> bool:
    """Of a record from the history, which has no mark for it."""
    spec = job.spec
    if spec.command[-1].endswith("...") and sum(len(word) + len('"",') for word in spec.command) >= COMMAND_BYTES:
        return True
    full = any(len(getattr(spec, name)) == LIST_ITEMS for name in _LISTS) or len(job.waits_for) == LIST_ITEMS
    return full and job.spec_bytes != spec_bytes(spec)


def _shortened(command: tuple[str, ...]) -> tuple[str, ...]:
    room = COMMAND_BYTES
    for count, word in enumerate(command):
        if len(word) >= room:
            return (*command[:count], word[: max(room, 0)] + "...")
        room -= len(word) + len('"",')
    return command
