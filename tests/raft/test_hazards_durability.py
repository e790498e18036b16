"""What the library alone gets wrong with disks and snapshots. The SQLite log's own share is in tests/storage."""

import asyncio

from msgspec.structs import replace

from hasched_raft import Limits, OutcomeUnknown
from hasched_raft.applier import Applier
from hasched_raft.driver import Driver
from hasched_raft.journal import Journal
from hasched_raft.leading import Leadership
from hasched_raft.messages import Ack, Chunk, ChunkAck, Heartbeat, Vote
from hasched_raft.outbox import Outbox
from hasched_raft.snapshots import Receiver, Sender
from tests.raft.cluster import require, simulated
from tests.raft.hazard import always, hazard

NO_TAIL = Limits(tail_entries=0, chunk_bytes=100)


def unsynced(kind, post=Outbox.post):
    return lambda self, peer, message: (
        self._free.append((peer, message)) if isinstance(message, kind) else post(self, peer, message)
    )


@hazard((Outbox, "post", unsynced(Ack)), shows="Ack before it was on disk")
async def test_entries_are_synced_before_they_are_acknowledged(cluster):
    await cluster.elect("a")
    asyncio.get_running_loop().work_delay = always(0.05)
    await cluster.commit("a")
    cluster.crash("a", "b", "c", silently=True)
    await cluster.start("b", "c")
    await cluster.settle()


@hazard((Outbox, "post", unsynced(Vote)), shows="Vote before it was on disk")
async def test_a_vote_is_synced_before_it_is_given(cluster):
    await cluster.elect("b")


def count_the_unsynced(self):
    self._context.library.advance_commit(self._context.journal.last_index)


@hazard(
    (Leadership, "_commit", count_the_unsynced),
    (Outbox, "applicable", property(lambda self: self._journal.commit)),
    shows="on a minority",
    names="a",
)
async def test_a_single_member_syncs_before_it_answers(cluster):
    await cluster.commit(await cluster.leader())


@hazard((Leadership, "_commit", count_the_unsynced), shows="replicas diverged")
async def test_a_leader_does_not_count_its_own_copy_before_that_is_synced(cluster):
    await cluster.elect("a")
    cluster.isolate("c")
    delays = iter([60.0])
    asyncio.get_running_loop().work_delay = lambda: next(delays, 0.001)
    last = cluster.disks["a"].log.state.last_index
    cluster.propose("a")
    await asyncio.sleep(0.5)
    assert [cluster.disks[name].log.state.last_index for name in "abc"] == [last, last + 1, last]
    cluster.crash("a", "b")
    cluster.heal()
    await cluster.start("a")
    await cluster.settle()


@simulated()
async def test_the_leader_syncs_while_its_followers_do(cluster):
    await cluster.elect("a")
    asyncio.get_running_loop().work_delay = always(0.1)
    began = cluster.now
    await cluster.commit("a")
    assert 0.1 < cluster.now - began < 0.11


def ignore_write_errors(self, write):
    writing = self._loop.run_in_executor(None, self._store.write, write.state, write.entries)
    writing.add_done_callback(lambda _: (writing.exception(), self._run(self.member.saved)))


@hazard((Driver, "_begin_write", ignore_write_errors), shows="on a minority", names="a")
async def test_a_failed_write_acknowledges_nothing(cluster):
    await cluster.settle()
    cluster.disks["a"].log.error = OSError("disk full")
    pending = cluster.propose("a")
    await asyncio.wait([pending])
    await asyncio.sleep(0.1)
    assert isinstance(pending.exception(), OutcomeUnknown)
    assert await cluster["a"].failed() is cluster.disks["a"].log.error


def start_over_unless_trimmed(self, snapshot, align=Journal.align):
    if self.base_index != snapshot.index:
        self.entries[:] = [(b"", *snapshot)]
        self.saved_index = self._taken_index = self.commit = snapshot.index
    align(self, snapshot)


@hazard((Journal, "align", start_over_unless_trimmed), shows="acknowledged entry was lost")
async def test_a_restart_between_saving_a_snapshot_and_trimming_the_log_keeps_the_tail(cluster):
    await cluster.elect("a")
    await cluster.commit("a", 3)
    await cluster.settle()
    cluster.machines["b"].save()
    cluster.isolate("c")
    await cluster.commit("a", 3)
    cluster.crash("a", "b")
    cluster.heal()
    await cluster.start("b")
    await cluster.settle()


def trim_what_is_applied(self, clock, run_slice=Applier.run_slice):
    run_slice(self, clock)
    self._member.compact(self.applied)


@hazard((Applier, "run_slice", trim_what_is_applied), shows="cannot start", names="a", limits=NO_TAIL)
async def test_the_log_is_not_trimmed_for_a_snapshot_that_is_still_being_written(cluster):
    await cluster.settle()
    for _ in range(3):
        await cluster.commit("a", 10)
    cluster.crash("a")
    await cluster.start("a")
    await cluster.settle()


async def leave_c_behind(cluster):
    await cluster.elect("a")
    cluster.crash("c")
    await cluster.commit("a", 50)
    cluster.compact("a")
    assert cluster["a"].log_entries == 0


@hazard((Receiver, "_verify", always(None)), shows="damaged snapshot", limits=NO_TAIL)
async def test_a_damaged_transfer_is_not_installed(cluster):
    damaged = []

    def damage_one(sender, receiver, message):
        if isinstance(message, Chunk) and message.offset == 200 and not damaged:
            damaged.append(message)
            return replace(message, data=message.data[::-1])
        return message

    await leave_c_behind(cluster)
    cluster.rules.append(damage_one)
    await cluster.start("c")
    await cluster.settle()
    assert damaged
    assert cluster.machines["c"].installs == 1


async def swallow_errors(self, received, position, install=Applier.install):
    try:
        await install(self, received, position)
    except ValueError:
        self._member.installed(position)
        self.applied = position.index


@hazard((Applier, "install", swallow_errors), shows="acknowledged entry was lost", limits=NO_TAIL)
async def test_a_snapshot_that_fails_to_load_is_not_acknowledged(cluster):
    await leave_c_behind(cluster)
    await cluster.start("c")
    cluster.machines["c"].install_errors = [ValueError("unreadable")] * 2
    await cluster.settle()


@hazard(
    # The guard asks too, of its floor at index 0, and no member would lead without that.
    (Journal, "covers", lambda self, snapshot: snapshot.index in (0, self.base_index)),
    shows="moved b back",
    limits=Limits(tail_entries=0),
)
async def test_a_snapshot_that_the_log_covers_is_not_installed(cluster):
    await leave_c_behind(cluster)
    chunks = cluster.watch(Chunk)
    await cluster.start("c")
    await cluster.settle()
    await cluster.commit("a", 5)
    await cluster.settle()
    cluster.deliver("a", "b", chunks[0])
    await asyncio.sleep(1)
    await cluster.settle()


@hazard(
    (Receiver, "_is_repeat", lambda self, chunk: not chunk.data),
    (Receiver, "_verify", always(None)),
    shows="damaged snapshot",
    limits=NO_TAIL,
)
async def test_lost_and_repeated_pieces_do_no_harm(cluster):
    await leave_c_behind(cluster)
    cluster.hub.delay, cluster.hub.repeats, cluster.hub.loss = (0.001, 0.02), 0.5, 0.1
    await cluster.start("c")
    await cluster.settle()
    assert len(cluster.machines["a"].copies) == 1


async def send_without_waiting(self, chunk, deliver=Sender._deliver):
    if not chunk.data:
        return await deliver(self, chunk)
    self._post(self._peer, chunk)
    return "open"


@hazard((Sender, "_deliver", send_without_waiting), shows="ran ahead", limits=NO_TAIL)
async def test_a_transfer_waits_for_its_receiver(cluster):
    await leave_c_behind(cluster)
    chunks = cluster.watch(Chunk)
    cluster.watch(ChunkAck, drop=True)
    await cluster.start("c")
    await asyncio.sleep(2)
    require({chunk.offset for chunk in chunks} == {0}, "the sender ran ahead")
    cluster.heal()
    await cluster.settle()


@hazard((Leadership, "oldest_needed", always(10**9)), shows="no progress", limits=NO_TAIL)
async def test_compaction_spares_what_a_transfer_needs(cluster):
    async def keep_busy():
        while True:
            await cluster.commit("a")
            cluster.compact("a")
            await asyncio.sleep(0.1)

    await leave_c_behind(cluster)
    await cluster.start("c")
    cluster.machines["c"].install_seconds = 2
    busy = asyncio.create_task(keep_busy())
    try:
        await cluster.until(lambda: cluster["c"].applied == cluster["a"].applied, "c to catch up", seconds=10)
    finally:
        busy.cancel()
    assert cluster.machines["c"].installs == 1


@hazard(
    (Journal, "reach_back", lambda self, index, entries, size: max(self.base_index, index - entries)),
    shows="too many bytes",
    limits=Limits(tail_bytes=25_000),
)
async def test_the_tail_is_bounded_in_bytes(cluster):
    await cluster.elect("a")
    await cluster.commit("a", 10, size=10_000)
    await cluster.settle()
    cluster.compact("a", "b")
    require(cluster["a"].log_bytes == cluster["b"].log_bytes == 20_000, "too many bytes stay in memory")


def hold_beats_too(self, peer, message):
    self._for_next_write.append((peer, message))


@hazard((Outbox, "post", hold_beats_too), shows="slow sync|no progress")
async def test_a_slow_sync_costs_no_election(cluster):
    await cluster.elect("a")
    heartbeats = cluster.watch(Heartbeat, to="b")
    asyncio.get_running_loop().work_delay = always(2.0)
    pending = cluster.propose("a")
    await asyncio.sleep(1.5)
    require(len(heartbeats) >= 9 and cluster["b"].leader == "a", "a slow sync held up the heartbeats")
    await pending
