"""The scheduler process's logic, without I/O: bytes and the time go in, bytes come out.

It ingests whatever arrives, on a follower too. It runs rounds only while the last claim that it ingested names the
owner that its controller gave it. A step takes in all that has arrived, then runs at most one round, then answers
questions, so an answer reflects every event sent before its question.
"""

import logging
from collections.abc import Callable, Iterable, Iterator

from hasched.core.engine import Core
from hasched.core.plugins import Plugins
from hasched.core.world.attention import Attention
from hasched.model.commands import Decide
from hasched.model.decisions import Binding, Decision, Dispatch, Pend, Reserve, Why
from hasched.model.events import Claimed
from hasched.scheduler import protocol
from hasched.scheduler.ingest import Ingest
from hasched.scheduler.protocol import Answer, Ask, Events, Lead, Outbound, Ping, Pong, Reset, Synced
from hasched.scheduler.recording import Recorder, RoundMark

log = logging.getLogger(__name__)

BATCH_WEIGHT = 500
"""The hosts that one batch of decisions may name, which bounds a log entry and the work of applying it."""
FIRST_PAUSE = 0.02
LONGEST_PAUSE = 2.0
MAX_PROBLEMS_REMEMBERED = 1000
ANSWER_SECONDS = 0.05
"""An answer about many jobs ends once it has taken so long. The controller asks again for the rest."""


class CoreDriver:
    """Decides only while it has a whole snapshot, and the last claim (the fencing token) that it read is its own.

    Each batch of decisions names that claim and the next sequence number, which starts from 0 at each new claim. So
    the state machine can refuse any batch that was made on a view that it has since voided.
    """

    def __init__(
        self,
        plugins: Plugins | None = None,
        recorder: Recorder | None = None,
        attention: Attention | None = None,
        cpu_time: Callable[[], float] = float,
    ) -> None:
        self.attention, self._cpu_time = attention or Attention(), cpu_time
        self._plugins = plugins
        self._recorder = recorder or Recorder(None)
        self._lines = protocol.Lines()
        self._ingest = Ingest(Core(0, plugins))
        self._synced = False
        self._owner = ""
        self._claimed: Claimed | None = None
        self._sequence = 0
        self._due: float | None = None
        self._last_round: float | None = None
        self._pause = 0.0
        self._paused_at = 0.0
        self._reported: set[str] = set()

    def step(self, data: bytes, now: float, *, behind: bool = False) -> bytes:
        """Call with whatever has arrived, and with nothing when `wait` has passed. Returns what to send.

        With `behind`, more is on its way, and the round waits for that.
        """
        questions = [question for line in self._lines.feed(data) if (question := self._take(line, now))]
        replies: list[Outbound] = [*self._run_round(now)] if self.wait(now) == 0 and not behind else []
        if replies or questions:
            # No decision leaves before its cause is in the recording.
            self._recorder.flush()
        replies += [self._answer(question, now) for question in questions]
        if self._synced:
            self._recorder.tend(self._ingest.checkpoint, now)
        return b"".join(map(protocol.encode, replies))

    def wait(self, now: float) -> float | None:
        """The seconds until a round is due, if nothing arrives."""
        if self._due is None or not (self._synced and self._claimed and self._claimed.owner == self._owner != ""):
            return None
        paused = self._paused_at + self._pause - now if now >= self._paused_at else 0.0
        return max(self._due - now, paused, 0.0)

    def _take(self, line: bytes, now: float) -> Ping | Ask | None:
        match message := protocol.decode(protocol.INBOUND, line):
            case Events():
                self._recorder.add(line + b"\n")
                self._report(self._ingest.take(message.events))
                self._due = 0.0
                if self._ingest.claimed is not self._claimed and self._ingest.claimed:
                    self._follow(self._ingest.claimed, now)
            case Reset():
                self._recorder.begin(message, now)
                self._ingest = Ingest(Core(message.seed, self._plugins))
                self._ingest.core.show_attention(self.attention)
                self._synced, self._owner, self._claimed = False, "", None
            case Synced():
                self._recorder.add(line + b"\n")
                self._recorder.mark_start()
                self._synced = True
            case Lead():
                self._owner = message.owner
            case _:
                return message
        return None

    def _follow(self, claimed: Claimed, now: float) -> None:
        """One refusal is a race with a user, and costs nothing. The same one again means that haste will not help."""
        repeated = claimed.refusal and self._claimed and claimed.refusal == self._claimed.refusal
        self._pause = min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE) if repeated else 0.0
        self._paused_at = now
        self._claimed, self._sequence = claimed, 0

    def _run_round(self, now: float) -> Iterator[Decide]:
        assert self._claimed
        outcome = self._ingest.core.run_round(now)
        self._recorder.add(protocol.encode(RoundMark(now, outcome.decisions)))
        self._report(outcome.problems)
        self._last_round = now
        self._due = 0.0 if outcome.next_due is not None and outcome.next_due <= now else outcome.next_due
        for batch in batches(outcome.decisions):
            yield Decide(self._claimed.claim, self._sequence, self._ingest.config_version, batch)
            self._sequence += 1

    def _answer(self, question: Ping | Ask, now: float) -> Pong | Answer:
        if isinstance(question, Ping):
            if self._synced:
                # A follower does now what would otherwise delay its first round as leader.
                self._ingest.core.warm()
            return Pong(question.mark, self._last_round, self._recorder.status)
        core = self._ingest.core
        try:
            whys = tuple(self._whys(question, now))
            hosts = core.plan_hosts(question.hosts, now) if question.hosts else None
            return Answer(question.id, whys, tuple(core.limits()) if question.limits else (), hosts=hosts)
        except Exception as error:
            # Questions change nothing, so one that fails is no reason for a user to be able to stop the scheduler.
            log.exception("a question to the scheduler failed")
            return Answer(question.id, error=f"{type(error).__name__}: {error}")

    def _whys(self, question: Ask, now: float) -> Iterator[Why]:
        """The first answer pays for putting the queue in order, so the others get at least as long."""
        began, until = self._cpu_time(), None
        for job in question.why:
            yield self._ingest.core.why(job, now, brief=question.brief)
            spent = self._cpu_time() - began
            until = until or spent + max(spent, ANSWER_SECONDS)
            if spent > until:
                return

    def _report(self, problems: Iterable[str]) -> None:
        for problem in problems:
            if problem not in self._reported:
                if len(self._reported) >= MAX_PROBLEMS_REMEMBERED:
                    self._reported.clear()
                self._reported.add(problem)
                log.warning("%s", problem)


def batches(decisions: Iterable[Decision]) -> Iterator[tuple[Binding, ...]]:
    """The decisions that go through the log, in order, cut to fit its entries."""
    batch: list[Binding] = []
    weight = 0
    for decision in decisions:
        if isinstance(decision, Pend | Reserve):
            continue
        hosts = len(decision.allocation.shares) if isinstance(decision, Dispatch) else 1
        if batch and weight + hosts > BATCH_WEIGHT:
            yield tuple(batch)
            batch, weight = [], 0
        batch.append(decision)
        weight += hosts
    if batch:
        yield tuple(batch)
