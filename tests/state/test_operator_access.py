"""A recovery's admin token may bear the name of a user whom the lost entries had locked out."""

import pytest

from hasched.model import commands as c
from hasched.state.restore import recover
from tests.state.test_cluster import token


@pytest.fixture
def m(m):
    m.ok(c.CreateToken(token("old", user="ann")))
    recover(m.state, m.time, 9, "c1", token("new", user="ann"))
    m.ok(c.RevokeAgain(m.state.tokens["old"].stamp + 1, ("old",), ("ann",)))
    assert (list(m.state.tokens), m.state.header.locked) == (["new"], ("ann",))
    return m


def test_the_cluster_can_be_recovered_again_and_the_lock_stays(m):
    recover(m.state, m.time, 99, "c1", token("newer", user="ann"))
    assert (sorted(m.state.tokens), m.state.header.locked) == (["new", "newer"], ("ann",))


def test_lifting_the_lock_leaves_the_token(m):
    m.ok(c.LockUser("ann", locked=False), "ann", admin=True)
    assert (list(m.state.tokens), m.state.header.locked) == (["new"], ())
