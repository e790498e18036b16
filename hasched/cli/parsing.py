"""Argument parsers that look and fail alike: an example in every help, and errors raised as `Invalid`."""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from hasched.client.jobs import STATES
from hasched.model.errors import Invalid, nearest
from hasched.model.text import to_wire
from hasched.model.units import parse_duration, parse_moment, parse_size
from hasched.options.table import job_ref, whole

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """The parser of `hasched COMMAND`. With `json` it takes `--json`, as every command that reports does."""

    def __init__(self, command: str, description: str, example: str, *, json: bool = False) -> None:
        super().__init__(
            prog=f"hasched {command}",
            description=description,
            epilog=_examples(example),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An abbreviation would stop working when a later release adds an option.
        )
        self._given_options: list[str] = []
        if json:
            self.add_argument("--json", action="store_true", help="print JSON")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._note_options(args)
        return super().parse_known_args(args, namespace)

    def parse_known_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._note_options(args)
        return super().parse_known_intermixed_args(args, namespace)

    def _note_options(self, args: Any) -> None:
        words = takewhile("--".__ne__, args or ())
        self._given_options = [word.partition("=")[0] for word in words if word[:2] == "--"]

    def error(self, message: str) -> NoReturn:
        # A misspelt option is the cause of whatever argparse then says about the word after it.
        for option in self._given_options:
            if option not in self._option_string_actions:
                message = f"unknown option {option}; {nearest(option, self._option_string_actions)}"
                break
        raise Invalid(f"{message} (see '{self.prog} --help')")


def _examples(example: str) -> str:
    return "example:\n" + "\n".join(f"  {line}" for line in example.splitlines())


def run_action(
    command: str, actions: Mapping[str, Callable[[list[str]], int]], argv: list[str], example: str, default: str = ""
) -> int:
    """Runs `hasched COMMAND ACTION ...`. The help lists the first line of each action's docstring."""
    if argv[:1] in (["-h"], ["--help"]):
        print(f"usage: hasched {command} {{{','.join(actions)}}} ...\n\nactions:")
        for name, action in actions.items():
            summary = (action.__doc__ or "").partition("\n")[0]
            print(f"  {name:<10} {summary}{' (the default)' if name == default else ''}")
        print(f"\n{_examples(example)}\n\n'hasched {command} ACTION --help' tells more.")
        return 0
    if argv and argv[0] in actions:
        return actions[argv[0]](argv[1:])
    if default and (not argv or argv[0].startswith("-")):
        return actions[default](argv)
    if not argv or argv[0].startswith("-"):
        raise Invalid(f"'hasched {command}' needs an action: {', '.join(actions)}")
    raise Invalid(f"'hasched {command}' has no action {argv[0]!r}; {nearest(argv[0], actions)}")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argument type from a function that raises `Invalid`, whose message argparse would otherwise drop."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except Invalid as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def names(text: str) -> list[str]:
    """A comma-separated list."""
    return [to_wire(word.strip()) for word in text.split(",") if word.strip()]


def nonempty(text: str) -> str:
    """A name that must be there: an unset shell variable is a mistake, and must not widen a selection."""
    if not text:
        raise argparse.ArgumentTypeError("the value is empty")
    return to_wire(text)


def some_names(text: str) -> list[str]:
    """A comma-separated list that must name something, for the same reason."""
    if not (found := names(text)):
        raise argparse.ArgumentTypeError("the value is empty")
    return found


def absolute_path(text: str) -> Path:
    """Absolute. As in a shell, a `~` that names no user is an ordinary character."""
    return Path(os.path.expanduser(text)).absolute()


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """A file that the command line names and that cannot be read is a mistake in the command line."""
    try:
        yield
    except OSError as error:
        raise Invalid(f"cannot read {error.filename or path}: {error.strerror or error}") from None


def _lifetime(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise Invalid("it must be above zero")
    return seconds


def _states(text: str) -> list[str]:
    known = (*STATES, "active", "ended")
    for word in names(text.lower()) or [text]:
        if word not in known:
            raise Invalid(f"{word!r} is not a state; {nearest(word, known)}")
    return names(text.lower())


states = typed(_states)
job_id = typed(job_ref)
count = typed(whole(1, 2**53))
amount = typed(whole(0, 2**53))
duration = typed(parse_duration)
lifetime = typed(_lifetime)
size = typed(parse_size)
future_moment = typed(parse_moment)
past_moment = typed(lambda text: parse_moment(text, past=True))
