"""The requests and answers of the HTTP API.

A request refuses fields that it does not know. An answer always carries all its fields, and later releases may add
more. Stored records leave their defaults out, so each one that appears in an answer has a `View` twin that does not.
Units are those of the model: MiB, seconds, and seconds since the epoch.
"""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from hasched.model.jobs import JobState, Name

MAX_BODY = 8 * 2**20
MAX_DEPTH = 32
MAX_BATCH = 1000
MAX_PAGE = 1000
MAX_IDS = 10_000
MAX_WAIT = 60.0

JobRef = Annotated[int, Meta(ge=1, le=2**53)] | Annotated[str, Meta(max_length=40)]
"""A job's id, or `ID_INDEX` for an element of an array."""
JobRefs = Annotated[tuple[JobRef, ...], Meta(max_length=MAX_IDS)]
SomeJobRefs = Annotated[JobRefs, Meta(min_length=1)]
SomeName = Annotated[Name, Meta(min_length=1)]
PageSize = Annotated[int, Meta(ge=1)]
"""More than `MAX_PAGE` is taken as `MAX_PAGE`."""
Counts = dict[JobState, int]


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A JSON body or a query string. In a query string, a list is comma-separated or repeated."""

    filters: ClassVar[tuple[str, ...]] = ()
    """The parameters of a query string that pick jobs, and so are refused where they are empty."""


class Answer(Struct, frozen=True, kw_only=True):
    pass


class Error(Answer, frozen=True):
    code: str
    message: str
    maybe_applied: bool = False
    """With a 503: the write may have taken effect, so retry it only under the same `Idempotency-Key`."""


class Failure(Answer, frozen=True):
    error: Error


class Acknowledged(Answer, frozen=True):
    names: tuple[str, ...]
    """Of the workers, token or reservation acted on."""
