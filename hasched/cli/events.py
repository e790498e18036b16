"""`events`: the cluster's server-sent events, one a line. A stream that ends is taken up again where it stopped."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hasched.cli import views
from hasched.cli.output import warn
from hasched.cli.parsing import Parser, names, nonempty
from hasched.client import routes
from hasched.client.answers import ConfigEvent, JobEvent, WorkerEvent
from hasched.client.errors import Unavailable
from hasched.client.requests import EventsQuery
from hasched.client.transport import LONG_PATIENCE, Transport
from hasched.model.text import printable

_RECONNECT_PAUSE = 0.1


class _StreamEvent(NamedTuple):
    kind: str
    position: str
    data: Any
    """Of the type that `kind` names."""


def main(argv: list[str]) -> int:
    parser = Parser(
        "events",
        "Follow changes to jobs, workers and the config, across failovers, until Ctrl-C.",
        "hasched events --kinds job --user ada\nhasched events --json | jq .",
        json=True,
    )
    parser.add_argument("--kinds", type=names, help="some of job, worker and config")
    parser.add_argument("-u", "--user", type=nonempty, help="only this user's jobs")
    parser.add_argument("--after", default="", metavar="POSITION", help="go on from the position of an earlier event")
    args = parser.parse_args(argv)
    with Transport() as transport:
        transport.on_outage = lambda reason: warn(f"{reason}; still trying")
        for event in _follow(transport, {"kinds": args.kinds, "user": args.user}, args.after):
            if args.json:
                print(json.dumps({"event": event.kind, "position": event.position, **event.data}), flush=True)
            else:
                print(printable(f"{views.moment(time.time())}  {_words(event)}"), flush=True)
    return 0


def _follow(transport: Transport, query: EventsQuery, position: str) -> Iterator[_StreamEvent]:
    patience = None
    while True:
        headers = {"Last-Event-ID": position} if position else {}
        _, pieces = transport.stream(routes.EVENTS.path, query, patience=patience, headers=headers)
        with suppress(Unavailable):
            for frame in _frames(pieces):
                position = frame.get("id", position)
                if patience is None:
                    patience = LONG_PATIENCE
                    yield _StreamEvent("start", position, {})
                if "event" in frame:
                    yield _StreamEvent(frame["event"], position, json.loads(frame["data"]))
        time.sleep(_RECONNECT_PAUSE)


def _frames(pieces: Iterable[bytes]) -> Iterator[dict[str, str]]:
    rest = b""
    for piece in pieces:
        *whole, rest = (rest + piece).split(b"\n\n")
        for frame in whole:
            yield dict(line.partition(": ")[::2] for line in frame.decode().split("\n"))


def _words(event: _StreamEvent) -> str:
    match event.kind:
        case "start":
            return f"following from {event.position}"
        case "reset":
            return "some events were missed: the leader no longer has them"
        case "job":
            job: JobEvent = event.data
            label = f"{job['parent']}_{job['index']}" if job["parent"] else job["id"]
            detail = views.counts(job["counts"]) if job["counts"] else views.ending(job)
            return f"job {label} ({job['name']}, {job['user']}) {job['state']}" + (detail and f": {detail}")
        case "worker":
            worker: WorkerEvent = event.data
            return f"worker {worker['name']} {worker['state']}" + (worker["drain"] and f", draining: {worker['drain']}")
        case "config":
            config: ConfigEvent = event.data
            return f"config version {config['version']}"
    return event.kind
