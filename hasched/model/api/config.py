"""Reading, applying and rolling back the config."""

from typing import Annotated, Any

from msgspec import Meta

from hasched.model.api import Answer, Request
from hasched.model.jobs import Path


class ConfigQuery(Request, frozen=True):
    version: int | None = None


class ConfigRequest(Request, frozen=True):
    text: Annotated[str, Meta(max_length=2**20)]
    """TOML."""
    note: Path = ""
    expected: int | None = None
    """The version that must still be current."""


class RollbackRequest(Request, frozen=True):
    version: int | None = None
    """The one before the current, where null."""
    note: Path = ""


class ConfigBrief(Answer, frozen=True):
    version: int
    time: float
    user: str
    note: str


class ConfigView(ConfigBrief, frozen=True):
    text: str
    """TOML. Only an admin sees the receivers of notifications, which may hold secrets."""
    config: dict[str, Any]
    """As parsed, defaults included."""


class ConfigHistory(Answer, frozen=True):
    versions: tuple[ConfigBrief, ...]


class ConfigResult(Answer, frozen=True):
    version: int
    """The one now current."""
    changed: bool
    diff: tuple[str, ...]
    """Lines for a person to read."""
    warnings: tuple[str, ...]
