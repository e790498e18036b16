"""One job of a pool, from its start to its end.

The job's own command only holds the allocation, until its input is closed. The calls run in a step, `warm`, whose
streams are not kept on the worker. One thread writes to that step and one reads from it. Both name byte offsets, so a
failover only pauses them. The job is attached, so the leader ends it once this process has fallen silent.
"""

import codecs
import contextlib
import io
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from hasched.client import jobs, routes, streams
from hasched.client.calls import warm
from hasched.client.calls.backlog import Backlog, Call, Load
from hasched.client.calls.common import source_of, unpack
from hasched.client.errors import ClientError, JobFailed, Refused
from hasched.client.streams import RemoteStep
from hasched.client.transport import Transport

HOLDER = ("cat",)
_LAPSE = 30.0
"""A job that is cancelled after so long a silence of ours, as in a laptop's sleep, was ended for that."""
_PIECE = 1 << 18
_LAST_WORDS = 2000
_OUTCOME_WAIT = 2.0


@dataclass
class Board:
    """What the threads of a pool share, under `lock`."""

    backlog: Backlog
    lock: threading.Lock = field(default_factory=threading.Lock)
    lanes: set["Lane"] = field(default_factory=set)
    hungry: set["Lane"] = field(default_factory=set)
    """Those that found no call waiting."""
    changed: threading.Event = field(default_factory=threading.Event)
    """Has the pool look at its lanes at once."""

    def offer(self) -> None:
        """Wakes the least loaded lane, which wakes the next if it leaves any call."""
        if self.hungry and self.backlog.has_work:
            lane = min(self.hungry, key=lambda each: len(each.load.calls))
            self.hungry.remove(lane)
            lane.wake.notify()


class Lane:
    def __init__(self, board: Board, transport: Transport, job: int, python: str) -> None:
        self.job = job
        self.load = Load()
        self.wake = threading.Condition(board.lock)
        self.ready = False
        self.leaving = False
        self.over = False
        self.hopeless = ""
        """Why another job should not take this one's place."""
        self.false_start = ""
        """How it ended, where that was before it could take a call, and by nobody's wish."""
        self._board, self._transport, self._python = board, transport, python
        self._unwritable = ""
        self._last_words = ""
        self._heard = float("inf")
        threading.Thread(target=self._live, name=f"hasched-pool-{job}", daemon=True).start()

    def leave(self) -> None:
        """Under the lock."""
        self.leaving = True
        self.wake.notify()

    def attend(self) -> None:
        with contextlib.suppress(Refused):
            if routes.ATTENDANCE.at(self.job).call(self._transport, {"job": True, "step": ""}, key="")["names"]:
                self._heard = time.time()

    def _live(self) -> None:
        ending = f"job {self.job} ended"
        try:
            try:
                self._serve()
                trouble = ""
            except Exception as error:  # Whatever broke the lane, its job must be ended.
                trouble = str(error) or type(error).__name__
            if not self.leaving:
                ending = self._ending(self._unwritable or trouble)
                self.false_start = "" if self.ready else ending
            jobs.control(self._transport, "cancel", [self.job])
        except ClientError as error:
            self.hopeless = ending = f"job {self.job} cannot be reached: {error}"
        finally:
            with self._board.lock:
                self.leave()
                self._board.hungry.discard(self)
                spent = self._board.backlog.lost(self.load)
                self._board.offer()
            self._give_up(spent, ending)
            self.over = True
            self._board.changed.set()

    def _serve(self) -> None:
        self.attend()
        place = streams.placement(self._transport, self.job, wait=streams.POLL)
        while place["state"] in jobs.WAITING:
            place = streams.placement(self._transport, self.job, wait=streams.POLL)
        if not place["live"]:
            return
        where = self._transport, self.job, place["attempt"], place["hosts"][0]["host"]
        step = RemoteStep(*where).start([self._python, "-u", "-c", source_of("warm")], input=True)
        threading.Thread(target=self._write, args=(step,), name=f"hasched-pool-{self.job}-in", daemon=True).start()
        with contextlib.suppress(EOFError):
            self._read(io.BufferedReader(_Bytes(self._output(step)), _PIECE))
        if step.signal is not None and not self.leaving:
            raise JobFailed(f"{self._python} {_death(-step.signal)}")
        if self.leaving:
            RemoteStep(*where, streams.MAIN_STEP).write(b"", close=True)
            jobs.poll(self._transport, [self.job], streams.POLL)
        elif not self.ready and step.exit_code is not None:
            self.hopeless = f"job {self.job} could not run {self._python}: {step.reason or self._last_words}".strip()

    def _ending(self, trouble: str) -> str:
        (job,) = jobs.poll(self._transport, [self.job], 0 if self.hopeless else _OUTCOME_WAIT)["jobs"]
        if job["state"] not in jobs.ENDED:
            return self.hopeless or f"job {self.job} stopped serving calls: {trouble or 'its process was killed'}"
        ending = ": ".join(filter(None, [f"job {self.job} ended {job['state']}", job["reason"]]))
        lapsed = time.time() - self._heard > _LAPSE
        if not lapsed if job["state"] == "cancelled" else not (self.ready or job["state"] == "lost"):
            self.hopeless = self.hopeless or ending
        return ending

    def _write(self, step: RemoteStep) -> None:
        try:
            sink, function = _Input(step), None
            warm.write(sink, warm.PATHS, 0, pickle.dumps([str(path) for path in sys.path], 4))
            sink.flush()
            while calls := self._take():
                for number, call in calls:
                    if call.function is not function:
                        warm.write(sink, warm.FUNCTION, 0, function := call.function)
                    warm.write(sink, warm.CALL, number, call.arguments)
                sink.flush()
                del calls, call
            step.write(b"", close=True)
        except ClientError as error:
            # The reader may notice nothing, and would wait for good for answers to calls that were never sent.
            self._unwritable = str(error)
            with contextlib.suppress(ClientError):
                step.send_signal("KILL")

    def _take(self) -> list[tuple[int, Call]]:
        board = self._board
        with board.lock:
            while not self.leaving:
                board.hungry.discard(self)
                if self.ready:
                    calls = board.backlog.take(self.load, len(board.lanes))
                    board.offer()
                    if calls:
                        return calls
                    if not board.backlog.has_work:
                        board.hungry.add(self)
                self.wake.wait()
            board.hungry.discard(self)
            board.offer()
            return []

    def _output(self, step: RemoteStep) -> Iterator[bytes]:
        """Its standard output. What the calls print is passed on to ours."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while not (step.ended or self._unwritable):
            with self._board.lock:
                self.wake.notify()
            output, printed = step.read()
            if text := decoder.decode(printed):
                self._last_words = (self._last_words + text)[-_LAST_WORDS:]
                if self.ready:
                    print(text, end="", file=sys.stderr, flush=True)
            yield output

    def _read(self, source: io.BufferedReader) -> None:
        if (first := source.read(warm.HEADER.size)) != warm.HEADER.pack(warm.READY, 0, 0):
            raise JobFailed(f"{self._python} printed {first!r} at its start") if first else EOFError
        self._answered(warm.READY, 0, b"")
        while True:
            self._answered(*warm.read(source))

    def _answered(self, kind: int, number: int, body: bytes) -> None:
        board = self._board
        with board.lock:
            if kind == warm.READY:
                self.ready = True
                return None
            if kind == warm.TOOK:
                return self.load.took(number / 1e6)
            if kind == warm.UNSTARTED:
                board.backlog.unstarted(self.load, number)
                return board.offer()
            if kind == warm.DIED:
                calls = board.backlog.died(self.load, number)
                board.offer()
            else:
                calls = [call := self.load.pop(number)]
                call.result_size = len(body)
                call.line.unread += len(body)
        if kind == warm.DIED:
            return self._give_up(calls, f"its process in job {self.job} {_death(int(body))}")
        try:
            value = unpack(self.job, *(pickle.loads(body) if kind == warm.RAISED else (body, "")))
        except BaseException as error:  # The function's own, which may be SystemExit.
            call.future.set_exception(error)
        else:
            call.future.set_result(value)

    @staticmethod
    def _give_up(calls: list[Call], cause: str) -> None:
        for call in calls:
            call.future.set_exception(JobFailed(f"the call gave no result in try {call.deaths}, its last: {cause}"))


def _death(status: int) -> str:
    if status >= 0:
        return f"ended with exit code {status}"
    hint = ", as for want of memory" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


class _Bytes(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class _Input:
    """Gathers small writes to a step, and cuts up large ones."""

    def __init__(self, step: RemoteStep) -> None:
        self._step, self._gathered = step, bytearray()

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            self._gathered += data[start : start + _PIECE]
            if len(self._gathered) >= _PIECE:
                self.flush()

    def flush(self) -> None:
        if self._gathered:
            self._step.write(bytes(self._gathered))
            self._gathered.clear()
