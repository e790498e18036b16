"""A replica through elections, restarts, damage and moves."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from hasched.controller.replication import proposals
from hasched.controller.replication.addresses import AddressBook
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service.base import Caller
from hasched.controller.service.jobs import JobService
from hasched.controller.service.submit import Submitter
from hasched.model.api.jobs import SubmitRequest
from hasched.model.commands import Audit, Call, Control, Refusal, RequestKey, Selector
from hasched.model.errors import Invalid
from hasched.model.jobs import Dependency, JobSpec
from hasched.persistence.disk import SNAPSHOT_FILE
from hasched.state import store
from hasched_storage.errors import DiskFull
from tests.controller.replication.group import ONE_JOB, in_group, place, settings_of, until


@pytest.fixture(autouse=True)
def keep_none(monkeypatch):
    monkeypatch.setattr(store, "KEEP_ENDED", 0)


async def archive_a_job(leader):
    (id_,) = (await leader.commit(ONE_JOB, "alice")).ids
    await leader.commit(Control("cancel", Selector((id_,))), "alice")
    await asyncio.sleep(2)
    return id_


async def damage_the_history(group, leader):
    id_ = await archive_a_job(leader)
    with closing(sqlite3.connect(group.folder / leader.name / SNAPSHOT_FILE)) as file, file:
        assert file.execute("UPDATE history SET record = replace(record, 'alice', 'clice')").rowcount == 1
    return id_


async def submit_after(replica, id_):
    spec = JobSpec(command=("true",), after=(Dependency(id_, "ended"),))
    return await Submitter(replica).submit(Caller("alice", "user"), SubmitRequest(jobs=(spec,)))


@in_group
async def test_calls_share_entries_and_apply_in_their_order(group):
    leader = await group.bootstrap()
    before = leader.applied
    results = await asyncio.gather(*(leader.propose(Call(ONE_JOB, "alice")) for _ in range(600)))
    assert [result.ids for result in results] == [(id_,) for id_ in range(1, 601)]
    assert leader.applied - before < 20
    await group.settle()


@in_group
async def test_calls_beyond_the_bounds_are_refused_and_change_nothing(group, monkeypatch):
    leader = await group.bootstrap(("c1",))
    assert isinstance(await leader.commit(Audit("x", "x" * proposals.MAX_CALL_BYTES)), Refusal)
    monkeypatch.setattr(leader._proposals._room, "each", 10_000)
    results = await asyncio.gather(*(leader.propose(Call(ONE_JOB, "alice")) for _ in range(50)), return_exceptions=True)
    shed = [each for each in results if isinstance(each, Unavailable)]
    assert shed and not any(each.maybe_applied for each in shed)
    assert leader.state.next_id - 1 == len(results) - len(shed) > 0


@in_group
async def test_a_cut_off_leader_answers_nothing_and_a_retry_applies_once(group):
    old, key = await group.bootstrap(), RequestKey("k", "digest")
    group.hub.blocked |= {(name, old.name) for name in group.others(old)}
    write, read = await asyncio.gather(old.commit(ONE_JOB, "alice", key=key), old.barrier(), return_exceptions=True)
    assert isinstance(read, Unavailable) and write.maybe_applied and not old.leading

    new = await group.leader()
    assert new.state.next_id == 2
    assert (await new.commit(ONE_JOB, "alice", key=key)).ids == (1,)
    group.hub.heal()
    await group.settle()
    assert old.state.next_id == 2


@in_group
async def test_a_member_whose_snapshot_cannot_be_written_leaves_and_loses_nothing(group, monkeypatch):
    def full(*_):
        raise DiskFull("the disk is full")

    leader = await group.bootstrap()
    with monkeypatch.context() as patch:
        patch.setattr(leader.disk, "write", full)
        id_ = await archive_a_job(leader)
        await until(lambda: leader.problem == "the disk is full")
        await (await group.leader()).commit(ONE_JOB, "alice")
    await group.settle()
    assert leader.history.job(id_).state == "cancelled" and not group.set_aside(leader.name)


@pytest.mark.parametrize("read", [lambda replica, id_: JobService(replica, None).find(id_), submit_after])
@in_group
async def test_damage_that_a_reader_finds_is_rebuilt_with_no_restart(group, read):
    old = await group.bootstrap()
    id_ = await damage_the_history(group, old)
    with pytest.raises(Unavailable, match="is damaged"):
        await read(old, id_)
    await until(lambda: group.set_aside(old.name))
    await group.settle()
    assert old.history.job(id_).user == "alice"


@in_group
async def test_a_damaged_member_hands_over_and_votes_until_it_can_be_spared(group):
    old = await group.bootstrap()
    id_ = await damage_the_history(group, old)
    away, heir = group.others(old)
    await group.stop(away)
    with pytest.raises(Unavailable):
        await JobService(old, None).find(id_)
    await asyncio.sleep(10)
    assert (await group.leader()).name == heir and not group.set_aside(old.name)
    assert [view.name for view in group.members[heir].views() if view.info and view.info.damaged] == [old.name]
    await group.replicas[heir].commit(ONE_JOB, "alice")

    group.start(away)
    await until(lambda: group.set_aside(old.name))
    await group.settle()


@in_group
async def test_damage_found_while_a_member_is_replaced_does_not_cost_the_quorum(group):
    old = await group.bootstrap()
    id_ = await damage_the_history(group, old)
    replaced = group.others(old)[0]
    await group.stop(replaced)
    shutil.rmtree(group.folder / replaced)
    group.start(replaced)
    await until(lambda: group.set_aside(old.name))
    await group.settle()
    assert [each.history.job(id_).user for each in group.replicas.values()] == ["alice"] * 3


@in_group
async def test_the_only_member_keeps_its_damaged_files_and_serves(group):
    only = await group.bootstrap(("c1",))
    id_ = await damage_the_history(group, only)
    with pytest.raises(Unavailable):
        await JobService(only, None).find(id_)
    await asyncio.sleep(10)
    assert only.damage and (await only.commit(ONE_JOB, "alice")).ids


@in_group
async def test_a_dependency_that_the_history_has_dropped_is_named(group):
    leader = await group.bootstrap(("c1",))
    id_ = await archive_a_job(leader)
    assert (await submit_after(leader, id_)).ids
    with leader.disk.snapshots.file.writing() as writer:
        writer.connection.exec_driver_sql("DELETE FROM history")
    with pytest.raises(Invalid, match=f"there is no job {id_} any more"):
        await submit_after(leader, id_)


@in_group
async def test_a_first_member_is_recorded_only_once_it_has_stored_an_entry(group):
    leader = await group.bootstrap(start=("c1", "c2"))
    group.hub.tap = lambda sender, receiver, message: None if receiver == "c3" else message
    late = group.start("c3")
    await asyncio.sleep(5)
    assert sorted(leader.state.members) == ["c1", "c2"]
    group.members["c3"].on_info(leader.name, group.members[leader.name].encode_info())

    group.hub.tap = None
    await until(lambda: "c3" in leader.state.members)
    group.members["c3"].on_info(leader.name, group.members[leader.name].encode_info())
    await asyncio.sleep(1)
    assert late.role == "follower" and not group.set_aside("c3")


@in_group
async def test_a_learned_address_outlasts_a_restart_but_not_an_edit_of_the_settings(group):
    await group.bootstrap()
    await group.stop("c2")
    group.start("c2", c2=place("new"))
    await asyncio.sleep(3)
    await group.stop("c1", "c2")
    group.start("c1")
    assert group.members["c1"].addresses("c2") == place("new")

    folder = group.folder / "c1"
    assert AddressBook(settings_of("c1", c2=place("edited")), folder)["c2"] == place("edited")
    assert AddressBook(replace(settings_of("c1"), pin_addresses=True), folder)["c2"] == place("c2")
    (folder / "moved.json").write_bytes(b"\xff{")
    assert AddressBook(settings_of("c1"), folder)["c2"] == place("c2")
