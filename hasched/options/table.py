"""Tables of options, and the scanner that reads words by them. Standard library only, and quick to import.

A `Dialect` is a table of `Option`s. Each option turns its value into *settings*: fields of a job spec, amounts that
become fields once all are known (see `spec`), or switches for the command, such as `dry_run`. Scanning a command line
or a script's directives fills one `Layer` of settings.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import host_list as host_list

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeAlias

Settings: TypeAlias = "dict[str, Any]"
Effect: TypeAlias = "Callable[[str], Settings]"

WORKS, IGNORED, REFUSED = "works", "ignored", "refused"
WARNING = "!"
"""The key under which an effect returns a warning."""
GIVEN = "given"
"""The key under which an effect returns options to be kept as they were written. See `hasched.model.given`."""
_NUMERIC = ("N", "MIN[,MAX]", "TIME", "SIZE")
_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"


class Option:
    """`usage` holds the names and the value, as in `-n --tasks MIN[,MAX]`. A value like `[=N]` is optional.

    `note` is the help of an option that works, and the reason where it is ignored or refused. The lists that an
    option with `adds` sets grow when it is repeated; any other replaces what came before. An ignored option draws no
    warning with a value in `moot`, which asks for what happens anyway.
    """

    def __init__(
        self,
        usage: str,
        note: str,
        effect: Effect | None = None,
        *,
        adds: bool = False,
        treatment: str = WORKS,
        moot: Sequence[str] = (),
    ) -> None:
        words = usage.split()
        self.names = [word for word in words if word.startswith("-")]
        self.value = " ".join(words[len(self.names) :])
        self.note = note
        self.effect = effect
        self.adds = adds
        self.treatment = treatment
        self.moot = moot

    @property
    def needs_value(self) -> bool:
        return bool(self.value) and not self.value.startswith("[=")


def ignored(reason: str, *usages: str) -> list[Option]:
    return [Option(usage, reason, treatment=IGNORED) for usage in usages]


def refused(reason: str, *usages: str) -> list[Option]:
    return [Option(usage, reason, treatment=REFUSED) for usage in usages]


class Layer:
    """What one source asked for: a command line, or the directives of one dialect in a script."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings: Settings = settings or {}
        self.warnings: list[str] = []
        self.separated = False
        """The options ended with `--`."""


class Dialect:
    """With `getopt`, one-letter options cluster and a long one may be cut short, as in Slurm's commands."""

    def __init__(self, marker: str, flavor: str, options: Iterable[Option], *, getopt: bool = False) -> None:
        self.marker = marker
        self.flavor = flavor
        self.options = list(options)
        self.getopt = getopt
        self._by_name = {name: option for option in self.options for name in option.names}

    def extended(self, *options: Option) -> Dialect:
        """The same, with more options. One that has a name of an earlier one takes its place."""
        return Dialect(self.marker, self.flavor, [*self.options, *options], getopt=self.getopt)

    def scan(self, words: Sequence[str], layer: Layer) -> list[str]:
        """Reads options into `layer` up to `--` or the first word that is none, and returns the words left."""
        left = list(reversed(words))
        while left and left[-1].startswith("-") and left[-1] != "-":
            word = left.pop()
            if word == "--":
                layer.separated = True
                break
            name, value = self._split(word)
            option = self._by_name[name]
            if value is not None and not option.value:
                if not (self.getopt or self.flavor == "lsf") or word.startswith(("--", f"{name}=")):
                    raise Invalid(f"{name} takes no value")
                left.append(f"-{value}")
                value = None
            if value is None and option.needs_value and option.treatment != REFUSED:
                if not left or left[-1].startswith("--") or left[-1] in self._by_name:
                    raise Invalid(f"{name} needs a value: {name} {option.value}")
                value = left.pop()
            _apply(option, name, value or "", layer)
        if left and not layer.separated and left[-1].startswith(tuple(_DASHES)):
            raise Invalid(f"{left[-1]!r} starts with a typographic dash; type a plain - or -- instead")
        return left[::-1]

    def _split(self, word: str) -> tuple[str, str | None]:
        """The option's name in full, and the value if the word holds one too."""
        name, equals, value = word.partition("=")
        if name in self._by_name:
            return name, value if equals else None
        if word.startswith("--"):
            longer = {self._by_name[known]: known for known in self._by_name if known.startswith(name)}
            if self.getopt and len(longer) == 1:
                return longer.popitem()[1], value if equals else None
        elif f"-{name}" in self._by_name:
            raise Invalid(f"unknown option {name}; did you mean '-{name}'?")
        elif known := self._lsf_prefix(word) if self.flavor == "lsf" else word[:2] * (word[:2] in self._by_name):
            return known, word[len(known) :]
        raise Invalid(f"unknown option {name}; {nearest(name, self._by_name)}")

    def _lsf_prefix(self, word: str) -> str:
        """LSF has options of several letters after one dash, so what follows a name must be plausible for it.

        `-We10` is `-We 10`, but `-Jdata` is `-J data`, `-aw` is two flags, and `-nosuch` is no `-n osuch`.
        """
        for name in sorted(filter(word.startswith, self._by_name), key=len, reverse=True):
            option, rest = self._by_name[name], word[len(name) :]
            if not option.value:
                flags = [self._by_name.get(f"-{letter}") for letter in word[1:]]
                if len(name) == 2 and all(flag and not flag.value for flag in flags):
                    return name
            elif not rest[0].isalpha() or (len(name) != 3 and option.value not in _NUMERIC):
                return name
        return ""


def _apply(option: Option, name: str, value: str, layer: Layer) -> None:
    if option.treatment == REFUSED:
        raise Invalid(f"{name} is not supported: {option.note}")
    if option.treatment == IGNORED and value.lower() not in option.moot:
        layer.warnings.append(f"{name} is ignored: {option.note}")
    try:
        settings = option.effect(value) if option.effect else {}
    except Invalid as error:
        raise Invalid(f"{name}: {error}") from None
    for key, setting in settings.items():
        if key == WARNING:
            layer.warnings.append(f"{name}: {setting}")
        elif key == GIVEN:
            layer.settings[key] = layer.settings.get(key, {}) | setting
        elif option.adds and isinstance(setting, list):
            layer.settings[key] = layer.settings.get(key, []) + setting
        else:
            layer.settings[key] = setting


def field(key: str, parse: Callable[[str], object] = str) -> Effect:
    return lambda text: {key: parse(text)}


def fixed(**settings: object) -> Effect:
    return lambda _: dict(settings)


def whole(least: int, most: int = 1_000_000) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]{1,18}", text.strip()) or not least <= int(text) <= most:
            raise Invalid(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


count = whole(1)
amount = whole(0)
priority = whole(-(2**31), 2**31)


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise Invalid(f"{text!r} is not known; choose from {', '.join(words)}")
        return text.lower()

    return parse


def task_range(text: str) -> Settings:
    """`MIN` or `MIN,MAX`."""
    low, comma, high = text.partition(",")
    least, most = count(low), count(high) if comma else None
    if most is not None and least > most:
        raise Invalid(f"the least number of tasks, {least}, is above the most, {most}")
    return {"tasks": least, "max_tasks": most}


def word_list(text: str) -> list[str]:
    return text.replace(",", " ").split()


def job_ref(text: str) -> int | str:
    """A job's id, or `ID_INDEX` for an element of an array, which only the cluster can resolve."""
    if not re.fullmatch(r"0*[1-9][0-9]{0,14}(_[0-9]{1,15})?", text):
        raise Invalid(f"{text!r} is not a job id; write it like 42, or 42_7 for an element of an array")
    # Without leading zeroes, as the cluster writes it.
    return "_".join(str(int(part)) for part in text.split("_")) if "_" in text else int(text)


def array_indexes(text: str) -> str:
    """Checked, and without spaces or brackets."""
    from hasched.model.arrays import parse_array  # Only arrays pay for the import.

    parse_array(text)
    return re.sub(r"[\s\[\]]", "", text)


def exports(words: Iterable[str]) -> Settings:
    """`ALL`, `NONE`, `NAME` and `NAME=VALUE`. Without `ALL`, the job gets only the variables that are named."""
    words = [word for word in words if word]
    keywords = {word.upper() for word in words} & {"ALL", "NONE", "NIL"}
    variables = [variable(word) for word in words if word.upper() not in keywords]
    return {"inherit_env": "ALL" in keywords, "variables": variables}


def variable(text: str) -> str:
    if not re.match(r"[^\s=~]+(=|$)", text):
        raise Invalid(f"{text!r} is not NAME or NAME=VALUE")
    return text
