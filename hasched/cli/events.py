"""`events`: the cluster's server-sent events, one a line. A stream that ends is taken up again where it stopped."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from hasched.cli import views
from hasched.cli.output import warn
from hasched.cli.parsing import Parser, names, nonempty
from hasched.client.errors import Unavailable
from hasched.client.jobs import Json
from hasched.client.transport import LONG_PATIENCE, Query, Transport
from hasched.model.text import printable

_RECONNECT_PAUSE = 0.1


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
            line = json.dumps(event) if args.json else printable(f"{views.moment(time.time())}  {_words(event)}")
            print(line, flush=True)
    return 0


def _follow(transport: Transport, query: Query, position: str) -> Iterator[Json]:
    patience = None
    while True:
        headers = {"Last-Event-ID": position} if position else {}
        _, pieces = transport.stream("/v1/events", query, patience=patience, headers=headers)
        with suppress(Unavailable):
            for frame in _frames(pieces):
                position = frame.get("id", position)
                if patience is None:
                    patience = LONG_PATIENCE
                    yield {"event": "start", "position": position}
                if "event" in frame:
                    yield {"event": frame["event"], "position": position, **json.loads(frame["data"])}
        time.sleep(_RECONNECT_PAUSE)


def _frames(pieces: Iterable[bytes]) -> Iterator[dict[str, str]]:
    rest = b""
    for piece in pieces:
        *whole, rest = (rest + piece).split(b"\n\n")
        for frame in whole:
            yield dict(line.partition(": ")[::2] for line in frame.decode().split("\n"))


def _words(event: Json) -> str:
    match event["event"]:
        case "start":
            return f"following from {event['position']}"
        case "reset":
            return "some events were missed: the leader no longer has them"
        case "job":
            label = f"{event['parent']}_{event['index']}" if event["parent"] else event["id"]
            detail = views.counts(event["counts"]) if event["counts"] else views.ending(event)
            return f"job {label} ({event['name']}, {event['user']}) {event['state']}" + (detail and f": {detail}")
        case "worker":
            return f"worker {event['name']} {event['state']}" + (event["drain"] and f", draining: {event['drain']}")
        case "config":
            return f"config version {event['version']}"
    return str(event["event"])
