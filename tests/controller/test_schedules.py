"""The leader's part of schedules against the real state machine, on a clock that the test sets."""

import msgspec
import pytest

from hasched.controller.replication.replica import Unavailable
from hasched.controller.service.base import Caller, Refused
from hasched.controller.service.jobs import JobService
from hasched.controller.service.schedules import ScheduleService
from hasched.controller.service.submit import Submitter
from hasched.controller.service.timekeeper import DOUBTED, Timekeeper
from hasched.model import commands as c
from hasched.model.api.jobs import SubmitQuery
from hasched.model.api.schedules import CrontabRequest, ScheduleEntry, ScheduleRequest, SchedulesQuery
from hasched.model.cluster import Token
from hasched.model.configfile import parse_config
from hasched.model.errors import Invalid
from hasched.model.jobs import Dependency
from hasched.model.levels import LEVEL
from hasched.persistence.snapshots import Snapshots
from hasched.state import State, digest, validate_state
from hasched.state.restore import recover, restore
from hasched.state.schedules import RESTORED
from tests.controller.test_service import ADMIN, LoneReplica
from tests.controller.test_site import QUEUES, ruled  # noqa: F401
from tests.state.harness import FACTS, spec

ANN, BOB = Caller("ann", "user"), Caller("bob", "user")
HOUR = 3600
TOKEN = Token("t", "hash", "root", "admin")


class Clockwork(LoneReplica):
    """It starts 1000 s after a full hour. `at` does what a leader does at a time."""

    def __init__(self):
        super().__init__(LEVEL)
        self.leading = False
        self.apply(c.Register("w1", FACTS, "journal", "boot"))
        self.submitter = Submitter(self)
        self.service = ScheduleService(self, self.submitter, JobService(self, None))
        self.keeper = Timekeeper(self, self.submitter, None)

    def apply(self, *call, **options):
        result = super().apply(*call, **options)
        validate_state(self.state)
        return result

    async def barrier(self):
        pass

    async def at(self, now):
        """The ids of the jobs so far."""
        self.now = float(now)
        for key in list(self.state.schedules) * 2:
            await self.keeper._tend(key)
        return list(self.state.ids)

    async def create(self, caller=ANN, name="n", cron="@hourly", job=None, **more):
        request = ScheduleRequest(name=name, cron=cron, job=job or spec(env={"A": "1"}, script="#!/bin/sh"), **more)
        return await self.service.create(caller, request, SubmitQuery(), None)

    async def change(self, action, caller=ANN, name="n"):
        await self.service.change(caller, c.ChangeSchedule(action, "ann", name), None)

    async def crontab(self, text, *names):
        entries = tuple(ScheduleEntry(name=name, cron="@hourly", job=spec()) for name in names)
        await self.service.set_crontab(ANN, "ann", CrontabRequest(text=text, entries=entries), None)

    async def shown(self):
        return await self.service.show("ann", "n")

    def configure(self, text):
        self.apply(c.ApplyConfig(parse_config(text)))


@pytest.fixture
def site():
    return Clockwork()


async def test_each_due_time_gives_one_job_and_an_outage_one(site):
    assert (await site.create(overlap=True)).due == HOUR
    assert [await site.at(now) for now in (HOUR - 0.1, HOUR, HOUR + 1, 2 * HOUR)] == [[], [1], [1], [1, 2]]
    assert await site.at(50.5 * HOUR) == [1, 2, 3]
    assert (await site.shown()).due == 51 * HOUR
    job = site.state.jobs[2]
    assert (job.user, job.spec.name, job.spec.comment) == ("ann", "n", "schedule n, due 1970-01-01T02:00:00Z")
    assert (site.stored[job.env], site.stored[job.script]) == ('{"A":"1"}', "#!/bin/sh")


async def test_a_run_is_skipped_until_the_last_has_ended(site):
    await site.create(job=spec(array="1-2"))
    assert await site.at(HOUR) == await site.at(2 * HOUR) == [1]
    shown = await site.shown()
    assert (shown.outcome, shown.last_job, shown.last_state, shown.due) == ("skipped", 1, "pending", 3 * HOUR)
    site.apply(c.Control("cancel", c.Selector((1,))), "ann")
    assert await site.at(2.5 * HOUR) == [1]
    assert await site.at(3 * HOUR) == [1, 4]


async def test_a_run_whose_fate_was_unknown_applies_once(site):
    await site.create(overlap=True)
    sent = []

    async def lose(*call, **options):
        sent.append(call)
        raise Unavailable("deposed", maybe_applied=True)

    site.commit = lose
    with pytest.raises(Unavailable):
        await site.at(HOUR)
    del site.commit
    site.before_commit = lambda: sent and site.apply(*sent.pop())
    assert await site.at(HOUR + 1) == [1]
    assert (await site.shown()).outcome == "submitted"


async def test_a_clock_that_goes_back_repeats_nothing_unless_it_was_far_off(site):
    await site.create(overlap=True)
    await site.at(2 * HOUR)
    site.now = 1.5 * HOUR
    await site.change("pause")
    await site.change("resume")
    assert await site.at(2 * HOUR) == [1]
    assert await site.at(9000 * HOUR) == await site.at(2.5 * HOUR) == [1, 2]
    assert await site.at(3 * HOUR) == [1, 2, 3]


async def test_a_pause_gives_no_jobs_and_an_admins_only_an_admin_ends(site):
    await site.create()
    await site.change("pause", ADMIN)
    await site.change("pause")
    await site.create(replace=True)
    with pytest.raises(Refused, match="root has paused n"):
        await site.change("resume")
    assert await site.at(5.5 * HOUR) == []
    await site.change("resume", ADMIN)
    assert [await site.at(now * HOUR) for now in (5.6, 6)] == [[], [1]]
    assert [each.action for each in site.state.audit.values()] == ["pause_schedule", "resume_schedule"]


async def test_a_refusal_is_shown_tried_again_and_then_given_up(site):
    await site.create(job=spec(time_limit=600.0), overlap=True)
    site.configure('[queues.normal]\ndefault = true\nmax_time = "1m"')
    assert await site.at(HOUR) == []
    shown = await site.shown()
    assert (shown.outcome, shown.due, "time limit" in shown.problem) == ("failed", HOUR, True)
    assert [await site.at(HOUR + late) for late in (5, 20, 60)] == [[], [], []]
    assert (await site.shown()).due == 2 * HOUR
    await site.at(2 * HOUR)
    site.configure("")
    assert [await site.at(2 * HOUR + late) for late in (4, 5)] == [[], [1]]
    assert (await site.shown()).problem == ""


async def test_a_locked_user_gets_no_job_even_where_the_lock_overtakes_the_run(site):
    await site.create()
    site.before_commit = lambda: site.apply(c.LockUser("ann"))
    assert await site.at(HOUR) == await site.at(2 * HOUR) == []
    assert "locked out" in (await site.shown()).problem


@pytest.mark.slow
@pytest.mark.usefixtures("ruled")
async def test_submit_rules_judge_each_run(site):
    await site.create(job=spec(cpus=8))
    await site.create(name="gpu", job=spec(gpus=1))
    site.configure(QUEUES + "[submit_rules.lab]\ntimeout = 10")
    try:
        assert await site.at(HOUR) == [1]
    finally:
        site.submitter.rules.reset()
    assert site.state.jobs[1].spec.queue == "gpu"
    assert "at most 4 CPUs" in (await site.shown()).problem


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "a/b"}, "cannot name a schedule"),
        ({"name": ".."}, "cannot name a schedule"),
        ({"name": "taken"}, "has a schedule 'taken' already"),
        ({"job": spec(queue="nowhere")}, "there is no queue"),
        ({"job": spec(begin=5.0)}, "cannot have a begin time"),
        ({"job": spec(after=(Dependency(1),))}, "cannot have dependencies"),
        ({"job": spec(script="x" * 2**21)}, "may take 2 MiB"),
        ({"user": "bob"}, "only an admin"),
    ],
)
async def test_what_is_refused(site, fields, words):
    await site.create(name="taken")
    with pytest.raises((Invalid, Refused), match=words):
        await site.create(**fields)
    assert (list(site.state.schedules), len(site.state.blobs)) == (["ann/taken"], 1)


async def test_bounds_are_each_users_own(site, monkeypatch):
    monkeypatch.setattr("hasched.state.schedules.MAX_OWN_SCHEDULES", 2)
    site.configure("[cluster]\nscript_space = 1")
    await site.create(name="a", job=spec(script="x" * 500_000))
    with pytest.raises(Refused, match="script_space"):
        await site.create(name="b", job=spec(script="y" * 500_000))
    await site.create(name="b")
    with pytest.raises(Refused, match="may have 2 schedules"):
        await site.create(name="c")
    await site.create(BOB)
    await site.change("delete", name="a")
    assert site.state.space.scripts.total < 1000


async def test_listings_are_private_and_paged(site):
    for caller in (ANN, Caller("ann.b", "user"), Caller("anna", "user")):
        await site.create(caller)
    assert [each.user for each in (await site.service.page(ANN, SchedulesQuery())).schedules] == ["ann"]
    for query in (SchedulesQuery(all=True), SchedulesQuery(user="ann")):
        with pytest.raises(Refused, match="only an admin"):
            await site.service.page(BOB, query)
    with pytest.raises(Refused, match="only an admin"):
        await site.change("delete", BOB)
    first = await site.service.page(ADMIN, SchedulesQuery(all=True, limit=2))
    rest = await site.service.page(ADMIN, SchedulesQuery(all=True, limit=2, cursor=first.next))
    assert ([each.user for each in first.schedules + rest.schedules], rest.next) == (["ann.b", "ann", "anna"], None)


async def test_a_crontab_is_replaced_whole_and_its_unchanged_entries_go_on(site):
    await site.crontab("one", "n", "old")
    await site.create(name="own")
    await site.at(HOUR)
    with pytest.raises(Refused, match="cannot both be called"):
        await site.crontab("bad", "own")
    with pytest.raises(Refused, match="scrontab -e"):
        await site.change("delete")
    assert (site.state.crontabs, len(site.state.schedules)) == ({"ann": "one"}, 3)
    site.now = 2 * HOUR + 0.5
    await site.crontab("two", "n", "new")
    assert sorted(site.state.schedules) == ["ann/n", "ann/new", "ann/own"]
    assert ((shown := await site.shown()).last_job, shown.due) == (1, 2 * HOUR)
    await site.crontab("")
    assert (site.state.crontabs, list(site.state.schedules)) == ({}, ["ann/own"])


async def test_a_snapshot_holds_schedules_and_a_restore_pauses_them(site, tmp_path):
    await site.crontab("text", "n")
    Snapshots.bootstrap(path := tmp_path / "snapshot.db", "cluster", State(), 0, 0)
    with Snapshots(path) as snapshots:
        snapshots.load()
        (rows := site.state.capture()).texts = site.stored
        snapshots.write(rows, 1, 1)
    with Snapshots(path) as snapshots:
        before, (site.state, _, _) = digest(site.state), snapshots.load()
        (text,) = snapshots.texts([site.state.schedules["ann/n"].job]).values()
    assert (digest(site.state), msgspec.json.decode(text)["command"]) == (before, ["true"])
    restore(site.state, 1.5 * HOUR, TOKEN, same_authority=False)
    assert await site.at(2.5 * HOUR) == []
    assert ((shown := await site.shown()).paused, shown.problem) == (True, RESTORED)
    await site.change("resume")
    assert len(await site.at(3 * HOUR)) == 1


async def test_a_recovery_repeats_no_due_time_that_lost_entries_may_have_had(site):
    await site.create()
    recover(site.state, 1.5 * HOUR, 9, "c1", TOKEN)
    assert await site.at(1.5 * HOUR) == []
    assert (await site.shown()).problem == DOUBTED
    assert len(await site.at(2 * HOUR)) == 1
