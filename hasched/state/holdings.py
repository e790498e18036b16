"""How much each user holds of something that all of them share, and the rule by which they share it.

A user may hold four times what stays free. So one user alone gets four fifths, and whoever comes next finds room, with
no fixed quota that would stand idle. This is the dynamic threshold of a switch's shared buffer.
"""

from dataclasses import dataclass, field

from hasched.state.charges import tally

TIMES_FREE = 4


@dataclass(slots=True)
class Holdings:
    total: int = 0
    by_user: dict[str, int] = field(default_factory=dict)

    def add(self, user: str, amount: int) -> None:
        self.total += amount
        tally(self.by_user, user, amount)

    def of(self, user: str) -> int:
        return self.by_user.get(user, 0)

    def allows(self, user: str, most: int, more: int = 0) -> bool:
        """What another user holds above a lone user's part, as after `most` was lowered, is held against nobody."""
        held = self.of(user) + more
        if _fits(held, most - self.total - more):
            return True
        others = sum(min(amount, lone_part(most)) for name, amount in self.by_user.items() if name != user)
        return _fits(held, most - others - held)


def lone_part(most: int) -> int:
    return (TIMES_FREE * most + 1) // (TIMES_FREE + 1)


def _fits(held: int, free: int) -> bool:
    """The very last one goes to a user who has none."""
    return free >= 0 and held - 1 <= TIMES_FREE * free
