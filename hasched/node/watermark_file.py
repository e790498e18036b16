"""The file in which a controller or a worker keeps its watermark.

It is written in place and never synced, since it changes all the time and may safely be behind. What a power cut leaves
of it fails its seal.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from hasched.model.watermarks import Watermark

FILE = "watermark"
SIZE = 512
PAUSE_SECONDS = 0.05


def load_watermark(folder: Path) -> Watermark | None:
    try:
        return msgspec.json.decode((folder / FILE).read_bytes(), type=Watermark)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


async def keep_watermark(folder: Path, following: Callable[[], Awaitable[Watermark]]) -> None:
    """Runs until cancelled. `following` waits until there is a later watermark than the last that it gave."""
    while True:
        data = msgspec.json.encode(await following()).ljust(SIZE)
        # A disk that is full or failing is reported by those whose writes matter more.
        with suppress(OSError):
            await asyncio.to_thread(_write, folder / FILE, data)
        await asyncio.sleep(PAUSE_SECONDS)


def _write(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)
