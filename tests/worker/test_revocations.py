"""Revocations that only the lost controllers and the workers knew of stay in force."""

import asyncio
from types import SimpleNamespace

from msgspec.structs import replace

from hasched.controller.service.access import bearer, relayed
from hasched.controller.service.base import Refused
from hasched.model import commands as c
from hasched.model.cluster import Enrollment, Token
from hasched.model.proof import token_hash, token_id
from hasched.model.watermarks import Watermark
from hasched.state.restore import restore
from tests.worker.test_recovery import go_on, lose_entries, submit
from tests.worker.world import simulated, started, until


def make(world, secret, user="ann", role="user", **fields):
    hashed = token_hash(secret)
    return world.commit(c.CreateToken(Token(token_id(hashed), hashed, user, role, **fields))).name


def verdict(check, world, *arguments):
    try:
        check(world.state, *arguments, world.leader.wall())
    except Refused as refused:
        return refused.code
    return "ok"


def tokens(world, *secrets):
    return [verdict(bearer, world, secret) for secret in secrets]


async def revoke(world, command):
    assert isinstance(world.commit(command), c.Done)
    await world.hub.spread_revocations()


@simulated()
async def test_tokens_users_and_hosts_stay_out_and_all_others_and_the_running_jobs_go_on(world):
    w1, bad = await world.join(), await world.join("bad")
    for name in ("login", "stolen", "rejoined"):
        world.commit(c.Enroll(Enrollment(name, "old key", vouch=True)))
    leaked, job = make(world, "leaked"), await started(world, w1)
    make(world, "child", parent=leaked), make(world, "bob's", "bob"), make(world, "good")
    make(world, "vouched", host="stolen")
    kept = len(world.log)
    for name in ("bad", "stolen", "rejoined"):
        await revoke(world, c.Enroll(Enrollment(name, "old key", revoked=True)))
    for command in (c.Enroll(Enrollment("rejoined", "new key")), c.LockUser("bob"), c.RevokeToken(leaked)):
        await revoke(world, command)
    w1.cut()
    lose_entries(world, kept)
    world.elect("c1")
    await asyncio.sleep(1.5)
    make(world, "since")
    assert tokens(world, "leaked", "good", "since") == ["unavailable", "unavailable", "ok"]
    assert verdict(relayed, world, "login", "bob", None) == "unavailable"
    assert verdict(relayed, world, "w1", "ann", str(job)) == "ok"
    w1.heal()
    await go_on(world)
    assert tokens(world, "leaked", "child", "bob's", "vouched") == ["unauthorized"] * 4
    assert (tokens(world, "good", "since"), "new" in world.state.tokens) == (["ok"] * 2, True)
    vouched = [verdict(relayed, world, *pair, None) for pair in (("login", "ann"), ("login", "bob"), ("stolen", "ann"))]
    assert vouched == ["ok", "forbidden", "forbidden"]
    assert (world.state.enrollments["rejoined"].key, world.hub.view(bad.name).connected) == ("new key", False)
    assert world.job(job).state == "running"


@simulated()
async def test_tokens_wait_for_half_of_the_workers_or_for_an_admin_and_a_late_worker_is_still_heard(world):
    workers = [await world.join(name) for name in ("w1", "w2", "w3")]
    leaked, job = make(world, "leaked"), submit(world, only_hosts=("w1",))
    kept = len(world.log)
    await workers[0].stop()
    await revoke(world, c.RevokeToken(leaked))
    workers[0].start(), workers[1].cut(), workers[2].cut()
    lose_entries(world, kept)
    await go_on(world)
    await asyncio.sleep(20)
    assert (tokens(world, "leaked"), world.job(job).state) == (["unavailable"], "held")
    assert "--accept-loss" in next(world.hub.recovery_warnings())
    world.commit(c.AcceptLoss(), "root")
    await until(lambda: world.job(job).state == "pending")
    assert tokens(world, "leaked") == ["ok"]
    workers[1].heal()
    await until(lambda: tokens(world, "leaked") == ["unauthorized"], 30)


@simulated()
async def test_a_list_counts_only_with_its_seal_and_only_once(world):
    witness = SimpleNamespace(sign=lambda text: str(hash(text)), watermark=None)
    w1, w2 = await world.join(), await world.join("w2")
    world.hub._term.lists._witness = witness
    kept = len(world.log)
    await revoke(world, c.LockUser("bob"))
    genuine = w1.agent.recollection.access_list
    w2.agent.recollection.access_list = replace(genuine, text=genuine.text.replace("bob", "ann"))
    w1.cut()
    lose_entries(world, kept)

    async def lead_again():
        world.elect("c1")
        world.hub._term.lists._witness = witness
        await asyncio.sleep(15)
        return world.state.header.locked

    assert await lead_again() == ()
    w1.heal()
    assert await lead_again() == ("bob",)
    await revoke(world, c.LockUser("bob", locked=False))
    w1.agent.recollection.access_list = genuine
    assert await lead_again() == ()


@simulated()
async def test_a_restore_under_the_same_ca_gets_them_back_too(world):
    await world.join()
    leaked, _ = make(world, "leaked"), make(world, "good")
    kept = len(world.log)
    await revoke(world, c.RevokeToken(leaked))
    await revoke(world, c.LockUser("bob"))

    def restored(state, now, _term, _survivor, token):
        restore(state, now, token, same_authority=True, keep_tokens=True)

    lose_entries(world, kept, restored)
    await go_on(world)
    assert (tokens(world, "leaked", "good"), world.state.header.locked) == (["unauthorized", "ok"], ("bob",))


@simulated()
async def test_so_does_a_majority_that_had_gone_back_in_time_and_its_own_new_tokens_stay(world):
    w1 = await world.join()
    world.commit(c.BeginTerm(1, nonce=11))
    leaked, kept = make(world, "leaked"), len(world.log)
    place = Watermark(1, 0, 1, kept + 1, kept + 1, 11, 1)
    world.hub._term.lists._witness = SimpleNamespace(sign=lambda text: "", watermark=place)
    await revoke(world, c.RevokeToken(leaked))
    w1.cut()
    lose_entries(world, kept, lambda *_: None)
    world.elect("c1")
    world.commit(c.BeginTerm(2, nonce=22))
    await asyncio.sleep(1)
    make(world, "since")
    w1.heal()
    await until(lambda: tokens(world, "leaked", "since") == ["unauthorized", "ok"], 30)


@simulated()
async def test_a_late_worker_does_not_lock_a_user_whom_an_admin_has_let_in_again(world):
    w1, late = await world.join(), await world.join("late")
    world.commit(c.BeginTerm(1, nonce=11))
    kept = len(world.log)
    place = Watermark(1, 0, 1, kept + 9, kept + 9, 11, 1)
    world.hub._term.lists._witness = SimpleNamespace(sign=lambda text: "", watermark=place)
    await revoke(world, c.LockUser("bob"))
    w1.cut(), late.cut()
    lose_entries(world, kept)
    world.elect("c1")
    world.commit(c.BeginTerm(2, nonce=22))
    w1.heal()
    await until(lambda: world.state.is_locked("bob"), 30)
    await revoke(world, c.LockUser("bob", locked=False))
    make(world, "since", "bob")
    late.heal()
    await until(lambda: late.agent.recollection.access_list.stamp == world.state.header.revoked_at, 30)
    assert (world.state.header.locked, tokens(world, "since")) == ((), ["ok"])
