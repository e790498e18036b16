"""`hasched` commands as background processes: on pipes, and in a real pseudo-terminal."""

import contextlib
import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time

from tests.support.cluster import HASCHED


class Watched:
    """A command whose output the test reads as it comes. With `size`, rows and columns, it runs in a terminal."""

    def __init__(self, cluster, *words, size=None, program=HASCHED):
        command, self.seen, self.passed = [*program, *map(str, words)], b"", 0
        if size:
            self.ours, self.theirs = os.openpty()
            self.resize(*size)
            self.modes = termios.tcgetattr(self.theirs)
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
            self.process = subprocess.Popen(["setsid", "--ctty", *command], env=cluster.env, **streams)
        else:
            self.ours, self.theirs = os.pipe()
            streams = {"stdin": subprocess.DEVNULL, "stdout": self.theirs, "stderr": self.theirs}
            self.process = subprocess.Popen(["env", "--default-signal", *command], env=cluster.env, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for descriptor in (self.ours, self.theirs):
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def resize(self, rows, columns):
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, text):
        os.write(self.ours, text.encode())

    def _read(self, seconds):
        if ready := select.select([self.ours], [], [], seconds)[0]:
            self.seen += os.read(self.ours, 1 << 16)
        return bool(ready)

    def expect(self, pattern, timeout=60):
        """The next match in the output."""
        deadline = time.monotonic() + timeout
        while not (match := re.compile(pattern.encode()).search(self.seen, self.passed)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self.seen[-2000:]!r}"
            self._read(0.1)
        self.passed = match.end()
        return match

    def finish(self, timeout=60):
        """The exit code, once all the output is in `seen`."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"it does not end: {self.seen[-2000:]!r}"
            self._read(0.05)
        while self._read(0):
            pass
        return self.process.returncode


def after(gate, then="true"):
    """A shell command that waits for a file."""
    return f"until [ -e {gate} ]; do sleep 0.05; done; {then}"
