"""Who waits for whom, sorted for each user who waits, so that one user's many waiters are in nobody else's way."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sortedcontainers import SortedList

Link = tuple[Any, ...]
"""The id of the awaited job, that of the job that waits, and whatever else tells two such links apart."""


@dataclass(slots=True)
class Links:
    by_user: dict[str, SortedList[Link]] = field(default_factory=dict)

    def move(self, user: str, old: set[Link], new: set[Link]) -> None:
        if old == new:
            return
        if (links := self.by_user.get(user)) is None:
            links = self.by_user[user] = SortedList()
        for link in old - new:
            links.remove(link)
        links.update(new - old)
        if not links:
            del self.by_user[user]

    def users_awaiting(self, first: int, last: int) -> list[str]:
        return sorted(user for user, links in self.by_user.items() if any(links.irange((first,), (last + 1,))))

    def count(self, user: str, awaited: int) -> int:
        links = self.by_user.get(user)
        return links.bisect_left((awaited + 1,)) - links.bisect_left((awaited,)) if links else 0

    def after(self, user: str, first: int, told: int, last: int) -> Iterator[Link]:
        """In order, from beyond the waiter `told` of `first` to the end of `last`. No user stands for all."""
        chosen = [self.by_user.get(user)] if user else self.by_user.values()
        return heapq.merge(*(links.irange((first, told + 1), (last + 1,)) for links in chosen if links))
