"""Replicas notice when their states differ, and the odd one out resyncs."""

import asyncio

import pytest
from msgspec.structs import replace

from hasched.controller.replication import members
from hasched.controller.replication.agreement import Agreement, Mark, outvoted
from tests.controller.replication.group import ONE_JOB, THREE, in_group, until


def test_the_newest_mark_that_can_be_compared_decides():
    agreement = Agreement()
    agreement.record(5, 50)
    for peer, marks in {"a": [(5, 50), (6, 99)], "b": [(5, 51), (6, 60)], "c": [(7, 70)]}.items():
        for mark in marks:
            agreement.hear(peer, Mark(*mark))
    assert (agreement.peers_that(agree=True), agreement.peers_that(agree=False)) == (("a",), ("b",))
    agreement.record(6, 60)
    assert (agreement.peers_that(agree=True), agreement.peers_that(agree=False)) == (("b",), ("a",))
    agreement.hear("a", None)
    assert agreement.peers_that(agree=False) == ()


@pytest.mark.parametrize(
    ("differing", "size", "odd"),
    [
        ({"a": ["b"], "b": ["a"]}, 3, True),
        ({"a": [], "b": []}, 3, False),
        ({"a": ["b"]}, 3, False),
        ({"a": ["b"], "b": ["a"]}, 5, False),
        ({"a": ["b", "c"], "b": [], "c": []}, 5, True),
        ({"a": []}, 2, False),
    ],
)
def test_only_a_majority_that_agrees_outvotes(differing, size, odd):
    assert outvoted(differing, size) == odd


def plant(replica):
    replica.state.put("jobs", 1, replace(replica.state.jobs[1], user="somebody else"))


@pytest.mark.parametrize("role", ["leader", "follower"])
@in_group
async def test_the_odd_one_out_resyncs_and_everybody_says_so(group, role):
    leader = await group.bootstrap()
    await leader.commit(ONE_JOB, "alice")
    await group.settle()
    await asyncio.sleep(5)
    assert not any(each.mismatches() for each in group.members.values())
    odd = leader.name if role == "leader" else group.others(leader)[0]
    plant(group.replicas[odd])
    await leader.commit(ONE_JOB, "alice")
    await until(lambda: group.set_aside(odd))
    await group.settle()
    await asyncio.sleep(5)
    assert [group.set_aside(name) for name in THREE] == [name == odd for name in THREE]
    assert {each.state.jobs[1].user for each in group.replicas.values()} == {"alice"}
    for each in group.members.values():
        (said,) = each.mismatches()
        assert f"the state of {odd} differed" in said


@in_group
async def test_two_that_differ_say_so_and_wait_for_the_third(group, monkeypatch):
    monkeypatch.setattr(members, "MISMATCH_SECONDS", 30.0)
    leader = await group.bootstrap()
    await leader.commit(ONE_JOB, "alice")
    await group.settle()
    odd, away = group.others(leader)
    await group.stop(away)
    plant(group.replicas[odd])
    await leader.commit(ONE_JOB, "alice")
    await asyncio.sleep(20)
    assert [f"{leader.name} and {odd} differ" in each for each in group.members[leader.name].mismatches()] == [True]
    assert not any(map(group.set_aside, THREE))
    group.start(away)
    await until(lambda: group.set_aside(odd))
    await group.settle()
    await until(lambda: not any(each.mismatches() for each in group.members.values()))
