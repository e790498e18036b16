"""The difference between what a worker holds and what its leader says that it should."""

from collections.abc import Iterable
from typing import NamedTuple

from hasched.model.jobs import Exit
from hasched.model.launch import Key
from hasched.worker.keeper.protocol import Held


class Difference(NamedTuple):
    kill: tuple[Key, ...]
    """They run, and the log has given their resources away or soon may."""
    report: tuple[Exit, ...]
    """They have ended, and the log has them as running."""
    forget: tuple[Key, ...]
    """They have ended, and the log has their result or no use for it."""


def reconcile(held: Iterable[Held], epoch: int, expected: Iterable[Key]) -> Difference:
    """An expected attempt that is not held needs no step here: the leader sends it once the worker is ready.

    A restored cluster numbers attempts anew, so one of another epoch is disowned even where its key is expected.
    """
    wanted = set(expected)
    kill, report, forget = [], [], []
    for each in sorted(held, key=lambda each: each.key):
        owned = each.epoch == epoch and each.key in wanted
        if each.exit and owned:
            report.append(each.exit)
        elif each.exit:
            forget.append(each.key)
        elif not owned:
            kill.append(each.key)
    return Difference(tuple(kill), tuple(report), tuple(forget))
