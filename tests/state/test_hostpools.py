"""A pool's host in the log, and what the leader's policy makes of it."""

import pytest

from hasched.controller.hostpools import policy
from hasched.controller.hostpools.policy import Backoff, Watch
from hasched.controller.workers.hub import barred
from hasched.model import commands as c
from hasched.model.cluster import Enrollment, Token
from hasched.state.restore import restore
from tests.state.harness import FACTS, Machine, on

HOST = "burst-1"
POOL = {"cpus": 4, "max": 2, "start": ["start"], "stop": ["stop"], "idle_after": 60, "join_timeout": 100}


def start(m, token="t", name=HOST):
    return c.StartHost(name, Token(token, f"hash of {token}", "", "admin"), m.state.config_version)


@pytest.fixture
def m():
    machine = Machine(pools={"burst": POOL})
    machine.ok(start(machine))
    return machine


def join(m, token="t", key="key"):
    m.ok(c.AdmitHost(HOST, token, key))
    m.register(HOST)


def verdict(m, now=0.0, needed=False, **seen):
    return policy.judge(m.state, HOST, Watch("t", 100.0, **seen), now, needed=needed)


def test_a_token_is_for_one_host_and_expires(m):
    token = m.state.tokens["t"]
    assert (token.role, token.expires) == ("join", m.time + 100)
    assert "has been stopped" in m.refused(c.AdmitHost("burst-2", "t", "key"))
    for _ in range(2):
        m.ok(c.AdmitHost(HOST, "t", "key"))
    assert "spent" in m.refused(c.AdmitHost(HOST, "t", "another"))
    m.register(HOST)
    assert not m.state.tokens


def test_only_free_names_within_max_are_started_and_only_by_the_cluster(m):
    m.register("burst-2")
    for name in (HOST, "burst-2", "burst-3", "burst-01", "other-1"):
        m.refused(start(m, "u", name))
    assert "only an admin" in m.refused(c.RetireHost(HOST, "t", "starting"), "ann")
    assert "taken" in m.refused(c.Enroll(Enrollment(HOST, "key"), joining=True))


def test_a_stopped_host_leaves_nothing_and_its_certificate_gains_nothing(m):
    join(m)
    assert not barred(m.state, HOST, "pool:key") and barred(m.state, HOST, "key")
    m.ok(c.RetireHost(HOST, "t", "up"))
    assert barred(m.state, HOST, "pool:key") and "being stopped" in m.refused(c.Register(HOST, FACTS, "j", "boot"))
    m.ok(c.ForgetHost(HOST, "t"))
    assert not (m.state.tokens or m.state.enrollments or m.state.pool_hosts or HOST in m.state.workers)
    assert barred(m.state, HOST, "pool:key")
    m.ok(start(m, "u"))
    m.refused(c.RetireHost(HOST, "t", "starting"))
    join(m, "u", "new")
    assert barred(m.state, HOST, "pool:key") and not barred(m.state, HOST, "pool:new")


def test_a_stop_and_a_dispatch_exclude_each_other(m):
    join(m)
    m.refused(c.RetireHost(HOST, "t", "starting"))
    first, second = m.start(m.submit(), on(HOST)), m.submit()
    m.refused(c.RetireHost(HOST, "t", "up"))
    m.exit(first, host=HOST)
    late = m.batch(m.dispatch(second, on(HOST)))
    m.ok(c.RetireHost(HOST, "t", "up"))
    m.refused(late)
    assert m.states(second) == ["pending"]


def test_a_host_keeps_its_pools_last_stop_command_through_a_revocation_and_a_restore(m):
    join(m)
    m.configure(pools={"burst": POOL | {"stop": ["better"]}})
    m.configure()
    m.ok(c.Enroll(Enrollment(HOST, "pool:key", revoked=True)))
    assert "taken" in m.refused(c.Enroll(Enrollment(HOST, "other"), joining=True))
    restore(m.state, m.time + 9, Token("a", "hash of a", "root", "admin"), same_authority=False)
    assert m.state.pool_hosts[HOST].stop == ("better",) and verdict(m).action == "stop"


def test_an_admin_can_end_the_tries_to_stop_a_host(m):
    m.ok(c.RetireHost(HOST, "t", "starting"))
    m.ok(c.RemoveWorker(HOST))
    assert not m.state.enrollments


def test_a_starting_host_is_stopped_only_once_its_start_command_is_over(m):
    assert verdict(m, 100.0) == policy.LEAVE
    assert verdict(m, 102.0).failure and verdict(m, start_trouble="exited with 1").failure
    m.configure()
    assert verdict(m) == policy.LEAVE and verdict(m, start_ended=True).action == "stop"


def test_a_host_is_stopped_when_idle_lost_or_unhealthy(m):
    join(m)
    assert verdict(m, 59.0, idle_since=0.0) == verdict(m, 60.0, needed=True, idle_since=0.0) == policy.LEAVE
    assert verdict(m, 60.0, idle_since=0.0) == ("stop", "it is idle", False)
    m.ok(c.Drain((HOST,), "its health check failed"))
    assert verdict(m).failure
    m.ok(c.Lose(HOST))
    assert verdict(m) == ("stop", "burst-1 was lost", False)


@pytest.mark.parametrize("pools", [{}, {"burst": POOL | {"max": 0}}, {"burst": POOL | {"cpus": 8}}])
def test_a_host_that_its_pool_no_longer_has_ends_its_jobs_first(m, pools):
    join(m)
    job = m.start(m.submit(), on(HOST))
    m.configure(pools=pools)
    assert verdict(m).action == "drain"
    m.ok(c.Drain((HOST,), policy.UNWANTED))
    assert verdict(m) == policy.LEAVE
    m.configure(pools={"burst": POOL})
    assert verdict(m).action == "resume"
    m.configure(pools=pools)
    m.exit(job, host=HOST)
    assert verdict(m, needed=True).action == "stop"


def test_a_pool_backs_off_once_for_hosts_that_fail_together_and_then_tries_one():
    backoff, now, pauses = Backoff(), 0.0, []
    for _ in range(8):
        began = now
        for now in (began + 1, began + 2):
            backoff.fail(began, now, "trouble")
        assert backoff.room(0, now) == 0
        pauses.append(backoff.until - began - 1)
        now = backoff.until
        assert (backoff.room(0, now), backoff.room(1, now)) == (1, 0)
    assert pauses == [10, 20, 40, 80, 160, 320, 600, 600]
