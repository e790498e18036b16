"""A program for each rank: from the file of `--multi-prog`, or from commands that colons part."""

import re
import shlex
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from hasched.compat.line import UsageError
from hasched.compat.slurm.srun_options import LINE, MAX_LISTED, read_text
from hasched.model.errors import Invalid
from hasched.options.table import Settings


class Programs(NamedTuple):
    command: list[str]
    """As the step is known by. It is what every rank runs, unless there are `rules`."""
    rules: Sequence[tuple[Sequence[range] | None, list[str]]] = ()
    """Ranks, or None for all the others, with their words."""
    has_fields: bool = False
    """`%t` and `%o` in the words stand for the rank, and for its place in its rule."""

    @property
    def size(self) -> int:
        """The tasks that the rules call for; zero where any number will do."""
        every = [ranks for ranks, _ in self.rules]
        return 0 if None in every else max((each.stop for ranks in every for each in ranks or ()), default=0)

    def of_ranks(self, size: int) -> list[list[str]]:
        """An empty one stands for `command`."""
        found: list[list[str]] = [[] for _ in range(size)]
        for ranks, words in self.rules:
            if any(each.stop > size for each in ranks or ()):
                raise Invalid(f"{self.command[0]} names a rank beyond the step's {size} tasks")
            named = range(size) if ranks is None else (rank for each in ranks for rank in each)
            for offset, rank in enumerate([rank for rank in named if not found[rank]]):
                filled = (word.replace("%t", str(rank)).replace("%o", str(offset)) for word in words)
                found[rank] = list(filled) if self.has_fields else words
        if self.rules and [] in found:
            raise Invalid(f"No executable program specified for task {found.index([])} in {self.command[0]}")
        return found


def programs_of(words: list[str], settings: Settings) -> Programs:
    """Sets the number of tasks in `settings`, where the programs settle it."""
    if ":" in words:
        programs = _apart(words, settings.get("tasks", 1))
        settings["tasks"] = programs.size
        return programs
    if not settings.get("multi_prog"):
        return Programs(words)
    programs = Programs(words, [*_rules(words[0], words[1:])], has_fields=True)
    if not programs.rules:
        raise Invalid(f"{words[0]} names no program")
    if programs.size:
        settings.setdefault("tasks", programs.size)
    return programs


def _apart(words: list[str], tasks: int) -> Programs:
    first, *others = [list(group) for is_colon, group in groupby(words, ":".__eq__) if not is_colon] or [[]]
    if words[0] == ":" or len(others) != words.count(":"):
        raise UsageError("a lone : parts the programs of a step, and one of them is missing")
    rules = [([range(tasks)], first)]
    for each in others:
        layer, command = LINE.read(each)
        if not command or {key for key, value in layer.settings.items() if value} - {"tasks", "as_given"}:
            raise UsageError("heterogeneous jobs are not supported: after a lone : give only -n and a program")
        rules.append(([range(tasks, tasks := tasks + layer.settings.get("tasks", 1))], command))
    return Programs(first, rules)


def _rules(path: str, arguments: list[str]) -> list[tuple[list[range] | None, list[str]]]:
    rules = []
    for number, line in enumerate(read_text(path).replace("\\\n", " ").split("\n"), 1):
        try:
            if words := [] if line.startswith("#") else shlex.split(line):
                if len(words) < 2:
                    raise ValueError("a rank and a program are needed")
                rules.append((None if words[0] == "*" else _ranks(words[0]), [*words[1:], *arguments]))
        except ValueError as error:
            raise Invalid(f"{path}, line {number}: {error}") from None
    return rules


def _ranks(text: str) -> list[range]:
    found = [re.fullmatch("([0-9]{1,9})(?:-([0-9]{1,9}))?", part) for part in text.split(",")]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) for each in found if each]
    if len(ranges) < len(found) or not all(ranges) or any(each.stop > MAX_LISTED for each in ranges):
        raise ValueError(f"{text!r} is not a list of ranks, like 0,2-5")
    return ranges
