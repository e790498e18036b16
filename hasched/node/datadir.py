"""A node's folder: the lock that keeps a second process out, and files that appear whole or not at all."""

import fcntl
import os
import struct
from pathlib import Path

from hasched.model.errors import Invalid


def lock_folder(folder: Path, name: str = "pid") -> int:
    """Writes this process's id to `folder/name` and locks that file until the process ends. Returns the descriptor."""
    path = folder / name
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    except OSError as error:
        raise Invalid(f"cannot write {path}: {error.strerror}") from None
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        holder = os.read(descriptor, 32).decode(errors="replace").strip()
        os.close(descriptor)
        raise Invalid(f"{folder} is in use by process {holder}; stop it first, or use another folder") from None
    # Written over the old id, which needs no free space on the disk.
    text = f"{os.getpid()}\n".encode()
    os.pwrite(descriptor, text, 0)
    os.ftruncate(descriptor, len(text))
    return descriptor


def holds_folder(folder: Path, lock: int, name: str = "pid") -> bool:
    """False once the folder that `lock_folder` locked has been deleted or replaced."""
    try:
        return os.path.samestat(os.fstat(lock), (folder / name).stat())
    except (FileNotFoundError, NotADirectoryError):
        return False


def running_pid(folder: Path, name: str = "pid") -> int | None:
    """The process that holds the lock now. Unlike the file's text, the kernel's answer is never stale.

    The holder itself must not ask: closing any descriptor of the file would release its lock.
    """
    layout = "hhqqi4x"
    try:
        with (folder / name).open("rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    except (FileNotFoundError, NotADirectoryError):
        return None
    kind, _, _, _, pid = struct.unpack(layout, answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def write_file(path: Path, data: bytes | str, mode: int = 0o600) -> None:
    """Replaces `path` in one step, durably."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data.encode() if isinstance(data, str) else data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    parent = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(parent)
    finally:
        os.close(parent)
