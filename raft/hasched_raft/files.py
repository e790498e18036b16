"""Snapshots in transit, for machines that keep theirs in a file."""

import os
from pathlib import Path

SYNC_EVERY_BYTES = 16 * 1024 * 1024


class FileSource:
    """A finished copy of a snapshot. The file is deleted on close."""

    def __init__(self, path: Path, position: tuple[int, int]) -> None:
        self.path = path
        self.position = position
        self._file = path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def close(self) -> None:
        self._file.close()
        self.path.unlink(missing_ok=True)


class FileSink:
    """Receives a snapshot at `path`. The file is deleted on close, unless it was renamed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.unlink(missing_ok=True)
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
        self._unsynced = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._unsynced += len(data)
        # One large sync at the end would hold up the log's syncs on the same disk.
        if self._unsynced >= SYNC_EVERY_BYTES:
            self._sync()

    def finish(self) -> None:
        self._sync()
        self._file.close()

    def close(self) -> None:
        try:
            self._file.close()
        finally:
            self.path.unlink(missing_ok=True)

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._unsynced = 0
