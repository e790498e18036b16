"""Joining the terminal to a running job: its output, its input and its signals."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import os
import queue
import signal
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hasched.client import routes
from hasched.client.config import ClientConfig
from hasched.client.errors import ClientError, NotFound
from hasched.client.jobs import WAITING, control
from hasched.client.streams import (
    MAIN_STEP,
    POLL,
    STREAMS,
    OutputChunk,
    OutputReader,
    RemoteStep,
    attempts,
    placement,
    readers,
)
from hasched.client.transport import Transport
from hasched.console.presence import attending_job
from hasched.console.terminal import DESCRIPTORS, Console, in_background, kept_terminal, remark, supervise, write_all

if TYPE_CHECKING:
    from hasched.client.answers import Placement

MAX_THREADS = 64
"""With more streams than this, each is read in turn."""
TURN_SECONDS = 0.2
MAX_PARTIAL_LINE = 64 << 10
LAST_WORDS = 4096
QUIET_START = 1.0
"""A job that starts within so many seconds is not said to wait."""
LAST_WORD_SECONDS = 2.0
LOST_STEP = 255
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SHELL = ["/bin/sh", "-c", 'exec "${SHELL:-/bin/sh}"']


class Printer:
    """Writes what one reader reads. Beside other readers of the same stream, it keeps lines whole."""

    def __init__(
        self, reader: OutputReader, descriptor: int, *, by_line: bool, as_json: bool = False, tail: int = 0
    ) -> None:
        self.reader = reader
        self._descriptor, self._by_line, self._tail = descriptor, by_line, tail
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if as_json else None
        self._partial = b""
        self.last_words = b""

    def take(self, chunk: OutputChunk) -> None:
        reader, data = self.reader, chunk.data
        self.last_words = (self.last_words + data[-LAST_WORDS:])[-LAST_WORDS:]
        if chunk.dropped:
            remark(f"{reader.host} no longer has {chunk.dropped:,} bytes of {reader.stream}; use -o to keep it all")
        if self._tail:
            data, self._tail = b"".join(io.BytesIO(data).readlines()[-self._tail :]), 0
        if self._decoder:
            place = {name: getattr(reader, name) for name in ("job", "attempt", "host", "stream")}
            record = place | {"offset": reader.offset - len(data), "text": self._decoder.decode(data, reader.ended)}
            data = json.dumps(record).encode() + b"\n" if record["text"] else b""
        elif self._by_line:
            data = self._partial + data
            cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            cut = cut if chunk.data and not reader.ended and len(data) - cut <= MAX_PARTIAL_LINE else len(data)
            data, self._partial = data[:cut], data[cut:]
        write_all(self._descriptor, data)

    @property
    def has_partial_line(self) -> bool:
        return bool(self._partial)


def printers_of(
    found: Sequence[OutputReader], *, merged: bool = False, as_json: bool = False, tail: int = 0
) -> list[Printer]:
    """With `merged`, all goes to standard output."""
    several = len(found) > len({reader.stream for reader in found})
    return [
        Printer(reader, 1 if merged else DESCRIPTORS[reader.stream], by_line=several, as_json=as_json, tail=tail)
        for reader in found
    ]


def follow(printers: Sequence[Printer]) -> None:
    """Prints all these streams side by side, until each has ended."""
    turns: queue.SimpleQueue[Printer | None] = queue.SimpleQueue()
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    crowded, missed = len(printers) > MAX_THREADS, set[str]()

    def work() -> None:
        while printer := turns.get():
            try:
                printer.take(printer.reader.read(TURN_SECONDS if crowded or printer.has_partial_line else POLL))
            except NotFound as error:
                if printer.reader.host not in missed:
                    missed.add(printer.reader.host)
                    remark(f"some output cannot be read: {error}")
                printer.reader.ended = True
                printer.take(OutputChunk(b"", printer.reader.offset, 0))
            if printer.reader.ended:
                outcomes.put(None)
            else:
                turns.put(printer)

    def guarded() -> None:
        try:
            work()
        except BaseException as error:
            outcomes.put(error)

    threads = [threading.Thread(target=guarded, daemon=True) for _ in printers[:MAX_THREADS]]
    for printer in printers:
        turns.put(printer)
    for thread in threads:
        thread.start()
    for _ in printers:
        if error := outcomes.get():
            raise error
    for _ in threads:
        turns.put(None)


def remark_on_outage(transport: Transport) -> None:
    transport.on_outage = lambda reason: remark(f"{reason}; still trying")


def attach(transport: Transport, job: int) -> int:
    """Shows a job that was just submitted as if it ran here, and returns its exit code. It ends with this process."""
    with attending_job(transport, job):
        return show_attended(transport, job)


def show_attended(transport: Transport, job: int) -> int:
    remark_on_outage(transport)
    return _Attachment(transport, job).run()


class _Attachment:
    """Follows one job through its attempts in a thread, while the main thread takes the signals.

    The first signal that ends processes cancels the job, and the output is still shown to its end. A second one gives
    up waiting. If nobody reads the output any more, the job is cancelled too.
    """

    def __init__(self, transport: Transport, job: int) -> None:
        self._transport, self._job = transport, job
        self._console: Console | None = None
        self._ended_by: signal.Signals | None = None
        self._last_words: list[bytes] = []

    def run(self) -> int:
        handlers: dict[signal.Signals, Callable[[signal.Signals], None]] = dict.fromkeys(ENDING_SIGNALS, self._cancel)
        handlers[signal.SIGWINCH] = lambda _: self._console.resized() if self._console else None
        try:
            with kept_terminal():
                outcome = supervise(self._show, handlers)
        except OSError:
            # Nobody reads the output any more, as after `| head`.
            with contextlib.suppress(ClientError):
                control(self._transport, "cancel", [self._job])
            raise
        except ClientError as error:
            raise ClientError(f"{error}\njob {self._job} is given up; see 'hasched show {self._job}'") from None
        return self._exit_code(outcome)

    def _cancel(self, number: signal.Signals) -> None:
        if self._ended_by:
            remark(f"not waiting for job {self._job} to end; see 'hasched show {self._job}'")
            raise KeyboardInterrupt
        self._ended_by = number
        remark(f"cancelling job {self._job}")
        in_background(self._send_cancel)

    def _send_cancel(self) -> None:
        try:
            routes.CONTROL.at("cancel").call(self._transport, {"ids": [self._job]}, patience=float("inf"))
        except ClientError as error:
            remark(f"job {self._job} could not be cancelled: {error}")

    def _show(self) -> Placement:
        now = placement(self._transport, self._job, wait=QUIET_START)
        if now["state"] in WAITING and not now["attempt"]:
            remark(f"job {self._job} is waiting{self._why()}")
        for place in attempts(self._transport, now, 1):
            if place["attempt"] > 1:
                remark(f"attempt {place['attempt']} of job {self._job} has started")
            if place["interactive"]:
                self._converse(place)
                continue
            # What goes to the job's own files is not shown as well.
            shown = [] if place["stdout"] else ["stdout"] if place["stderr"] else STREAMS
            found = readers(self._transport, place, shown)
            for reader in found:
                reader.throttles = True
            follow(printers := printers_of(found))
            self._last_words = [each.last_words for each in printers if each.reader.stream == "stderr"]
        return now

    def _why(self) -> str:
        with contextlib.suppress(ClientError):
            if reason := routes.WHY.at(self._job).call(self._transport)["reason"]:
                return f": {reason['text']}"
        return ""

    def _converse(self, place: Placement) -> None:
        self._console = Console(pty=place["interactive"] == "pty")
        # Where it never started or its host was lost, the job's own end says so.
        with contextlib.suppress(NotFound):
            host = place["hosts"][0]["host"]
            self._console.converse(RemoteStep(self._transport, self._job, place["attempt"], host, MAIN_STEP))

    def _exit_code(self, job: Placement) -> int:
        if job["state"] == "done":
            return 0
        if job["state"] == "cancelled" and self._ended_by:
            return 128 + self._ended_by
        if job.get("outcome_code") != "exit_code" and not self._has_said(job["reason"]):
            remark(f"job {self._job} ended {job['state']}" + (f": {job['reason']}" if job["reason"] else ""))
        return job["exit_code"] or 1

    def _has_said(self, reason: str) -> bool:
        """Whether the job's error output ends with the worker's line about it, which names the host by itself."""
        lines = (each.decode(errors="replace").rstrip("\n").rpartition("\n")[2] for each in self._last_words)
        return any(
            line.startswith("hasched: ") and said and line.endswith(said)
            for line in lines
            for said in (reason, reason.rpartition(" on ")[0])
        )


def job_transport() -> Transport:
    """For the steps of the job that this process runs in: its worker knows it, with no config and no token."""
    socket = os.environ.get("HASCHED_SOCKET", "")
    return Transport(ClientConfig([f"unix:{socket}"], source=socket) if socket.startswith("/") else None)


def live_placement(transport: Transport, job: int | str, inside: bool) -> Placement:
    # An attempt that was given up must not reach into its successor.
    attempt = os.environ.get("HASCHED_ATTEMPT", "") if inside else ""
    place = placement(transport, job, attempt=int(attempt) if attempt.isdecimal() else None, wait=0.001 * inside)
    if not place["live"]:
        state = place["state"] if place["attempt"] == place["attempts"] else "in a later attempt"
        raise ClientError(f"job {place['job']} is {state}; only a running job can be entered")
    return place
