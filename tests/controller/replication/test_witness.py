"""A controller that is started from an old copy of its folder, and makes a majority with one that lagged."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from hasched.controller.replication.witness import Witness
from hasched.controller.service import controllers
from hasched.model.api.controllers import AddControllerRequest
from hasched.model.cluster import Facts
from hasched.model.commands import AcceptLoss, Register
from hasched.model.watermarks import Lineage, TermStart, Watermark
from hasched.persistence.disk import DIVERGED, SNAPSHOT_FILE
from hasched.persistence.snapshots import Snapshots
from tests.controller.replication.group import ONE_JOB, in_group, place, settings_of, until
from tests.controller.replication.test_controllers import ADMIN


async def roll_back(group):
    """Jobs 1 and 2 are acknowledged by c1 and c2. All stop, and c2 gets its old folder. Returns c1's watermark."""
    leader = await group.bootstrap()
    await leader.commit(Register("w1", Facts(1, 1, level=2), "journal", "boot"))
    if leader.name != "c1":
        await leader.transfer("c1")
    await until(lambda: group.replicas["c1"].leading)
    await asyncio.sleep(3)
    await group.stop("c2")
    shutil.copytree(group.folder / "c2", group.folder / "old")
    group.start("c2")
    await group.settle()
    await group.stop("c3")
    for _ in range(2):
        await (await group.leader()).commit(ONE_JOB, "ann")
    await asyncio.sleep(1)
    seen = group.witnesses["c1"].watermark
    await group.stop("c1", "c2")
    shutil.rmtree(group.folder / "c2")
    (group.folder / "old").rename(group.folder / "c2")
    del group.witnesses["c2"]
    return seen


def show(group, watermark):
    for name in group.replicas:
        group.witnesses[name].hear("w1", watermark)


async def nobody_leads(group):
    terms = [each.term for each in group.replicas.values()]
    await asyncio.sleep(6)
    return terms == [each.term for each in group.replicas.values()] and not any(
        each.leader for each in group.replicas.values()
    )


@in_group
async def test_one_worker_that_knows_keeps_them_from_electing_until_the_intact_member_is_back(group):
    seen = await roll_back(group)
    group.start("c2"), group.start("c3")
    await asyncio.sleep(2)
    show(group, seen)
    assert await nobody_leads(group)
    said = group.replicas["c3"].why_not_leading()
    assert all(words in said for words in ("gone back in time", "w1 has seen", "Start c1.", "hasched recover"))
    group.start("c1")
    leader = await group.leader()
    await group.settle()
    assert (sorted(leader.state.jobs), (await leader.commit(ONE_JOB, "ann")).ids) == ([1, 2], (3,))
    assert not any(map(group.set_aside, group.names)) and leader.state.header.loss is None


@in_group
async def test_a_watermark_that_no_controller_made_stops_nothing(group):
    seen = await roll_back(group)
    group.start("c2"), group.start("c3")
    show(group, replace(seen, index=seen.index + 1))
    await group.leader()


@in_group
async def test_a_majority_that_nobody_warned_stops_if_it_has_issued_no_id_and_names_the_member_to_recover(group):
    await roll_back(group)
    group.start("c2"), group.start("c3")
    await group.leader()
    intact = group.start("c1")
    await asyncio.sleep(3)
    assert await nobody_leads(group)
    for each in group.replicas.values():
        assert each.why_not_leading().endswith("run `hasched recover --dir FOLDER` on c1")
    assert sorted(intact.state.jobs) == [1, 2] and not group.set_aside("c1")


@pytest.mark.parametrize("entries", [0, 50])
@in_group
async def test_one_that_has_issued_ids_goes_on_and_reports_the_loss_and_the_intact_files_are_kept(group, entries):
    seen = await roll_back(group)
    group.start("c2"), group.start("c3")
    leader = await group.leader()
    for _ in range(1 + entries):
        await leader.commit(ONE_JOB, "bob")
    await asyncio.sleep(2)
    intact = group.start("c1")
    await asyncio.sleep(6)
    loss = leader.state.header.loss
    assert (leader.leading, loss.witness, loss.first_id, loss.next_id) == (True, "c1", 1, 3)
    assert (await leader.commit(ONE_JOB, "bob")).ids[0] > 2
    assert [job.user for job in intact.state.jobs.values()] == ["ann"] * 2 and "stays out" in intact.why_not_leading()
    follower = next(each for each in group.replicas.values() if each.role == "follower" and each is not intact)
    await leader.transfer(follower.name)
    leader = await group.leader()
    assert not any(group.witnesses[name].problem for name in ("c2", "c3"))
    show(group, seen)
    assert "left as they are" in group.witnesses[leader.name].objection("w1")

    await leader.commit(AcceptLoss(), "root", admin=True)
    (kept,) = await until(lambda: list((group.folder / "c1" / DIVERGED).glob(f"*/{SNAPSHOT_FILE}")))
    await group.settle()
    with Snapshots(kept) as snapshots:
        assert [job.user for job in snapshots.load()[0].jobs.values()] == ["ann"] * 2
    assert (leader.state.header.loss, group.witnesses[leader.name].objection("w1")) == (None, "")
    assert await leader.transfer("c1") == "c1"


@in_group
async def test_a_single_controller_that_has_gone_back_steps_down_when_a_worker_tells_it(group):
    leader = await group.bootstrap(names=("c1",))
    await group.stop("c1")
    shutil.copytree(group.folder / "c1", group.folder / "old")
    group.start("c1")
    await (await group.leader()).commit(ONE_JOB, "ann")
    seen = group.witnesses.pop("c1").watermark
    await group.stop("c1")
    shutil.rmtree(group.folder / "c1")
    (group.folder / "old").rename(group.folder / "c1")
    leader = group.start("c1")
    await group.leader()
    assert (leader.term, leader.applied <= seen.index) == (seen.term, True)
    show(group, seen)
    assert await nobody_leads(group)


@pytest.mark.parametrize(("terms", "entries"), [(1, 1), (5, 6)], ids=["behind", "ahead"])
@in_group
async def test_an_old_copy_from_when_it_was_the_only_controller_does_not_stop_the_majority(group, terms, entries):
    await group.bootstrap(names=("c1",))
    await group.stop("c1")
    shutil.copytree(group.folder / "c1", group.folder / "old")
    group.start("c1")
    leader = await group.leader()
    parts = SimpleNamespace(replica=leader, settings=settings_of("c1", ("c1",)))
    for name in ("c2", "c3"):
        at = place(name)
        request = AddControllerRequest(name=name, url=at.url, raft=at.raft, link=at.link)
        group.start(name, added=(await controllers.add(parts, ADMIN, request, "secret", None)).added)
        await until(lambda name=name: name in leader.voters)
    await group.settle()
    await group.stop("c1", "c2", "c3")
    shutil.rmtree(group.folder / "c1")
    (group.folder / "old").rename(group.folder / "c1")
    del group.witnesses["c1"]
    for term in range(terms):
        # The group seeds by name, which would give both histories the same nonce.
        group.start("c1")._rng.seed(term)
        for _ in range(entries):
            await (await group.leader()).commit(ONE_JOB, "bob")
        seen = group.witnesses["c1"].watermark
        await group.stop("c1")
    for name in ("c2", "c3"):
        group.start(name, added=leader.state.header.controllers.get(name).added)
    await group.leader()
    show(group, seen)
    await asyncio.sleep(6)
    leader = await group.leader()
    assert (await leader.commit(ONE_JOB, "ann")).ids[0] >= seen.next_id
    assert leader.state.header.loss.witness == "w1"


@in_group
async def test_a_watermark_of_another_epoch_only_moves_the_ids_on(group):
    leader = await group.bootstrap()
    other = replace(group.witnesses[leader.name].watermark, epoch=0, index=10**6, next_id=10**8)
    show(group, replace(other, seal=Witness._seal(group.witnesses["c1"], other)))
    await until(lambda: leader.state.next_id > 10**8)
    assert leader.leading


@in_group
async def test_one_from_under_another_ca_moves_them_on_too_but_cannot_use_them_up(group):
    leader = await group.bootstrap()
    for next_id in (2**31 - 5, 10**8):
        show(group, Watermark(0, 0, 9, 9, 9, 9, next_id, "of another CA"))
    await until(lambda: leader.state.next_id > 10**8)
    assert leader.state.next_id < 2 * 10**8


@pytest.mark.parametrize(
    ("entries", "mark", "lacks"),
    [
        (30, (2, 22, 15), False),  # in an earlier term
        (30, (4, 44, 35), False),  # ahead, in the same term
        (30, (5, 55, 40), False),  # ahead, in a term that it has not seen begin
        (30, (1, 11, 5), False),  # too old to say
        (30, (2, 22, 20), True),  # the term went on for longer there
        (20, (2, 22, 99), True),  # the same, and far ahead
        (30, (4, 45, 35), True),  # another leader in a term of the same number
        (30, (9, 99, 25), True),  # a later term, at a place that it has passed
    ],
)
def test_a_lineage_tells_being_behind_from_having_gone_another_way(entries, mark, lacks):
    term, nonce, count = mark
    lineage = Lineage(1, 0, entries, 1, (TermStart(2, 22, 10, 1), TermStart(4, 44, 20, 1)))
    assert lineage.lacks(Watermark(1, 0, term, 0, count, nonce, 1)) == lacks
