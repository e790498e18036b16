"""Who has lost access, in a form that outlasts the controllers.

A survivor that was behind, or a backup, lacks the last revocations, and would let those tokens, users and hosts in
again. So after each revocation the leader gives every worker an `AccessList`, and answers once most have it on disk.
A cluster that has lost entries gets the lists back from its workers.

Each new token and each revocation takes a *stamp*. Stamps rise through the log, and follow the clock in milliseconds,
so they also order two histories that have parted. A token is revoked if a list with a later stamp lacks it.
"""

from hasched.model.cluster import Enrollment
from hasched.model.jobs import Ranges, Record
from hasched.model.watermarks import Watermark


class AccessList(Record, frozen=True):
    stamp: int
    """Of the last revocation."""
    tokens: tuple[str, ...]
    """The ids of those that were left."""
    locked: tuple[str, ...]
    hosts: tuple[Enrollment, ...]
    """Those that have ever been revoked."""
    place: Watermark | None


class SealedList(Record, frozen=True):
    stamp: int
    text: str
    """An `AccessList` as JSON, which a worker of any release keeps whole."""
    seal: str
    """Only a controller can make one, so no worker can revoke anything by its own word."""


class AccessDoubt(Record, frozen=True):
    """What is still unknown of the revocations in lost entries."""

    stamps: Ranges
    """Those that they can have had."""
    paused_below: int = 0
    """Until enough workers are heard, no token with a lower stamp works, and no host vouches."""
    witnesses: tuple[str, ...] = ()
    """Meanwhile, the workers that were up. Any half of them includes one that has the last list."""
