"""Facts about single processes, from /proc. A process may vanish at any point, which reads as nothing."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")

TICKS = os.sysconf("SC_CLK_TCK")
PAGE = os.sysconf("SC_PAGE_SIZE")
MARKER = "HASCHED_ATTEMPT_ID"

_HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")
_spares: list[int] = []


class Stat(NamedTuple):
    pid: int
    state: str
    parent: int
    session: int
    cpu_seconds: float
    """With that of the children which it has reaped."""
    started: float
    """On the boot-time clock, rounded down to a tick."""
    resident: int
    threads: int = 1


class OpenFile(NamedTuple):
    link: str
    """Its entry in /proc, which leads to the file even once that is deleted."""
    flags: int
    mount: int


def keep_spares() -> None:
    """Holds a few descriptors, to be given up so that a keeper that has run out can still find and kill processes."""
    with contextlib.suppress(OSError):
        while len(_spares) < 8:
            _spares.append(os.open(os.devnull, os.O_RDONLY))


def _attempt(action: Callable[[str], T], path: str) -> T | None:
    try:
        return action(path)
    except OSError as error:
        if error.errno != errno.EMFILE or not _spares:
            return None
    os.close(_spares.pop())
    try:
        return _attempt(action, path)
    finally:
        keep_spares()


def _read(path: str) -> bytes:
    # A file object would double the system calls.
    descriptor, data = os.open(path, os.O_RDONLY), b""
    try:
        while chunk := os.read(descriptor, max(len(data), 1 << 13)):
            data += chunk
    finally:
        os.close(descriptor)
    return data


def read(path: str) -> bytes:
    return _attempt(_read, path) or b""


def numbers(path: str) -> dict[str, int]:
    """Of a file with a name and a number on each line."""
    return {words[0].decode().rstrip(":"): int(words[1]) for words in map(bytes.split, read(path).splitlines())}


def write(path: str, value: object) -> None:
    """Raises `OSError`."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def oom_score() -> int:
    return int(read("/proc/self/oom_score_adj") or 0)


def set_oom_score(pid: int | str, score: int) -> None:
    """Only root may lower it."""
    with contextlib.suppress(OSError):
        write(f"/proc/{pid}/oom_score_adj", score)


def oom_kills() -> int:
    """By the kernel, on the whole host."""
    return numbers("/proc/vmstat").get("oom_kill", 0)


def disk_bytes(pid: int) -> tuple[int, int]:
    """Read and written, with those of the children which it has reaped."""
    found = numbers(f"/proc/{pid}/io")
    return found.get("read_bytes", 0), found.get("write_bytes", 0)


def memory_in_use(stat: str) -> tuple[int, int]:
    """Anonymous and shared bytes, by /proc/meminfo or by the `memory.stat` of a cgroup of either version."""
    text = b"\n" + read(stat)

    def number(name: bytes) -> int:
        return int(text.partition(b"\n" + name)[2].partition(b"\n")[0].removesuffix(b"kB") or 0)

    if stat.endswith("meminfo"):
        return number(b"AnonPages:") << 10, number(b"Shmem:") << 10
    return number(b"anon ") or number(b"total_rss "), number(b"total_shmem ") or number(b"shmem ")


def open_files(pid: int) -> Iterator[OpenFile]:
    """It touches no file system but /proc."""
    for name in _attempt(os.listdir, f"/proc/{pid}/fdinfo") or ():
        if len(words := read(f"/proc/{pid}/fdinfo/{name}").split(maxsplit=6)) >= 6:
            yield OpenFile(f"/proc/{pid}/fd/{name}", int(words[3], 8), int(words[5]))


def mounts_of(kind: str) -> set[int]:
    """As in `OpenFile.mount`."""
    return {
        int(line.split()[0]) for line in read("/proc/self/mountinfo").splitlines() if f" - {kind} ".encode() in line
    }


def threads(pid: int) -> list[str]:
    return _attempt(os.listdir, f"/proc/{pid}/task") or []


def stat(pid: int) -> Stat | None:
    # The command's name comes in brackets and may hold anything, brackets too.
    words = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not words:
        return None
    cpu = sum(map(int, words[11:15])) / TICKS
    started, resident = int(words[19]) / TICKS, int(words[21]) * PAGE
    return Stat(pid, words[0].decode(), int(words[1]), int(words[3]), cpu, started, resident, int(words[17]))


def everything() -> Iterator[Stat]:
    return filter(None, (stat(int(name)) for name in _attempt(os.listdir, "/proc") or () if name.isdigit()))


def children(pid: int, thread: int | None = None) -> list[int]:
    """Those of one thread, or of all."""
    if not _HAS_CHILDREN_FILES:
        return [each.pid for each in everything() if each.parent == pid] if thread in (None, pid) else []
    parents = threads(pid) if thread is None else [str(thread)]
    return [int(child) for each in parents for child in read(f"/proc/{pid}/task/{each}/children").split()]


def marker(pid: int) -> str:
    prefix = f"\0{MARKER}=".encode()
    return (b"\0" + read(f"/proc/{pid}/environ")).partition(prefix)[2].partition(b"\0")[0].decode(errors="replace")


def real_uid(pid: int) -> int | None:
    words = read(f"/proc/{pid}/status").partition(b"\nUid:")[2].split(maxsplit=1)
    return int(words[0]) if words else None


def cgroup(pid: int | str) -> str:
    """The process's place in the version 2 hierarchy."""
    return os.fsdecode((b"\n" + read(f"/proc/{pid}/cgroup")).partition(b"\n0::")[2].partition(b"\n")[0])


def own_memory(pid: int) -> int:
    """Bytes that the kernel cannot drop, with shared pages split between their users. Slow for a large process."""
    sizes = _rollup(pid)
    if b"Pss_Anon:" in sizes:
        return sizes[b"Pss_Anon:"] + sizes.get(b"Pss_Shmem:", 0)
    return sizes.get(b"Pss:") or (found.resident if (found := stat(pid)) else 0)


def shared_memory(pid: int) -> int:
    """The part of `own_memory` that is in a tmpfs or is shared. Quick for a process that has none."""
    words = read(f"/proc/{pid}/status").partition(b"\nRssShmem:")[2].split(maxsplit=1)
    return _rollup(pid).get(b"Pss_Shmem:", 0) if words and int(words[0]) else 0


def _rollup(pid: int) -> dict[bytes, int]:
    lines = read(f"/proc/{pid}/smaps_rollup").splitlines()[1:]
    return {words[0]: int(words[1]) << 10 for words in map(bytes.split, lines) if len(words) == 3}
