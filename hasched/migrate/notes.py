"""The ledger of an import: every setting that was read, and what became of it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

from hasched.model.errors import Invalid

T = TypeVar("T")
_LONGEST_VALUE = 60


class Fate(Enum):
    """In rising order of the attention that each needs, which is the order of the list."""

    NOT_NEEDED = "not needed"
    CHANGED = "changed"
    LEFT_OUT = "left out"
    UNREADABLE = "unreadable"


@dataclass(frozen=True, eq=False)
class Setting:
    file: str
    line: int
    scope: str
    """Empty for a key of the whole cluster, else the kind of its record, such as `partitionname`."""
    key: str
    value: str

    @property
    def name(self) -> str:
        return self.key.lower()

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def __str__(self) -> str:
        value = "(hidden)" if self.name.endswith(("pass", "password")) else self.value
        value = value if len(value) <= _LONGEST_VALUE else value[:_LONGEST_VALUE] + "..."
        return f"{self.key[:_LONGEST_VALUE]}={value}" if self.key else value


Record = dict[str, Setting]
"""By lower-case key. Of a repeated key it has the last."""


class Ledger:
    def __init__(self) -> None:
        self._open: dict[Setting, None] = {}
        self._files: dict[str, int] = {}
        self._notes: dict[tuple[Fate, str, int, str], dict[Setting, None]] = {}

    def enter(self, file: str, line: int, scope: str, key: str, value: str) -> Setting:
        setting = Setting(file, line, scope, key, value)
        self._open[setting] = None
        self._files.setdefault(file, len(self._files))
        return setting

    def carried(self, *settings: Setting | None) -> None:
        for setting in filter(None, settings):
            self._open.pop(setting, None)

    def note(self, fate: Fate, text: str, *settings: Setting | None) -> None:
        self.carried(*settings)
        for setting in filter(None, settings):
            self._notes.setdefault((fate, setting.file, setting.line, text), {})[setting] = None

    def remark(self, fate: Fate, file: str, text: str) -> None:
        """For what follows from a line that is not there."""
        self._files.setdefault(file, len(self._files))
        self._notes.setdefault((fate, file, 0, text), {})

    def take(self, setting: Setting | None, parse: Callable[[str], T]) -> T | None:
        """The value of a setting that the caller carries over. None where it is absent or cannot be read."""
        if setting is None:
            return None
        self.carried(setting)
        try:
            return parse(setting.value)
        except Invalid as error:
            self.note(Fate.UNREADABLE, str(error)[-300:], setting)
            return None

    def unsettled(self) -> list[Setting]:
        return list(self._open)

    def counts(self) -> Counter[Fate]:
        return Counter(key[0] for key in self._notes)

    def lines(self) -> Iterator[str]:
        fates = list(Fate)
        for key in sorted(self._notes, key=lambda key: (fates.index(key[0]), self._files[key[1]], key[2])):
            fate, file, line, text = key
            place = f"{file}:{line}: {' '.join(map(str, self._notes[key]))}" if line else file
            yield f"{place}: {fate.value}: {text}"
