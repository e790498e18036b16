"""Where the input of a step's tasks comes from, and where their output goes.

A file for each task or host is opened on that host. Any other is opened here, so that it is emptied once and needs no
shared folder. So is every file with labels, which are added here.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING

from hasched.console.terminal import may_read_input
from hasched.model.errors import Invalid
from hasched.options.table import Settings

if TYPE_CHECKING:
    from hasched.client.requests import PartSpec

_FIELD = re.compile(r"%([0-9]{0,2})(.)")
_ON_THE_HOSTS = "tnN"
_NOWHERE = ("none", os.devnull)


class StepFiles:
    def __init__(
        self, settings: Settings, job: int, number: int, folder: str, about_job: Callable[[], dict[str, object]]
    ) -> None:
        """`about_job` gives the fields `%x`, `%u`, `%A` and `%a`."""
        self._settings, self._folder, self._about_job = settings, folder, about_job
        self._values: dict[str, object] = {"j": job, "J": f"{job}.{number}", "s": number}
        self._stdin = settings.get("stdin") or "all"
        self._patterns = [settings.get(name) or settings.get("stdout") or "all" for name in ("stdout", "stderr")]
        self._opened: dict[str, int] = {}

    def of_host(self, node: int) -> PartSpec:
        def pattern(text: str) -> str:
            if text in _NOWHERE:
                return os.devnull
            return self._filled(text, {"n": node, "%": "%%"}) if self._is_remote(text) else ""

        stdin = self._filled(self._stdin, {"n": node, "%": "%%"}) if _differs(self._stdin) else ""
        stdout, stderr = map(pattern, self._patterns)
        return {"stdin": stdin, "stdout": stdout, "stderr": stderr, "append": self._settings.get("append", False)}

    def sinks(self, host: str, node: int, rank: int) -> list[int | None]:
        """The descriptors for what comes here of a task's stdout and stderr. None drops it."""
        found: list[int | None] = []
        for own, pattern in enumerate(self._patterns, 1):
            if pattern == "all" or pattern.isdecimal():
                found.append(own if pattern == "all" or int(pattern) == rank else None)
            elif pattern in _NOWHERE or self._is_remote(pattern):
                found.append(None)
            else:
                found.append(self._open(self._filled(pattern, {"N": host, "n": node, "t": rank, "%": "%"})))
        return found

    def source(self, size: int) -> tuple[int, Container[int]]:
        """The descriptor to read, and the ranks that get it."""
        where = self._stdin
        if self._settings.get("pty"):
            return 0, [0] if may_read_input() else ()
        if where in _NOWHERE or _differs(where):
            return 0, ()
        if where != "all" and not where.isdecimal():
            return os.open(os.path.join(self._folder, self._filled(where, {"%": "%"})), os.O_RDONLY), range(size)
        if where != "all" and int(where) >= size:
            raise Invalid(f"--input: there is no task {where} among {size}")
        if not may_read_input() or (stat.S_ISCHR(os.fstat(0).st_mode) and not os.isatty(0)):
            return 0, ()
        takers: Sequence[int] = range(size) if where == "all" else [int(where)]
        return 0, takers

    def _is_remote(self, pattern: str) -> bool:
        return _differs(pattern) and not self._settings.get("label")

    def _filled(self, pattern: str, more: dict[str, object]) -> str:
        """What is not known here stays as it is, for the host to fill in."""

        def fill(field: re.Match[str]) -> str:
            if field[2] in "xuAa" and field[2] not in self._values and more["%"] == "%":
                self._values |= self._about_job()
            value = more.get(field[2], self._values.get(field[2], field[0]))
            return str(value).zfill(min(int(field[1] or 0), 10)) if isinstance(value, int) else str(value)

        return _FIELD.sub(fill, pattern)

    def _open(self, name: str) -> int:
        path = os.path.join(self._folder, name)
        if path not in self._opened:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if self._settings.get("append") else os.O_TRUNC)
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            self._opened[path] = os.open(path, flags, 0o666)
        return self._opened[path]


def _differs(pattern: str) -> bool:
    """Whether it names a file for each task or host."""
    return any(field[2] in _ON_THE_HOSTS for field in _FIELD.finditer(pattern))
