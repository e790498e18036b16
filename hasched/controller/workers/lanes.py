"""Flow control for the orders that cannot leave at once: they are large, their text is on disk, or the link is full.

Such an order waits as a job's id, in the lane of its worker and user, and is put together only when it leaves. A lane
sends one batch, and waits until the link has taken it. So users take turns on a link, and heartbeats get through. A
user has only a few batches under way to all workers together, which bounds the leader's memory.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.workers.mirror import BATCH_BYTES, Mirror, assignment_bytes
from hasched.model.jobs import Job

log = logging.getLogger(__name__)

SMALL_BYTES = 256 * 1024
"""An order up to this size leaves at once, unless its link has `WINDOW_BYTES` unsent."""
WINDOW_BYTES = 2 << 20
BATCHES_A_USER = 4
CACHED_PAGES = 32
"""Of lines. The next elements of an array need the same one, and no worker keeps it."""

Lane = dict[int, None]
"""Ids, in the order in which they came."""


class Lanes:
    def __init__(self, replica: Replica, send: Callable[[Mirror, list[int], Mapping[str, str]], None]) -> None:
        """`send` offers these jobs again, with the texts that were read for them."""
        self._replica, self._send = replica, send
        self._lanes: dict[Mirror, dict[str, tuple[Lane, asyncio.Task[None]]]] = {}
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(BATCHES_A_USER))
        self._pages: dict[str, str] = {}

    def needs(self, mirror: Mirror, job: Job) -> list[str]:
        """The texts that its order is made from."""
        return [*mirror.lacks(self._replica.state, job), *_page_of(mirror, job)]

    def _cached(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._pages[name] for name in names if name in self._pages}

    def texts_to_go_now(self, mirror: Mirror, job: Job) -> dict[str, str] | None:
        """None where the order has to wait."""
        if mirror.unsent >= WINDOW_BYTES or job.user in self._lanes.get(mirror, ()):
            return None
        names = mirror.lacks(self._replica.state, job)
        if self._size(job, names) > SMALL_BYTES:
            return None
        texts = self._replica.unsaved_texts(names) if names else {}
        texts |= self._cached(page := _page_of(mirror, job))
        return texts if all(name in texts for name in (*names, *page)) else None

    def add(self, mirror: Mirror, job: Job) -> None:
        lanes = self._lanes.setdefault(mirror, {})
        if job.user not in lanes:
            lane: Lane = {}
            lanes[job.user] = lane, asyncio.create_task(self._run(mirror, job.user, lane))
        lanes[job.user][0][job.id] = None

    def drop(self, mirror: Mirror) -> None:
        for _, task in self._lanes.pop(mirror, {}).values():
            task.cancel()

    async def _run(self, mirror: Mirror, user: str, lane: Lane) -> None:
        try:
            while lane:
                await mirror.channel.drained()
                async with self._turns[user]:
                    await self._send_batch(mirror, lane)
                    await mirror.channel.drained()
        except Exception as error:
            if not isinstance(error, Unavailable):
                log.exception("the orders for %s failed", mirror.host.name)
            mirror.resync(str(error))
        else:
            del self._lanes[mirror][user]

    async def _send_batch(self, mirror: Mirror, lane: Lane) -> None:
        state, ids, names, size = self._replica.state, list[int](), set[str](), 0
        pages = set[str]()
        for id_ in lane:
            ids.append(id_)
            if (job := state.jobs.get(id_)) and job.live_attempt:
                new = [name for name in self.needs(mirror, job) if name not in names]
                pages.update(job.spec.lines)
                names.update(new)
                if (size := size + self._size(job, new)) >= BATCH_BYTES:
                    break
        texts = self._cached(pages)
        texts |= await self._replica.texts(sorted(names - texts.keys()))
        self._pages |= {name: texts[name] for name in sorted(pages) if name in texts}
        while len(self._pages) > CACHED_PAGES:
            del self._pages[next(iter(self._pages))]
        for id_ in ids:
            del lane[id_]
        self._send(mirror, ids, texts)

    def _size(self, job: Job, names: list[str]) -> int:
        return assignment_bytes(job) + sum(self._replica.state.blobs[name].size for name in names)


def _page_of(mirror: Mirror, job: Job) -> tuple[str, ...]:
    return () if job.id in mirror.attempts else job.spec.lines
