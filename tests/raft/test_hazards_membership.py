"""Changes of membership: each rule of `hasched_raft.membership`, and what goes wrong without it."""

import asyncio
from contextlib import suppress

import pytest

from hasched_raft import ChangeRefused, Limits, Membership, NotLeader, RaftError
from hasched_raft.changes import Change
from hasched_raft.leading import Leadership
from hasched_raft.membership import MembershipLog
from hasched_raft.messages import Append, HandOver
from hasched_raft.rejoin import Rejoin
from tests.raft.cluster import require, simulated
from tests.raft.hazard import STUBBORN, always, hazard

LOST = "acknowledged entry was lost"


async def try_to(cluster, leader, **what):
    """Leaves the change under way if it is neither made nor refused soon."""

    async def change():
        with suppress(RaftError):
            await cluster.change(leader, **what)

    await asyncio.wait([asyncio.create_task(change())], timeout=1.2)


def keep_entries_from(cluster, leader, names):
    for name in names:
        cluster.watch(Append, sender=leader, to=name, drop=True)


@hazard((Leadership, "_has_committed", always(True)), shows=f"{LOST}|diverged", names="abcd")
async def test_a_new_leader_commits_an_entry_before_it_makes_a_change(cluster):
    """Else {a, c} are a majority after a's change, and {b, d} after b's."""
    await cluster.elect("a")
    keep_entries_from(cluster, "a", "bcd")
    await try_to(cluster, "a", remove="d")
    cluster.isolate("a")
    keep_entries_from(cluster, "b", "c")
    cluster.deliver("a", "b", HandOver(cluster["a"].term))
    await cluster.leader("b")
    await try_to(cluster, "b", remove="c")
    cluster.crash("b", "d")
    cluster.heal()
    await cluster.commit(await cluster.until(lambda: cluster["c"].leader == "a" and "a", "a to lead again"))
    await cluster.start("b", "d")
    await cluster.settle()


@hazard((Leadership, "_last_change_is_committed", always(True)), shows=LOST, names="abcde")
async def test_a_change_waits_for_the_last_one(cluster):
    await cluster.elect("a")
    keep_entries_from(cluster, "a", "cde")
    await try_to(cluster, "a", remove="e")
    await try_to(cluster, "a", remove="d")
    cluster.crash("a", "b")
    await cluster.commit(await cluster.leader())
    await cluster.start("a", "b")
    cluster.heal()
    await cluster.settle()


async def commit_with_only(cluster, leader, other):
    cluster.isolate(leader, other)
    await asyncio.wait([cluster.propose(leader)])
    cluster.heal()
    await cluster.settle()


@hazard((MembershipLog, "truncated", always(None)), shows="d has been removed", names="abcd")
async def test_a_change_that_is_truncated_is_undone(cluster):
    await cluster.elect("a")
    keep_entries_from(cluster, "a", "bcd")
    await try_to(cluster, "a", remove="d")
    assert cluster["a"].members == ("a", "b", "c")
    cluster.isolate("a")
    await cluster.commit(await cluster.leader("bcd"))
    cluster.heal()
    await cluster.until(lambda: cluster["a"].applied == cluster["b"].applied, "a to catch up")
    await cluster[await cluster.leader()].transfer("a")
    await commit_with_only(cluster, "a", "b")


def forget_the_snapshots_members(self, index, tail_kept):
    self._held = [(index, self._held[0][1]), *(each for each in self._held if tail_kept and each[0] > index)]


async def grow_to_five(cluster):
    await cluster.elect("a")
    return await cluster.add("a", "d"), await cluster.add("a", "e")


FORGET = {"shows": "not in its log", "limits": Limits(tail_entries=0)}


@hazard((MembershipLog, "loaded", forget_the_snapshots_members), **FORGET)
async def test_a_change_reaches_a_member_inside_a_snapshot(cluster):
    await cluster.elect("a")
    cluster.crash("c")
    await grow_to_five(cluster)
    await cluster.settle()
    cluster.compact("a")
    await cluster.start("c")
    await cluster.elect("c")
    assert cluster.machines["c"].installs == 1
    await commit_with_only(cluster, "c", "a")


@hazard((MembershipLog, "loaded", forget_the_snapshots_members), **FORGET)
async def test_a_change_outlasts_the_trimming_of_the_log_and_a_restart(cluster):
    await grow_to_five(cluster)
    await cluster.settle()
    cluster.compact("c")
    await asyncio.sleep(0.1)
    cluster.crash("c")
    await cluster.start("c")
    await cluster.elect("c")
    await commit_with_only(cluster, "c", "a")


@hazard((Rejoin, "_memberships", lambda self: [self._context.membership]), shows=f"{LOST}|diverged", timing=STUBBORN)
async def test_an_empty_disk_asks_the_present_members_and_not_those_it_was_started_with(cluster):
    """a and b are all the others that c is told of, and neither knows that c has helped to depose a."""
    d, e = await grow_to_five(cluster)
    await cluster.settle()
    cluster.isolate("a", "b")
    await cluster.commit(await cluster.leader(("c", d, e)), 3)
    cluster.wipe("c")
    cluster.heal()
    cluster.isolate(d, e)
    await cluster.start("c")
    await asyncio.wait([cluster.propose("a")])
    cluster.heal()
    await cluster.settle()


@hazard((Change, "_is_working", always(True)), shows="no progress")
async def test_a_change_that_leaves_no_working_majority_is_refused(cluster):
    await cluster.elect("a")
    cluster.crash("c", silently=True)
    await try_to(cluster, "a", remove="b")
    await cluster.commit("a")
    await asyncio.sleep(1)
    with pytest.raises(ChangeRefused, match=r"no working majority: 2 of a, c .* without c"):
        await cluster.change("a", remove="b")
    await cluster.change("a", remove="c")
    await cluster.commit("a")


@hazard((Membership, "retires", always(False)), shows="b to be told")
async def test_a_removed_member_is_told_and_is_not_taken_for_the_next_of_its_name(cluster):
    await cluster.elect("a")
    cluster.crash("b")
    await cluster.change("a", remove="b")
    assert await cluster.add("a", "b") == "b#2"
    term = cluster["a"].term
    await cluster.start("b")
    cluster.deliver("a", "b", HandOver(term))
    await cluster.until(lambda: cluster.is_told("b"), "b to be told", seconds=5)
    await cluster.commit("a")
    require((cluster["a"].role, cluster["a"].term) == ("leader", term), "the removed member caused an election")


@simulated(names="a")
async def test_a_learner_counts_for_nothing_until_it_has_caught_up(cluster):
    await cluster.commit(await cluster.leader(), 20)
    await cluster.change("a", add="b")
    await cluster.commit("a")
    assert await cluster.read("a")
    keep_entries_from(cluster, "a", ["b#1"])
    await cluster.start(*cluster.equip())
    with pytest.raises(ChangeRefused, match="b has not caught up"):
        await cluster.change("a", promote="b#1")
    cluster.heal()
    await cluster.settle()
    cluster.crash("a")
    await asyncio.sleep(5)
    assert (cluster["b#1"].role, cluster["b#1"].term) == ("follower", 1)
    await cluster.start("a")
    await cluster.settle()
    await cluster.change("a", promote="b#1")
    await cluster.elect("b#1")


@simulated(names="ab")
async def test_a_leader_hands_over_to_be_removed(cluster):
    await cluster.elect("a")
    with pytest.raises(NotLeader, match="handed over"):
        await cluster.change("a", remove="a")
    await cluster.change("b", remove="a")
    await cluster.until(lambda: cluster.is_told("a"), "a to be told", seconds=2)
    await cluster.commit("b")
    with pytest.raises(ChangeRefused, match="last voter"):
        await cluster.change("b", remove="b")


@simulated()
async def test_of_two_changes_at_once_the_second_is_told_to_try_again(cluster):
    await cluster.elect("a")
    first, second = await asyncio.gather(*(cluster.change("a", add=name) for name in "de"), return_exceptions=True)
    assert first.learners == ("d#1",)
    assert isinstance(second, ChangeRefused) and second.transient
    with pytest.raises(ValueError, match="goes through `change`"):
        cluster["a"].propose(b'[[2, ["a"], []], 0]')


@pytest.mark.parametrize(
    ("voters", "learners", "objection"),
    [
        ("a", "c#1", None),
        ("a b c#1", "", None),
        ("a b", "c#1 d#2", None),
        ("a", "", "one at a time"),
        ("a c#1", "", "one at a time"),
        ("a b d#2", "c#1", "starts as a learner"),
        ("a b", "c#1 d#1", "new version in its id"),
        ("a b", "c#1 a#2", "one name"),
        ("a", "b c#1", "cannot become a learner"),
    ],
)
def test_what_may_follow_a_membership(voters, learners, objection):
    new = Membership(2, tuple(voters.split()), tuple(learners.split()))
    found = Membership(1, ("a", "b"), ("c#1",)).objection_to(new)
    assert objection in found if objection else found is None
