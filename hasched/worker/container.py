"""The memory limit that a container, or any other cgroup above this process, puts on it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc/self")


def memory_limit(jobs_cgroup: Path | None = None) -> tuple[int, Path] | None:
    """In bytes, and the cgroup that has it. With `jobs_cgroup`, that cgroup's limit and not this process's."""
    places = [jobs_cgroup] if jobs_cgroup else _memory_cgroups()
    folders = (folder for place in places for folder in (place, *place.parents))
    return min(((limit, folder) for folder in folders for limit in _limits(folder)), default=None)


def _memory_cgroups() -> Iterator[Path]:
    """A container may have only its own part of a hierarchy mounted."""
    rows = [line.split(":", 2) for line in _lines(PROC / "cgroup")]
    own = {"cgroup" if names else "cgroup2": path for _, names, path in rows if not names or _has_memory(names)}
    for line in _lines(PROC / "mountinfo"):
        mount, _, source = line.partition(" - ")
        (root, place), kind = mount.split()[3:5], source.split()[0]
        if kind in own and (kind == "cgroup2" or _has_memory(source.split()[-1])):
            path = Path(own[kind])
            yield Path(place, path.relative_to(root)) if path.is_relative_to(root) else Path(place)


def _has_memory(names: str) -> bool:
    return "memory" in names.split(",")


def _limits(cgroup: Path) -> Iterator[int]:
    """Version 1 sums up the cgroups above in one line, even those out of sight."""
    yield from (int(line) for line in _lines(cgroup / "memory.max") if line != "max")
    yield from (int(line) for line in _lines(cgroup / "memory.limit_in_bytes"))
    stats = _lines(cgroup / "memory.stat")
    yield from (int(line.split()[1]) for line in stats if line.startswith("hierarchical_memory_limit "))


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").splitlines()
    return []
