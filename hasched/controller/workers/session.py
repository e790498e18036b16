"""The leader's side of one conversation with one agent, from its `Hello` until either hangs up.

Messages are handled at once and in order. What has to wait for the log goes on in tasks that end with the session;
if one of them finds the log unavailable, it hangs up, and the agent says everything again to whoever leads then.
"""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import partial

from msgspec.structs import replace

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.workers.assignments import Orders, journal_of
from hasched.controller.workers.liveness import MAX_REASON, CertifiedNode, Liveness
from hasched.controller.workers.mirror import Mirror
from hasched.controller.workers.recovery import hear_testimony
from hasched.model.cluster import Facts
from hasched.model.commands import Call, Command, Drain, Refusal, Register, Report, Result
from hasched.model.launch import Failure, Key, ListSteps, ReadStep, Reply, Request
from hasched.model.levels import lowered
from hasched.model.link import (
    MAX_EXITS,
    Answer,
    Committed,
    ControllerEnd,
    Echo,
    Heartbeat,
    Hello,
    Logins,
    Port,
    Prepared,
    Question,
    Ready,
    Rejection,
    Renewal,
    Results,
    Up,
    Welcome,
    Work,
)
from hasched.model.watermarks import Watermark
from hasched.node.sharing import Pool, current_user
from hasched.state.attempts import open_share
from hasched.state.charges import tally

log = logging.getLogger(__name__)

MAX_QUESTIONS = 1024
"""That one user may have open at a worker, whether or not anybody still waits for their answers."""
REPEAT_WEIGHT = 64
"""For each further question about one step, or a job's list of them: all could get the same large answer at once."""
ANSWER_SECONDS = 15.0
"""Allowed for an answer, beyond what the request itself may wait."""
RETRY_SECONDS = 10.0
LINGER_SECONDS = 1.0


def reject(channel: ControllerEnd, reason: str, retry_after: float = RETRY_SECONDS, *, lasting: bool = True) -> None:
    channel.send(Rejection(reason, retry_after, lasting))
    # Hanging up at once could lose the message.
    asyncio.get_running_loop().call_later(LINGER_SECONDS, channel.close, reason)


class Session:
    """It goes from the `Hello` to welcomed, and with the agent's `Ready` to ready, when the scheduler may use the host.

    Its proposals reach the log in the order in which it makes them. So a drain is there before the exits that free the
    host, and the exits are there before a `Register` that would lose their attempts.
    """

    def __init__(
        self,
        replica: Replica,
        hosts: Liveness,
        orders: Orders,
        peer: CertifiedNode,
        channel: ControllerEnd,
        hello: Hello,
        watermark: Callable[[], Watermark | None],
        logins: Callable[[], Logins],
    ) -> None:
        self.peer, self.instance = peer, hello.instance
        self.host = hosts.get(peer.name)
        self.ended = False
        self.challenged: float | None = None
        """When another agent first asked for this name."""
        self._replica, self._hosts, self._orders, self._channel = replica, hosts, orders, channel
        self._journal, self._boot = hello.journal, hello.boot
        self._watermark, self._logins = watermark, logins
        self._told_logins: Logins | None = None
        self._mirror = Mirror(self.host, hello.journal, channel, self._send_work, self.close)
        self._welcomed = False
        self._facts: Facts | None = None
        """As the agent gave them, which may be more than the log can take yet."""
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._reports: dict[asyncio.Future[Result], None] = {}
        self._questions: dict[int, asyncio.Future[Reply]] = {}
        self._room = Pool(MAX_QUESTIONS)
        self._subjects = Counter[object]()
        self._question_ids = itertools.count(1)
        self._drain = ""
        """A reason that has to wait until the worker is registered."""
        self._unrenewed: float | None = None
        self._renewing = False
        self._orphans: list[int] = []
        """Jobs with a lease on this host under an earlier journal."""
        self.host.connected, self.host.heard, self.host.cert_expires = True, hosts.now(), peer.expires
        self._spawn(self._welcome(hello))

    def close(self, reason: str) -> None:
        self.end(reason)
        self._channel.close(reason)

    def reject(self, reason: str) -> None:
        self.end(reason)
        reject(self._channel, reason)

    def end(self, reason: str) -> None:
        if self.ended:
            return
        self.ended = True
        log.info("%s is disconnected: %s", self.host.name, reason)
        self._orders.detach(self._mirror)
        was_ready, self.host.connected, self.host.ready = self.host.ready, False, False
        if was_ready:
            self._hosts.announce(self.host)
        for task in self._tasks:
            task.cancel()
        for answer in self._questions.values():
            if not answer.done():
                answer.set_result(Failure("unavailable", f"the worker {self.host.name} was disconnected"))

    def take(self, message: Up) -> None:
        if self.ended:
            return
        if not self._welcomed:
            self.close("it spoke out of turn")
            return
        self.host.heard = self._hosts.now()
        match message:
            case Results():
                self._take_results(message)
            case Heartbeat():
                self._take_heartbeat(message)
            case Answer() if (answer := self._questions.get(message.id)) and not answer.done():
                answer.set_result(message.reply)
            case Port() if self._mirror.find(message.job, message.attempt):
                self._orders.set_port(message.job, message.attempt, message.port)
                self._orders.refresh(())
            case Prepared() if self._mirror.find(message.job, message.attempt):
                self._orders.set_prepared(message.job, message.attempt, self.host.name)
            case Ready():
                if self._facts is None:
                    self._hosts.faults.forget(self.host.name)
                self._facts, self.host.note = message.facts, message.note[:MAX_REASON]
                self.register()

    def register(self) -> None:
        """Brings the worker's record up to its facts, as far as the cluster's level allows."""
        if self._facts and not self.ended:
            self._spawn(self._register(self._facts))

    def echo(self) -> None:
        told, self._told_logins = self._told_logins, self._logins()
        news = None if told is self._told_logins else self._told_logins
        self._channel.send(Echo(self._hosts.heartbeat_interval, self._watermark(), news))

    def check_record(self) -> None:
        """Starts over if the log no longer has the worker as this session registered it."""
        if self.host.ready and not self._is_registered():
            self.close("its record has changed")

    def expire_orphans(self) -> None:
        if self._orphans and (self.host.verdict is None or self.host.verdict.done()):
            self._orphans = self._find_orphans()
            self._hosts.expire(self.host, self._orphans)

    async def call(self, request: Request) -> Reply:
        name = self.host.name
        if self.ended or not self._welcomed:
            return Failure("unavailable", f"the worker {name} is connecting")
        live = open_share(self._replica.state, request.job, request.attempt, name)
        if live and not self._mirror.find(request.job, request.attempt):
            # To the keeper, an attempt that is yet to come looks like one that ended long ago.
            return Failure("unavailable", f"job {request.job} has not reached {name} yet")
        user, loop = current_user.get(), asyncio.get_running_loop()
        large = isinstance(request, ReadStep | ListSteps)
        subject = (user, request.job, getattr(request, "step", "")) if large else None
        weight = REPEAT_WEIGHT if large and self._subjects[subject] > 1 else 1
        if not self._room.take(user, weight):
            return Failure("unavailable", f"the worker {name} has too many of your requests open")
        number = next(self._question_ids)
        answer: asyncio.Future[Reply] = loop.create_future()
        self._questions[number] = answer
        self._subjects[subject] += 1

        def give_up() -> None:
            if not answer.done():
                answer.set_result(Failure("unavailable", f"the worker {name} does not answer"))

        def close(_: object) -> None:
            timer.cancel()
            del self._questions[number]
            self._room.give_back(user, weight)
            tally(self._subjects, subject, -1)

        timer = loop.call_later(getattr(request, "wait", 0.0) + ANSWER_SECONDS, give_up)
        answer.add_done_callback(close)
        self._channel.send(Question(number, request))
        return await asyncio.shield(answer)

    def _send_work(self, work: Work) -> None:
        self._channel.send(replace(work, watermark=self._watermark()))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._reap)

    def _reap(self, task: "asyncio.Task[None]") -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            if not isinstance(error, Unavailable):
                log.error("the session of %s failed", self.host.name, exc_info=error)
            self.close(str(error))

    async def _welcome(self, hello: Hello) -> None:
        if self.host.verdict:
            await asyncio.wait([self.host.verdict])
        # Without the barrier, a deposed leader would have the agent kill attempts that it has not heard of.
        await self._replica.barrier()
        await self._hosts.take_turn()
        epoch, term = self._replica.state.epoch, self._replica.term
        if (hello.epoch, hello.term) > (epoch, term):
            self.reject(f"it has obeyed a later leader (epoch {hello.epoch}, term {hello.term})")
            return
        if refusal := await hear_testimony(self._replica, self.host.name, hello):
            self.reject(f"what it says that it ran before the recovery cannot be taken: {refusal}")
            return
        expected = self._orders.attach(self._mirror, hello.holdings if hello.epoch == epoch else ())
        self._welcomed, self.host.heard = True, self._hosts.now()
        self._channel.send(Welcome(epoch, term, expected, self._hosts.heartbeat_interval, self._watermark()))
        self._orders.refresh(list(self._mirror.attempts), only=self._mirror)

    async def _register(self, facts: Facts) -> None:
        """A new boot loses every attempt that is still live, so the journalled exits must be in the log first."""
        name = self.host.name
        await self._hosts.take_turn()
        if self._reports:
            await asyncio.wait(self._reports)
        known, facts = self._replica.state.workers.get(name), lowered(facts, self._replica.state.level)
        if known and (reason := _vanished(known.facts, facts)):
            self._take_drain(reason)
        if not (known and self._is_registered() and known.facts == facts):
            registered = self._propose(Register(name, facts, self._journal, self._boot))
            if self._drain:
                self._report(Drain((name,), self._drain[:MAX_REASON]), (), self._drain)
            if isinstance(result := await registered, Refusal):
                self.reject(f"it cannot be registered: {result.message}")
                return
        if self._reports:
            await asyncio.wait(self._reports)
        if not self._is_registered():
            self.close("its record has changed")
            return
        self._forget_ended_leases()
        self._orphans = self._find_orphans()
        if not self.host.ready:
            log.info("%s is connected, with %d attempts", name, len(self._mirror.attempts))
        self.host.ready = True
        self._hosts.announce(self.host)
        missing = self._replica.state.on_worker[name].difference(self._mirror.attempts)
        self._orders.refresh(sorted(missing), only=self._mirror)

    def _is_registered(self) -> bool:
        worker = self._replica.state.workers.get(self.host.name)
        return worker is not None and (worker.state, worker.journal, worker.boot) == ("up", self._journal, self._boot)

    def _find_orphans(self) -> list[int]:
        state, name = self._replica.state, self.host.name
        unheld = state.on_worker[name].difference(self._mirror.attempts)
        return [id_ for id_ in unheld if journal_of(state.jobs[id_].attempts[-1], name) != self._journal]

    def _forget_ended_leases(self) -> None:
        """What ended while the worker was away was never released through a mirror."""
        host, state = self.host, self._replica.state
        live = {(id_, state.jobs[id_].attempts[-1].number) for id_ in state.on_worker[host.name]}
        for key in {*host.renewed, *host.expired, *((each.job, each.attempt) for each in host.usage.values())} - live:
            host.leave(key)

    def _propose(self, command: Command) -> "asyncio.Future[Result]":
        return self._replica.propose(Call(command))

    def _take_results(self, results: Results) -> None:
        name = self.host.name
        if len(results.exits) > MAX_EXITS:
            self.close(f"it sent more than {MAX_EXITS} exits at once")
            return
        if results.drain:
            self._take_drain(results.drain)
        exits, spent = [], []
        for each in results.exits:
            if known := self._mirror.find(each.job, each.attempt):
                known.reported = True
                # A fault drains nothing by itself, at whatever level the cluster is.
                passing = each.passing or bool(each.fault)
                exits.append(replace(each, host=name, reason=each.reason[:MAX_REASON], passing=passing))
            else:
                spent.append((each.job, each.attempt))
        if exits:
            self._hosts.take_exits(self.host, exits)
            self._report(Report(self._journal, tuple(exits)), tuple((each.job, each.attempt) for each in exits))
        if spent:
            self._channel.send(Committed(tuple(spent)))

    def _take_drain(self, reason: str) -> None:
        worker = self._replica.state.workers.get(self.host.name)
        if worker is None:
            self._drain = reason
        elif worker.drain:
            self._channel.send(Committed(drain=reason))
        else:
            log.warning("%s is drained: %s", worker.name, reason[:MAX_REASON])
            self._report(Drain((worker.name,), reason[:MAX_REASON]), (), reason)

    def _report(self, command: Command, keys: tuple[Key, ...], drain: str = "") -> None:
        outcome = self._propose(command)
        self._reports[outcome] = None
        outcome.add_done_callback(partial(self._settle, Committed(keys, drain)))

    def _settle(self, receipt: Committed, outcome: "asyncio.Future[Result]") -> None:
        del self._reports[outcome]
        if error := outcome.exception():
            self.close(str(error))
        elif any(self._mirror.find(*key) for key in receipt.keys):
            log.error("the log did not take a report of %s: %s", self.host.name, outcome.result())
            self.reject("the log did not take its report")
        elif not self.ended:
            self._channel.send(receipt)

    def _take_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.echo()
        usage = [each for each in heartbeat.usage if self._mirror.find(each.job, each.attempt)]
        self._hosts.take_heartbeat(self.host, heartbeat, usage)
        if self._mirror.leases:
            self._unrenewed = heartbeat.sent
            if not self._renewing:
                self._renewing = True
                self._spawn(self._renew())

    async def _renew(self) -> None:
        """The barrier begins after the heartbeat arrived, so no later leader had been elected when that was sent."""
        while (sent := self._unrenewed) is not None:
            self._unrenewed = None
            await self._replica.barrier()
            leases = {key: length for key, length in self._mirror.leases.items() if key not in self.host.expired}
            self.host.renewed.update(dict.fromkeys(leases, self._hosts.now()))
            self._channel.send(Renewal(sent, tuple(leases.items())))
        self._renewing = False


def _vanished(before: Facts, now: Facts) -> str:
    """A GPU may also drop out while no agent watches, as over a reboot."""
    present = {gpu.uuid for gpu in now.gpus}
    gone = [gpu for gpu in before.gpus if gpu.uuid and gpu.uuid not in present]
    return "; ".join(f"GPU {gpu.index} ({gpu.uuid}) has vanished" for gpu in gone)
