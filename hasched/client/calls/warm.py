"""The program in a pool's job. It imports nothing of hasched.

Two processes run it. The *caller* unpickles and makes one call at a time. Its parent, the *supervisor*, talks to the
client and runs no user code, so it answers whatever a call does: it names the call under which the caller died, starts
another, and hands back the calls that wait behind a slow one.

A frame is `HEADER`, with its kind, its call's number and its length, and then so many bytes.
"""

import os
import pickle
import queue
import select
import struct
import subprocess
import sys
import threading
import time
import traceback
from typing import IO, Any

HEADER = struct.Struct("<BQQ")
PATHS, FUNCTION, CALL = range(3)
"""To the job: the client's `sys.path`, the function of the calls that follow, and a call's arguments."""
READY, RETURNED, RAISED, DIED, UNSTARTED, TOOK = range(3, 9)
"""To the client. `TOOK` comes before a call's answer, and has microseconds in place of a number."""
LONGEST_WAIT = 0.25
"""Seconds after which a call that has not started is handed back."""

Frame = tuple[int, int, bytes]


def read(file: IO[bytes]) -> Frame:
    if len(header := file.read(HEADER.size)) < HEADER.size:
        raise EOFError
    kind, number, length = HEADER.unpack(header)
    if len(body := file.read(length)) < length:
        raise EOFError
    return kind, number, body


def write(file: Any, kind: int, number: int = 0, body: bytes = b"") -> None:
    file.write(HEADER.pack(kind, number, len(body)))
    file.write(body)


def call_all() -> None:
    """What a function prints goes to standard error, and it reads an empty standard input."""
    source, sink = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path += [path for path in pickle.loads(read(source)[2]) if path not in sys.path]
    import cloudpickle

    function: list[Any] = []
    """Its pickle until the first call, and then itself."""

    def attempt(arguments: list[bytes]) -> tuple[int, bytes]:
        try:
            if isinstance(function[0], bytes):
                function[0] = pickle.loads(function[0])
            args, kwargs = pickle.loads(arguments.pop())
            return RETURNED, cloudpickle.dumps(function[0](*args, **kwargs))
        except BaseException as error:
            trace = traceback.format_exc()
            try:
                return RAISED, pickle.dumps((cloudpickle.dumps(error), trace))
            except Exception:
                return RAISED, pickle.dumps((b"", trace))

    own = os.getpid()
    write(sink, READY)
    while True:
        sink.flush()
        kind, number, *body = read(source)
        if kind == FUNCTION:
            function = body
            continue
        kind, answer = attempt(body)
        if os.getpid() != own:  # The function forked, and its child has returned too.
            os._exit(0)
        write(sink, kind, number, answer)
        del answer


class Supervisor:
    def __init__(self) -> None:
        # Under -u, `sys.stdout.buffer` is a raw file, whose write a suspension cuts short.
        self._source, self._sink = sys.stdin.buffer, open(1, "wb", closefd=False)  # noqa: SIM115
        self._paths = read(self._source)[2]
        self._waiting: queue.SimpleQueue[tuple[float, int, bytes, bytes]] = queue.SimpleQueue()
        self._start_caller()

    def _start_caller(self) -> None:
        self._caller = subprocess.Popen([*sys.orig_argv, "caller"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._caller.stdin and self._caller.stdout
        self._calls, self._answers = self._caller.stdin, self._caller.stdout
        self._function: bytes | None = None
        write(self._calls, PATHS, 0, self._paths)
        self._calls.flush()
        try:
            read(self._answers)
        except EOFError:
            os._exit(1)

    def _listen(self) -> None:
        function = b""
        try:
            while True:
                kind, number, body = read(self._source)
                if kind == FUNCTION:
                    function = body
                else:
                    self._waiting.put((time.monotonic(), number, function, body))
                del body
        finally:
            self._caller.kill()
            os._exit(0)

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        write(self._sink, READY)
        while True:
            self._sink.flush()
            self._serve_one()

    def _serve_one(self) -> None:
        came, number, function, arguments = self._waiting.get()
        if time.monotonic() - came > LONGEST_WAIT:
            write(self._sink, UNSTARTED, number)
            return
        if self._caller.poll() is not None:
            self._start_caller()
        began = time.monotonic()
        try:
            if function is not self._function:
                write(self._calls, FUNCTION, 0, function)
                self._function = function
            write(self._calls, CALL, number, arguments)
            del arguments
            self._calls.flush()
            self._await_answer()
            answer = read(self._answers)
        except (EOFError, BrokenPipeError):
            self._caller.kill()
            answer = DIED, number, b"%d" % self._caller.wait()
        write(self._sink, TOOK, int((time.monotonic() - began) * 1e6))
        write(self._sink, *answer)

    def _await_answer(self) -> None:
        while not select.select([self._answers], [], [], LONGEST_WAIT)[0]:
            if self._caller.poll() is not None and not select.select([self._answers], [], [], 0)[0]:
                raise EOFError  # A process that it forked keeps the pipe open.
            while not self._waiting.empty():
                write(self._sink, UNSTARTED, self._waiting.get()[1])
            self._sink.flush()


if __name__ == "__main__":
    if sys.argv[1:]:
        del sys.argv[1:]
        call_all()
    else:
        Supervisor().serve()
