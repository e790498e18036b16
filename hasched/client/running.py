"""Runs a command to its end and collects what it wrote: as a job, or inside one."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from hasched.client import jobs
from hasched.client.errors import ClientError, NotFound
from hasched.client.records import Completed, JobId
from hasched.client.streams import (
    MAIN_STEP,
    POLL,
    STREAMS,
    RemoteStep,
    attempts,
    placement,
    read_output,
)
from hasched.client.transport import Transport

_LAST_WORD = 2.0
"""So long an interrupted call tries to end what it started."""


def see_through(transport: Transport, job: int, data: bytes | None) -> Completed:
    """With `data`, the job must be interactive. It is cancelled if this is interrupted."""
    try:
        written = {} if data is None else _feed_job(transport, job, data)
        outcome = jobs.wait(transport, [job])["jobs"][0]
    except KeyboardInterrupt:
        with suppress(ClientError), Transport(transport.config, patience=_LAST_WORD) as brief:
            jobs.control(brief, "cancel", [job])
        raise
    for stream in STREAMS if data is None else ():
        # The outcome says so if its host was lost.
        with suppress(NotFound):
            written[stream] = b"".join(read_output(transport, job, stream))
    return Completed(
        job=job,
        ok=outcome["state"] == "done",
        exit_code=outcome["exit_code"],
        reason=outcome["reason"],
        **_texts(written),
    )


def _feed_job(transport: Transport, job: int, data: bytes) -> dict[str, bytes]:
    """Each attempt gets all the input. The output is the last one's."""
    written: dict[str, bytes] = {}
    for place in attempts(transport, placement(transport, job, wait=POLL), 1):
        with suppress(NotFound):
            host = place["hosts"][0]["host"]
            written = _converse(RemoteStep(transport, job, place["attempt"], host, MAIN_STEP), data)
    return written


def run_inside(transport: Transport, job: JobId, command: Sequence[str], host: str, data: bytes) -> Completed:
    place = placement(transport, job)
    if not place["live"]:
        raise ClientError(f"job {place['job']} is {place['state']}; only a running job can be entered")
    step = RemoteStep(transport, place["job"], place["attempt"], host or place["hosts"][0]["host"])
    step.start(command, input=True)
    try:
        written = _converse(step, data)
    except KeyboardInterrupt:
        killing = threading.Thread(target=_kill, args=(step,), daemon=True)
        killing.start()
        killing.join(_LAST_WORD)
        raise
    ok = step.exit_code == 0
    return Completed(job=place["job"], ok=ok, exit_code=step.exit_code, reason=step.reason, **_texts(written))


def _kill(step: RemoteStep) -> None:
    with suppress(ClientError):
        step.send_signal("KILL")


def _converse(step: RemoteStep, data: bytes) -> dict[str, bytes]:
    """A step blocks while its output is unread, so the input goes from another thread."""

    def feed() -> None:
        # What keeps the input from the step also ends the reading, with its cause.
        with suppress(ClientError):
            step.write(data, close=True)

    threading.Thread(target=feed, daemon=True).start()
    pieces = defaultdict[str, list[bytes]](list)
    for stream, piece in step.output():
        pieces[stream].append(piece)
    return {stream: b"".join(pieces[stream]) for stream in STREAMS}


def _texts(written: dict[str, bytes]) -> dict[str, str]:
    return {stream: written.get(stream, b"").decode(errors="replace") for stream in STREAMS}
