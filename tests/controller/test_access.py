"""Tokens, locks and vouching, against the real state machine."""

import pytest
from aiohttp.test_utils import make_mocked_request

from hasched.controller.api.access import likely_user
from hasched.controller.service import access
from hasched.controller.service.base import Refused, request_key
from hasched.model.api.access import TokenRequest
from hasched.model.cluster import Enrollment, Token
from hasched.model.commands import CreateToken, Enroll, LockUser, RevokeToken
from hasched.model.levels import LEVEL
from hasched.model.proof import blinded
from hasched.node import accounts, pki
from hasched.state import apply_calls, validate_state
from tests.controller.test_service import LoneReplica
from tests.state.harness import Machine


class Site(LoneReplica):
    """Has the secret of an admin token in `first`, and the vouching host `login`."""

    def __init__(self, level=LEVEL):
        super().__init__()
        apply_calls(self.state, self.now, 0.0, [], level)
        token, self.first = pki.new_token("root", "admin")
        self.apply(CreateToken(token))
        self.apply(Enroll(Enrollment("login", vouch=True)))

    def caller(self, secret):
        return access.bearer(self.state, secret, self.now)

    def vouched(self, user, job=None):
        return access.relayed(self.state, "login", user, job, self.now)

    async def make(self, secret, key=None, **request):
        key = key and request_key(key)
        return (await access.create_token(self, self.caller(secret), TokenRequest(**request), secret, key)).secret

    async def revoke(self, secret, other, **options):
        command = RevokeToken(self.caller(other).token.id, **options)
        return await access.revoke_token(self, self.caller(secret), command, None)

    async def lock(self, secret, user, locked=True):
        return await access.lock_user(self, self.caller(secret), LockUser(user, locked), None)

    def work(self, *secrets):
        validate_state(self.state)
        return [pki.token_hash(secret) in self.state.token_by_hash for secret in secrets]


@pytest.fixture
def site():
    return Site()


async def test_revoking_a_token_revokes_all_that_were_made_with_it(site):
    ops, other = await site.make(site.first, user="ops", role="admin"), await site.make(site.first, user="ann")
    anns = await site.make(ops, user="ann")
    own = await site.make(anns)
    assert (await site.revoke(site.first, ops)).children == 2
    assert site.work(ops, anns, own, other) == [False, False, False, True]


async def test_a_token_that_is_revoked_while_it_asks_makes_nothing(site):
    anns = await site.make(site.first, user="ann")
    id_ = site.caller(anns).token.id
    site.before_commit = lambda: site.apply(RevokeToken(id_))
    with pytest.raises(Refused, match="has been revoked"):
        await site.make(anns)


@pytest.mark.parametrize("role", ["admin", "user"])
async def test_a_token_revokes_itself_but_none_that_it_comes_from(site, role):
    parent = await site.make(site.first, user="ann", role=role)
    grandchild = await site.make(child := await site.make(parent, role=role), role=role)
    for ancestor in (parent, child):
        with pytest.raises(Refused, match="cannot revoke it"):
            await site.revoke(grandchild, ancestor)
    await site.revoke(grandchild, grandchild)
    assert site.work(parent, child, grandchild) == [True, True, False]


async def test_the_first_admin_token_can_be_replaced(site):
    second, anns = await site.make(site.first, role="admin"), await site.make(site.first, user="ann")
    with pytest.raises(Refused, match="--keep-children"):
        await site.revoke(site.first, site.first)
    with pytest.raises(Refused, match="only an admin"):
        await site.revoke(anns, anns, keep_children=True)
    await site.revoke(site.first, site.first, keep_children=True)
    assert site.work(site.first, second, anns) == [False, True, True]


@pytest.mark.parametrize("level", [1, LEVEL])
@pytest.mark.parametrize("asked", [{"role": "admin"}, {"role": "join"}, {"user": "ann", "lifetime": 10**6}])
async def test_no_token_outlives_the_one_that_made_it(asked, level):
    site = Site(level)
    brief = await site.make(site.first, role="admin", lifetime=3600)
    made = site.caller(await site.make(brief, **asked)).token
    assert (made.expires, bool(made.parent)) == (site.now + 3600, level > 1)


@pytest.mark.parametrize(("lifetime", "lasts"), [(None, 86_400), (10**6, 10**6)])
async def test_a_join_token_lasts_a_day_unless_told_otherwise(site, lifetime, lasts):
    assert site.caller(await site.make(site.first, role="join", lifetime=lifetime)).token.expires == site.now + lasts


async def test_a_repeated_request_shows_the_same_secret_but_never_revives_it(site):
    secret = await site.make(site.first, "auto-ci", user="ci")
    site.now += 5
    assert await site.make(site.first, "auto-ci", user="ci") == secret
    await site.revoke(site.first, secret)
    with pytest.raises(Refused, match="an earlier try"):
        await site.make(site.first, "auto-ci", user="ci")
    site.now += 700
    apply_calls(site.state, site.now, 700.0, [])
    assert site.work(secret, await site.make(site.first, "auto-ci", user="ci")) == [False, True]


async def test_a_lock_closes_every_way_in_until_it_is_lifted(site):
    anns, bobs = await site.make(site.first, user="ann"), await site.make(site.first, user="bob")
    by_host = (await access.create_token(site, site.vouched("ann"), TokenRequest(), "", None)).secret
    site.start((job := await site.submit("ann"))[0], "login")
    assert (await site.lock(site.first, "ann")).revoked == 2
    for steps_of in (None, str(job[0])):
        with pytest.raises(Refused, match="locked out"):
            site.vouched("ann", steps_of)
    with pytest.raises(Refused, match="locked out"):
        await site.make(site.first, user="ann")
    assert site.vouched("bob").user == "bob"
    await site.lock(site.first, "ann", locked=False)
    assert site.vouched("ann").user == "ann"
    assert site.work(anns, by_host, bobs) == [False, False, True]


async def test_an_admin_locks_out_neither_themselves_nor_their_maker(site):
    ops = await site.make(site.first, user="ops", role="admin")
    for user in ("ops", "root"):
        with pytest.raises(Refused, match="cannot lock them"):
            await site.lock(ops, user)


async def test_revoking_a_host_revokes_the_tokens_made_on_its_word(site):
    made = (await access.create_token(site, site.vouched("ann"), TokenRequest(), "", None)).secret
    child = await site.make(made)
    site.apply(Enroll(Enrollment("login", revoked=True)))
    assert site.work(made, child, site.first) == [False, False, True]


def test_a_host_vouches_for_no_system_account(site, tmp_path, monkeypatch):
    for name, text in (("PASSWD", "grafana:x:499:1::/:\nann:x:500:1::/:\n"), ("LOGIN_DEFS", "UID_MIN 500\n")):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(accounts, name, tmp_path / name)
    for user in ("grafana", "hasched", "daemon", "_apt"):
        with pytest.raises(Refused, match="system account"):
            site.vouched(user)
    assert site.vouched("ann").user == "ann"


def test_a_token_from_a_blinded_backup_has_its_users_share_of_a_controller():
    m = Machine()
    m.ok(CreateToken(Token("id", blinded(pki.token_hash("hs_secret")), "ann", "user")))
    request = make_mocked_request("GET", "/v1/jobs", {"Authorization": "Bearer hs_secret"})
    assert likely_user(request, m.state, link=False) == "ann"
