"""Where controllers have moved to, kept in `moved.json` so that it outlasts a restart and reaches a replacement.

Each move is noted with the entry of the settings that it overrides. Once an operator edits that entry, theirs counts.
"""

import logging
from pathlib import Path

import msgspec

from hasched.controller.settings import Addresses, ControllerSettings
from hasched.node.datadir import write_file

log = logging.getLogger(__name__)

FILE = "moved.json"


class _Move(msgspec.Struct):
    listed: Addresses
    now: Addresses


class _Moves(msgspec.Struct):
    format: int = 1
    members: dict[str, _Move] = {}


def load_addresses(folder: Path, settings: ControllerSettings) -> dict[str, Addresses]:
    """Of every member. The file is only a hint, so one that cannot be read is passed over."""
    moves = _Moves()
    try:
        if not settings.pin_addresses and (folder / FILE).exists():
            moves = msgspec.json.decode((folder / FILE).read_bytes(), type=_Moves)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning("ignored %s: %s", folder / FILE, error)
    return {
        name: move.now if (move := moves.members.get(name)) and move.listed == listed else listed
        for name, listed in settings.members.items()
    }


def save_addresses(folder: Path, settings: ControllerSettings, addresses: dict[str, Addresses]) -> None:
    listed = settings.members
    moves = {name: _Move(listed[name], now) for name, now in addresses.items() if now != listed[name]}
    write_file(folder / FILE, msgspec.json.encode(_Moves(members=moves)), 0o644)
