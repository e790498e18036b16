"""What the executor and the pool share: their job options, a map's chunks, and the unpickling of a result."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import resources
from typing import Any

from hasched.client.errors import JobFailed
from hasched.model.errors import Invalid

_NOT_FOR_CALLS = ("array", "each_line", "throttle", "script", "stdin", "stdout", "launch")

Arguments = tuple[Any, ...]


def check_options(options: Mapping[str, object]) -> None:
    for key in _NOT_FOR_CALLS:
        if key in options:
            raise Invalid(f"a job for Python calls cannot take {key!r}: it is one process, whose streams carry them")


def source_of(program: str) -> str:
    return resources.files(__package__).joinpath(f"{program}.py").read_text(encoding="utf-8")


def chunks(iterables: Iterable[Iterable[Any]], size: int) -> Iterator[list[Arguments]]:
    if size < 1:
        raise Invalid("chunksize must be 1 or more")
    rows = zip(*iterables, strict=False)
    return iter(lambda: list(itertools.islice(rows, size)), [])


def for_chunks(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """A local function is pickled by value, so the job needs no hasched to load it."""
    return lambda *rows: [function(*row) for row in rows]


def unpack(job: int, value: bytes | memoryview, trace: str) -> Any:
    """Returns what the function returned, or, where there is a traceback, raises what it raised."""
    if not trace:
        return pickle.loads(value)
    remote = JobFailed(f"job {job} raised:\n{trace}")
    try:
        error = pickle.loads(value)
    except Exception:
        raise remote from None
    raise error from remote
