"""Reading a job's output, and running further commands, its steps, inside it. Standard library only.

Every read and write names a byte offset and is simply repeated when it fails, so a failover loses and doubles nothing.
All calls block; they may be made from several threads.
"""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Unpack
from urllib.parse import unquote

from hasched.client import routes
from hasched.client.errors import NotFound
from hasched.client.http import Response
from hasched.client.jobs import ENDED
from hasched.client.submission import wire
from hasched.client.transport import LONG_PATIENCE, Transport
from hasched.model.errors import Invalid, nearest

if TYPE_CHECKING:
    from hasched.client.answers import Placement, StepView
    from hasched.client.requests import (
        InputQuery,
        LogsQuery,
        OutputQuery,
        PartSpec,
        StepControl,
        StepOptions,
        StepSpec,
        Where,
    )

STREAMS = ("stdout", "stderr")
MAIN_STEP = "main"
"""The command of a job that was submitted as `interactive`."""
MAX_CHUNK = 1 << 20
POLL = 20.0
_POLL_MARGIN = 20.0
_RECHECK = 0.5
"""Between looks at a job that has finished writing and is about to end or to be requeued."""


def placement(
    transport: Transport, job: int | str, *, attempt: int | None = None, until: str = "started", wait: float = 0.0
) -> Placement:
    """The job's `state` and outcome, and the `hosts` of an attempt, by default the last. Works inside the job too.

    With `wait` it first waits up to so long until the job has `started` or `ended`, and rides out an outage.
    """
    timeout, patience = (wait + _POLL_MARGIN, LONG_PATIENCE) if wait else (None, None)
    return routes.HOSTS.at(job).call(
        transport, query={"attempt": attempt, "until": until, "wait": wait}, timeout=timeout, patience=patience
    )


def attempts(transport: Transport, now: Placement, first: int) -> Iterator[Placement]:
    """The placement of each attempt from number `first` on, as it starts, until the job has ended.

    `now` is a placement of the job. It is kept up to date, so it has the outcome in the end.
    """
    number = max(first, 1)
    while number <= now["attempts"] or now["state"] not in ENDED:
        if number <= now["attempts"]:
            yield now.copy() if number == now["attempt"] else placement(transport, now["job"], attempt=number)
            number += 1
        elif now["live"]:
            now.update(placement(transport, now["job"], until="ended", wait=_RECHECK))
        else:
            now.update(placement(transport, now["job"], wait=POLL))


class OutputChunk(NamedTuple):
    data: bytes
    offset: int
    dropped: int
    """Bytes before `data` that the worker no longer has."""


@dataclass
class OutputReader:
    """A place in one stream of one attempt on one host. A negative `offset` counts from the end."""

    transport: Transport
    job: int
    attempt: int
    host: str
    stream: str = "stdout"
    rank: int | None = None
    offset: int = 0
    throttles: bool = False
    """Slows the job rather than miss output."""
    size: int = 0
    ended: bool = False

    def read(self, wait: float = 0.0) -> OutputChunk:
        """What follows, which may be nothing. With `wait` it waits so long for more, and rides out an outage."""
        query: LogsQuery = {
            "attempt": self.attempt,
            "host": self.host,
            "stream": self.stream,
            "rank": self.rank,
            "offset": self.offset,
            "hold": self.throttles,
            "wait": wait,
        }
        timeout, patience = wait + _POLL_MARGIN, LONG_PATIENCE if wait else None
        answer = routes.LOGS.at(self.job).read(self.transport, query, timeout=timeout, patience=patience)
        start = int(_fact(answer, "offset"))
        chunk = OutputChunk(answer.body, start, max(start - self.offset, 0) if self.offset >= 0 else 0)
        self.offset, self.size = start + len(answer.body), int(_fact(answer, "size"))
        self.ended = _fact(answer, "ended") == "true"
        return chunk

    def chunks(self, *, follow: bool = False) -> Iterator[OutputChunk]:
        """Up to the stream's end with `follow`; otherwise up to where it had got at the first read."""
        goal = None
        while not self.ended and (follow or goal is None or self.offset < goal):
            chunk = self.read(POLL if follow else 0.0)
            goal = self.size if goal is None else goal
            if chunk.data or chunk.dropped:
                yield chunk
            elif not follow:
                return


def readers(
    transport: Transport, place: Placement, streams: Sequence[str] = STREAMS, host: str = ""
) -> list[OutputReader]:
    """One for each place where the attempt writes one of `streams`, on `host` or on any."""
    found = []
    for stream in streams:
        pattern = place["stdout" if stream == "stdout" else "stderr"].replace("%%", "")
        if stream == "stderr" and place["stdout"] and place["stderr"] in ("", place["stdout"]):
            if "stdout" not in streams:
                found += readers(transport, place, ["stdout"], host)
            continue
        each, by_task = place["launch"] == "each", _has_field(pattern, "t")
        everywhere = each and (not pattern or by_task or _has_field(pattern, "Nn"))
        firsts = itertools.accumulate((share["tasks"] for share in place["hosts"]), initial=0)
        for order, (share, first) in enumerate(zip(place["hosts"], firsts, strict=False)):
            if share["host"] == host if host else everywhere or order == 0:
                ranks = range(first, first + share["tasks"]) if each and by_task else (None,)
                found += [
                    OutputReader(transport, place["job"], place["attempt"], share["host"], stream, r) for r in ranks
                ]
    return found


def check_host(place: Placement, host: str) -> None:
    names = [share["host"] for share in place["hosts"]]
    if host and host not in names:
        raise Invalid(f"job {place['job']} does not run on {host!r}; {nearest(host, names)}")


def _has_field(pattern: str, letters: str) -> bool:
    return any(part.lstrip("0123456789")[:1] in tuple(letters) for part in pattern.split("%")[1:])


def read_output(
    transport: Transport,
    job: int | str,
    stream: str = "stdout",
    follow: bool = False,
    attempt: int | None = None,
    host: str = "",
    offset: int = 0,
) -> Iterator[bytes]:
    """One stream of an attempt, by default the last, host after host. With `follow`, on through later attempts."""
    now = placement(transport, job, attempt=attempt)
    if now["attempt"]:
        check_host(now, host)
    for place in attempts(transport, now, now["attempt"]) if follow and not attempt else [now]:
        for reader in readers(transport, place, [stream], host):
            reader.offset = offset
            try:
                for chunk in reader.chunks(follow=follow):
                    if chunk.dropped:
                        gap = f"{chunk.dropped:,} bytes of {stream} before offset {chunk.offset:,}"
                        warnings.warn(f"{reader.host} no longer has {gap}", RuntimeWarning, stacklevel=2)
                    yield chunk.data
            except NotFound:
                # Its host was lost, and the job may go on elsewhere.
                if not follow:
                    raise


class RemoteStep:
    """One command on one host of a running attempt. It ends with the job at the latest.

    `start` starts a new one, and the name `MAIN_STEP` stands for the command of an interactive job. The client chooses
    the name, and counts the bytes that it has read and written and the signals that it has sent. Each request carries
    its count, so repeating one does nothing twice. The output must be read, or the step blocks.
    """

    def __init__(self, transport: Transport, job: int, attempt: int, host: str, name: str = "") -> None:
        self.host = host
        self.ended = False
        self.exit_code: int | None = None
        """As a shell reports it. Still None after the end where no process's status is known."""
        self.signal: int | None = None
        self.reason = ""
        """Why it could not start."""
        self._transport = transport
        self._name = job, name or os.urandom(12).hex()
        self._where: Where = {"attempt": attempt, "host": host}
        self._read = dict.fromkeys(STREAMS, 0)
        self._written = 0
        self._to_peers = False
        self._signals = itertools.count(1)

    def start(self, command: Sequence[str], **options: Unpack[StepOptions]) -> RemoteStep:
        spec: StepSpec = {"command": command, **options}
        self._call(routes.STEP, wire(spec), self._where)
        return self

    def start_tasks(self, spec: PartSpec) -> None:
        """Of a numbered step, whose id is this one's name. Its stdout is then frames: see `hasched.model.frames`."""
        self._call(routes.STEP_TASKS, wire(spec), self._where)

    def for_peers(self) -> RemoteStep:
        """The same part of a numbered step, but what is written to it are frames from the step's other hosts."""
        twin = RemoteStep(self._transport, self._name[0], self._where["attempt"], self.host, self._name[1])
        twin._to_peers = True
        return twin

    def read(self, wait: float = POLL) -> tuple[bytes, bytes]:
        """The next stdout and stderr, perhaps both empty. Sets `ended` and the outcome with the last of them."""
        query: OutputQuery = {
            **self._where,
            "stdout": self._read["stdout"],
            "stderr": self._read["stderr"],
            "wait": wait,
        }
        route = routes.STEP_OUTPUT.at(*self._name)
        answer = route.read(self._transport, query, timeout=POLL + _POLL_MARGIN, patience=LONG_PATIENCE)
        cut = int(_fact(answer, "stdout-length"))
        pieces = answer.body[:cut], answer.body[cut:]
        for stream, piece in zip(STREAMS, pieces, strict=True):
            self._read[stream] = int(_fact(answer, f"{stream}-offset")) + len(piece)
        if _fact(answer, "ended") == "true":
            code, signal = _fact(answer, "exit-code"), _fact(answer, "signal")
            self.exit_code, self.signal = int(code) if code else None, int(signal) if signal else None
            self.ended, self.reason = True, _fact(answer, "reason")
        return pieces

    def output(self) -> Iterator[tuple[str, bytes]]:
        """Each piece of output with the name of its stream, until the step has ended."""
        while not self.ended:
            yield from (pair for pair in zip(STREAMS, self.read(), strict=True) if pair[1])

    def write(self, data: bytes, *, close: bool = False) -> bool:
        """Returns once the step has all of `data`, and with `close` end-of-file. False if it takes no more input."""
        start = self._written
        while True:
            piece = data[self._written - start :][:MAX_CHUNK]
            last = self._written + len(piece) == start + len(data)
            query: InputQuery = {
                **self._where,
                "offset": self._written,
                "close": close and last,
                "wait": POLL,
                "peers": self._to_peers,
            }
            state = self._call(routes.STEP_INPUT, piece, query)
            if state["received"] > self._written + len(piece):
                # Another client has written before this one, and none of `piece` counted as new.
                start += state["received"] - self._written
            self._written = state["received"]
            if state["closed"] or (self._written == start + len(data) and (last or not close)):
                return not state["closed"]

    def resize(self, rows: int, columns: int) -> None:
        self._control({"rows": rows, "columns": columns})

    def send_signal(self, name: str) -> None:
        """To the step's process group."""
        self._control({"signal": name, "number": next(self._signals)})

    def _control(self, body: StepControl) -> None:
        self._call(routes.STEP_CONTROL, body, self._where)

    def _call(
        self, route: routes.ClientRoute[routes.Q, routes.B, StepView], body: routes.B, query: routes.Q
    ) -> StepView:
        timeout = POLL + _POLL_MARGIN
        return route.at(*self._name).call(self._transport, body, query=query, timeout=timeout, patience=LONG_PATIENCE)


def _fact(answer: Response, name: str) -> str:
    return unquote(answer.headers.get(f"x-hasched-{name}", ""))
