"""Who the controllers are and where, kept in `moved.json` so that it outlasts a restart and reaches a replacement.

A controller is *listed* at its entry in the settings, or else at the addresses that it has in the set. A move is noted
with the listing that it overrides. Once an operator edits that entry, theirs counts.
"""

import logging
from pathlib import Path

import msgspec

from hasched.controller.replication.membership import listed_set
from hasched.controller.settings import Addresses, ControllerSettings
from hasched.model.cluster import ControllerRecord, ControllerSet
from hasched.node.datadir import write_file

log = logging.getLogger(__name__)

FILE = "moved.json"


class _Move(msgspec.Struct):
    listed: Addresses
    now: Addresses


class _Moves(msgspec.Struct):
    format: int = 1
    members: dict[str, _Move] = {}
    controllers: ControllerSet | None = None


class AddressBook:
    """Only ever a hint: raft counts by its own log, and a member that is dialled in vain dials back."""

    def __init__(self, settings: ControllerSettings, folder: Path | None = None) -> None:
        """Without a `folder`, what is learned lasts only as long as the process."""
        self._settings = settings
        self._path = folder / FILE if folder else None
        self._saved = _read(self._path) if self._path else _Moves()
        self._moves = {} if settings.pin_addresses else dict(self._saved.members)
        self.controllers = self._saved.controllers or listed_set(settings)
        self._list_urls()

    def _list_urls(self) -> None:
        """Every answer of the API names them."""
        self.urls = {each.name: self[each.name].url for each in self.controllers.members}
        self.voter_urls = " ".join(self.urls[each.name] for each in self.controllers.members if each.voter)

    def __getitem__(self, name: str) -> Addresses:
        """Raises KeyError for a name that is not in the set."""
        if (member := self.controllers.get(name)) is None:
            raise KeyError(name)
        listed, move = self._listed(member), self._moves.get(name)
        return move.now if move and move.listed == listed else listed

    def _listed(self, member: ControllerRecord) -> Addresses:
        settings = self._settings
        # The entry may be of an earlier controller of that name.
        is_same = settings.pin_addresses or settings.added.get(member.name, 0) == member.added
        if is_same and member.name in settings.members:
            return settings.members[member.name]
        return Addresses(member.url, member.raft, member.link)

    def follow(self, controllers: ControllerSet) -> None:
        before = {(each.name, each.added) for each in self.controllers.members}
        kept = {each.name for each in controllers.members if (each.name, each.added) in before}
        self._moves = {name: move for name, move in self._moves.items() if name in kept}
        self.controllers = controllers
        self._list_urls()

    def learn(self, name: str, advertised: Addresses) -> None:
        member = self.controllers.get(name)
        if member and advertised != self[name] and not self._settings.pin_addresses:
            log.info("%s is now at %s", name, advertised.url)
            self._moves[name] = _Move(self._listed(member), advertised)
            self._list_urls()

    def _content(self) -> _Moves:
        return _Moves(members=dict(self._moves), controllers=self.controllers if self.controllers.version else None)

    @property
    def unsaved(self) -> bool:
        return self._path is not None and self._content() != self._saved

    def save(self) -> None:
        """Blocks. Raises OSError."""
        assert self._path is not None
        content = self._content()
        write_file(self._path, msgspec.json.encode(content), 0o644)
        self._saved = content


def _read(path: Path) -> _Moves:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Moves) if path.exists() else _Moves()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning("ignored %s: %s", path, error)
        return _Moves()
