"""The file in which a worker keeps its access list for the controllers. See `hasched.model.revocations`."""

import asyncio
from pathlib import Path

import msgspec

from hasched.model.revocations import SealedList
from hasched.node.datadir import write_file

FILE = "access.json"


def load_access_list(folder: Path) -> SealedList | None:
    try:
        return msgspec.json.decode((folder / FILE).read_bytes(), type=SealedList)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


async def save_access_list(folder: Path, kept: SealedList) -> None:
    await asyncio.to_thread(write_file, folder / FILE, msgspec.json.encode(kept))
