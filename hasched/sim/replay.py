"""Replays a recording: the recorded events go into a new core, and a round runs at each round mark.

The events always follow the recording, whatever the replayed core decides. Each checkpoint is loaded afresh, so a
replay also proves that a checkpoint holds all that the live core went on to use.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from hasched.core.engine import Core
from hasched.core.plugins import Plugins
from hasched.model.decisions import Decision
from hasched.model.errors import Invalid
from hasched.model.events import ConfigChanged, Event, JobChanged
from hasched.scheduler.ingest import Checkpoint, Ingest
from hasched.scheduler.protocol import Events, Reset, Synced
from hasched.scheduler.recording import Line, RecordingHeader, RoundMark
from hasched.sim.reader import Bookmark, Recording
from hasched.sim.runs import Policy, RunDifference, Step, unchanged


class Replay:
    def __init__(
        self,
        recording: Recording,
        plugins: Plugins | None = None,
        policy: Policy = unchanged,
        *,
        tracing: bool = False,
        rounds: bool = True,
    ) -> None:
        """Without `rounds` it only yields the events."""
        self.ingest = Ingest(Core(0, plugins, tracing=tracing))
        self.versions: set[str] = set()
        """The releases that made the segments read so far."""
        self._recording = recording
        self._plugins = plugins
        self._policy = policy
        self._tracing = tracing
        self._rounds = rounds
        self._segment_time = 0.0
        self._lines: Iterator[tuple[Bookmark, Line]] = recording.read()
        self._next: tuple[Bookmark, Line] | None = None
        self._advance()
        self.start = self.now = self._segment_time

    def _advance(self) -> None:
        self._next = None
        for position, line in self._lines:
            if not isinstance(line, RecordingHeader):
                self._next = position, line
                return
            self._segment_time = line.time
            self.versions.add(line.version)

    def upcoming(self) -> float | None:
        if self._next is None:
            return None
        line = self._next[1]
        if isinstance(line, RoundMark | Checkpoint):
            return line.time
        # Events carry the leader's time, or in a snapshot that of the last entry, which may be long past.
        latest = line.events[-1].time if isinstance(line, Events) and line.events else 0.0
        return max(self.now, self._segment_time, latest)

    def step(self) -> Step:
        time = self.upcoming()
        assert self._next is not None and time is not None
        line, self.now = self._next[1], time
        self._advance()
        if isinstance(line, RoundMark):
            return self._round(line) if self._rounds else Step(time)
        if isinstance(line, Checkpoint):
            return self._load(line)
        if isinstance(line, Reset):
            return self._start_over(line)
        return self._take(line.events if isinstance(line, Events) else [])

    def _take(self, recorded: Sequence[Event]) -> Step:
        events = recorded if self._policy is unchanged else [self._under_policy(event) for event in recorded]
        return Step(self.now, events, problems=self.ingest.take(events) if self._rounds else ())

    def _under_policy(self, event: Event) -> Event:
        return replace(event, config=self._policy(event.config)) if isinstance(event, ConfigChanged) else event

    def _start_over(self, reset: Reset) -> Step:
        """One step for the whole snapshot, so that nobody looks at half of it."""
        self.ingest = Ingest(Core(reset.seed, self._plugins, tracing=self._tracing))
        events: list[Event] = []
        problems: list[str] = []
        while self._next and isinstance(line := self._next[1], Events):
            taken = self._take(line.events)
            events += taken.events
            problems += taken.problems
            self._advance()
        whole = self._next is not None and isinstance(self._next[1], Synced)
        if whole:
            self._advance()
        return Step(self.now, events, problems=problems, fresh=whole)

    def _load(self, checkpoint: Checkpoint) -> Step:
        try:
            self.ingest = Ingest.restore(checkpoint, self._plugins, tracing=self._tracing)
        except (ValueError, KeyError) as error:
            raise Invalid(f"a checkpoint of the recording cannot be loaded: {error}") from None
        if self._policy is not unchanged:
            self._take([event for event in checkpoint.facts if isinstance(event, ConfigChanged)])
        core = self.ingest.core
        jobs = [JobChanged(self.now, view.job) for job in core.job_ids() if (view := core.job(job))]
        return Step(self.now, [*self.ingest.facts, *jobs], fresh=True)

    def _round(self, mark: RoundMark) -> Step:
        outcome = self.ingest.core.run_round(mark.time)
        difference = None if outcome.decisions == mark.decisions else _first_difference(mark, outcome.decisions)
        return Step(mark.time, (), outcome.decisions, (), outcome.traces, outcome.problems, difference=difference)

    def progress(self) -> float:
        return self._recording.progress(self._next[0]) if self._next else 1.0

    def save(self) -> tuple[Bookmark | None, float, Checkpoint]:
        return self._next[0] if self._next else None, self._segment_time, self.ingest.checkpoint(self.now)

    def restore(self, saved: tuple[Bookmark | None, float, Checkpoint]) -> None:
        position, self._segment_time, checkpoint = saved
        self.ingest = Ingest.restore(checkpoint, self._plugins, tracing=self._tracing)
        self.now = checkpoint.time
        self._lines = iter(()) if position is None else self._recording.read(position)
        self._advance()


def _first_difference(mark: RoundMark, replayed: Sequence[Decision]) -> RunDifference | None:
    pairs = enumerate(zip_longest(mark.decisions, replayed), start=1)
    return next((RunDifference(mark.time, number, old, new) for number, (old, new) in pairs if old != new), None)
