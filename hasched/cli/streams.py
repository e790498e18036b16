"""`hasched logs` and `hasched exec`, and the half of `hasched run` that follows the submission."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import io
import json
import os
import queue
import signal
import threading
from collections.abc import Callable, Sequence

from hasched.cli.parsing import Parser, count, job_id
from hasched.cli.terminal import (
    DESCRIPTORS,
    Console,
    in_background,
    kept_terminal,
    remark,
    supervise,
    terminal_size,
    write_all,
)
from hasched.client.config import ClientConfig
from hasched.client.errors import ClientError, NotFound
from hasched.client.jobs import ENDED, WAITING, Json, control
from hasched.client.streams import (
    MAIN_STEP,
    MAX_CHUNK,
    POLL,
    STREAMS,
    Chunk,
    Reader,
    Step,
    attempts,
    placement,
    readers,
)
from hasched.client.submission import job_path, surroundings
from hasched.client.transport import Transport
from hasched.model.errors import Invalid, nearest

MAX_THREADS = 64
"""With more streams than this, each is read in turn."""
TURN_SECONDS = 0.2
MAX_PARTIAL_LINE = 64 << 10
QUIET_START = 1.0
"""A job that starts within so many seconds is not said to wait."""
LAST_WORD_SECONDS = 2.0
LOST_STEP = 255

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_SIGNALS = (*_ENDING_SIGNALS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
SHELL = ["/bin/sh", "-c", 'exec "${SHELL:-/bin/sh}"']


class _Printer:
    """Writes what one reader reads. Beside other readers of the same stream, it keeps lines whole."""

    def __init__(self, reader: Reader, descriptor: int, *, by_line: bool, as_json: bool = False, tail: int = 0) -> None:
        self.reader = reader
        self._descriptor, self._by_line, self._tail = descriptor, by_line, tail
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace") if as_json else None
        self._partial = b""

    def take(self, chunk: Chunk) -> None:
        reader, data = self.reader, chunk.data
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


def _printers(found: Sequence[Reader], *, merged: bool = False, as_json: bool = False, tail: int = 0) -> list[_Printer]:
    """With `merged`, all goes to standard output."""
    several = len(found) > len({reader.stream for reader in found})
    return [
        _Printer(reader, 1 if merged else DESCRIPTORS[reader.stream], by_line=several, as_json=as_json, tail=tail)
        for reader in found
    ]


def _follow(printers: Sequence[_Printer]) -> None:
    """Prints all these streams side by side, until each has ended."""
    turns: queue.SimpleQueue[_Printer | None] = queue.SimpleQueue()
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
                printer.take(Chunk(b"", printer.reader.offset, 0))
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


def _remark_on_outage(transport: Transport) -> None:
    transport.on_outage = lambda reason: remark(f"{reason}; still trying")


def _check_host(place: Json, host: str) -> None:
    names = [share["host"] for share in place["hosts"]]
    if host and host not in names:
        raise Invalid(f"job {place['job']} has no share on {host!r}; {nearest(host, names)}")


def logs(argv: list[str]) -> int:
    parser = Parser(
        "logs",
        "Prints a job's output: its stdout on standard output, and its stderr on standard error.",
        "hasched logs 42 -f\nhasched logs 42_7 --stderr --tail 20",
        json=True,
    )
    parser.add_argument("job", type=job_id, metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends, through requeues")
    only = parser.add_mutually_exclusive_group()
    for stream in STREAMS:
        help_text = f"only its {stream}, on standard output"
        only.add_argument(f"--{stream}", dest="only", action="store_const", const=stream, help=help_text)
    parser.add_argument("--attempt", type=count, metavar="N", help="this attempt instead of the last")
    parser.add_argument("--host", default="", help="only this host of the job")
    parser.add_argument("-n", "--tail", type=count, default=0, metavar="N", help="start N lines before the end")
    options = parser.parse_args(argv)
    with Transport() as transport:
        _remark_on_outage(transport)
        return supervise(lambda: _print_logs(transport, options), {signal.SIGINT: _give_up})


def _give_up(_: signal.Signals) -> None:
    raise KeyboardInterrupt


def _print_logs(transport: Transport, options: argparse.Namespace) -> int:
    now = placement(transport, options.job, attempt=options.attempt)
    if not now["attempt"] and (now["state"] in ENDED or not options.follow):
        remark(f"job {now['job']} is {now['state']} and has no output" + (f": {now['reason']}" * bool(now["reason"])))
        return 0
    first = now["attempt"]
    for place in attempts(transport, now, first) if options.follow and not options.attempt else [now]:
        if place["attempt"] <= max(first, 1):
            _check_host(place, options.host)
        else:
            remark(f"attempt {place['attempt']} of job {place['job']} has started")
        found = readers(transport, place, [options.only] if options.only else STREAMS, options.host)
        tail = options.tail if place["attempt"] == first else 0
        printers = _printers(found, merged=options.json or bool(options.only), as_json=options.json, tail=tail)
        for printer in printers if tail else ():
            printer.reader.offset = -MAX_CHUNK
            printer.take(printer.reader.read())
        if options.follow:
            _follow(printers)
            continue
        for printer in printers:
            for chunk in printer.reader.chunks():
                printer.take(chunk)
            printer.take(Chunk(b"", printer.reader.offset, 0))
    return 0


def attach(transport: Transport, job: int) -> int:
    """Shows a job that was just submitted as if it ran here, and returns its exit code. Ctrl-C cancels it."""
    _remark_on_outage(transport)
    return _Attachment(transport, job).run()


class _Attachment:
    def __init__(self, transport: Transport, job: int) -> None:
        self._transport, self._job = transport, job
        self._console: Console | None = None
        self._ended_by: signal.Signals | None = None

    def run(self) -> int:
        handlers: dict[signal.Signals, Callable[[signal.Signals], None]] = dict.fromkeys(_ENDING_SIGNALS, self._cancel)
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
            raise ClientError(f"{error}\njob {self._job} may go on; see 'hasched show {self._job}'") from None
        return self._exit_code(outcome)

    def _cancel(self, number: signal.Signals) -> None:
        if self._ended_by:
            remark(f"not waiting for job {self._job} to end; see 'hasched show {self._job}'")
            raise KeyboardInterrupt
        self._ended_by = number
        remark(f"cancelling job {self._job}")
        in_background(self._send_cancel)

    def _send_cancel(self) -> None:
        body = {"ids": [self._job]}
        try:
            self._transport.json("POST", "/v1/jobs/cancel", body, patience=float("inf"))
        except ClientError as error:
            remark(f"job {self._job} could not be cancelled: {error}")

    def _show(self) -> Json:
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
                reader.hold = True
            _follow(_printers(found))
        return now

    def _why(self) -> str:
        with contextlib.suppress(ClientError):
            if reason := self._transport.json("GET", job_path(self._job, "/why"))["reason"]:
                return f": {reason['text']}"
        return ""

    def _converse(self, place: Json) -> None:
        self._console = Console(pty=place["interactive"] == "pty")
        # Where it never started or its host was lost, the job's own end says so.
        with contextlib.suppress(NotFound):
            host = place["hosts"][0]["host"]
            self._console.converse(Step(self._transport, self._job, place["attempt"], host, MAIN_STEP))

    def _exit_code(self, job: Json) -> int:
        if job["state"] == "done":
            return 0
        if job["state"] == "cancelled" and self._ended_by:
            return 128 + self._ended_by
        plain_failure = job["state"] == "failed" and job["reason"].partition(" on ")[0] in (
            "",
            f"exit code {job['exit_code']}",
        )
        if not plain_failure:
            remark(f"job {self._job} ended {job['state']}" + (f": {job['reason']}" if job["reason"] else ""))
        return int(job["exit_code"] or 1)


def exec_(argv: list[str]) -> int:
    parser = Parser(
        "exec",
        "Runs a command inside one of your running jobs, with its environment and limits, and exits with its code.",
        "hasched exec --job 42 -- nvidia-smi\nhasched exec --job 42 --pty\nhasched exec --host w2 -- hostname",
    )
    parser.add_argument("--job", type=job_id, metavar="ID", help="by default the job that this runs in")
    parser.add_argument("--host", default="", help="one of the job's hosts; by default this one, else its first")
    parser.add_argument("--pty", action="store_true", help="give it a terminal; the default command is your shell")
    parser.add_argument("-n", "--no-input", action="store_true", help="do not pass standard input on")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command and not options.pty:
        raise Invalid("nothing to run: give a command after --, or --pty for a shell")
    own = os.environ.get("HASCHED_JOB_ID", "")
    if not options.job and not own:
        raise Invalid("this is not inside a job; name one with --job ID")
    inside = str(options.job or own) == own
    with job_transport() if inside else Transport() as transport:
        _remark_on_outage(transport)
        step = _locate(transport, options.job or own, options.host, inside)
        console = Console(pty=options.pty, with_input=not options.no_input)
        return _run_step(step, command or SHELL, _step_fields(options.pty, inside), console)


def job_transport() -> Transport:
    """For the steps of the job that this process runs in: its worker knows it, with no config and no token."""
    socket = os.environ.get("HASCHED_SOCKET", "")
    return Transport(ClientConfig([f"unix:{socket}"], source=socket) if socket.startswith("/") else None)


def live_placement(transport: Transport, job: int | str, inside: bool) -> Json:
    # An attempt that was given up must not reach into its successor.
    attempt = os.environ.get("HASCHED_ATTEMPT", "") if inside else ""
    place = placement(transport, job, attempt=int(attempt) if attempt.isdecimal() else None, wait=0.001 * inside)
    if not place["live"]:
        state = place["state"] if place["attempt"] == place["attempts"] else "in a later attempt"
        raise ClientError(f"job {place['job']} is {state}; only a running job can be entered")
    return place


def _locate(transport: Transport, job: int | str, host: str, inside: bool) -> Step:
    place = live_placement(transport, job, inside)
    host = host or (os.environ.get("HASCHED_HOST", "") if inside else "")
    _check_host(place, host)
    return Step(transport, place["job"], place["attempt"], host or place["hosts"][0]["host"])


def _step_fields(pty: bool, inside: bool) -> Json:
    fields: Json = {"input": True, "pty": pty}
    if inside:
        # What the job's script has exported or changed into goes along, as MPI launchers expect.
        around = surroundings()
        fields |= {"cwd": around["cwd"], "env": around["env"]}
    if pty:
        fields["rows"], fields["columns"] = terminal_size() or (24, 80)
        fields["extra_env"] = {"TERM": os.environ.get("TERM", "dumb")}
    return fields


def _run_step(step: Step, command: list[str], fields: Json, console: Console) -> int:
    """Signals are passed on. A second one that ends processes kills the step, and is not waited for."""
    started, endings = threading.Event(), []

    def send(name: str) -> None:
        started.wait()
        step.send_signal(name)

    def pass_on(number: signal.Signals) -> None:
        endings.append(number in _ENDING_SIGNALS)
        if sum(endings) > 1:
            raise KeyboardInterrupt
        in_background(lambda: send(number.name.removeprefix("SIG")))

    def work() -> None:
        step.start(command, **fields)
        started.set()
        console.converse(step)

    handlers: dict[signal.Signals, Callable[[signal.Signals], None]] = dict.fromkeys(_PASSED_SIGNALS, pass_on)
    try:
        with kept_terminal():
            supervise(work, handlers | {signal.SIGWINCH: console.resized})
    except (KeyboardInterrupt, OSError):
        in_background(lambda: send("KILL")).join(LAST_WORD_SECONDS)
        raise
    if step.reason:
        remark(step.reason)
    return LOST_STEP if step.exit_code is None else step.exit_code
