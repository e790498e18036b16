"""The leader holds back until every controller supports a level."""

import asyncio
import sqlite3
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from hasched.model.cluster import Facts
from hasched.model.commands import Done, Entry, Register, Submission, Submit
from hasched.model.jobs import JobSpec
from hasched.model.levels import LEVEL
from hasched.persistence.disk import SNAPSHOT_FILE
from hasched_raft import Halt
from tests.controller.replication.group import ONE_JOB, THREE, in_group, until


class NewerSpec(JobSpec, frozen=True, kw_only=True):
    image: str = ""


def pass_for_level_1(members):
    own_info = members.own_info
    members.own_info = lambda: replace(own_info(), member=replace(own_info().member, level=1))


def file_version(group, name):
    with closing(sqlite3.connect(group.folder / name / SNAPSHOT_FILE)) as file:
        return file.execute("PRAGMA user_version").fetchone()[0]


@in_group
async def test_the_level_rises_only_once_every_controller_has_it(group):
    leader = await group.bootstrap(start=THREE[:2], level=1)
    register = Register("w1", Facts(4, 100, level=LEVEL), "journal", "boot")
    for _ in ("never seen", "seen to be old"):
        await asyncio.sleep(10)
        assert await leader.commit(register) == Done()
        assert (leader.state.level, leader.state.workers["w1"].facts, file_version(group, "c1")) == (
            1,
            Facts(4, 100),
            1,
        )
        if "c3" not in group.replicas:
            group.start("c3")
            pass_for_level_1(group.members["c3"])
    del group.members["c3"].own_info
    await until(lambda: all(each.state.level == LEVEL for each in group.replicas.values()))
    await leader.commit(register)
    assert leader.state.workers["w1"].facts == register.facts
    await until(lambda: [file_version(group, name) for name in THREE] == [LEVEL] * 3)
    await group.settle()


@pytest.mark.parametrize("spec", [JobSpec(command=("x",), time_limit=1e12), NewerSpec(command=("x",), image="i")])
@in_group
async def test_what_no_replica_could_read_never_enters_the_log(group, spec):
    leader = await group.bootstrap()
    await asyncio.sleep(5)
    before = leader.applied
    assert (await leader.commit(Submit((Submission(spec),)), "alice")).code == "invalid"
    assert leader.applied == before
    assert (await leader.commit(ONE_JOB, "alice")).ids == (1,)


@in_group
async def test_a_replica_stops_at_an_entry_of_a_later_level_and_again_when_restarted(group):
    leader = await group.bootstrap(("c1",))
    applied = leader.applied
    leader.node.propose(msgspec.json.encode(Entry(LEVEL + 1, 0.0, 0.0, []))).cancel()
    for _ in range(2):
        with pytest.raises(Halt, match=f"cannot read entry {applied + 1} .* level {LEVEL + 1}.*upgrade"):
            await group.ended("c1")
        assert not group.set_aside("c1")
        group.start("c1")
    with pytest.raises(Halt):
        await group.ended("c1")
