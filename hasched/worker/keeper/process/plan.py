"""What a process is to start with, and how that can fail. No I/O."""

import errno
import os
from dataclasses import dataclass, field
from typing import Literal

from hasched.worker.keeper.process.accounts import Account

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

Stage = Literal["start", "folder", "stdin", "stdout", "stderr", "command", "interpreter", "image", "mount", "home"]
SHORTAGES = {
    errno.EMFILE: "descriptors",
    errno.ENFILE: "descriptors",
    errno.ETOOMANYREFS: "descriptors",
    errno.EAGAIN: "processes",
    errno.ENOMEM: "memory",
    errno.ENOSPC: "space",
    errno.EDQUOT: "space",
}
"""What the host is out of, for each error that passes by itself."""


class SpawnError(Exception):
    """The command never started."""

    def __init__(self, stage: Stage, number: int | None) -> None:
        self.stage = stage
        self.errno = number or errno.EINVAL
        super().__init__(os.strerror(self.errno))

    @property
    def host_at_fault(self) -> bool:
        """What goes wrong once the child is the user may be that user's own limit, and must not drain a host."""
        return self.stage == "start" or self.errno == errno.ENFILE


@dataclass(slots=True)
class OutputFile:
    path: bytes
    truncate: bool


@dataclass(slots=True)
class Plan:
    argv: list[bytes]
    env: dict[bytes, bytes]
    folder: bytes
    stdin: int | bytes
    stdout: int | OutputFile
    stderr: int | OutputFile
    account: Account
    programs: list[bytes] = field(default_factory=list)
    """Tried in turn, in place of a search of PATH for the first word."""
    umask: int | None = None
    cores: tuple[int, ...] = ()
    limits: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The resource limits that differ from the keeper's."""
    terminal: bool = False
    """Standard input is a terminal, and becomes the controlling one."""
    note: bytes = b""
    """Written to standard error first."""
    first_output: bytes = b""
    """And to standard output."""
    inherit: list[int] = field(default_factory=list)
    """These become its descriptors from 3 on."""
    pid_variable: bytes = b""
    """Set to its process id."""
    tmpdir: bytes = b""
    """Becomes its `TMPDIR`, if the user can make that folder and write in it."""
    needed: list[tuple[Stage, bytes]] = field(default_factory=list)
    """Paths that the user must be able to reach, each with the stage that fails otherwise."""

    @property
    def descriptors(self) -> list[int]:
        named = self.stdin, self.stdout, self.stderr, *self.inherit
        return list(dict.fromkeys(each for each in named if isinstance(each, int)))


def on_path(name: bytes, env: dict[bytes, bytes]) -> list[bytes]:
    if b"/" in name:
        return [name]
    folders = env.get(b"PATH", DEFAULT_PATH.encode()).split(b":")
    return [folder.rstrip(b"/") + b"/" + name if folder else name for folder in folders]
