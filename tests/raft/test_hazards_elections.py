"""What the library alone gets wrong in elections, and with a member that has lost its disk."""

import asyncio

from hasched_raft import LogState
from hasched_raft.election import Election
from hasched_raft.leading import Leadership
from hasched_raft.messages import Append, HandOver, Vote, VoteRequest
from hasched_raft.rejoin import Rejoin
from tests.raft import cluster as harness
from tests.raft.cluster import require
from tests.raft.hazard import STUBBORN, always, hazard


@hazard((Election, "_canvass", Election.stand), shows="needless election")
async def test_one_cut_link_causes_no_election(cluster):
    await cluster.elect("a")
    term = cluster["a"].term
    cluster.hub.cut("a", "c")
    await asyncio.sleep(10)
    cluster.heal()
    await cluster.settle()
    require({node.term for node in cluster.nodes.values()} == {term}, "there was a needless election")


@hazard((Leadership, "is_fit", always(True)), shows="to step down")
async def test_a_leader_that_is_cut_off_steps_down(cluster):
    await cluster.elect("a")
    cluster.isolate("a")
    await cluster.until(lambda: cluster["a"].role != "leader", "the leader to step down", seconds=2)


@hazard((Election, "_is_new_voter", always(True)), shows="elected by two of five", names="abcde")
async def test_a_repeated_vote_counts_once(cluster):
    await cluster.elect("a")
    cluster.isolate("d", "e")
    cluster.hub.repeats = 1
    cluster.deliver("a", "e", HandOver(cluster["a"].term))
    await asyncio.sleep(0.5)
    assert cluster["d"].term == cluster["e"].term > cluster["a"].term
    require(cluster["e"].role != "leader", "a leader was elected by two of five")


async def commit_without_c_then_lose_b(cluster):
    await cluster.elect("a")
    cluster.isolate("c")
    await cluster.commit("a", 3)
    cluster.wipe("b")


async def leave_b_and_c_alone_for_a_while(cluster):
    cluster.heal()
    await asyncio.sleep(10)
    await cluster.start("a")
    await cluster.settle()


@hazard((harness, "LogState", lambda rejoining: LogState()), shows="acknowledged entry was lost")
async def test_an_empty_disk_does_not_vote(cluster):
    """Without the remedy, a missing store is taken for a bootstrap one."""
    await commit_without_c_then_lose_b(cluster)
    cluster.crash("a")
    await cluster.start("b")
    await leave_b_and_c_alone_for_a_while(cluster)


@hazard(
    (Rejoin, "on_admit", lambda self, admit: self._context.journal.mark_rejoined()), shows="acknowledged entry was lost"
)
async def test_an_empty_disk_does_not_vote_before_it_has_caught_up(cluster):
    await commit_without_c_then_lose_b(cluster)
    cluster.hub.heal()
    cluster.watch(Append, drop=True)
    await cluster.start("b")
    await asyncio.sleep(1)
    assert cluster["b"].leader == "a"
    cluster.crash("a", "b")
    await cluster.start("b")
    await leave_b_and_c_alone_for_a_while(cluster)


def skip_asking(self, context, now, init=Rejoin.__init__):
    init(self, context, now)
    self.knows_term = True


@hazard((Rejoin, "__init__", skip_asking), shows="acknowledged entry was lost|diverged", timing=STUBBORN)
async def test_an_empty_disk_does_not_help_a_leader_that_it_deposed(cluster):
    await cluster.elect("a")
    cluster.isolate("a")
    await cluster.commit(await cluster.leader("bc"), 3)
    cluster.wipe("b")
    cluster.heal()
    cluster.isolate("c")
    await cluster.start("b")
    await asyncio.wait([cluster.propose("a")])
    cluster.heal()
    await cluster.settle()


@hazard((Leadership, "_forget", always(None)), shows="acknowledged on a minority", names="abcde")
async def test_the_leader_forgets_what_a_lost_disk_had_acknowledged(cluster):
    await cluster.elect("a")
    for name in "cde":
        cluster.watch(Append, to=name, drop=True)
    pending = cluster.propose("a")
    await asyncio.sleep(0.1)
    cluster.wipe("b")
    cluster.watch(Append, to="b", drop=True)
    await cluster.start("b")
    await cluster.until(lambda: cluster["b"].leader == "a", "b to follow")
    await asyncio.sleep(0.1)
    del cluster.rules[0]
    await asyncio.sleep(2)
    cluster.heal()
    await pending
    await cluster.settle()


async def use_a_forgotten_vote(cluster):
    """b votes for e and loses its disk; it rejoins without hearing of that term, and votes in it again for d."""
    await cluster.elect("a")
    term = cluster["a"].term
    cluster.isolate("b", "e")
    requests = cluster.watch(VoteRequest, sender="e")
    votes = cluster.watch(Vote, sender="b")
    cluster.deliver("a", "e", HandOver(term))
    await cluster.until(lambda: votes, "b to vote")
    await asyncio.sleep(0.01)
    cluster.wipe("b")
    cluster.heal()
    cluster.isolate("e")
    cluster.watch(Append, to="c", drop=True)
    await cluster.start("b")
    await cluster.until(lambda: cluster["b"].role == "follower", "b to rejoin")
    await asyncio.sleep(0.2)
    cluster.isolate("c")
    await cluster["a"].transfer("d")
    assert cluster["d"].term == cluster["e"].term == term + 1
    cluster.hub.blocked.remove(("c", "e"))
    cluster.deliver("e", "c", requests[0])
    await asyncio.sleep(0.1)


@hazard(
    (Election, "on_vote", lambda self, peer, vote, now, on_vote=Election.on_vote: on_vote(self, peer, vote, 0)),
    shows="two leaders",
    names="abcde",
)
async def test_votes_expire(cluster):
    await use_a_forgotten_vote(cluster)


def ask_at_once(self, context, now, init=Rejoin.__init__):
    init(self, context, now)
    self._late_from = now


@hazard((Rejoin, "__init__", ask_at_once), shows="two leaders", names="abcde")
async def test_an_empty_disk_outwaits_the_votes_that_it_forgot(cluster):
    await use_a_forgotten_vote(cluster)
