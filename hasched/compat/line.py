"""What the commands share: reading a command line, `--help`, remarks, and the way to the cluster."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

from hasched.client import routes
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.text import printable, to_wire
from hasched.options.table import WORKS, Dialect, Layer, Option, Settings, field, fixed, job_ref
from hasched.version import __version__

SLURM_VERSION = "22.05.0"
"""The release whose formats are followed. Tools choose their options by it."""
PATIENCE = 60.0
"""Workflow tools give up on a failed call, so these commands wait for a leader longer than a person would."""
MAX_NAMED = 1_000_000
JOB_WORD = r"(?:\[[^\]]*\]|[^\s,])+"
"""One item of a list of jobs, in which a comma between brackets parts nothing."""

installed_in = ""
"""The folder of the running command, if it is an installed one."""

ONE_CLUSTER = Option(
    "-M --clusters --cluster NAMES", "there is one cluster; another name draws a warning", field("clusters")
)
_ABOUT = {
    "slurm": [
        Option("-h --help --usage", "shows this help", fixed(help=True)),
        Option("-V --version", "shows the version", fixed(version=True)),
    ],
    "lsf": [
        Option("-h -help --help", "shows this help", fixed(help=True)),
        Option("-V", "shows the version", fixed(version=True)),
    ],
}


class UsageError(Invalid):
    """A mistake in the options."""


class Finished(Exception):
    """The help or the version was asked for, and has been printed."""


class CommandLine:
    """One command's options. With `mixed`, they may also follow its other words."""

    def __init__(
        self, usage: str, example: str, options: Iterable[Option], *, flavor: str = "slurm", mixed: bool = False
    ) -> None:
        self.name = usage.split()[0]
        self.dialect = Dialect("", flavor, [*_ABOUT[flavor], *options], getopt=flavor == "slurm")
        self._usage, self._example, self._mixed = usage, example, mixed

    def read(self, argv: Sequence[str]) -> tuple[Layer, list[str]]:
        layer, words = Layer(), list[str]()
        try:
            rest = self.dialect.scan(argv, layer)
            while self._mixed and rest and not layer.separated:
                words.append(rest[0])
                rest = self.dialect.scan(rest[1:], layer)
        except Invalid as error:
            raise UsageError(f"{error} (see '{self.name} --help')") from None
        if layer.settings.get("help"):
            print(self._help())
        elif layer.settings.get("version"):
            print(f"slurm {SLURM_VERSION}" if self.dialect.flavor == "slurm" else f"hasched {__version__}")
        else:
            return layer, words + rest
        raise Finished

    def read_alone(self, argv: Sequence[str]) -> Layer:
        """For a command that takes nothing but options."""
        layer, words = self.read(argv)
        if words:
            raise UsageError(f"{words[0]!r} is not an option (see '{self.name} --help')")
        return layer

    def from_environment(self, variables: Mapping[str, str]) -> Layer:
        """`variables` maps a variable's name to the option that it stands for."""
        layer = Layer()
        options = {name: option for option in self.dialect.options for name in option.names}
        for variable, name in variables.items():
            if (value := os.environ.get(variable)) is None or not (words := _as_words(options[name], name, value)):
                continue
            try:
                self.dialect.scan(words, layer)
            except Invalid as error:
                raise UsageError(f"${variable}: {error}") from None
        return layer

    def settings(self, argv: Sequence[str], variables: Mapping[str, str], formats: Sequence[str] = ()) -> Settings:
        """Of a command that takes nothing but options. These go before variables, and one of `formats` before all."""
        given, around = self.read_alone(argv).settings, self.from_environment(variables).settings
        displaced = () if given.keys().isdisjoint(formats) else formats
        return {key: value for key, value in around.items() if key not in displaced} | given

    def _help(self) -> str:
        lines, taken = list[str](), set[str]()
        for option in reversed(self.dialect.options):
            names = [name for name in option.names if name not in taken]
            taken.update(names)
            if names and option.treatment == WORKS:
                lines.append(f"  {', '.join(names) + ' ' + option.value:<36} {option.note}".replace("`", ""))
        intro = f"usage: {self._usage}\n\nThis is hasched's {self.name}.\n"
        return "\n".join([intro, *reversed(lines), "", "example:", f"  {self._example}"])


def _as_words(option: Option, name: str, value: str) -> list[str]:
    """To Slurm a flag is on where its variable is empty, `yes`, or a number other than 0."""
    if option.needs_value:
        return [f"{name}={value}"] if value else []
    if value.lower() in ("", "yes") or value.isdigit():
        return [name] if value.strip("0") or not value else []
    return [f"{name}={value}"] if option.value and value.lower() != "no" else []


def listed(usage: str, note: str, key: str, parse: Callable[[str], Sequence[object]] | None = None) -> Option:
    """An option whose value is a comma-separated list, and which may be repeated."""
    return Option(usage, note, lambda text: {key: list((parse or names)(text))}, adds=True)


def names(text: str) -> list[str]:
    return [to_wire(word.strip()) for word in text.split(",") if word.strip()]


def job_refs(text: str) -> list[int | str]:
    """From `4`, `4_1`, `4_*` and `4_[1-3,7]`, apart by commas or spaces. LSF's `4[1-3]` reads alike."""
    refs: list[int | str] = []
    for word in re.findall(JOB_WORD, text):
        if found := re.fullmatch(r"([0-9]+)_?(\[.*\])", word):
            from hasched.model.arrays import parse_array

            indexes = parse_array(found[2])
            if len(refs) + indexes.size > MAX_NAMED:
                raise Invalid(f"{word} names more than {MAX_NAMED:,} elements; name the whole array, {found[1]}")
            refs += (job_ref(f"{found[1]}_{index}") for index in indexes.values())
        else:
            refs.append(job_ref(word.removesuffix("_*")))
    return refs


def connect() -> Transport:
    return Transport(patience=PATIENCE)


def own_name(transport: Transport) -> str:
    """As the cluster knows the caller, whose token may be in another name than the login."""
    return routes.WHOAMI.call(transport)["user"]


@lru_cache(maxsize=1)
def cluster_name(transport: Transport) -> str:
    return str(routes.CONFIG.call(transport)["config"]["cluster"]["name"])


def named_cluster(program: str, transport: Transport, settings: Settings) -> str:
    """The cluster's name where `-M` was given, and else nothing."""
    if not (asked := settings.get("clusters")):
        return ""
    name = cluster_name(transport)
    if {name, "all", "-1"}.isdisjoint(asked.split(",")):
        warn(program, [f"--clusters is ignored: there is no cluster {asked}, only {name}"])
    return name


def require_cluster(transport: Transport, settings: Settings) -> None:
    """For a command that changes jobs, whose ids would mean others here."""
    if (asked := settings.get("clusters")) and {cluster_name(transport), "all"}.isdisjoint(asked.split(",")):
        raise UsageError(
            f"there is no cluster {asked}, only {cluster_name(transport)}; leave out -M and $SLURM_CLUSTERS"
        )


def say(program: str, message: str) -> None:
    print(f"{program}: {printable(message)}", file=sys.stderr, flush=True)


def complain(program: str, message: str) -> None:
    for line in message.split("\n"):
        say(program, f"error: {line}")


def warn(program: str, warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(program, f"warning: {warning}")
