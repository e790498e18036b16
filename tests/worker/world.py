"""Real hubs, agents, state machines and keeper logic on a virtual clock, with stand-ins for consensus and processes."""

import asyncio
import contextlib
import itertools
import random

import msgspec

from hasched.controller.replication.replica import Unavailable
from hasched.controller.workers.hub import CertifiedNode, Hub
from hasched.model.cluster import Facts
from hasched.model.commands import ApplyConfig, Call, Claim, Decide, Done, Submission, Submit
from hasched.model.config import Cluster, Config
from hasched.model.decisions import Dispatch
from hasched.model.events import WorkerSilence
from hasched.model.jobs import Allocation, JobSpec, Share
from hasched.model.launch import AttemptUsage, Output
from hasched.model.levels import LEVEL, held_back
from hasched.model.link import Closed, Down, Up
from hasched.state import State, apply_calls, validate_state
from hasched.version import __version__
from hasched.worker.agent import Agent
from hasched.worker.finder import Finder
from hasched.worker.keeper import machine
from hasched.worker.keeper.journal.records import JournalState
from hasched.worker.keeper.protocol import KeeperHello
from hasched.worker.keeper_link import KeeperGone
from hasched_raft.memory import VirtualLoop

HOP = 0.001
COMMIT = 0.005
EPOCH_START = 1_700_000_000.0


def now():
    return asyncio.get_running_loop().time()


async def until(condition, seconds=1.0):
    """Returns how long it took."""
    began = now()
    while not condition():
        assert now() - began < seconds, f"not within {seconds} virtual seconds"
        await asyncio.sleep(min(seconds / 100, 0.05))
    return now() - began


class End:
    """One end of a connection. Messages are encoded as on the wire, and vanish while `blocked()`."""

    def __init__(self, kind, blocked):
        self.decoder, self.blocked = msgspec.msgpack.Decoder(kind), blocked
        self.inbox, self.closed, self.peer, self.seen = asyncio.Queue(), "", None, []
        self.under_way = []

    @property
    def queued(self):
        return sum(map(len, filter(None, self.under_way)))

    async def drained(self):
        last = self.under_way[-1:]
        while last and any(data is last[0] for data in self.under_way) and not self.closed:
            await asyncio.sleep(HOP)

    def send(self, message):
        if not self.closed:
            self._post(msgspec.msgpack.encode(message))

    def _post(self, data):
        self.under_way.append(data)
        asyncio.get_running_loop().call_later(HOP, self._deliver)

    def _deliver(self):
        if self.blocked():
            asyncio.get_running_loop().call_later(0.2, self._deliver)
        else:
            self.peer.inbox.put_nowait(self.under_way.pop(0))

    async def receive(self):
        if not self.closed and (data := await self.inbox.get()) and not self.closed:
            self.seen.append(self.decoder.decode(data))
            return self.seen[-1]
        self.closed = self.closed or "the other end hung up"
        raise Closed(self.closed)

    def close(self, reason):
        if not self.closed:
            self.closed = reason
            self.inbox.put_nowait(None)
            self._post(None)


class Controller:
    """Stands in for a replica. One without a quorum may still believe that it leads, and then never answers."""

    def __init__(self, world, name):
        self.world, self.name, self.member_id, self.state = world, name, name, State()
        self.leading, self.term, self.quorum, self.applied = False, 0, True, 0
        self.silent, self.events, self.stored, self.saved = {}, [], {}, set()
        self.hub = Hub(self, self.feed)

    def listen(self, listener):
        self.listener = listener

    def wall(self):
        return EPOCH_START + now()

    def feed(self, events):
        self.events += events
        self.silent |= {event.name: event.silent for event in events if isinstance(event, WorkerSilence)}

    def lead(self, leading):
        if leading != self.leading:
            self.leading = leading
            self.listener.leadership(leading)
            self.feed(self.hub.soft_state())

    def catch_up(self):
        results = None
        for time, level, call in self.world.log[self.applied :]:
            results, changes = apply_calls(self.state, time, 0.0, [call], level)
            assert not changes.faults, changes.faults
            self.stored |= changes.texts
            self.applied += 1
            self.listener.applied(self.applied, changes)
        return results and results[0]

    def unsaved_texts(self, names):
        return {name: self.stored[name] for name in names if name not in self.saved}

    async def texts(self, names):
        await asyncio.sleep(HOP)
        return {name: self.stored[name] for name in names}

    def propose(self, call):
        future = asyncio.get_running_loop().create_future()
        self.world.proposed.append((self, self.term, call, future))
        asyncio.get_running_loop().call_later(self.world.commit_delay, self.world.commit_next)
        return future

    async def barrier(self):
        await asyncio.sleep(COMMIT)
        while self.leading and not self.quorum:
            await asyncio.sleep(0.1)
        if not self.leading:
            raise Unavailable("not the leader")


class Keeper:
    """The keeper's real decisions. Its processes run until they are ended, and die `kill_delay` after a signal."""

    def __init__(self, world, name):
        self.world, self.name, self.boot = world, name, "boot-1"
        self.ledger = JournalState(id=f"journal-{next(world.numbers)}")
        self.running, self.launches, self.kill_delay = {}, [], 0.01
        self.machine = self.news = self.timer = None
        self.sick, self.stuck = "", False
        self.prolog, self.preparing = 0.0, {}
        self.version, self.level = __version__, LEVEL

    async def connect(self):
        await asyncio.sleep(HOP)
        if self.machine and not (self.running or self.preparing):
            self.version, self.level = __version__, LEVEL
        if self.machine is None:
            self.machine = machine.KeeperMachine(self.name, self.boot, self.ledger)
        self.news, ledger = asyncio.Queue(), self.ledger
        said = {"sick": self.sick, "prolog": bool(self.prolog), "version": self.version, "level": self.level}
        said |= {"assignments": self.machine.assignments(), "forgotten": tuple(ledger.forgotten)}
        hello = KeeperHello(ledger.id, self.boot, self.machine.held(), ledger.epoch, ledger.term, **said)
        self.turn()
        return hello

    def send(self, order):
        if self.machine:
            self.machine.receive(order, now())
            self.turn()

    async def receive(self):
        if news := await self.news.get():
            return news
        raise KeeperGone("the keeper has ended")

    async def call(self, request):
        await asyncio.sleep(request.wait)
        return Output(self.name.encode())

    async def usage(self, gpus=()):
        while self.stuck:
            await asyncio.sleep(1)
        return tuple(AttemptUsage(*key, mem_mb=7) for key in self.running)

    def close(self):
        pass

    def die(self):
        self.machine = None
        self.running.clear()
        self.preparing.clear()
        self.news.put_nowait(None)

    def end(self, key, code=0, **fields):
        if self.running.pop(key, None) or self.preparing.pop(key, None):
            self.machine.gone(key, machine.Result(exit_code=code, **fields), now())
            self.turn()

    def pass_prolog(self, key):
        if key in self.preparing:
            self.machine.prepared(key, now())
            self.turn()

    def turn(self):
        if self.machine is None:
            return
        loop = asyncio.get_running_loop()
        self.machine.tick(now() + 1e-6)
        while effects := self.machine.take():
            for effect in effects:
                self._do(effect, loop)
        if self.timer:
            self.timer.cancel()
        self.timer = loop.call_at(min(self.machine.next_due(), now() + 3600), self.turn)

    def _do(self, effect, loop):
        match effect:
            case machine.Write():
                self.machine.synced(effect.ticket, now())
            case machine.Launch():
                self.preparing[effect.assignment.key] = effect
                if self.prolog:
                    loop.call_later(self.prolog, self.pass_prolog, effect.assignment.key)
                else:
                    self.machine.prepared(effect.assignment.key, now())
            case machine.Proceed():
                if launch := self.preparing.pop(effect.key, None):
                    self.running[effect.key] = launch
                    self.launches.append(effect.key)
                    self.machine.started(effect.key, 20_000 + effect.key[0], now())
            case machine.Halt():
                loop.call_later(self.kill_delay, self.end, effect.key, 137)
            case machine.Send() | machine.Pause():
                self.world.signals.append(effect)
            case _:
                self.news.put_nowait(effect)


class Worker:
    def __init__(self, world, name, facts, addresses):
        self.world, self.name, self.facts, self.addresses = world, name, facts, addresses
        self.keeper = Keeper(world, name)
        self.cut_from, self.ends, self.remembered, self.key, self.skew = set(), [], (), "key", 0.0

    def start(self):
        rng = random.Random(next(self.world.numbers))
        self.agent = Agent(self.keeper, self.facts, wall=lambda: EPOCH_START + now() + self.skew, clock=now, rng=rng)
        self.finder = Finder(
            self.addresses, self.dial, self.agent.serve, remembered=self.remembered, remember=self.remember, rng=rng
        )
        self.tasks = [self.world.spawn(self.agent.run()), self.world.spawn(self.finder.run())]
        return self

    def remember(self, addresses):
        self.remembered = addresses

    async def stop(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.wait(self.tasks)

    def cut(self, *names):
        self.cut_from = set(names or self.world.controllers)

    def heal(self):
        self.cut_from = set()

    def seen(self, kind):
        return [message for end in self.ends for message in end.seen if isinstance(message, kind)]

    @contextlib.asynccontextmanager
    async def dial(self, address):
        name = address.partition(":")[0]
        await asyncio.sleep(HOP)
        while name in self.cut_from:
            await asyncio.sleep(1)
        near, far = End(Down, lambda: name in self.cut_from), End(Up, lambda: name in self.cut_from)
        near.peer, far.peer = far, near
        self.ends.append(near)
        serving = self.world.spawn(
            self.world.controllers[name].hub.serve(CertifiedNode("worker", self.name, self.key), far)
        )
        serving.add_done_callback(lambda _: far.close("done"))
        try:
            yield near
        finally:
            near.close("done")


class World:
    def __init__(self, level=LEVEL, **cluster):
        self.level = level
        self.log, self.proposed, self.tasks, self.signals = [], [], [], []
        self.numbers, self.term, self.commit_delay = itertools.count(1), 0, COMMIT
        self.controllers = {name: Controller(self, name) for name in ("c1", "c2", "c3")}
        for controller in self.controllers.values():
            self.spawn(controller.hub.run())
        self.elect("c1")
        self.commit(ApplyConfig(Config(cluster=Cluster(**cluster))))

    def spawn(self, work):
        self.tasks.append(asyncio.create_task(work))
        return self.tasks[-1]

    @property
    def state(self):
        return self.leader.state

    @property
    def hub(self):
        return self.leader.hub

    def elect(self, name):
        """A former leader hears of it only if it has a quorum."""
        self.term += 1
        self.leader = self.controllers[name]
        self.leader.quorum = True
        for controller in self.controllers.values():
            if controller.quorum:
                controller.lead(False)
                controller.term = self.term
                controller.catch_up()
        self.leader.lead(True)

    def commit(self, command, user=""):
        call = held_back(Call(command, user, admin=bool(user)), self.level)
        self.log.append((self.leader.wall(), self.level, msgspec.json.decode(msgspec.json.encode(call), type=Call)))
        results = {name: each.catch_up() for name, each in self.controllers.items() if each.quorum}
        return results[self.leader.name]

    def commit_next(self):
        controller, term, call, future = self.proposed.pop(0)
        sound = controller is self.leader and controller.quorum and term == self.term
        result = self.commit(call.command) if sound else None
        if future.done():
            return
        if sound:
            future.set_result(result)
        else:
            future.set_exception(Unavailable("no quorum"))
            future.exception()

    def commands(self, kind=object):
        return [call.command for *_, call in self.log if isinstance(call.command, kind)]

    def worker(self, name="w1", facts=None, addresses=("c1:1", "c2:1", "c3:1")):
        return Worker(self, name, facts or Facts(cpus=5000, mem_mb=1024), addresses)

    async def join(self, name="w1", **options):
        worker = self.worker(name, **options).start()
        await until(lambda: self.usable(name))
        return worker

    def usable(self, name="w1"):
        return self.leader.silent.get(name) is False

    def run(self, *hosts, env="", user="ann", **spec):
        """Submits a job and dispatches it. Returns its id."""
        blobs = {f"hash-{len(env)}-{env[:20]}": env} if env else {}
        submission = Submission(JobSpec(command=("true",), tasks=len(hosts) or 1, **spec), next(iter(blobs), ""))
        result = self.commit(Submit((submission,), blobs), user)
        assert isinstance(result, Done), result
        self.dispatch(result.ids[0], *hosts)
        return result.ids[0]

    def dispatch(self, job, *hosts):
        claim = self.commit(Claim("test")).version
        allocation = Allocation(tuple(Share(host, 1, 1) for host in hosts or ("w1",)))
        decision = Dispatch(job, len(self.job(job).attempts) + 1, allocation, revision=self.job(job).revision)
        result = self.commit(Decide(claim, 0, self.state.config_version, (decision,)))
        assert isinstance(result, Done), result

    def job(self, job):
        return self.state.jobs[job]


def simulated(**cluster):
    """Turns `async def scenario(world)` into a test, under these settings of the config's `[cluster]`."""

    def decorate(scenario):
        async def main():
            crashes = []
            asyncio.get_running_loop().set_exception_handler(lambda _, context: crashes.append(context))
            world = World(**cluster)
            await scenario(world)
            validate_state(world.state)
            assert not crashes
            for task in world.tasks:
                assert not task.done() or task.cancelled() or task.result() is None

        def test(caplog):
            with asyncio.Runner(loop_factory=VirtualLoop) as runner:
                runner.run(main())
            assert not [record for record in caplog.records if record.exc_info]

        return test

    return decorate


async def started(world, worker, *hosts, **spec):
    job = world.run(*hosts, **spec)
    await until(lambda: (job, 1) in worker.keeper.running)
    return job
