"""A step: a process whose input and output a client carries, by byte offsets, so that any request can be repeated."""

import contextlib
import fcntl
import os
import signal
import struct
import termios
import time

from hasched.model.launch import MAX_CHUNK, ControlStep, ReadStep, StepOutput, StepState, WriteStep
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.spawn import Child
from hasched.worker.keeper.streams.pipes import PipeReader, PipeWriter, Sink, Window, pipe_for
from hasched.worker.waiting import Condition


def signal_number(name: str) -> int | None:
    return signal.Signals.__members__.get(f"SIG{name}")


class RunningStep:
    """It exists before its process does, and outlasts it.

    Input and signals that come before `attach` wait for the process. Output stays in its window until a read names a
    later offset. `finish` fixes the ending once, and a reader is given that only with the last of the output.
    """

    def __init__(self) -> None:
        self.condition = Condition()
        self.stdout = Window()
        self.stderr = Window()
        self.readers: list[PipeReader] = []
        self.child: Child | None = None
        self.ended_at: float | None = None
        self._input: PipeWriter | None = None
        self._terminal: PipeReader | None = None
        self._size = 24, 80
        self._reads = 0
        self._last_signal = 0
        self._early_signals: list[int] = []
        self._ending = StepOutput()

    @property
    def unread(self) -> int:
        return len(self.stdout.data) + len(self.stderr.data)

    @property
    def buffered(self) -> int:
        """The bytes that the keeper holds for it."""
        return self.unread

    def shed(self) -> None:
        """Its user's steps hold too much."""
        if self.ended_at is not None:
            self.discard()

    def open_terminal(self, account: Account, *sinks: Sink) -> int:
        """Returns the process's end, which the caller closes. The same goes for the other two."""
        ours, theirs = os.openpty()
        self._terminal = PipeReader(ours, sinks, self.condition)
        self.readers.append(self._terminal)
        try:
            if account.groups is not None:
                os.fchown(theirs, account.uid, -1)
            self._input = PipeWriter(os.dup(ours), True, self.condition)
        except OSError:
            os.close(theirs)
            raise
        self.resize(*self._size)
        return theirs

    def open_input(self, account: Account) -> int:
        theirs, ours = pipe_for(account)
        self._input = PipeWriter(ours, False, self.condition)
        return theirs

    def open_output(self, account: Account, *sinks: Sink) -> int:
        ours, theirs = pipe_for(account)
        self.readers.append(PipeReader(ours, sinks, self.condition))
        return theirs

    def attach(self, child: Child) -> None:
        self.child = child
        for number in self._early_signals:
            self.signal(number)
        self.condition.notify()

    def resize(self, rows: int, columns: int) -> None:
        self._size = rows, columns
        if self._terminal and self._terminal.descriptor >= 0:
            with contextlib.suppress(OSError):
                fcntl.ioctl(self._terminal.descriptor, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def signal(self, number: int) -> None:
        if self.child is None:
            self._early_signals = [*self._early_signals[-7:], number]
        else:
            self.child.signal_group(number)

    def finish(self, exit_code: int | None, number: int | None = None, reason: str = "") -> None:
        """What the step's daemons write from now on is read and dropped, so that they do not die of a broken pipe."""
        if self.ended_at is not None:
            return
        for reader in self.readers:
            reader.drain()
            reader.sinks = ()
            reader.resume()
        if self._input:
            self._input.close()
        if self._terminal:
            self._terminal.close()
        self._ending = StepOutput(ended=True, exit_code=exit_code, signal=number, reason=reason)
        self.ended_at = time.monotonic()
        self.condition.notify()

    def close_readers(self, only_finished: bool = False) -> None:
        for reader in self.readers:
            if reader.finished or not only_finished:
                reader.close()
        self.readers = [reader for reader in self.readers if reader.descriptor >= 0]

    def discard(self) -> None:
        self.stdout.drop_before(self.stdout.end)
        self.stderr.drop_before(self.stderr.end)

    def state(self) -> StepState:
        if self._input:
            return StepState(self._input.received, self._input.closed)
        return StepState(closed=self.child is not None or self.ended_at is not None)

    async def read(self, request: ReadStep) -> StepOutput:
        self.stdout.drop_before(request.stdout)
        self.stderr.drop_before(request.stderr)
        for reader in self.readers:
            reader.resume()
        self._reads = read = self._reads + 1
        await self.condition.within(request.wait, lambda: self.unread or self.ended_at is not None)
        if read != self._reads and self.unread:
            # Only the latest reader gets the output, or many that waited would each put it on the worker's link.
            return StepOutput(stdout_offset=self.stdout.start, stderr_offset=self.stderr.start)
        ending = self._ending if max(len(self.stdout.data), len(self.stderr.data)) <= MAX_CHUNK else StepOutput()
        return StepOutput(
            bytes(self.stdout.data[:MAX_CHUNK]),
            bytes(self.stderr.data[:MAX_CHUNK]),
            self.stdout.start,
            self.stderr.start,
            ending.ended,
            ending.exit_code,
            ending.signal,
            ending.reason,
        )

    async def write(self, request: WriteStep) -> StepState:
        await self.condition.within(request.wait, lambda: self.state().closed or (self._input and self._input.room > 0))
        if self._input:
            self._input.offer(request.offset, request.data, request.close)
        return self.state()

    def control(self, request: ControlStep) -> StepState:
        if request.rows and request.columns:
            self.resize(request.rows, request.columns)
        if (number := signal_number(request.signal)) and (not request.number or request.number > self._last_signal):
            self._last_signal = max(self._last_signal, request.number)
            self.signal(number)
        return self.state()
