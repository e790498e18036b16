"""A `concurrent.futures` executor whose calls run as jobs.

The pickled call travels inside the job's script, and a `map` is an array whose elements each pick their chunk from one
script. The result comes back as `once` describes. One thread watches all the jobs, and lives only while there are any.
"""

import base64
import itertools
import pickle
import shlex
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar, Unpack

import cloudpickle

from hasched.client import jobs, streams
from hasched.client.calls import once
from hasched.client.calls.common import check_options, chunks, for_chunks, source_of, unpack
from hasched.client.client import Client
from hasched.client.errors import ClientError, JobFailed, Refused
from hasched.client.records import JobId, JobOptions, Outcome, record
from hasched.model.errors import Invalid

P = ParamSpec("P")
T = TypeVar("T")

MAX_CALL_BYTES = 3 << 20
MAX_ARRAY_BYTES = 256 << 10
"""Of arguments in one array. Every element is sent those of all."""
_SHORTEST_POLL, _LONGEST_POLL = 0.05, 1.0
_ELEMENTS_WATCHED = 2000
"""Elements start in order, so of a long map only the first that are open need a look."""
_PEEK_EVERY, _PEEKS = 0.5, 20
_OFFER_BYTES = 8192
_STDERR_TAIL = 2000


class JobFuture(Future[T]):
    """`job` is the id of the job that runs the call."""

    def __init__(self, job: int, index: int | None = None) -> None:
        super().__init__()
        self.job = job
        self._ref: JobId = job if index is None else f"{job}_{index}"
        self._peeked = 0.0
        self._fetched: tuple[int, bytes] = (0, b"")
        """A large result, with the attempt that offered it."""


class JobExecutor(Executor):
    """Runs each call as one job with `options`. `python` is the interpreter on the workers, by default this one's path.

    Cancelling a future whose job has not started cancels the job. One thread polls for all open futures and is the only
    one to settle them. It ends when none is left, and the next `submit` starts another.
    """

    def __init__(
        self, client: Client | None = None, *, python: str | None = None, **options: Unpack[JobOptions]
    ) -> None:
        check_options(options)
        self._client = client or Client()
        self._python = python or sys.executable
        self._options = options
        self._lock = threading.Lock()
        self._submitting = threading.Lock()
        self._futures: dict[JobId, JobFuture[Any]] = {}
        self._watcher: threading.Thread | None = None
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        return self._submit(fn, cloudpickle.dumps(fn), [cloudpickle.dumps((args, kwargs))])[0]

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[T]:
        """The results in order. Each `chunksize` calls are one element of an array job."""
        deadline = None if timeout is None else time.monotonic() + timeout
        function = cloudpickle.dumps(for_chunks(fn))
        calls = (cloudpickle.dumps((rows, {})) for rows in chunks(iterables, chunksize))
        futures: list[JobFuture[list[T]]] = []
        try:
            for batch in _arrays(calls):
                futures += self._submit(fn, function, batch)
        except BaseException:
            _cancel(futures)
            raise
        return _in_order(futures[::-1], deadline)

    def _submit(self, fn: object, function: bytes, calls: list[bytes]) -> list[JobFuture[Any]]:
        name = str(getattr(fn, "__name__", "call"))[:64]
        options: JobOptions = {"name": name, **self._options, "script": _script(function, calls)}
        if len(calls) > 1:
            options["array"] = range(len(calls))
        with self._submitting:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            job = self._client.submit(["call", self._python], **options)
            futures = [JobFuture[Any](job, index if len(calls) > 1 else None) for index in range(len(calls))]
            with self._lock:
                self._futures |= {future._ref: future for future in futures}
                if self._watcher is None:
                    self._watcher = threading.Thread(target=self._watch, name="hasched-executor", daemon=True)
                    self._watcher.start()
        return futures

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._submitting, self._lock:
            self._closed = True
            futures, watcher = list(self._futures.values()), self._watcher
        if cancel_futures:
            _cancel(futures)
        if wait and watcher and watcher is not threading.current_thread():
            watcher.join()

    def _watch(self) -> None:
        pause = _SHORTEST_POLL
        while futures := self._open_futures():
            try:
                changed = self._look(futures, pause)
            except Exception as error:  # With this thread gone, the futures' owners would wait for good.
                for future in futures:
                    if future._ref in self._futures:
                        self._settle(future, error=error)
            else:
                pause = _SHORTEST_POLL if changed else min(pause * 1.5, _LONGEST_POLL)

    def _open_futures(self) -> list[JobFuture[Any]]:
        with self._lock:
            if not self._futures:
                self._watcher = None
            return list(self._futures.values())

    def _look(self, futures: list[JobFuture[Any]], pause: float) -> bool:
        """Brings the futures up to date with their jobs, and says whether any has ended."""
        if cancelled := [future for future in futures if future.cancelled()]:
            self._client.cancel([future._ref for future in cancelled])
            for future in cancelled:
                self._settle(future)
            return True
        elements = itertools.count()
        futures = [each for each in futures if each._ref == each.job or next(elements) < _ELEMENTS_WATCHED]
        transport, changed, running = self._client._transport, False, []
        for start in range(0, len(futures), jobs.MAX_IDS):
            batch = futures[start : start + jobs.MAX_IDS]
            answer = jobs.poll(transport, [future._ref for future in batch], 0 if start else pause)
            for future, job in zip(batch, answer["jobs"], strict=True):
                if job["state"] in jobs.ENDED:
                    self._collect(future, record(Outcome, job))
                    changed = True
                elif job["state"] not in jobs.LIVE:
                    continue
                elif future.running():
                    running.append(future)
                elif future.set_running_or_notify_cancel():
                    future._peeked = time.monotonic()
                else:
                    self._forget(future)
                    self._client.cancel(future._ref)
        for future in sorted(running, key=lambda each: each._peeked)[:_PEEKS]:
            if time.monotonic() - future._peeked > _PEEK_EVERY:
                changed |= self._fetch_if_offered(future)
                future._peeked = time.monotonic()
        return changed

    def _fetch_if_offered(self, future: JobFuture[Any]) -> bool:
        transport = self._client._transport
        try:
            place = streams.placement(transport, future._ref)
            if not place["live"] or place["attempt"] == future._fetched[0]:
                return False
            where = transport, place["job"], place["attempt"], place["hosts"][0]["host"]
            if (offer := _between(once.OFFER, streams.OutputReader(*where, offset=-_OFFER_BYTES).read().data)) is None:
                return False
            path = offer.decode(errors="surrogateescape")
            step = streams.RemoteStep(*where).start(["cat", path])
            result = b"".join(piece for stream, piece in step.output() if stream == "stdout")
            if step.exit_code == 0:
                future._fetched = place["attempt"], result
                streams.RemoteStep(*where).start(["sh", "-c", ': > "$1"', "sh", path])
        except Refused:  # The attempt has ended meanwhile, which the next poll shows.
            return False
        return True

    def _collect(self, future: JobFuture[Any], outcome: Outcome) -> None:
        fetched, future._fetched = future._fetched, (0, b"")
        try:
            value = self._result(outcome, *fetched)
        except BaseException as error:  # The function's own, which may be SystemExit.
            self._settle(future, error=error)
        else:
            self._settle(future, value)

    def _result(self, outcome: Outcome, attempt: int, fetched: bytes) -> object:
        """Returns what the function returned, or raises what it raised."""
        if attempt and attempt == self._client.get(outcome.id).attempt:
            return unpack(outcome.id, *pickle.loads(fetched))
        output = b"".join(self._client.read_logs(outcome.id)) if outcome.exit_code is not None else b""
        if (packed := _between(once.BEGIN, output)) is None or outcome.state not in ("done", "failed"):
            raise JobFailed(self._failure(outcome))
        return unpack(outcome.id, *pickle.loads(zlib.decompress(packed)))

    def _failure(self, outcome: Outcome) -> str:
        if outcome.ok:
            return f"job {outcome.id} left no result: it exited early, or its worker no longer has its output"
        code = "" if outcome.exit_code is None else f" with exit code {outcome.exit_code}"
        try:
            tail = self._client.logs(outcome.id, "stderr")[-_STDERR_TAIL:].strip()
        except ClientError:
            tail = ""
        return "\n".join(filter(None, [f"job {outcome.id} ended {outcome.state}{code}", outcome.reason, tail]))

    def _settle(self, future: JobFuture[Any], value: object = None, error: BaseException | None = None) -> None:
        self._forget(future)
        if future.running() or future.set_running_or_notify_cancel():
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)

    def _forget(self, future: JobFuture[Any]) -> None:
        with self._lock:
            del self._futures[future._ref]


def _cancel(futures: Iterable[Future[Any]]) -> None:
    for future in futures:
        future.cancel()


def _in_order(last_first: list[JobFuture[list[T]]], deadline: float | None) -> Iterator[T]:
    try:
        while last_first:
            values = last_first[-1].result(None if deadline is None else deadline - time.monotonic())
            del last_first[-1]
            yield from values
    finally:
        _cancel(last_first)


def _arrays(calls: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for call in calls:
        if batch and size + len(call) > MAX_ARRAY_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(call)
        size += len(call)
    if batch:
        yield batch


def _between(mark: bytes, output: bytes) -> bytes | None:
    _, begun, rest = output.rpartition(mark)
    text, ended, _ = rest.partition(once.END)
    return base64.b64decode(text) if begun and ended else None


def _script(function: bytes, calls: list[bytes]) -> str:
    packed = zlib.compress(pickle.dumps(([str(path) for path in sys.path], function, calls), 4), 1)
    if len(packed) > MAX_CALL_BYTES:
        raise Invalid(f"the call is larger than {MAX_CALL_BYTES >> 20} MiB, pickled and packed; a pool takes any size")
    payload = base64.encodebytes(packed).decode()
    return f"#!/bin/sh\nexec \"$1\" -c {shlex.quote(source_of('once'))} <<'END-OF-CALL'\n{payload}END-OF-CALL\n"
