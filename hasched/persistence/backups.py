"""The folder of a controller's own backups: a few verified copies of its snapshot, each named after its time."""

import calendar
import os
import re
import shutil
import time
from pathlib import Path

from hasched_raft.protocols import SnapshotSource
from hasched_storage.database import sync_path, translate_errors
from hasched_storage.errors import DiskFull

BACKUPS = "backups"
CHUNK = 1 << 20
SPARE_BYTES = 64 << 20
_STAMP = "%Y%m%dT%H%M%SZ"


class BackupFolder:
    """Touches only the files that bear this controller's name, so that several can share a folder. Methods block."""

    def __init__(self, path: Path, owner: str, keep: int) -> None:
        self.path = path
        self._owner, self._keep = owner, keep
        self._draft = path / f".{owner}.draft"

    def newest(self, now: float) -> float | None:
        """When the last was taken. One from the future was taken under a wrong clock, and does not count."""
        with translate_errors(self.path):
            return max((taken for taken in self._files() if taken <= now), default=None)

    def add(self, copy: SnapshotSource, now: float) -> None:
        """After `make_room`."""
        target = self.path / f"{self._owner}-{time.strftime(_STAMP, time.gmtime(now))}.db"
        draft = self._draft
        with translate_errors(self.path):
            try:
                with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.writelines(copy.read(offset, CHUNK) for offset in range(0, copy.size, CHUNK))
                sync_path(draft)
                draft.replace(target)
                sync_path(self.path)
            finally:
                draft.unlink(missing_ok=True)
            for old in self._by_worth(now)[self._keep :]:
                old.unlink()

    def make_room(self, size: int, scratch: Path, now: float) -> None:
        """For a copy of that size that is first made in `scratch`. Raises `DiskFull` before any of it is written.

        A backup must never be what fills the controller's disk, and the last one is never given up for room.
        """
        with translate_errors(self.path):
            self.path.mkdir(mode=0o700, exist_ok=True)
            self._draft.unlink(missing_ok=True)
            older = self._by_worth(now)[1:]
            while older and _shortage(self.path, size, copies=2):
                older.pop().unlink()
            if problem := _shortage(self.path, size, copies=2) or _shortage(scratch, size, copies=1):
                raise DiskFull(problem)

    def _by_worth(self, now: float) -> list[Path]:
        files = self._files()
        return [files[taken] for taken in sorted(files, key=lambda taken: (taken <= now, taken), reverse=True)]

    def _files(self) -> dict[float, Path]:
        pattern = re.compile(rf"{re.escape(self._owner)}-(\d{{8}}T\d{{6}}Z)\.db")
        found = filter(None, map(pattern.fullmatch, os.listdir(self.path) if self.path.exists() else ()))
        return {calendar.timegm(time.strptime(match[1], _STAMP)): self.path / match[0] for match in found}


def _shortage(folder: Path, size: int, copies: int) -> str:
    free, needed = shutil.disk_usage(folder).free, copies * size + SPARE_BYTES
    return f"{folder} has {free >> 20:,} MiB free, too little: it takes {needed >> 20:,} MiB" if free < needed else ""
