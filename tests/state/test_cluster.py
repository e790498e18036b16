"""Entries, operators' commands, notices, retention and restore."""

from typing import get_args

import pytest

from hasched.model import commands as c
from hasched.model.cluster import Enrollment, Reservation, Token
from hasched.model.errors import Invalid
from hasched.model.jobs import Exit
from hasched.state import admin, charges, notices, submit, validate_state
from hasched.state.handlers import HANDLERS
from hasched.state.restore import restore
from tests.state.harness import FACTS, START, Machine, on, spec, submission


def token(name, role="admin", user="root", **fields):
    return Token(name, f"hash of {name}", user, role, **fields)


class TestEntries:
    def test_every_command_has_a_handler_and_few_are_for_anybody(self):
        assert HANDLERS.keys() == set(get_args(c.Command))
        open_ = {c.Submit, c.Control, c.Update, c.CreateToken, c.RevokeToken, c.Audit, c.Continue, c.Attach}
        open_ |= {c.CreateSchedule, c.SetCrontab, c.ChangeSchedule, c.RunSchedule, c.Upload, c.Recall}
        assert {kind for kind, handler in HANDLERS.items() if handler.for_anybody} == open_

    def test_a_call_that_raises_halfway_is_undone(self, m, monkeypatch):
        monkeypatch.setattr(submit, "check_reservation", lambda state, spec, user: 1 / spec.priority)
        calls = [c.Call(submission(spec(priority=1), spec(priority=last)), "ann") for last in (0, 1)]
        bad, good = m.apply(*calls, faults=True)
        assert (bad.code, good.ids) == ("internal", (1, 2))

    def test_indexes_are_rebuilt_when_one_of_them_raises(self, m, monkeypatch):
        monkeypatch.setattr(charges, "millionths", lambda amount: 1 / 0)
        m.refused(m.batch(m.dispatch(m.submit(), on("w1", amounts={"x": 1}))), faults=True)
        assert (m[1].state, m.state.used) == ("failed", {})

    @pytest.mark.parametrize("command", [c.Drain(("w1",), "x"), c.Claim("me"), c.CreateToken(token("t", user="ann"))])
    def test_a_user_cannot_act_as_an_admin(self, m, command):
        assert m.refused(command, "ann").startswith("forbidden")


def test_config_versions(m):
    for number in range(2 * admin.MAX_CONFIGS + 2):
        version = m.configure(cluster={"name": f"each twice {number // 2}"}).version
    assert (version, min(m.state.configs)) == (admin.MAX_CONFIGS + 2, 3)
    assert m.refused(c.ApplyConfig(m.state.config, expected=version - 1)).startswith("conflict")


def test_a_user_cannot_push_admin_actions_out_of_the_audit_trail(m, monkeypatch):
    monkeypatch.setattr("hasched.state.txn.MAX_AUDIT", 5)
    m.ok(c.CreateToken(token("given", "user", "ann")))
    trail = dict(m.state.audit)
    for _ in range(5):
        m.ok(c.CreateToken(token("own", "user", "ann")), "ann")
        m.ok(c.RevokeToken("own"), "ann")
    assert m.state.audit == trail and trail[max(trail)].action == "create_token"


def test_tokens(m):
    for each in (token("first"), token("brief", expires=START + 50), token("anns", "user", "ann")):
        m.ok(c.CreateToken(each))
    assert "last admin token" in m.refused(c.RevokeToken("first"))
    assert m.refused(c.RevokeToken("anns"), "bob").startswith("forbidden")
    m.ok(c.RevokeToken("anns"), "ann")
    m.ok(c.CreateToken(token("second")), elapsed=100)
    m.ok(c.RevokeToken("first"))
    assert list(m.state.token_by_hash) == ["hash of second"]
    assert not any("hash" in entry.detail for entry in m.state.audit.values())


def test_joining_takes_only_a_free_or_revoked_name(m):
    def join(name, key):
        return getattr(m.call(c.Enroll(Enrollment(name, key), joining=True), "joiner"), "code", "ok")

    assert [join("w9", "a"), join("w9", "a"), join("w9", "b"), join("w1", "b")] == ["ok", "ok", "conflict", "conflict"]
    m.ok(c.Enroll(Enrollment("w9", "a", revoked=True)))
    assert m.refused(c.Register("w9", FACTS, "j", "b")).startswith("forbidden")
    assert [join("w9", "a"), join("w9", "b")] == ["forbidden", "ok"]


def test_a_health_check_never_overrides_a_persons_drain(m):
    m.ok(c.Drain(("w1",), "new fan"), "root", admin=True)
    assert [m.ok(c.Drain(("w1",), reason)).count for reason in ("unhealthy", "")] == [0, 0]
    assert m.refused(c.Drain(("w2", "w7"), "x")).startswith("not_found")
    assert [worker.drain for worker in m.state.workers.values()] == ["new fan", "", ""]


def test_reservations(m):
    soon = Reservation("fans", START + 10, START + 20, ("w1",))
    m.ok(c.CreateReservation(soon), "root", admin=True)
    assert (m.state.reservations["fans"].created_by, m.state.claim.number) == ("root", 2)
    assert m.refused(c.CreateReservation(soon)).startswith("conflict")
    assert m.refused(c.CreateReservation(soon), elapsed=30).startswith("invalid")
    m.ok(c.DeleteReservation("fans"))
    assert m.refused(c.DeleteReservation("fans")).startswith("not_found")


class TestNotices:
    RECEIVERS = {"all": {"url": "u"}, "bad": {"url": "u", "events": ["job_failed"]}}

    def test_they_stay_until_every_receiver_has_had_them(self):
        m = Machine(notify=self.RECEIVERS)
        m.run(m.submit(mail_user="ann@example.org"))
        m.run(m.submit(array="1") + 1, 9)
        m.ok(c.Drain(("w1",), "fan"))
        assert [(each.kind, each.data.get("job")) for each in m.state.notices.values()] == [
            ("job_ended", 1),
            ("job_failed", 2),
            ("host_drained", None),
        ]
        assert m.state.notices[1].data["mail_user"] == "ann@example.org"
        m.apply(c.Call(c.Delivered("all", 3)), c.Call(c.Delivered("bad", 1)))
        assert list(m.state.notices) == [2, 3]
        m.configure(notify={"new": {"url": "u"}})
        assert (m.state.notices, m.state.delivered) == ({}, {"new": 3})

    def test_the_outbox_is_bounded(self, monkeypatch):
        monkeypatch.setattr(notices, "MAX_NOTICES", 2)
        m = Machine(notify=self.RECEIVERS)
        m.ok(submission(*[spec()] * 5), "ann")
        m.control("cancel", user="ann")
        assert (list(m.state.notices), m.state.header.dropped_notices) == ([4, 5], 3)

    @pytest.mark.parametrize(("level", "kept"), [(2, [4, 5, 6]), (3, [1, 5, 6])])
    def test_one_user_pushes_out_only_their_own(self, monkeypatch, level, kept):
        monkeypatch.setattr(notices, "MAX_NOTICES", 3)
        m = Machine(level=level, notify=self.RECEIVERS)
        for user in ("bob", *["ann"] * 5):
            m.run(m.submit(user))
        assert sorted(m.state.notices) == kept
        m.apply(c.Call(c.Delivered("all", 5)), c.Call(c.Delivered("bad", 5)))
        assert list(m.state.notices) == [6]


class TestRetention:
    def test_it_advances_with_no_purge_command(self):
        m = Machine(cluster={"retention": 100})
        m.run(m.submit())
        m.ok(c.Continue(), elapsed=99)
        assert m[1] is not None
        m.ok(c.Continue(), elapsed=60)
        assert (m[1], list(m.changes.archived)) == (None, [1])
        assert m.ok(c.Report("j-w1", (Exit(1, 1, "w1", "exited", 0),))).count == 0

    def test_a_leader_years_ahead_purges_nothing(self, m):
        m.run(m.submit())
        m.time += 10 * 365 * 86400
        m.ok(c.Purge(m.time - m.state.config.cluster.retention), elapsed=60)
        assert m.state.header.retention.since < m[1].ended


class TestRestore:
    def restored(self, m, after, same_authority=False):
        restore(m.state, m.time + after, token(f"new{after}"), same_authority=same_authority)
        validate_state(m.state)

    def test_running_jobs_are_lost_and_pending_ones_held(self, m):
        m.start(m.submit(on_lost="requeue"), on("w1", "w2")), m.submit(), m.run(m.submit())
        m.start(m.submit(array="1-3") + 1)
        self.restored(m, 60)
        assert m.states(1, 2, 3, 4, 5, 6) == ["lost", "held", "done", "held", "lost", "held"]
        assert "may have run" in m[2].reason
        assert ({worker.state for worker in m.state.workers.values()}, m.state.used) == ({"lost"}, {})
        m.ok(c.Enroll(Enrollment("w1", "new key"), joining=True), "joiner")

    def test_ids_and_epoch_pass_those_of_the_old_cluster_and_of_an_earlier_restore(self):
        old, first, second = (Machine(check=False) for _ in range(3))
        self.restored(first, 5)
        self.restored(second, 86400)
        for m, arrays, later in ((old, 23, first), (first, 4, second)):
            m.ok(submission(*[spec(array="1-1000000")] * arrays), "ann")
            assert m.state.next_id < later.state.next_id
        assert old.state.epoch < first.state.epoch < second.state.epoch

    def test_an_operator_may_say_where_ids_go_on_but_not_take_them_back(self, m):
        m.submit(), m.submit()
        with pytest.raises(Invalid, match="ids up to 2"):
            restore(m.state, m.time, token("new"), same_authority=False, next_id=2)
        restore(m.state, m.time, token("new"), same_authority=False, next_id=5000)
        assert m.submit() == 5000

    @pytest.mark.parametrize(("keep", "left"), [(False, ["new"]), (True, ["new", "perhaps revoked since"])])
    def test_old_tokens_come_back_only_when_asked_for(self, m, keep, left):
        m.ok(c.CreateToken(token("perhaps revoked since")))
        restore(m.state, m.time, token("new"), same_authority=False, keep_tokens=keep)
        assert sorted(m.state.tokens) == left

    def test_a_clock_behind_the_backup_is_refused(self, m):
        with pytest.raises(Invalid, match="set the clock"):
            self.restored(m, -86400)
