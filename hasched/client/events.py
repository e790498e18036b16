"""The cluster's server-sent events. A stream that ends is taken up again where it stopped."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hasched.client import routes
from hasched.client.errors import Unavailable
from hasched.client.requests import EventsQuery
from hasched.client.transport import LONG_PATIENCE, Transport

_RECONNECT_PAUSE = 0.1


class StreamEvent(NamedTuple):
    kind: str
    """`start` first, then `job`, `worker` or `config`, and `reset` where some were missed."""
    position: str
    data: Any
    """Of the type that `kind` names."""


def follow(transport: Transport, query: EventsQuery, position: str) -> Iterator[StreamEvent]:
    patience = None
    while True:
        headers = {"Last-Event-ID": position} if position else {}
        _, pieces = transport.stream(routes.EVENTS.path, query, patience=patience, headers=headers)
        with suppress(Unavailable):
            for frame in _frames(pieces):
                position = frame.get("id", position)
                if patience is None:
                    patience = LONG_PATIENCE
                    yield StreamEvent("start", position, {})
                if "event" in frame:
                    yield StreamEvent(frame["event"], position, json.loads(frame["data"]))
        time.sleep(_RECONNECT_PAUSE)


def _frames(pieces: Iterable[bytes]) -> Iterator[dict[str, str]]:
    rest = b""
    for piece in pieces:
        *whole, rest = (rest + piece).split(b"\n\n")
        for frame in whole:
            yield dict(line.partition(": ")[::2] for line in frame.decode().split("\n"))
