"""Who the members are, and why changing them one at a time is safe.

The membership is in the log. A member goes by the last one that its log holds, committed or not. A *voter* counts
toward majorities. A *learner* gets the log and counts for nothing. A change adds a learner, makes one learner a voter,
or removes one member.

Raft rests on any two majorities sharing a member. Two sets of voters that differ by one have that property. So it is
enough that no two memberships further apart can both elect a leader or commit an entry, and these rules see to that:

1. A leader makes a change only once the last one is committed. A majority of that one then holds it, and votes for no
   log without it, so the membership before it can elect nobody.
2. A leader makes a change only once it has committed an entry of its own term. An earlier leader may have left another
   change, unseen, in a few logs. Each is one step from the same membership, but they may be two steps from each other.
   Once a majority holds an entry of this term, those logs are too old to win.
3. A change that is truncated is undone, since nobody else has the membership that it made.
4. The machine keeps the membership in its snapshot, so whoever skips entries still learns of the changes in them.
5. A member that has lost its store has lost the membership too. `rejoin.py` says how it finds out whom to ask.

A member's log may be behind, so it answers candidates and leaders that it has never heard of, and votes though it
takes itself for a learner. It is the candidate and the leader that count only their own voters.

A leader never removes itself, and sends nothing more to the member that it removes. So no log holds its own member's
uncommitted removal, which would keep it from standing while its longer log keeps the others from winning.

An id is never used twice: that of an added member ends in the version that added it, as in `c4#7`. A name that comes
back is therefore another member, and inherits no vote. It also follows that an id which a later committed membership
lacks is *retired* for good, with no list of the dead to keep. Whatever it says is dropped, and it is told to stop.
"""

from collections.abc import Collection, Iterable
from typing import Protocol

import msgspec


def member_id(name: str, added: int) -> str:
    """`added` is the version of the membership that added it, or 0 for a bootstrap member."""
    return f"{name}#{added}" if added else name


def name_of(member: str) -> str:
    return member.partition("#")[0]


def added_in(member: str) -> int:
    version = member.partition("#")[2]
    return int(version) if version.isascii() and version.isdigit() and len(version) < 20 else 0


def names(members: Iterable[str]) -> str:
    """For a person."""
    return ", ".join(map(name_of, members))


class Membership(msgspec.Struct, array_like=True, frozen=True):
    version: int
    """0 at bootstrap, and one more with each change."""
    voters: tuple[str, ...]
    learners: tuple[str, ...] = ()

    @property
    def members(self) -> tuple[str, ...]:
        return tuple(sorted((*self.voters, *self.learners)))

    @property
    def majority(self) -> int:
        return len(self.voters) // 2 + 1

    def is_majority(self, members: Collection[str]) -> bool:
        return sum(voter in members for voter in self.voters) >= self.majority

    def retires(self, member: str) -> bool:
        """Ask this only of a committed membership."""
        return member not in self.voters and member not in self.learners and added_in(member) < self.version

    def objection_to(self, new: "Membership") -> str | None:
        """Why `new` may not follow this one."""
        added, removed = set(new.members) - set(self.members), set(self.members) - set(new.members)
        promoted = set(new.voters) & set(self.learners)
        if not new.voters:
            return "the last voter cannot be removed"
        if len(added) + len(removed) + len(promoted) > 1:
            return "members change one at a time"
        if len(set(map(name_of, new.members))) < len(new.members):
            return "two members would have one name"
        if set(new.learners) & set(self.voters):
            return "a voter cannot become a learner"
        if any(member not in new.learners or added_in(member) != new.version for member in added):
            return "a new member starts as a learner, with the new version in its id"
        return None


class MembershipReader(Protocol):
    """The application writes memberships into entries of its own format, and keeps them in its state."""

    def in_entry(self, data: bytes) -> Membership | None:
        """Asked of every entry, so it must be quick for those that hold none."""

    def in_state(self) -> Membership | None:
        """The last one that the machine has applied or loaded. None before the first change."""


class MembershipLog:
    """The memberships that a member's snapshot and log hold, by index. Without a reader there is only the first."""

    def __init__(self, bootstrap: Iterable[str], reader: MembershipReader | None) -> None:
        self._bootstrap = Membership(0, tuple(sorted(bootstrap)))
        self._reader = reader
        self._held = [(0, self._bootstrap)]

    @property
    def latest(self) -> Membership:
        return self._held[-1][1]

    def committed(self, commit: int) -> Membership:
        """The one before the latest is committed whatever `commit` says, or no leader would have made the latest."""
        return self.latest if self._held[-1][0] <= commit else self._held[-2][1]

    def in_entry(self, data: bytes) -> Membership | None:
        return self._reader.in_entry(data) if self._reader and data else None

    def appended(self, index: int, data: bytes) -> None:
        if (membership := self.in_entry(data)) is not None:
            self._held.append((index, membership))

    def truncated(self, index: int) -> None:
        """The entries from `index` on are gone."""
        while self._held[-1][0] >= index:
            self._held.pop()

    def loaded(self, index: int, tail_kept: bool) -> None:
        """The machine's state is now that of a snapshot at `index`."""
        stored = self._reader.in_state() if self._reader else None
        self._held = [
            (index, stored or self._bootstrap),
            *(each for each in self._held if tail_kept and each[0] > index),
        ]

    def compacted(self, index: int) -> None:
        while len(self._held) > 1 and self._held[1][0] <= index:
            del self._held[0]
