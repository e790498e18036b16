"""Real nodes on a virtual clock, watched by a referee.

The referee sees every message, apply, change of role and answer to a caller, and notes whatever breaks a promise.
`simulate` raises the first such note as a Violation.
"""

import asyncio
import random
from dataclasses import dataclass, field

import msgspec

from hasched_raft import ChangeRefused, LogGap, LogState, Membership, NotLeader, Overloaded, RaftNode, Removed, messages
from hasched_raft.membership import member_id
from hasched_raft.memory import MemoryHub, MemoryLog, MemorySink, MemorySource, VirtualLoop


class Violation(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


def membership_in(data):
    return msgspec.json.decode(data, type=tuple[Membership, int])[0] if data.startswith(b"[[") else None


def last_membership(datas):
    return next(filter(None, map(membership_in, reversed(datas))), None)


@dataclass
class Disk:
    log: MemoryLog = field(default_factory=MemoryLog)
    snapshot: list = field(default_factory=list)

    def holds(self, index, term):
        state = self.log.state
        if index <= max(len(self.snapshot), state.base[0]):
            return True
        return index <= state.last_index and self.log.entries[index - state.base[0] - 1][2] == term


class History:
    """A machine whose state is every (term, data) so far. It trusts the bytes of a snapshot, so that damage shows."""

    def __init__(self, name, disk, referee):
        self.name, self.disk, self.referee = name, disk, referee
        self.state = list(disk.snapshot)
        self.copies = []
        self.installs = 0
        self.install_errors = []
        self.install_seconds = 0.01
        self.raises = {}

    @property
    def position(self):
        return len(self.state), self.state[-1][0] if self.state else 0

    in_entry = staticmethod(membership_in)

    def in_state(self):
        return last_membership([data for _, data in self.state])

    def apply(self, index, term, data):
        self.referee.expect(index == len(self.state) + 1, f"{self.name} applied entry {index} out of order")
        self.state.append((term, data))
        self.referee.applied(self.name, index, (term, data))
        if data in self.raises:
            raise self.raises[data]
        return index, term

    def save(self):
        # While a snapshot is being loaded, the disk is ahead of the state.
        if len(self.state) > len(self.disk.snapshot):
            self.disk.snapshot = list(self.state)
        return len(self.state)

    async def export_snapshot(self):
        state = self.disk.snapshot
        self.copies.append(MemorySource(msgspec.msgpack.encode(state), (len(state), state[-1][0])))
        return self.copies[-1]

    def receive_snapshot(self):
        self.copies.append(MemorySink())
        return self.copies[-1]

    async def install_snapshot(self, received, position):
        if self.install_errors:
            raise self.install_errors.pop()
        self.referee.expect(received.finished, "a snapshot was published before it was durable")
        self.referee.expect(position.index > len(self.state), f"a snapshot moved {self.name} back")
        intact = received.data == msgspec.msgpack.encode(self.referee.chosen[: position.index])
        self.referee.expect(intact, f"{self.name} installed a damaged snapshot")
        self.disk.snapshot = self.referee.chosen[: position.index]
        await asyncio.sleep(self.install_seconds)
        self.state = list(self.disk.snapshot)
        self.installs += 1


class Referee:
    def __init__(self, first):
        self.memberships = [first]
        """Those that are chosen."""
        self.complaints = []
        self.chosen = []
        self.leaders = {}
        self.acknowledged = {}
        self.last_acknowledged = 0
        self.refused = set()

    def expect(self, condition, complaint):
        if not condition:
            self.complaints.append(complaint)

    def speak(self):
        if self.complaints:
            raise Violation(self.complaints[0])

    def applied(self, name, index, entry):
        if index == len(self.chosen) + 1:
            self.chosen.append(entry)
            if new := membership_in(entry[1]):
                old = self.memberships[-1]
                is_next = new.version == old.version + 1 and len(set(old.voters) ^ set(new.voters)) <= 1
                self.expect(is_next, f"the members went from {old} to {new} in one step")
                self.memberships.append(new)
        elif self.chosen[index - 1 : index] != [entry]:
            what = "an acknowledged entry was lost" if index in self.acknowledged else "replicas diverged"
            self.complaints.append(f"{what}: {name} applied another entry {index}")
        self.expect(entry[1] not in self.refused, f"the refused proposal {entry[1]} was applied")

    def elected(self, name, term):
        self.expect(self.leaders.setdefault(term, name) == name, f"two leaders in term {term}")

    def sent(self, sender, receiver, message, disk):
        state = disk.log.state
        kept = state.term >= message.term
        if state.term == message.term:
            match message:
                case messages.Vote():
                    kept = state.voted_for == receiver
                case messages.VoteRequest():
                    kept = state.voted_for == sender
                case messages.Ack(accepted=True):
                    kept = state.last_index >= message.index
        self.expect(kept, f"{sender} sent {type(message).__name__} before it was on disk")


class Cluster:
    def __init__(self, names, rng, options):
        self.names = list(names)
        """Every member that there has been."""
        self.listed = dict.fromkeys(names, tuple(names))
        """The members that each is started with."""
        self.rng = rng
        self.options = options
        self.hub = MemoryHub(rng)
        self.hub.tap = self._tap
        self.referee = Referee(Membership(0, tuple(sorted(names))))
        self.disks = {name: Disk() for name in names}
        self.nodes = {}
        self.machines = {}
        self.rules = []
        """Each gets sender, receiver and message, and returns the message to pass on, or None."""
        self.on_change = lambda name: None
        self.strict_copies = True
        self.every_machine = []
        self.proposed = []
        """Every membership that a leader was asked for, after its term."""
        self._starting = set()
        self._stopping = []
        self._serial = 0

    def __getitem__(self, name):
        return self.nodes[name]

    @property
    def now(self):
        return asyncio.get_running_loop().time()

    async def start(self, *names):
        for name in names:
            # A member that was just added may be started from two sides.
            if name in self._starting or name in self.nodes:
                continue
            self._starting.add(name)
            disk = self.disks[name]
            machine = self.machines[name] = History(name, disk, self.referee)
            self.every_machine.append(machine)
            node = RaftNode(
                name,
                self.listed[name],
                disk.log,
                machine,
                self.hub.network(name),
                rng=random.Random(self.rng.random()),
                on_change=lambda name=name: self._changed(name),
                reader=machine,
                **self.options,
            )
            try:
                await node.start()
            except LogGap as error:
                raise Violation(f"{name} cannot start: {error}") from error
            finally:
                self._starting.remove(name)
            self.nodes[name] = node

    def _changed(self, name):
        if name in self.nodes and self[name].role == "leader":
            self.referee.elected(name, self[name].term)
        self.on_change(name)

    def crash(self, *names, silently=False):
        """A power cut: writes under way are lost."""
        for name in names:
            self._note_failure(name)
            node, disk = self.nodes.pop(name), self.disks[name]
            self.disks[name] = Disk(disk.log.after_power_cut(), disk.snapshot)
            self.hub.unplug(name, silently=silently)
            node._driver._halt("crashed")
            self._stopping.append(asyncio.ensure_future(node.stop()))

    def _note_failure(self, name):
        failure = self[name]._driver.failure
        injected = (None, self.disks[name].log.error, *self.machines[name].raises.values())
        was_removed = isinstance(failure, Removed) and self._is_retired(name)
        self.referee.expect(was_removed or failure in injected, f"{name} stopped taking part: {failure!r}")

    def _is_retired(self, name):
        """A removal may be committed on some disks, and not yet applied by anybody."""
        logged = (membership_in(entry[0]) for disk in self.disks.values() for entry in disk.log.entries)
        return any(each and each.retires(name) for each in (self.membership, *logged))

    @property
    def membership(self):
        return self.referee.memberships[-1]

    def is_told(self, name):
        """That it has been removed."""
        return isinstance(self[name]._driver.failure, Removed)

    async def change(self, leader, *, add=None, promote=None, remove=None):
        """One try, from the last membership that the leader holds. `add` is a name, and the others are ids."""
        old, self._serial = self[leader].membership, self._serial + 1
        voters = {*old.voters, promote} - {remove, None}
        learners = {*old.learners, add and member_id(add, old.version + 1)} - {promote, remove, None}
        new = Membership(old.version + 1, tuple(sorted(voters)), tuple(sorted(learners)))
        self.proposed.append((self[leader].term, new))
        data = msgspec.json.encode((new, self._serial))
        future = asyncio.ensure_future(self[leader].change(data))
        future.add_done_callback(lambda _: self._answered(future, data))
        await future
        return new

    def equip(self):
        """Gives an empty disk to each member that has been added, and returns those."""
        new = [name for name in self.membership.members if name not in self.disks]
        for name in new:
            self.names.append(name)
            self.listed[name] = self.membership.members
            self.wipe(name)
        return new

    async def add(self, leader, name):
        """Returns its id, once it votes."""
        await self.change(leader, add=name)
        (new,) = self.equip()
        await self.start(new)
        await self.until(lambda: self[new].role == "follower", f"{new} to catch up")
        await self.change(leader, promote=new)
        return new

    def wipe(self, name):
        if name in self.nodes:
            self.crash(name)
        self.disks[name] = Disk(MemoryLog(LogState(rejoining=True)))

    def compact(self, *names):
        for name in names:
            self[name].compact(self.machines[name].save())

    def isolate(self, *names):
        for name in names:
            for other in set(self.names) - set(names):
                self.hub.cut(name, other)

    def heal(self):
        self.hub.heal()
        self.rules.clear()

    def _tap(self, sender, receiver, data):
        message = messages.decode(data)
        self.referee.sent(sender, receiver, message, self.disks[sender])
        if isinstance(message, messages.VoteRequest | messages.Heartbeat) and sender in self.nodes:
            self._check_membership(sender)
        if not self.rules:
            return data
        for rule in self.rules:
            message = message and rule(sender, receiver, message)
        return message and messages.encode(message)

    def _check_membership(self, name):
        """Whoever stands or leads must count by what its own log and snapshot say."""
        node = self[name]
        journal, state = node._driver.member.journal, self.machines[name].state
        if self.proposed and len(state) >= journal.base_index:
            held = [data for _, data in state[: journal.base_index]] + [entry[0] for entry in journal.entries]
            right = last_membership(held) or self.referee.memberships[0]
            self.referee.expect(node.membership == right, f"{name} counts by a membership that is not in its log")

    def watch(self, kind, *, sender=None, to=None, drop=False):
        """A list that collects such messages from now on."""
        seen = []

        def rule(source, target, message):
            if isinstance(message, kind) and sender in (None, source) and to in (None, target):
                seen.append(message)
                return None if drop else message
            return message

        self.rules.append(rule)
        return seen

    def deliver(self, sender, receiver, message):
        self.hub.attached[receiver].listener.received(sender, messages.encode(message))

    def propose(self, name, size=0):
        """A proposal unlike any other, whose outcome the referee checks."""
        self._serial += 1
        data = (b"entry %d" % self._serial).ljust(size)
        future = self[name].propose(data)
        future.add_done_callback(lambda _: self._answered(future, data))
        return future

    def _answered(self, future, data):
        referee = self.referee
        if future.cancelled():
            return
        if isinstance(future.exception(), NotLeader | Overloaded | ChangeRefused):
            referee.refused.add(data)
        elif future.exception() is None:
            index, term = future.result()
            referee.acknowledged[index] = (term, data)
            referee.last_acknowledged = max(referee.last_acknowledged, index)
            # An ack may be on its way while its disk is wiped.
            copies = [
                name
                for name, disk in self.disks.items()
                if disk.holds(index, term) or (disk.log.state.rejoining and not self.strict_copies)
            ]
            # The leader may have counted by a change that came after the entry.
            in_force = last_membership([each for _, each in referee.chosen[:index]]) or referee.memberships[0]
            later = [each for (made_in, each) in self.proposed if made_in == term and each.version > in_force.version]
            is_safe = any(2 * len({*copies} & {*each.voters}) > len(each.voters) for each in (in_force, *later))
            referee.expect(is_safe, f"entry {index} was acknowledged on a minority of disks")

    async def commit(self, name, count=1, size=0):
        outcomes = await asyncio.gather(*(self.propose(name, size) for _ in range(count)), return_exceptions=True)
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        require(not errors, f"no progress: {errors[:1]}")

    async def read(self, name):
        """Whether the barrier passed."""
        node, floor = self[name], self.referee.last_acknowledged
        try:
            await node.read_barrier()
        except NotLeader:
            return False
        self.referee.expect(node.applied >= floor, f"a stale read on {name}")
        return True

    async def until(self, condition, what, seconds=30, every=0.01):
        deadline = self.now + seconds
        while not (value := condition()):
            self.referee.speak()
            require(self.now < deadline, f"no progress: waited in vain for {what}")
            await asyncio.sleep(every)
        return value

    async def leader(self, among=None):
        def find():
            return next((name for name in among or self.nodes if self[name].role == "leader"), None)

        return await self.until(find, "a leader")

    async def elect(self, name):
        await self.settle()
        await self[await self.leader()].transfer(name)
        await self.settle()

    async def settle(self, seconds=30):
        """Wait until every running member follows one leader and has applied its whole log; then compare them."""

        def is_quiet():
            nodes = [self[name] for name in self.nodes if name in self.membership.members]
            leader = next((node for node in nodes if node.role == "leader"), None)
            last = leader and leader._driver.member.journal.last_index
            return leader and all(
                (node.leader, node.applied) == (leader.name, last) and node.role != "rejoining" for node in nodes
            )

        await self.until(is_quiet, "the members to agree", seconds)
        await asyncio.sleep(0.01)
        for name in sorted(set(self.nodes) & set(self.membership.members)):
            state = self.machines[name].state
            require(state == self.referee.chosen[: len(state)], f"replicas diverged: {name} has another state")
            for index, entry in self.referee.acknowledged.items():
                require(state[index - 1 : index] == [entry], f"an acknowledged entry was lost: {name} lacks {index}")

    async def close(self):
        self.crash(*self.nodes)
        await asyncio.gather(*self._stopping)
        referee = self.referee
        referee.expect(not referee.refused & {data for _, data in referee.chosen}, "a refused proposal was applied")
        copies = [copy for machine in self.every_machine for copy in machine.copies]
        referee.expect(all(copy.closed for copy in copies), "a copy of a snapshot was not released")


def simulate(scenario, names="abc", seed=0, **options):
    """Run `await scenario(cluster)` on a newly bootstrapped cluster, and return the cluster."""
    cluster = Cluster(names, random.Random(seed), options)

    async def main():
        try:
            await cluster.start(*names)
            await scenario(cluster)
        finally:
            await cluster.close()
            # What the referee saw first is the cause of whatever else went wrong.
            cluster.referee.speak()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())
    return cluster


def simulated(names="abc", **options):
    """Turn a scenario into a test."""

    def decorate(scenario):
        def test():
            simulate(scenario, names, **options)

        test.__doc__ = scenario.__doc__
        return test

    return decorate
