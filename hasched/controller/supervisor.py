"""Keeps one scheduler running for this controller, feeds it, and on the leader commits what it decides.

Each child gets a snapshot and then every later event, in order, through a `Feed`. On the leader the supervisor makes up
an owner name, tells the child, and commits a claim under it; the child decides once that claim reaches it. The name is
new after every restart, resync and election, so no earlier claim can wake the child. A claim also voids all that is
tentative, so whenever the fate of a batch is in doubt the fix is the same: claim again.

A child shows which job it is working on. If it crashes or hangs there, its successors set that job aside.
"""

import asyncio
import contextlib
import logging
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.model.commands import Call, Claim, Decide, Done, Result
from hasched.model.decisions import Capacity, LimitUse, Why
from hasched.model.events import Claimed, Declined, Event, JobsSetAside
from hasched.model.hostpools import HostPlan, HostQuestion
from hasched.model.jobs import Job, needs_of
from hasched.node.sharing import Turns
from hasched.scheduler import protocol
from hasched.scheduler.culprits import Culprits
from hasched.scheduler.feed import Feed
from hasched.scheduler.launch import Launcher, SchedulerChild
from hasched.scheduler.protocol import Answer, Ask, Hello, Lead, Pong
from hasched.state import Changes, events_of, snapshot_events

log = logging.getLogger(__name__)

PING_EVERY = 2.0
PATIENCE = 5
"""Pings without a sign of life before a child counts as hung. Counted, not timed, so that a controller that was itself
stopped blames nobody. It doubles with each hang in a row, so that a round that is merely slow gets to finish."""
START_PATIENCE = 15
STEADY_AFTER = 15
"""A child that answered this many pings ends a run of failures."""
FIRST_DELAY = 0.05
LONGEST_DELAY = 10.0
HAND_OVER_AFTER = 3
RESYNC_AFTER = 8
"""Times that the same decision is refused before the child's view is taken to be wrong."""
BATCHES_IN_FLIGHT = 4
CLAIM_RETRY = 0.1
ANSWER_WITHIN = 3.0
PLAN_WITHIN = 15.0
QUESTIONS_AT_ONCE = 2
LONG_ANSWER = 0.03
"""A user whose question took longer waits for as long again before the next, which leaves the time to rounds."""
LOOK_EVERY = 0.5
LONGEST_JOB = 1.5
"""The CPU time that a child may spend on one look at one job."""
MAX_DECLINED = 10_000


class SchedulerStatus(Struct, frozen=True):
    pid: int | None
    last_round_age: float | None
    restarts: int
    recording: str
    """`on`, `off`, or why it has stopped."""
    synced: bool
    resyncs: int
    refusals: int
    backlog: int
    """Events that wait to be sent."""
    last_failure: str
    set_aside: tuple[str, ...] = ()


class _Failure(Exception):
    """The child is of no more use."""


class Supervisor:
    """At most one child at a time, which has heard every change since its snapshot, in order.

    Whatever could break that (a crash, silence, a backlog, a reloaded state) is answered by a new snapshot, and on the
    leader by a new claim, the fencing token that voids all that was decided before.
    """

    def __init__(
        self,
        replica: Replica,
        soft_state: Callable[[], Iterable[Event]],
        launcher: Launcher,
        rng: random.Random | None = None,
    ) -> None:
        self.plugins: dict[str, list[str]] = {}
        """What the child found installed, by kind. Empty until it first starts."""
        self._replica = replica
        self._soft_state = soft_state
        self._launcher = launcher
        self._rng = rng or random.Random()
        self._child: SchedulerChild | None = None
        self._feed: Feed | None = None
        self._pong = Pong(0, None, "off")
        self._silence = self._hangs = 0
        self._failures = self._failures_in_office = self._restarts = self._resyncs = self._refusals = 0
        self._last_failure = ""
        self._owner = ""
        self._claimed: Claimed | None = None
        self._repeats = 0
        self._claim_wanted = asyncio.Event()
        self._batches: deque[Decide] = deque()
        self._in_flight = 0
        self._questions: dict[int, asyncio.Future[Answer]] = {}
        self._asked = 0
        self._askers = Turns(QUESTIONS_AT_ONCE, LONG_ANSWER)
        self._culprits = Culprits()
        self._declined: dict[int, tuple[Job | None, int]] = {}
        """For each job, its record when a decision about it was last declined, and how often with that record."""
        replica.listen(self)
        replica.burdened = lambda: bool(self._feed and self._feed.burdened)

    def feed(self, events: Iterable[Event]) -> None:
        """Queues events for the child. Without a child they are dropped, since the next starts from a snapshot."""
        if self._feed and not self._feed.add(events):
            self._resync("the scheduler has fallen too far behind")

    async def why(self, ids: Sequence[int]) -> list[Why]:
        """Of the first, and of as many more as there is time for.

        Raises `Unavailable` where the scheduler gives no answer in time, as the other questions do.
        """
        whys, now = list[Why](), asyncio.get_running_loop().time
        until = now() + ANSWER_WITHIN
        while len(whys) < len(ids) and now() < until:
            whys += (await self._ask(why=tuple(ids[len(whys) :]), brief=len(ids) > 1)).why
        return whys

    async def limits(self) -> list[LimitUse]:
        return list((await self._ask(limits=True)).limits)

    async def plan_hosts(self, question: HostQuestion) -> HostPlan:
        """It takes no turn with the users' questions, who could else keep hosts from starting."""
        if not (self._feed and self._feed.synced):
            raise Unavailable("the scheduler is starting")
        plan = (await self._put_question(Ask(0, hosts=question), PLAN_WITHIN)).hosts
        assert plan
        return plan

    async def flush_recording(self) -> None:
        await self._ask()

    def status(self) -> SchedulerStatus:
        last_round = self._pong.last_round
        return SchedulerStatus(
            pid=self._child.pid if self._child else None,
            last_round_age=None if last_round is None else max(0.0, self._replica.wall() - last_round),
            restarts=self._restarts,
            recording=self._pong.recording,
            synced=bool(self._feed and self._feed.synced),
            resyncs=self._resyncs,
            refusals=self._refusals,
            backlog=self._feed.backlog if self._feed else 0,
            last_failure=self._last_failure,
            set_aside=tuple(each.reason for each in self._culprits.all),
        )

    def applied(self, index: int, changes: Changes) -> None:
        if self._feed is None:
            return
        events = events_of(self._replica.state, changes)
        self.feed(events)
        if changes.configs:
            self._pardon(math.inf)
        for event in events:
            if type(event) is Claimed:
                self._see_claim(event)

    def reloaded(self) -> None:
        self._resync("")

    def leadership(self, leading: bool) -> None:
        self._failures_in_office = 0
        self._give_up_claim()

    async def run(self) -> None:
        """Runs until cancelled, and leaves no child behind."""
        while True:
            self._last_failure, job = await self._one_child()
            self._restarts += 1
            if job:
                now = asyncio.get_running_loop().time()
                self._culprits.add(job.id, job.user, needs_of(job.spec), self._last_failure, now)
                log.warning("%s", self._culprits.all[-1].reason)
                # Where the jobs of several users fail here, the fault is more likely this controller's.
                if len(self._culprits.users) < HAND_OVER_AFTER:
                    await asyncio.sleep(FIRST_DELAY)
                    continue
            delay = min(FIRST_DELAY * 2 ** min(self._failures, 16), LONGEST_DELAY)
            self._failures += 1
            self._failures_in_office += 1
            log.warning("the scheduler %s; starting another in %.2f s", self._last_failure, delay)
            await self._hand_over_if_failing()
            await asyncio.sleep(delay)

    async def _hand_over_if_failing(self) -> None:
        if self._replica.leading and self._failures_in_office >= HAND_OVER_AFTER and len(self._replica.voters) > 1:
            try:
                log.warning("the scheduler keeps failing here, so %s leads now", await self._replica.transfer())
            except Unavailable as error:
                log.warning("the scheduler keeps failing here, and no other controller took over: %s", error)

    async def _one_child(self) -> tuple[str, Job | None]:
        """Returns what became of it, and the job that it was working on."""
        self._silence = 0
        try:
            child = self._child = await self._launcher.launch()
        except OSError as cause:
            return f"could not be started ({cause})", None
        feed = Feed(child.send)
        works = (
            self._listen(child, feed),
            feed.run(),
            self._watch(feed),
            self._keep_claiming(feed),
            _catch_hang(child),
        )
        tasks = [asyncio.create_task(work) for work in works]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            error = next(task.exception() for task in tasks if task.done())
        finally:
            for task in tasks:
                task.cancel()
            self._child = self._feed = None
            self._give_up_claim()
            self._drop_questions("the scheduler is restarting")
            ending = await child.end()
        if error and not isinstance(error, _Failure):
            log.error("the link to the scheduler failed", exc_info=error)
        fate = f"was stopped: {error}" if error else f"ended with {ending}"
        return fate, self._replica.state.job(child.occupation().job)

    async def _listen(self, child: SchedulerChild, feed: Feed) -> None:
        lines = protocol.Lines()
        while data := await child.receive():
            self._silence = 0
            for line in lines.feed(data):
                match message := protocol.OUTBOUND.decode(line):
                    case Decide():
                        self._batches.append(message)
                        self._propose()
                    case Pong():
                        self._pong = message
                        feed.acknowledge(message.mark)
                    case Answer():
                        if (question := self._questions.get(message.id)) and not question.done():
                            question.set_result(message)
                    case Hello():
                        self.plugins, self._feed = message.plugins, feed
                        self._start_from_snapshot(feed)

    async def _watch(self, feed: Feed) -> None:
        answered = 0
        while self._silence <= (PATIENCE if self._feed else START_PATIENCE) << min(self._hangs, 4):
            await asyncio.sleep(PING_EVERY)
            answered += self._silence == 0
            if answered >= STEADY_AFTER:
                self._failures = self._failures_in_office = self._hangs = 0
            self._pardon(asyncio.get_running_loop().time())
            self._silence += 1
            feed.ping()
        self._hangs += 1
        raise _Failure(f"it has not answered for {self._silence * PING_EVERY:.0f} s")

    def _pardon(self, now: float) -> None:
        if self._culprits.expire(now):
            self.feed([JobsSetAside(self._replica.state.time, self._culprits.all)])

    def _resync(self, cause: str) -> None:
        if self._feed:
            self._resyncs += 1
            if cause:
                log.warning("%s, so it starts again from a snapshot", cause)
            self._start_from_snapshot(self._feed)

    def _start_from_snapshot(self, feed: Feed) -> None:
        self._drop_questions("the scheduler is loading a snapshot")
        state, culprits = self._replica.state, self._culprits.all
        aside = [JobsSetAside(state.time, culprits)] if culprits else []
        feed.restart(self._rng.getrandbits(32), chain(snapshot_events(state), aside))
        self._declined.clear()
        self._give_up_claim()

    def _give_up_claim(self) -> None:
        self._owner, self._claimed, self._repeats = "", None, 0
        self._batches.clear()
        if self._feed:
            self._feed.eager = self._replica.leading
            self._feed.send(Lead(""))
            self._claim_wanted.set()

    async def _keep_claiming(self, feed: Feed) -> None:
        """A task of its own, so that it reads the hub's soft state only after the hub too has heard of an election."""
        while True:
            await self._claim_wanted.wait()
            self._claim_wanted.clear()
            if not (self._replica.leading and self._feed):
                continue
            if not self._owner:
                self._owner = f"{self._replica.name}/{self._rng.getrandbits(64):016x}"
                feed.send(Lead(self._owner))
                self.feed(self._soft_state())
            if not (self._owner and await self._claim()):
                await asyncio.sleep(CLAIM_RETRY)
                self._claim_wanted.set()

    async def _claim(self) -> bool:
        with contextlib.suppress(Unavailable):
            return isinstance(await self._replica.commit(Claim(self._owner)), Done)
        return False

    def _see_claim(self, claimed: Claimed) -> None:
        if claimed.owner != self._owner or not self._owner:
            if self._claimed:
                self._claimed = None
                self._claim_wanted.set()
            return
        repeated = claimed.refusal and self._claimed and claimed.refusal == self._claimed.refusal
        self._claimed = claimed
        self._repeats = self._repeats + 1 if repeated else 0
        if claimed.refusal:
            self._refusals += 1
            log.debug("a decision was refused: %s", claimed.refusal)
        if self._repeats >= RESYNC_AFTER:
            self._resync(f"the scheduler repeats a decision that is refused ({claimed.refusal})")

    def _propose(self) -> None:
        while self._batches and self._in_flight < BATCHES_IN_FLIGHT:
            batch = self._batches.popleft()
            if self._claimed and batch.claim == self._claimed.claim:
                self._in_flight += 1
                self._replica.propose(Call(batch)).add_done_callback(partial(self._settle, batch))

    def _settle(self, batch: Decide, outcome: "asyncio.Future[Result]") -> None:
        self._in_flight -= 1
        result = None if outcome.cancelled() or outcome.exception() else outcome.result()
        if self._claimed and self._claimed.claim == batch.claim:
            if not isinstance(result, Done):
                # No new claim came of the failure, so the child still counts the batch as tentative.
                self._claimed = None
                self._claim_wanted.set()
            elif result.skipped:
                self._decline(batch, result.skipped)
        self._propose()

    def _decline(self, batch: Decide, reasons: dict[int, str]) -> None:
        """It is a race with the job's user, unless the job stays as it is and the child decides the same again."""
        state = self._replica.state
        declined = tuple(each for each in batch.decisions if not isinstance(each, Capacity) and each.job in reasons)
        self.feed([Declined(state.time, declined)])
        self._refusals += 1
        if len(self._declined) > MAX_DECLINED:
            self._declined.clear()
        for id_, why in reasons.items():
            record, (before, times) = state.jobs.get(id_) or state.array_of(id_), self._declined.get(id_, (None, 0))
            self._declined[id_] = record, times + 1 if record is before else 0
            if times >= RESYNC_AFTER:
                self._resync(f"the scheduler repeats a decision that is declined ({why})")
                return

    async def _ask(self, why: tuple[int, ...] = (), limits: bool = False, brief: bool = False) -> Answer:
        return await self._askers.run(partial(self._put_question, Ask(0, why, limits, brief), ANSWER_WITHIN))

    async def _put_question(self, ask: Ask, seconds: float) -> Answer:
        if self._feed is None:
            raise Unavailable("the scheduler is starting; try again in a moment")
        self._asked = number = self._asked + 1
        question: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._questions[number] = question
        self._feed.send(replace(ask, id=number))
        try:
            async with asyncio.timeout(seconds):
                answer = await question
        except TimeoutError:
            raise Unavailable(f"the scheduler gave no answer within {seconds:.0f} s; try again") from None
        finally:
            del self._questions[number]
        if answer.error:
            raise Unavailable(f"the scheduler could not answer: {answer.error}")
        return answer

    def _drop_questions(self, cause: str) -> None:
        for number, question in self._questions.items():
            if not question.done():
                question.set_result(Answer(number, error=cause))


async def _catch_hang(child: SchedulerChild) -> None:
    """By CPU time, so that a busy host blames nobody. A hang that uses none ends when the pings go unanswered."""
    first = child.occupation()
    while True:
        await asyncio.sleep(LOOK_EVERY)
        if not (last := child.occupation()).job or last.serial != first.serial:
            first = last
        elif last.cpu_seconds - first.cpu_seconds >= LONGEST_JOB:
            raise _Failure(f"one look had taken over {LONGEST_JOB:g} s")
