"""Changes of the set of controllers on real files, and controllers that cannot be reached."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from hasched.controller.replication.addresses import AddressBook
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service import controllers
from hasched.controller.service.base import Caller, Refused, request_key
from hasched.model.api.controllers import AddControllerRequest
from hasched.model.errors import Invalid
from hasched_raft import Removed
from tests.controller.replication.group import ONE_JOB, THREE, in_group, place, settings_of, until
from tests.controller.replication.test_levels import pass_for_level_1

ADMIN = Caller("root", "admin")


def parts_of(replica):
    return SimpleNamespace(replica=replica, settings=settings_of(THREE[0]))


async def add(leader, name, host=None, key=None, **changed):
    at = place(host or name)
    request = AddControllerRequest(**{"name": name, "url": at.url, "raft": at.raft, "link": at.link} | changed)
    return await controllers.add(parts_of(leader), ADMIN, request, "secret", key and request_key(key))


@in_group
async def test_the_set_outlasts_snapshots_restarts_and_an_empty_disk(group):
    leader = await group.bootstrap()
    await group.stop(away := group.others(leader)[0])
    group.start("c4", added=(await add(leader, "c4")).added)
    await until(lambda: "c4" in leader.voters)
    await leader.commit(ONE_JOB, "alice")
    await asyncio.sleep(3)
    assert [token.role for token in leader.state.tokens.values()] == ["admin"]
    assert AddressBook(settings_of(leader.name), group.folder / leader.name)["c4"] == place("c4")

    await group.stop(leader.name)
    group.start(leader.name)
    group.start(away)
    await group.settle()
    await group.stop(away)
    shutil.rmtree(group.folder / away)
    group.start(away)
    await group.settle()
    assert {each.voters for each in group.replicas.values()} == {(*THREE, "c4")}


@in_group
async def test_a_leader_that_is_removed_hands_over_and_stops(group):
    old = await group.bootstrap()
    await until(lambda: len(old.state.members) == 3)
    with pytest.raises(Unavailable, match="handed over"):
        await controllers.remove(parts_of(old), ADMIN, old.name, None)
    new = await group.leader()
    for _ in ("first", "repeated"):
        await controllers.remove(parts_of(new), ADMIN, old.name, request_key("key"))
    with pytest.raises(Removed):
        await group.ended(old.name)
    assert sorted(new.state.members) == list(new.members) == group.others(old)
    assert [each.action for each in new.state.audit.values()].count("remove_controller") == 1


@in_group
async def test_no_change_is_made_while_a_controller_runs_the_old_release(group):
    leader = await group.bootstrap(start=THREE[:2], level=1)
    group.start("c3")
    pass_for_level_1(group.members["c3"])
    await asyncio.sleep(5)
    for change in (add(leader, "c4"), controllers.remove(parts_of(leader), ADMIN, "c3", None)):
        with pytest.raises(Refused, match="upgrade c3 first"):
            await change
    assert leader.state.header.controllers is None


@in_group
async def test_what_an_add_refuses_and_what_it_repeats(group):
    leader = await group.bootstrap()
    for name, changed, said in [
        ("c2", {"host": "new"}, "remove it first"),
        ("c4", {"host": "c2"}, "c2 is at c2:1"),
        ("c#4", {"host": "new"}, "cannot name a node"),
        ("c4", {"url": "http://far:1"}, "loopback only"),
        ("c4", {"url": "https://two words:1"}, "host name"),
        ("c4", {"url": "https://c4\n:1"}, "not a controller's url"),
        ("c4", {"url": "https://[c4:1"}, "not a controller's url"),
        ("c4", {"link": "c4:2"}, "three different ports"),
    ]:
        with pytest.raises((Refused, Invalid), match=said):
            await add(leader, name, **changed)
    first = await add(leader, "c4", "typo", key="key")
    assert await add(leader, "c4", "typo", key="key") == first
    again = await add(leader, "c4")
    assert (again.added, len(leader.state.tokens)) == (first.added, 2)
    assert again.secret != first.secret
    assert group.members[leader.name].addresses("c4") == place("c4")
    for number in range(5, 10):
        await add(leader, f"c{number}")
    with pytest.raises(Refused, match="at most 9"):
        await add(leader, "c10")
    assert (await leader.commit(ONE_JOB, "alice")).ids


@pytest.mark.parametrize("port", ["api", "link"])
@in_group
async def test_a_leader_that_the_majority_cannot_reach_hands_over_and_is_not_ready(group, port):
    old = await group.bootstrap()
    group.closed |= {(other, old.name, port) for other in group.others(old)}
    await asyncio.sleep(12)
    new = await group.leader()
    assert new is not old
    assert f"cannot reach {old.name}" in group.members[old.name].why_unreachable()
    assert not group.members[new.name].why_unreachable()
    group.closed.clear()
    await asyncio.sleep(7)
    assert not group.members[old.name].why_unreachable() and new.leading


@in_group
async def test_one_follower_that_cannot_reach_the_leader_is_not_ready_and_deposes_nobody(group):
    leader = await group.bootstrap()
    follower, term = group.others(leader)[0], leader.term
    group.closed |= {(follower, leader.name, "link")}
    group.closed |= {(one, other, "api") for one in THREE for other in THREE}
    await asyncio.sleep(30)
    assert (leader.leading, leader.term) == (True, term)
    assert [name for name in THREE if group.members[name].why_unreachable()] == [follower]
