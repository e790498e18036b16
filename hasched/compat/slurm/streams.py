"""The client's end of a step's part on one host, and the passing of messages between the parts."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from hasched.client.errors import ClientError
from hasched.client.streams import RemoteStep
from hasched.model.frames import Frame, FrameReader, Kind, frame

if TYPE_CHECKING:
    from hasched.client.requests import PartSpec


class TaskStream(Protocol):
    """Some of a step's tasks, all on one host. The last frame is `END`."""

    step: RemoteStep
    node: int
    ranks: Sequence[int]
    takes_input: bool

    def start(self) -> None: ...

    def read(self, wait: float) -> list[Frame]: ...


class PartStream:
    def __init__(self, step: RemoteStep, spec: PartSpec, node: int, *, is_first_host: bool) -> None:
        self.step, self.node, self.ranks = step, node, spec["ranks"][node]
        self.takes_input = any(task["input"] for task in spec["tasks"])
        self._spec, self._frames, self._is_first_host = spec, FrameReader(), is_first_host

    def start(self) -> None:
        self.step.start_tasks(self._spec)

    def read(self, wait: float) -> list[Frame]:
        frames = self._frames.take(self.step.read(wait)[0])
        if self.step.ended and not self._is_first_host:
            # A read from beyond the end lets the host forget the part. The first host does when the step is closed.
            with contextlib.suppress(ClientError):
                self.step.read(0.0)
        return frames


class Exchange:
    """Any thread may call it. Each host has a thread that writes to it, so a slow one holds up no other."""

    def __init__(self, steps: Sequence[RemoteStep]) -> None:
        self._steps = steps
        self._lock = threading.Lock()
        self._outboxes: dict[int, queue.SimpleQueue[bytes]] = {}
        self._pieces = defaultdict[bytes, dict[int, deque[bytes]]](dict)
        self._ended: set[int] = set()

    def take(self, node: int, message: Frame) -> None:
        with self._lock:
            if message.kind == Kind.MESSAGE:
                self._post(message.number, frame(Kind.MESSAGE, node, message.data))
            else:
                tag, _, piece = message.data.partition(b"\0")
                self._pieces[tag].setdefault(node, deque()).append(piece)
                self._settle(tag)

    def ended(self, node: int) -> None:
        with self._lock:
            self._ended.add(node)
            for tag in list(self._pieces):
                self._settle(tag)

    def _settle(self, tag: bytes) -> None:
        given = self._pieces[tag]
        while given and ((whole := len(given) == len(self._steps)) or self._ended - given.keys()):
            pieces = {node: given[node].popleft() for node in sorted(given)}
            joined = b"".join(frame(Kind.MESSAGE, *each) for each in pieces.items()) if whole else b""
            answer = frame(Kind.GATHER, 0, tag + b"\0" + joined)
            for node in pieces:
                self._post(node, answer)
                if not given[node]:
                    del given[node]
        if not given:
            del self._pieces[tag]

    def _post(self, node: int, data: bytes) -> None:
        if node in self._ended or node >= len(self._steps):
            return
        if node not in self._outboxes:
            self._outboxes[node] = queue.SimpleQueue()
            threading.Thread(target=self._send, args=(node,), daemon=True).start()
        self._outboxes[node].put(data)

    def _send(self, node: int) -> None:
        outbox, step = self._outboxes[node], self._steps[node].for_peers()
        # The reader of that host's output meets the same failure, and reports it.
        with contextlib.suppress(ClientError):
            while step.write(b"".join([outbox.get(), *(outbox.get() for _ in range(outbox.qsize()))])):
                pass
