"""Changes that the launcher makes to the product in memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Bug(NamedTuple):
    promise: str
    process: str
    plant: Callable[[], None]


BUGS: dict[str, Bug] = {}


def plant(names: Sequence[str], process: str) -> None:
    for name in names:
        if BUGS[name].process == process:
            BUGS[name].plant()
