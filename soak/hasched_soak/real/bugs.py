"""Changes that the launcher makes to the product, in the memory of one process. The product has no switch for any.

Most are bugs, each a plausible slip that breaks one promise, to show that the suites can fail. The rest stand in for
what a scenario cannot get otherwise, such as another release. Each imports only what its own process loads anyway.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from hasched_soak.evidence import Promise

POISON = "a record that cannot apply"
MISAPPLIED = "a job that one replica misapplies"
EARLY_ARCHIVE = 20


class Bug(NamedTuple):
    promise: Promise | None
    """None for a stand-in."""
    process: str
    plant: Callable[[], None]


def plant(names: Sequence[str], process: str) -> None:
    for name in names:
        if BUGS[name].process == process:
            BUGS[name].plant()


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the original first. A name that the product no longer has is an error."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _ignore_keys() -> None:
    from hasched.state.keys import KeyIndex

    wrap(KeyIndex, "find", lambda *_: None)


def _restart_means_reboot() -> None:
    from msgspec.structs import replace

    from hasched.model import link

    def hello(original: Any, *args: Any) -> Any:
        said = original(*args)
        return replace(said, boot=f"{said.boot} {os.getpid()}")

    wrap(link, "Hello", hello)


def _renumber_gpus() -> None:
    from hasched.worker.keeper.launch.gpus import JobGpus

    wrap(JobGpus, "names", lambda _, _gpus, indexes: ",".join(map(str, range(len(indexes)))))


def _ignore_suspend() -> None:
    from hasched.worker.keeper.attempt import LiveAttempt

    wrap(LiveAttempt, "pause", lambda *_: None)


def _read_locally() -> None:
    from hasched.controller.api.app import Server

    async def answer(original: Any, server: Any, request: Any, route: Any, link: bool) -> Any:
        if route.writes or route.path != "/v1/jobs/{id}":
            return await original(server, request, route, link)
        from hasched.controller.api.bodies import respond

        return respond(await route.handler(await server._context(request, route, link, ExitStack())))

    wrap(Server, "_try", answer)


def _unrecorded_policy() -> None:
    from hasched.core.policies import Balance

    wrap(Balance, "hosts", lambda original, *args: -original(*args))


def _one_pool_for_all() -> None:
    from hasched.controller.api.places import Places

    for name in ("enter", "leave"):
        wrap(Places, name, lambda original, places, _user, *more: original(places, "anybody", *more))


def _spare_children() -> None:
    from hasched.state import tokens

    wrap(tokens, "with_descendants", lambda _, _state, roots: {each.id: each for each in roots})


def _poisoned_dispatch() -> None:
    from hasched.state import dispatch

    def apply(original: Any, txn: Any, decision: Any) -> None:
        original(txn, decision)
        if txn.state.job(decision.job).spec.name == POISON:
            raise ValueError(POISON)

    wrap(dispatch, "_dispatch", apply)


def _misapply() -> None:
    from msgspec.structs import replace

    from hasched.state import submit

    def admit(original: Any, spec: Any, *rest: Any) -> Any:
        return original(replace(spec, comment="planted") if spec.name == MISAPPLIED else spec, *rest)

    wrap(submit, "admit", admit)


def _release_before_reservations() -> None:
    """Takes one command out of every level so far."""
    from hasched.model import levels, schema

    for level in range(1, levels.LEVEL + 1):
        lines = schema.lines_at(level)
        known = [each for each in lines["Call.command"]["type"]["union"] if each != "CreateReservation"]
        lines["Call.command"] = {"type": {"union": known}}


def _release_with_reservations() -> None:
    """Has that command in a level of its own."""
    from hasched.model import levels, schema

    whole = dict(schema.lines_at(levels.LEVEL))
    _release_before_reservations()
    levels.LEVEL += 1
    wrap(schema, "lines_at", lambda original, level: whole if level == levels.LEVEL else original(level))


def _archive_early() -> None:
    from hasched.state import store

    assert store.KEEP_ENDED > EARLY_ARCHIVE
    store.KEEP_ENDED = EARLY_ARCHIVE


def _as_in_the_simulation(name: str, promise: Promise) -> dict[str, Bug]:
    def plant() -> None:
        from hasched_soak.sim.bugs import BUGS as SIM_BUGS

        _planted.enter_context(SIM_BUGS[name].plant())

    return {name: Bug(promise, "controller", plant)}


_planted = ExitStack()

BUGS = {
    **_as_in_the_simulation("change-before-commit", "P1"),
    **_as_in_the_simulation("rejoin-by-settings", "P1"),
    **_as_in_the_simulation("keep-truncated-change", "P6"),
    **_as_in_the_simulation("ignore-members-in-snapshot", "P6"),
    "ignore-suspend": Bug("P1", "keeper", _ignore_suspend),
    "ignore-keys": Bug("P2", "controller", _ignore_keys),
    "restart-means-reboot": Bug("P4", "worker", _restart_means_reboot),
    "renumber-cards": Bug("P5", "keeper", _renumber_gpus),
    "read-locally": Bug("P7", "controller", _read_locally),
    "unrecorded-policy": Bug("P9", "scheduler", _unrecorded_policy),
    "spare-children": Bug("P1", "controller", _spare_children),
    "one-pool": Bug("P10", "controller", _one_pool_for_all),
    "archive-early": Bug(None, "controller", _archive_early),
    "poison": Bug(None, "controller", _poisoned_dispatch),
    "misapply": Bug(None, "controller", _misapply),
    "old-release": Bug(None, "controller", _release_before_reservations),
    "new-release": Bug(None, "controller", _release_with_reservations),
}
