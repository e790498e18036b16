"""A `concurrent.futures` executor whose calls run in warm processes inside a few ordinary jobs.

One thread, which lives while there are jobs or calls, keeps the jobs in step with the work: it submits them when calls
wait, replaces those that die, and ends them when the pool is idle or shut down. It is no daemon thread, so a program
that never shuts its pool down still gets its calls made and its jobs ended, as with the standard executors.
"""

import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sized
from concurrent.futures import CancelledError, Executor, Future
from datetime import timedelta
from typing import Any, Literal, ParamSpec, TypeVar, Unpack

import cloudpickle

from hasched.client import jobs
from hasched.client.calls.backlog import Backlog, Call, Line
from hasched.client.calls.common import Arguments, check_options, chunks, for_chunks
from hasched.client.calls.lane import HOLDER, Board, Lane
from hasched.client.calls.maps import Feed, Results
from hasched.client.client import Client
from hasched.client.errors import ClientError, JobFailed
from hasched.client.records import JobOptions, job_fields
from hasched.client.submission import complete, send, surroundings
from hasched.model.errors import Invalid
from hasched.model.units import parse_duration

P = ParamSpec("P")
T = TypeVar("T")

MAX_WORKERS = 400
"""Each takes two connections, and a process may usually open 1,024 files."""
FALSE_STARTS = 3
"""For each worker: so many jobs in a row may die before they take a call, and still be replaced."""
_LOOK_EVERY = 0.1
_ATTEND_EVERY = 7.0


class Pool(Executor):
    """Runs calls in `workers` jobs with `options`, one call at a time in each.

    A call whose process or job dies is made again, `call_retries` times. The jobs end after `idle` seconds without a
    call, and the next call submits new ones. `python` is the interpreter on the workers, by default this one's path.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        workers: int,
        python: str | None = None,
        call_retries: int = 2,
        idle: float | str | timedelta = 60.0,
        **options: Unpack[JobOptions],
    ) -> None:
        check_options(options)
        if not isinstance(workers, int) or not 1 <= workers <= MAX_WORKERS:
            raise Invalid(f"workers must be a number from 1 to {MAX_WORKERS}, not {workers!r}")
        if "retries" in options or call_retries < 0:
            raise Invalid(
                "a pool replaces its jobs by itself; call_retries, 0 or more, says how often a call is retried"
            )
        self._idle = _seconds(idle)
        self._transport, self._python = (client or Client())._transport, python or sys.executable
        fields = job_fields({"name": "pool", **options, "command": HOLDER})
        self._spec = complete(fields | {"interactive": "pipe"}, surroundings())
        self._workers = workers
        """Less those whose jobs are not to be replaced."""
        self._false_starts = 0
        self._board = Board(Backlog(call_retries))
        self._line = Line(paced=False)
        self._feeds: list[Feed] = []
        self._closing = self._closed = False
        self._broken: ClientError | None = None
        self._manager: threading.Thread | None = None
        self._add_jobs(workers, warn=True)
        with self._board.lock:
            self._manage_from_now()

    @property
    def jobs(self) -> list[int]:
        """The ids of the pool's jobs at this moment."""
        with self._board.lock:
            return sorted(lane.job for lane in self._board.lanes)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        self._check_open()
        function, arguments = cloudpickle.dumps(fn), cloudpickle.dumps((args, kwargs))
        return self._put(Call(function, arguments, self._line, len(function) + len(arguments))).future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        progress: bool = False,
    ) -> Results[T]:
        """The results in order. Inputs are taken as results are read. `progress` shows a bar on standard error."""
        self._check_open()
        deadline = None if timeout is None else time.monotonic() + timeout
        function = cloudpickle.dumps(for_chunks(fn))
        sizes = [len(each) for each in iterables if isinstance(each, Sized)]

        def put(line: Line, rows: Arguments) -> Call:
            arguments = cloudpickle.dumps((rows, {}))
            return self._put(Call(function, arguments, line, len(arguments)))

        feed = Feed(self._board, put, chunks(iterables, chunksize), self._workers + 1)
        with self._board.lock:
            self._feeds.append(feed)
        try:
            feed.top_up()
        except BaseException:
            feed.cancel()
            raise
        return Results(feed, deadline, min(sizes) if sizes and len(sizes) == len(iterables) else None, progress)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._board.lock:
            self._closing, feeds = True, list(self._feeds)
        try:
            for feed in () if cancel_futures or self._broken else feeds:
                feed.finish()
        finally:
            for feed in feeds:
                feed.stop(self._broken or CancelledError())
            with self._board.lock:
                self._closed, manager = True, self._manager
                unwanted = self._board.backlog.unstarted_futures() if cancel_futures else []
            for future in unwanted:
                future.cancel()
            self._board.changed.set()
        if wait and manager:
            manager.join()

    def terminate(self) -> None:
        """Ends the jobs now. Calls that have not started are cancelled, and those under way raise `JobFailed`."""
        self.shutdown(wait=False, cancel_futures=True)
        self._break(JobFailed("the pool was terminated"))
        jobs.control(self._transport, "cancel", self.jobs)
        self.shutdown()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        if kind is KeyboardInterrupt:
            self.terminate()
            return False
        for feed in list(self._feeds) if kind else ():
            feed.stop(CancelledError())
        try:
            self.shutdown()
        except KeyboardInterrupt:
            self.terminate()
            raise
        return False

    def _check_open(self) -> None:
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _put(self, call: Call) -> Call:
        with self._board.lock:
            if self._broken:
                call.future.set_exception(self._broken)
            elif self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            else:
                self._board.backlog.add(call)
                self._board.offer()
                self._manage_from_now()
        return call

    def _manage_from_now(self) -> None:
        if self._manager is None:
            self._manager = threading.Thread(target=self._manage, name="hasched-pool", daemon=False)
            self._manager.start()

    def _manage(self) -> None:
        board = self._board
        last_busy = attended = time.monotonic()
        while True:
            board.changed.clear()
            if not (self._closing or threading.main_thread().is_alive()):
                self._closing = True
                threading.Thread(target=self.shutdown, args=(False,), name="hasched-pool-exit", daemon=False).start()
            self._bury()
            with board.lock:
                board.backlog.drop_cancelled()
                self._feeds = [feed for feed in self._feeds if not feed.settled]
                waiting, sent = board.backlog.has_work, any(lane.load.calls for lane in board.lanes)
                if not (board.lanes or len(board.backlog) or self._feeds):
                    self._manager = None
                    return
                last_busy = time.monotonic() if waiting or sent else last_busy
                spare = not (waiting or sent) and (self._closed or time.monotonic() - last_busy > self._idle)
                for lane in board.lanes if spare else ():
                    lane.leave()
                missing = self._workers - len(board.lanes) if waiting and not self._broken else 0
                lanes = list(board.lanes)
            try:
                if time.monotonic() - attended > _ATTEND_EVERY:
                    for lane in lanes:
                        lane.attend()
                    attended = time.monotonic()
                jobs.control(self._transport, "cancel", [lane.job for lane in lanes if lane.leaving and not lane.ready])
                self._add_jobs(missing)
            except ClientError as error:
                if not board.lanes:
                    self._break(error)
                time.sleep(1)
            board.changed.wait(_LOOK_EVERY)

    def _add_jobs(self, count: int, warn: bool = False) -> None:
        ids, remarks = send(self._transport, [self._spec] * count)
        with self._board.lock:
            self._board.lanes |= {Lane(self._board, self._transport, job, self._python) for job in ids}
        for remark in dict.fromkeys(remarks) if warn else ():
            warnings.warn(remark, stacklevel=4)

    def _bury(self) -> None:
        """A job that somebody cancelled, or that could not run Python, is not replaced."""
        with self._board.lock:
            dead = {lane for lane in self._board.lanes if lane.over}
            if any(lane.ready for lane in self._board.lanes):
                self._false_starts = 0
            self._board.lanes -= dead
        for lane in dead:
            cause = lane.hopeless
            self._false_starts += bool(lane.false_start)
            if not cause and lane.false_start and self._false_starts >= FALSE_STARTS * self._workers:
                cause = f"one after another died before it took a call; at last {lane.false_start}"
            if not cause:
                continue
            self._workers -= 1
            if not self._workers:
                self._break(JobFailed(f"the pool has no job left: {cause}"))
        if self._broken:
            self._break(self._broken)

    def _break(self, error: ClientError) -> None:
        with self._board.lock:
            self._broken = self._broken or error
            calls = self._board.backlog.clear()
        for call in calls:
            call.future.set_exception(self._broken)


def _seconds(duration: float | str | timedelta) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    return parse_duration(duration) if isinstance(duration, str) else float(duration)
