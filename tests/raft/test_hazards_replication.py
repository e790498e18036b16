"""What the library alone gets wrong in replicating, applying and answering."""

import asyncio
import pickle

from msgspec.structs import replace

from hasched_raft import MAX_ENTRY_BYTES, ApplyFailed, Limits, NotLeader, OutcomeUnknown, library, requests
from hasched_raft.applier import Applier
from hasched_raft.driver import Driver
from hasched_raft.following import Following
from hasched_raft.leading import Leadership
from hasched_raft.member import Member
from hasched_raft.messages import Ack, Append, Heartbeat, HeartbeatAck
from hasched_raft.requests import InFlight
from tests.raft.cluster import require
from tests.raft.hazard import STUBBORN, always, hazard


def skip_nothing(self, append):
    self._verified = (0, 0)
    return append


@hazard(
    (Following, "_skip_held", skip_nothing),
    shows="acknowledged entry was lost",
    limits=Limits(batch_entries=5),
)
async def test_a_repeated_append_drops_nothing(cluster):
    await cluster.elect("a")
    cluster.isolate("c")
    cluster.watch(Heartbeat, to="b", drop=True)
    appends = cluster.watch(Append, to="b")
    await cluster.commit("a", 20)
    cluster.deliver("a", "b", appends[0])
    cluster.crash("a")
    cluster.heal()
    await cluster.settle()


@hazard(
    (Following, "_safe_commit", lambda self, commit: commit),
    shows="diverged: a applied another entry",
    limits=Limits(tail_entries=0),
)
async def test_a_deposed_leader_commits_nothing_that_it_has_not_verified(cluster):
    await cluster.elect("a")
    cluster.isolate("a")
    doomed = cluster.propose("a")
    leader = await cluster.leader("bc")
    await cluster.commit(leader, 5)
    cluster.compact("b", "c")
    cluster.heal()
    await cluster.settle()
    assert isinstance(doomed.exception(), OutcomeUnknown)
    assert cluster.machines["a"].installs == 1


def stock_hint(self, rejected):
    return min(self._context.journal.last_index, rejected.prev_index - 1)


def heed_every_rejection(self, peer, ack, now, on_ack=Leadership.on_ack):
    on_ack(self, peer, replace(ack, epoch=self.progress[peer].epoch), now)


@hazard(
    (Following, "_resume_after", stock_hint),
    (Leadership, "on_ack", heed_every_rejection),
    shows="no progress",
    limits=Limits(batch_bytes=65536),
)
async def test_a_follower_with_a_conflict_and_a_backlog_catches_up(cluster):
    await cluster.elect("a")
    cluster.isolate("a")
    cluster.propose("a")
    leader = await cluster.leader("bc")
    await cluster.commit(leader, 30, size=10_000)
    await cluster[leader].transfer()
    cluster.hub.delay = (0.05, 0.05)
    cluster.heal()
    await cluster.settle(seconds=5)


@hazard((Applier, "_apply", lambda self, *entry: (self._machine.apply(*entry), None)), shows="no progress")
async def test_an_exception_in_apply_does_not_block_the_log(cluster):
    await cluster.elect("a")
    for machine in cluster.machines.values():
        machine.raises[b"poison"] = KeyError("bug")
    poisoned = cluster["a"].propose(b"poison")
    await asyncio.wait([poisoned])
    error = poisoned.exception()
    await cluster.commit("a")
    await cluster.settle()
    assert isinstance(error, ApplyFailed)
    assert isinstance(error.__cause__, KeyError)


@hazard((Driver, "_call_back", lambda self: self.running and self._on_change()), shows="stopped taking part")
async def test_an_exception_in_a_callback_disturbs_nothing(cluster):
    cluster.on_change = lambda name: name in cluster.nodes and 1 / 0
    await cluster.commit(await cluster.leader())
    await cluster.settle()


@hazard((requests, "settle", lambda future, result, error: future.set_result(result)), shows="stopped taking part")
async def test_an_entry_whose_caller_has_gone_is_applied_once(cluster):
    await cluster.elect("a")
    cluster["a"].propose(b"unwanted").cancel()
    await cluster.settle()
    assert [data for _, data in cluster.referee.chosen].count(b"unwanted") == 1


def propose_with_membership_on(self, data, propose=library.Library.propose):
    self._engine.conf.dynamicMembershipChange = True
    self._engine._SyncObj__raftLastApplied = self._journal.commit
    return propose(self, data)


@hazard(
    (library.Library, "propose", propose_with_membership_on),
    # The adapter's own loops would trip over a removed peer, before the library can show its fault.
    (Leadership, "_commit", lambda self: self._context.library.advance_commit(self._context.journal.saved_index)),
    (
        Leadership,
        "_replicate",
        lambda self, *args, replicate=Leadership._replicate: (
            not self._context.library._engine.conf.dynamicMembershipChange and replicate(self, *args)
        ),
    ),
    shows="acknowledged on a minority",
)
async def test_no_entry_changes_the_members(cluster):
    await cluster.elect("a")
    cluster.isolate("a")
    removals = [cluster["a"].propose(b"\x02" + pickle.dumps(["rem", peer, library.Node(peer)])) for peer in "bc"]
    await asyncio.gather(*removals, cluster.propose("a"), return_exceptions=True)
    require(cluster["a"].role != "leader", "the leader went on alone")


@hazard((library, "SPLIT_BYTES", 65536), shows="stopped taking part")
async def test_large_entries_arrive_whole(cluster):
    await cluster.elect("a")
    await asyncio.wait([cluster.propose("a", size) for size in (131_040, MAX_ENTRY_BYTES, 10)])
    await cluster.settle()
    assert [len(data) for _, data in cluster.machines["c"].state[-3:]] == [131_040, MAX_ENTRY_BYTES, 10]


def ignore_old_terms(self, peer, message, now, check=Member._check_term):
    return check(self, peer, message, now) or isinstance(message, Ack)


@hazard((Member, "_check_term", ignore_old_terms), shows="acknowledged on a minority")
async def test_an_ack_from_an_earlier_term_counts_for_nothing(cluster):
    answers = cluster.watch(HeartbeatAck, sender="b")
    await cluster.elect("c")
    await cluster.elect("a")
    cluster.isolate("a")
    pending = cluster.propose("a")
    await asyncio.sleep(0.01)
    cluster.deliver("b", "a", Ack(cluster["a"].term - 1, True, cluster["a"].commit + 1, 0, answers[-1].boot, False))
    await asyncio.wait([pending])


async def lose_sight_of_a_proposal(cluster):
    """It is committed by the others, and comes back to its proposer inside a snapshot."""
    await cluster.elect("a")
    cluster.hub.blocked |= {("b", "a"), ("c", "a")}
    pending = cluster.propose("a")
    await asyncio.sleep(0.05)
    cluster.isolate("a")
    await cluster.commit(await cluster.leader("bc"), 3)
    cluster.compact("b", "c")
    cluster.heal()
    await cluster.settle()
    assert cluster.machines["a"].installs == 1
    await cluster.until(pending.done, "an answer")


@hazard(
    (InFlight, "abandon", always(None)),
    (InFlight, "expire", lambda self, now: self._deadlines.clear()),
    shows="waited in vain for an answer",
    limits=Limits(tail_entries=0),
)
async def test_a_proposal_covered_by_a_snapshot_gets_an_answer(cluster):
    await lose_sight_of_a_proposal(cluster)


@hazard((requests, "OutcomeUnknown", NotLeader), shows="refused proposal", limits=Limits(tail_entries=0))
async def test_a_change_of_leader_is_not_reported_as_a_refusal(cluster):
    await lose_sight_of_a_proposal(cluster)


@hazard(
    (Leadership, "_raise_match", lambda self, peer, index: self._context.library.acknowledge(peer, index)),
    shows="sent twice",
)
async def test_pipelining_sends_each_entry_once(cluster):
    await cluster.elect("a")
    cluster.hub.delay = (0.02, 0.02)
    appends = cluster.watch(Append, to="b")
    for _ in range(30):
        cluster.propose("a")
        await asyncio.sleep(0.005)
    await cluster.settle()
    require(sum(len(append.entries) for append in appends) == 30, "entries were sent twice")


@hazard((Leadership, "confirmed_round", 10**9), shows="stale read", timing=STUBBORN)
async def test_a_leader_that_was_replaced_serves_no_read(cluster):
    await cluster.elect("a")
    assert await cluster.read("a")
    cluster.isolate("a")
    await cluster.commit(await cluster.leader("bc"))
    assert cluster["a"].role == "leader"
    await cluster.read("a")
