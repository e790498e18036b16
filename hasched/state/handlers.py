"""Which function applies each command. A handler is found by the type of its parameter `command`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, get_type_hints

from hasched.model.commands import Result
from hasched.state.txn import Txn

F = TypeVar("F", bound=Callable[[Txn, Any], Result])


class Handler(NamedTuple):
    apply: Callable[[Txn, Any], Result]
    for_anybody: bool
    """Otherwise only an admin, or the cluster itself, may give the command."""


HANDLERS: dict[type, Handler] = {}


def handler(*, for_anybody: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        HANDLERS[get_type_hints(function)["command"]] = Handler(function, for_anybody)
        return function

    return register
