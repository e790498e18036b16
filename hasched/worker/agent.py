"""The agent: it stands between the leader and the keeper, and keeps nothing that it could not ask them for again.

`Agent.run` follows the keeper, and starts another when it dies. `Agent.serve` is one session with one leader. A session
ends on any doubt, the keeper's death included, and the next begins by reconciling. The agent does no I/O of its own.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hasched.model import link
from hasched.model.cluster import Facts, Value
from hasched.model.jobs import Exit
from hasched.model.launch import AttemptUsage, Key, Wanted
from hasched.model.levels import LEVEL
from hasched.model.link import LINK_FORMAT, MAX_EXITS, AgentEnd, Closed, Handshake, Rejection
from hasched.model.steps import GpuReading
from hasched.worker.keeper import protocol as keeper
from hasched.worker.keeper.protocol import Held, boot_time
from hasched.worker.keeper_link import KeeperGone, KeeperLink, outdated
from hasched.worker.recollection import Recollection
from hasched.worker.reconcile import reconcile

log = logging.getLogger(__name__)

PATIENCE = 2.0
"""Seconds without a word from the leader that end a session. It doubles while sessions keep ending so."""
MAX_PATIENCE = 32.0
USAGE_SECONDS = 3.0
USAGE_STEP = 0.05
KEEPER_PATIENCE = 10.0
MAX_KEEPER_PAUSE = 10.0
GATHER_SECONDS = 0.005
"""How long an exit waits for those of other attempts that still run. Sent singly, they take twice the log entries."""
LAST_REPORT_SECONDS = 5.0
"""How long a host that is shutting down waits for the log to take its exits."""


@dataclass(slots=True)
class _Session:
    channel: AgentEnd
    heartbeat_interval: float = 1.0
    quiet: float = 0.0
    """Counted in heartbeats, so that a pause of this process is not held against the leader."""
    epoch: int | None = None
    """Known from the `Welcome` on."""
    dying: set[Key] | None = None
    """The disowned attempts that `Ready` waits for."""
    exits: list[Exit] = field(default_factory=list)
    """Those that wait for company. If the session ends first, the next one finds them among what is held."""
    blobs: dict[str, str] = field(default_factory=dict)
    gauges: dict[str, Value] | None = None
    usage: dict[Key, AttemptUsage] = field(default_factory=dict)
    """With `gauges`: what the leader has been told."""


class Agent:
    """`_held` mirrors the keeper: it is set from each `KeeperHello`, and has every attempt sent since.

    An attempt leaves it, and the keeper's journal, only once the log has its exit or has no use for it. The leader
    hears `Ready`, and sends new work, only when the attempts that it has given up are dead.
    """

    def __init__(
        self,
        keeper_link: KeeperLink,
        facts: Facts,
        *,
        wall: Callable[[], float] = time.time,
        clock: Callable[[], float] = boot_time,
        rng: random.Random | None = None,
    ) -> None:
        """`clock` must be the one by which the keeper ends leases."""
        self.gauges: dict[str, Value] = {}
        """Replaced, never changed in place."""
        self.gpu_readings: tuple[GpuReading, ...] = ()
        self.keeper: keeper.KeeperHello | None = None
        """Set while there is a keeper."""
        self.recollection = Recollection()
        self.logins = link.Logins()
        self.logins_changed = asyncio.Event()
        self._link, self._facts, self._wall, self._clock = keeper_link, facts, wall, clock
        self._instance = f"{(rng or random.SystemRandom()).getrandbits(64):016x}"
        self._has_keeper = asyncio.Event()
        self._obeyed = (0, 0)
        self._held: dict[Key, Held] = {}
        self._wanted: dict[Key, Wanted] = {}
        self._owners: dict[int, str] = {}
        self._usage: tuple[AttemptUsage, ...] = ()
        self._drain = ""
        """A reason for a drain that the log does not have yet."""
        self._pauses: dict[str, str] = {}
        self._shortage = keeper.Shortage("")
        self._patience = PATIENCE
        self._session: _Session | None = None
        self._replace_when_idle = False
        self._shutting_down = False

    @property
    def in_step(self) -> bool:
        """Whether it has a leader and holds nothing that it should not."""
        return self._session is not None and self._session.epoch is not None and self._session.dying is None

    @property
    def is_idle(self) -> bool:
        return not self._held

    def owner_of(self, job: int) -> str | None:
        """Empty where the job is not held here; None where that or its owner is not known yet, as after a restart."""
        if job in self._owners:
            return self._owners[job]
        return "" if self.keeper and all(key[0] != job for key in self._held) else None

    def is_running(self, key: Key) -> bool:
        return key in self._held and self._held[key].exit is None

    def owners(self) -> set[str]:
        """Of the attempts that run here."""
        return {self._owners[key[0]] for key in self._held if self.is_running(key) and key[0] in self._owners}

    def pause(self, source: str, reason: str) -> None:
        """The worker takes no work for as long as any source gives a reason."""
        if reason == self._pauses.get(source, ""):
            return
        if reason:
            log.warning("taking no work: %s", reason)
            self._pauses[source] = reason
        else:
            log.info("no longer so: %s", self._pauses.pop(source))
        self._send_heartbeat()

    def condemn(self, reason: str) -> None:
        """Has the host drained, and gives back the attempts whose command has not started."""
        self._report_drain(reason)
        self._link.send(keeper.Abort(reason))

    async def shut_down(self, end_keeper: Callable[[], Awaitable[None]]) -> None:
        """The host is going down. Its jobs are ended while the leader can still be told, and follow their `on_lost`."""
        self._shutting_down = True
        self.pause("shutdown", "the host is shutting down")
        await end_keeper()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_REPORT_SECONDS):
                while self._held:
                    await asyncio.sleep(0.05)

    async def run(self) -> None:
        """Raises `KeeperGone` only if the very first keeper cannot start."""
        watch = asyncio.create_task(self._watch_usage())
        try:
            self._adopt(await self._link.connect())
            pause = 0.0
            while not self._shutting_down:
                began = asyncio.get_running_loop().time()
                await self._follow_keeper(pause)
                brief = asyncio.get_running_loop().time() - began < pause + MAX_KEEPER_PAUSE
                pause = min(pause * 2 or 0.05, MAX_KEEPER_PAUSE) if brief else 0.0
            await watch
        finally:
            watch.cancel()
            self._link.close()

    async def _follow_keeper(self, pause: float) -> None:
        try:
            if self.keeper is None:
                await asyncio.sleep(pause)
                self._adopt(await self._link.connect())
            while not self._replace_when_idle or not all(each.exit for each in self._held.values()):
                self._take_news(await self._link.receive())
            log.info("no job runs here now, so the keeper is replaced")
        except KeeperGone as error:
            if not self._shutting_down:
                log.error("%s; starting another", error)
        if not self._shutting_down:
            self.keeper = None
            self._has_keeper.clear()
            if session := self._session:
                self._session = None
                session.channel.close("the keeper has ended")

    def _adopt(self, hello: keeper.KeeperHello) -> None:
        self.keeper = hello
        self._obeyed = hello.epoch, hello.term
        self._held = {each.key: each for each in hello.held}
        self._wanted, self._usage = {}, ()
        self._owners = {each.job: each.user for each in hello.assignments}
        self.recollection.follow(hello)
        self._drain = hello.sick or _drain_of(hello.held) or self._drain
        # One that is idle now has just been started, and another would be no different.
        self._replace_when_idle = bool(outdated(hello)) and not all(each.exit for each in hello.held)
        self._shortage = keeper.Shortage(hello.shortage, hello.withheld_mb, hello.note)
        self.pause("journal", hello.shortage)
        # Its old cgroup may have lost its controllers, and new jobs would then fail or go unconfined.
        self.pause(
            "cgroup", "the keeper moves to another cgroup once its jobs have ended" if "cgroup" in hello.stale else ""
        )
        self._has_keeper.set()

    def _take_news(self, news: keeper.News) -> None:
        match news:
            case keeper.Ended():
                self._take_ended(news.held)
            case keeper.Unhealthy():
                self._report_drain(news.reason)
            case keeper.Shortage():
                self.pause("journal", news.reason)
                before, self._shortage = self._shortage, news
                if self.in_step and (before.withheld_mb, before.note) != (news.withheld_mb, news.note):
                    self._send_ready()
            case keeper.Started() if held := self._held.get((news.job, news.attempt)):
                self._held[held.key] = replace(held, port=news.port)
                self._send(link.Port(news.job, news.attempt, news.port))
            case keeper.Prepared() if held := self._held.get((news.job, news.attempt)):
                self._held[held.key] = replace(held, prepared=True)
                self._send(link.Prepared(*held.key))

    def _take_ended(self, ended: Sequence[Held]) -> None:
        session = self._session
        dying = session.dying if session and session.dying else set()
        self._held.update((each.key, each) for each in ended)
        owned = [each for each in ended if each.key not in dying]
        for each in owned:
            if each.port:
                self._send(link.Port(each.job, each.attempt, each.port))
        self._report_drain(_drain_of(ended))
        if session and session.epoch is not None:
            self._gather(session, [each.exit for each in owned if each.exit])
        if dead := [each.key for each in ended if each.key in dying]:
            dying.difference_update(dead)
            self._forget(dead)
            self._ready_if_clean()

    def _gather(self, session: _Session, exits: list[Exit]) -> None:
        first = exits and not session.exits
        session.exits += exits
        if all(each.exit for each in self._held.values()):
            self._report_gathered(session)
        elif first:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self._report_gathered, session)

    def _report_gathered(self, session: _Session) -> None:
        exits, session.exits = session.exits, []
        if session is self._session:
            self._report_exits(exits)

    def _send(self, message: link.Up) -> None:
        """Without a leader it is dropped: the next session starts from what is held."""
        if self._session and self._session.epoch is not None:
            self._session.channel.send(message)

    def _report_drain(self, drain: str) -> None:
        if drain:
            self._drain = drain
            self._send(link.Results(drain=drain))

    def _report_exits(self, exits: Sequence[Exit]) -> None:
        for batch in _batches(exits):
            self._send(link.Results(batch))

    def _forget(self, keys: Iterable[Key]) -> None:
        if not (known := tuple(key for key in keys if key in self._held)):
            return
        for key in known:
            self.recollection.forget(self._held.pop(key))
            self._wanted.pop(key, None)
            # The job's next attempt may have come here before this one's result was acknowledged.
            if (key[0], key[1] + 1) not in self._held:
                self._owners.pop(key[0], None)
        self._link.send(keeper.Forget(known))

    async def serve(self, channel: AgentEnd, handshake: Handshake) -> Rejection:
        """One session with a controller that claims to lead. Raises `Closed`, unless either refuses the other."""
        while self.keeper is None:
            await self._has_keeper.wait()
        if refusal := self._outdated(handshake.epoch, handshake.term):
            return refusal
        session = self._session = _Session(channel)
        channel.send(self._hello(self.keeper, handshake))
        tasks = {asyncio.create_task(self._send_heartbeats(session)): None}
        try:
            while True:
                message = await channel.receive()
                session.quiet = 0.0
                if isinstance(message, link.Question | link.Keep):
                    tasks[task := asyncio.create_task(self._answer(channel, message))] = None
                    task.add_done_callback(tasks.pop)
                elif refusal := self._take(session, message):
                    return refusal
        finally:
            self._session = None
            for task in tasks:
                task.cancel()

    def _outdated(self, epoch: int, term: int) -> Rejection | None:
        if (epoch, term) >= self._obeyed:
            return None
        obeyed = f"epoch {self._obeyed[0]}, term {self._obeyed[1]}"
        return Rejection(f"it leads in epoch {epoch}, term {term}, and this worker has obeyed {obeyed}", 1.0)

    def _hello(self, journal: keeper.KeeperHello, handshake: Handshake) -> link.Hello:
        epoch, term = self._obeyed
        holdings = tuple(
            link.Holding(each.job, each.attempt, self._wanted.get(key), each.port)
            for key, each in self._held.items()
            if each.epoch == epoch
        )
        spoken = min(LINK_FORMAT, handshake.format)
        missed = epoch == handshake.epoch and term < handshake.recovered
        known = (self.recollection.watermark, self.recollection.testimony(self._held.values()) if missed else None)
        kept = self.recollection.access_list
        access = (kept.stamp if kept else 0, kept if kept and kept.stamp != handshake.access_stamp else None)
        return link.Hello(spoken, self._instance, journal.journal, journal.boot, epoch, term, holdings, *known, *access)

    def _take(self, session: _Session, message: link.Down) -> Rejection | None:
        match message:
            case Rejection():
                return message
            case link.Welcome():
                if refusal := self._outdated(message.epoch, message.term):
                    return refusal
                self._take_welcome(session, message)
            case _ if session.epoch is None:
                raise Closed("the controller spoke out of turn")
            case link.Work():
                self._take_work(session, message)
            case link.Committed():
                self._forget(message.keys)
                self._drain = "" if message.drain == self._drain else self._drain
            case link.Echo():
                self.recollection.see(message.watermark)
                if message.logins is not None:
                    self.logins = message.logins
                    self.logins_changed.set()
                session.heartbeat_interval = message.beat
                self._patience = max(PATIENCE, self._patience - message.beat / 4)
            case link.Renewal():
                self._link.send(keeper.Renew(tuple((key, message.sent + length) for key, length in message.leases)))
        return None

    def _take_welcome(self, session: _Session, welcome: link.Welcome) -> None:
        if (welcome.epoch, welcome.term) != self._obeyed:
            self._obeyed = welcome.epoch, welcome.term
            self._link.send(keeper.Obey(*self._obeyed))
        self.recollection.enter(welcome.epoch)
        self.recollection.see(welcome.watermark)
        plan = reconcile(self._held.values(), welcome.epoch, welcome.expected)
        session.epoch, session.heartbeat_interval, session.dying = welcome.epoch, welcome.beat, set(plan.kill)
        if plan.kill:
            log.warning("killing %d attempts that the cluster has given up", len(plan.kill))
            self._link.send(keeper.Disown(plan.kill))
        self._forget(plan.forget)
        self._send_heartbeat()
        for each in self._held.values():
            if each.port and each.epoch == welcome.epoch:
                self._send(link.Port(each.job, each.attempt, each.port))
            if each.prepared and each.epoch == welcome.epoch:
                self._send(link.Prepared(*each.key))
        self._report_drain(self._drain)
        self._report_exits(plan.report)
        self._ready_if_clean()

    def _ready_if_clean(self) -> None:
        if self.keeper and self._session and self._session.dying == set():
            self._session.dying = None
            self._send_ready()

    def _send_ready(self) -> None:
        if said := self.keeper:
            facts = replace(
                self._facts,
                mem_mb=max(0, self._facts.mem_mb - self._shortage.withheld_mb),
                isolation=said.isolation,
                unenforced=(*said.unenforced, *self._facts.unenforced),
                only_user=said.only_user,
                refuses_root=said.refuses_root,
                prolog=said.prolog,
                level=min(LEVEL, said.level),
            )
            self._send(link.Ready(facts, "; ".join(filter(None, (outdated(said), self._shortage.note)))))

    def _take_work(self, session: _Session, work: link.Work) -> None:
        self.recollection.see(work.watermark)
        session.blobs.update(work.blobs)
        blobs: dict[str, str] = {}
        needs_lease = False
        for each in work.assignments:
            if each.key not in self._held:
                self._held[each.key] = Held(each.job, each.attempt, each.epoch)
                blobs |= {name: session.blobs[name] for name in (each.env, each.script) if name in session.blobs}
                needs_lease |= each.lease is not None
            self.recollection.assigned(each)
            self._wanted[each.key], self._owners[each.job] = each.wanted, each.user
        level = min(LEVEL, self.keeper.level if self.keeper else 0)
        if beyond := tuple(each for each in work.assignments if each.level > level):
            why = f"the job needs level {max(each.level for each in beyond)}, and the worker is at {level}; upgrade it"
            self._link.send(keeper.Assign(beyond, blobs, why))
        self._link.send(
            keeper.Assign(tuple(each for each in work.assignments if each.level <= level), blobs, self._drain)
        )
        for name in work.evict:
            session.blobs.pop(name, None)
        if needs_lease:
            self._send_heartbeat()

    async def _answer(self, channel: AgentEnd, asked: link.Question | link.Keep) -> None:
        if isinstance(asked, link.Keep):
            await self.recollection.keep(asked.access_list)
            channel.send(link.Kept(asked.access_list.stamp))
        else:
            channel.send(link.Answer(asked.id, await self._link.call(asked.request)))

    def _send_heartbeat(self) -> None:
        if (session := self._session) is None or session.epoch is None:
            return
        gauges = None if self.gauges is session.gauges else self.gauges
        told = {key: each for key, each in session.usage.items() if key in self._held}
        changed = tuple(each for each in self._usage if _is_news(told.get((each.job, each.attempt)), each))
        session.gauges, session.usage = self.gauges, told | {(each.job, each.attempt): each for each in changed}
        session.channel.send(
            link.Heartbeat(self._clock(), self._wall(), "; ".join(self._pauses.values()), gauges, changed)
        )

    async def _send_heartbeats(self, session: _Session) -> None:
        while True:
            await asyncio.sleep(session.heartbeat_interval)
            if session.quiet + session.heartbeat_interval > self._patience:
                break
            session.quiet += session.heartbeat_interval
            self._send_heartbeat()
        session.channel.close(f"the leader has been silent for {self._patience:.0f} s")
        # A leader that is only slow, or behind a slow network, must get through in the end.
        self._patience = min(2 * self._patience, MAX_PATIENCE)

    async def _watch_usage(self) -> None:
        """Also finds a keeper that has stopped without dying, which would swallow all work."""
        while True:
            await asyncio.sleep(USAGE_SECONDS)
            try:
                async with asyncio.timeout(KEEPER_PATIENCE):
                    self._usage = await self._link.usage(self.gpu_readings) if self._held else ()
                self.pause("keeper", "")
            except TimeoutError:
                self.pause("keeper", "the keeper does not answer")


def _batches(exits: Sequence[Exit]) -> Iterator[tuple[Exit, ...]]:
    """A step's record weighs on the log as much as an exit."""
    start = weight = 0
    for end, each in enumerate(exits):
        own = 1 + (len(each.steps.records) if each.steps else 0)
        if weight + own > MAX_EXITS:
            yield tuple(exits[start:end])
            start, weight = end, 0
        weight += own
    if exits:
        yield tuple(exits[start:])


def _is_news(told: AttemptUsage | None, now: AttemptUsage) -> bool:
    """Steady jobs cost the leader next to nothing, however many there are."""
    return (
        told is None
        or (now.step_count, now.open_steps, now.parked_mb) != (told.step_count, told.open_steps, told.parked_mb)
        or abs((now.gpu_percent or 0) - (told.gpu_percent or 0)) >= 100 * USAGE_STEP
        or now.gpu_mem_mb - told.gpu_mem_mb > USAGE_STEP * told.gpu_mem_mb
        or abs(now.mem_mb - told.mem_mb) >= max(USAGE_STEP * told.mem_mb, 8)
        or now.cpu_seconds - told.cpu_seconds >= max(USAGE_STEP * told.cpu_seconds, 5)
        or abs(now.read_rate - told.read_rate) >= max(USAGE_STEP * told.read_rate, 0.1)
        or abs(now.write_rate - told.write_rate) >= max(USAGE_STEP * told.write_rate, 0.1)
    )


def _drain_of(held: Iterable[Held]) -> str:
    return next((each.drain for each in held if each.drain), "")
