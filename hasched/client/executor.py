"""A `concurrent.futures` executor whose calls run as jobs, with no shared file system.

The pickled call travels inside the job's script, and the pickled result comes back as the job's standard output. To
the controllers and workers both are opaque text: only the user's own job and the user's own client unpickle them.
One thread watches all the jobs, and lives only while there are any.
"""

import base64
import pickle
import shlex
import sys
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar, Unpack

from hasched.client import jobs
from hasched.client.client import Client
from hasched.client.errors import ClientError, JobFailed
from hasched.client.records import JobOptions, Outcome, record
from hasched.model.errors import Invalid

P = ParamSpec("P")
T = TypeVar("T")

MAX_CALL_BYTES = 3 << 20
_BEGIN, _END = b"\n<hasched-result>", b"</hasched-result>\n"
_SHORTEST_POLL, _LONGEST_POLL = 0.05, 1.0
_STDERR_TAIL = 2000
_NOT_FOR_CALLS = ("array", "script", "stdin", "stdout", "launch")

# The job needs only Python and cloudpickle, not hasched. What the function prints goes to standard error.
_RUNNER = f"""
import base64, os, pickle, sys, traceback, zlib
paths, call = pickle.loads(zlib.decompress(base64.b64decode(sys.stdin.buffer.read())))
sys.path += [path for path in paths if path not in sys.path]
import cloudpickle
channel = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
try:
    function, args, kwargs = pickle.loads(call)
    value, trace = cloudpickle.dumps(function(*args, **kwargs)), ""
except BaseException as error:
    trace = traceback.format_exc()
    sys.stderr.write(trace)
    try:
        value = cloudpickle.dumps(error)
    except Exception:
        value = b""
with channel:
    channel.write({_BEGIN!r} + base64.b64encode(zlib.compress(pickle.dumps((value, trace), 4), 1)) + {_END!r})
sys.exit(1 if trace else 0)
"""


class JobFuture(Future[T]):
    """`job` is the id of the job that runs the call."""

    def __init__(self, job: int) -> None:
        super().__init__()
        self.job = job


class JobExecutor(Executor):
    """Runs each call as one job with `options`. `python` is the interpreter on the workers, by default this one's path.

    Cancelling a future whose job has not started cancels the job. One thread polls for all open futures and is the only
    one to settle them. It ends when none is left, and the next `submit` starts another.
    """

    def __init__(
        self, client: Client | None = None, *, python: str | None = None, **options: Unpack[JobOptions]
    ) -> None:
        for key in _NOT_FOR_CALLS:
            if key in options:
                raise Invalid(
                    f"an executor cannot take {key!r}: each call is one process, and its output is the result"
                )
        self._client = client or Client()
        self._python = python or sys.executable
        self._options = options
        self._lock = threading.Lock()
        self._submitting = threading.Lock()
        self._futures: dict[int, JobFuture[Any]] = {}
        self._watcher: threading.Thread | None = None
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        name = str(getattr(fn, "__name__", "call"))[:64]
        options: JobOptions = {"name": name, **self._options, "script": _script(fn, args, kwargs)}
        with self._submitting:
            if self._closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            future: JobFuture[T] = JobFuture(self._client.submit(["call", self._python], **options))
            with self._lock:
                self._futures[future.job] = future
                if self._watcher is None:
                    self._watcher = threading.Thread(target=self._watch, name="hasched-executor", daemon=True)
                    self._watcher.start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._submitting, self._lock:
            self._closed = True
            futures, watcher = list(self._futures.values()), self._watcher
        for future in futures if cancel_futures else ():
            future.cancel()
        if wait and watcher and watcher is not threading.current_thread():
            watcher.join()

    def _watch(self) -> None:
        pause = _SHORTEST_POLL
        while futures := self._open_futures():
            try:
                changed = self._look(futures, pause)
            except Exception as error:  # With this thread gone, the futures' owners would wait for good.
                for future in futures:
                    if future.job in self._futures:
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
            self._client.cancel([future.job for future in cancelled])
            for future in cancelled:
                self._settle(future)
            return True
        transport, changed = self._client._transport, False
        for start in range(0, len(futures), jobs.MAX_IDS):
            batch = futures[start : start + jobs.MAX_IDS]
            answer = jobs.poll(transport, [future.job for future in batch], 0 if start else pause)
            for future, job in zip(batch, answer["jobs"], strict=True):
                if job["state"] in jobs.ENDED:
                    self._collect(future, record(Outcome, job))
                    changed = True
                elif job["state"] in jobs.LIVE and not future.running() and not future.set_running_or_notify_cancel():
                    self._forget(future)
                    self._client.cancel(future.job)
        return changed

    def _collect(self, future: JobFuture[Any], outcome: Outcome) -> None:
        try:
            value = self._result(outcome)
        except BaseException as error:  # The function's own, which may be SystemExit.
            self._settle(future, error=error)
        else:
            self._settle(future, value)

    def _result(self, outcome: Outcome) -> object:
        """Returns what the function returned, or raises what it raised."""
        output = b"".join(self._client.read_logs(outcome.id)) if outcome.exit_code is not None else b""
        _, begun, rest = output.rpartition(_BEGIN)
        if not begun or _END not in rest or outcome.state not in ("done", "failed"):
            raise JobFailed(self._failure(outcome))
        value, trace = pickle.loads(zlib.decompress(base64.b64decode(rest.partition(_END)[0])))
        if not trace:
            return pickle.loads(value)
        remote = JobFailed(f"job {outcome.id} raised:\n{trace}")
        try:
            error = pickle.loads(value)
        except Exception:
            raise remote from None
        raise error from remote

    def _failure(self, outcome: Outcome) -> str:
        if outcome.ok:
            return f"job {outcome.id} left no result: it exited early, or the result is more than its worker keeps"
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
            del self._futures[future.job]


def _script(function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> str:
    import cloudpickle

    call = cloudpickle.dumps((function, args, kwargs))
    packed = zlib.compress(pickle.dumps(([str(path) for path in sys.path], call), 4), 1)
    if len(packed) > MAX_CALL_BYTES:
        raise Invalid(
            f"the call is larger than {MAX_CALL_BYTES >> 20} MiB, pickled and packed; let it load its own data"
        )
    payload = base64.encodebytes(packed).decode()
    return f"#!/bin/sh\nexec \"$1\" -c {shlex.quote(_RUNNER)} <<'END-OF-CALL'\n{payload}END-OF-CALL\n"
