"""Submit rules in real child processes, and Unix groups from a directory that is slow or down."""

import asyncio
import grp
import os
import pwd
import threading
import time

import pytest

from hasched.controller.service import directory
from hasched.controller.service.base import Caller, Refused
from hasched.controller.service.directory import Directory, Found
from hasched.controller.service.shares import shares
from hasched.controller.service.submit import Submitter
from hasched.controller.service.workers import hosts_meant
from hasched.model.api.jobs import SubmitRequest
from hasched.model.cluster import Facts
from hasched.model.commands import ApplyConfig, Register
from hasched.model.configfile import parse_config
from hasched.model.errors import Invalid
from hasched.model.levels import LEVEL
from hasched.state import apply_calls
from hasched.state.memberships import unix_groups
from tests.controller.test_service import LoneReplica
from tests.state.harness import spec

RULE = """
import os, time
from hasched.model.errors import Invalid
from hasched.model.submitrules import SubmitRule

class Rule(SubmitRule):
    def __init__(self, options):
        if options.get("bad"):
            raise Invalid("these options are bad")

    def review(self, review):
        print("noise")
        faults = {"hang": lambda: time.sleep(60), "exit": lambda: os._exit(1), "raise": lambda: 1 / 0}
        faults.get(review.job.name, int)()
        if (review.job.cpus or 1) > 4:
            raise Invalid("at most 4 CPUs")
        if review.job.gpus and review.job.queue != "gpu":
            review.amend(queue="gpu")
"""
QUEUES = "[queues.cpu]\ndefault = true\n[queues.gpu]\n"


class Site:
    def __init__(self, text, look_up=None):
        self.replica = LoneReplica()
        self.replica.name = "c1"
        apply_calls(self.replica.state, 1000.0, 0.0, [], LEVEL)
        self.state, self.submitter = self.replica.state, Submitter(self.replica)
        if look_up:
            self.replica.listeners.remove(self.submitter.directory)
            self.submitter.directory = Directory(self.replica, look_up)
        self.replica.apply(ApplyConfig(parse_config(text)))

    async def submit(self, user="ann", **fields):
        answer = await self.submitter.submit(Caller(user, "user"), SubmitRequest(jobs=(spec(**fields),)))
        self.warnings = answer.warnings
        return self.state.jobs[answer.ids[0]]

    async def update(self, job, **changes):
        await self.submitter.update(Caller(job.user, "user"), self.state.jobs[job.id], changes, None)
        return self.state.jobs[job.id]


@pytest.fixture
async def ruled(tmp_path, monkeypatch):
    (tmp_path / "site_rule.py").write_text(RULE)
    (info := tmp_path / "site_rule-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: site_rule\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hasched.submit_rules]\nlab = site_rule:Rule\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    site = Site(QUEUES + "[submit_rules.lab]\ntimeout = 10")
    yield site
    site.submitter.rules.reset()


async def test_a_rule_holds_for_submits_and_updates(ruled):
    assert (await ruled.submit(gpus=1)).spec.queue == "gpu"
    assert "the site's rule lab: it has set queue to 'gpu'" in ruled.warnings
    with pytest.raises(Refused, match="rule lab refuses the job: at most 4 CPUs"):
        await ruled.submit(cpus=5)
    job = await ruled.submit()
    with pytest.raises(Refused, match="at most 4 CPUs"):
        await ruled.update(job, cpus=5)
    assert (await ruled.update(job, gpus=1)).spec.queue == "gpu"
    assert (await ruled.update(job, queue="cpu")).spec.queue == "gpu"
    with pytest.raises(Invalid, match=r"submit_rules\.lab: these options are bad"):
        await ruled.submitter.try_config(parse_config("[submit_rules.lab]\noptions.bad = true"), "root", False)


async def test_a_broken_rule_refuses_that_job_alone(ruled):
    hanging = asyncio.create_task(ruled.submit("bob", name="hang"))
    for name, words in (("exit", "its process ended"), ("raise", "it raised ZeroDivisionError")):
        with pytest.raises(Refused, match=words):
            await ruled.submit(name=name)
        assert words in next(ruled.submitter.rules.warnings())
    await ruled.submit()
    assert not hanging.done()
    hanging.cancel()
    ruled.replica.apply(ApplyConfig(parse_config("[submit_rules.lab]\ntimeout = 0.05")))
    with pytest.raises(Refused, match=r"it took more than 0\.05 s"):
        await ruled.submit(name="hang")
    assert len(ruled.state.jobs) == 1


def test_the_host_is_asked_for_primary_groups_too():
    me = pwd.getpwuid(os.getuid())
    own = grp.getgrgid(me.pw_gid).gr_name
    found = directory.look_up((own, "no-such-group"), (me.pw_name, "no-such-user"))
    assert found == Found([own], {me.pw_name: {own: True}, "no-such-user": {}})


async def test_a_directory_that_fails_or_hangs_changes_no_answer(monkeypatch):
    for name, seconds in (("FRESH_SECONDS", -1), ("WAIT_WITH_ANSWER", 0.01)):
        monkeypatch.setattr(directory, name, seconds)
    members, answering = {"ann"}, threading.Event()
    answering.set()

    def look_up(groups, users):
        answering.wait(30)
        return Found(list(groups), {user: {"lab": user in members} for user in users}) if members else Found(None, {})

    site = Site("[queues.q]\nusers = '@lab'", look_up)
    await site.submit()
    with pytest.raises(Refused, match="bob may not use queue"):
        await site.submit("bob")
    members.clear()
    await site.submit()
    with pytest.raises(Refused, match="could not look up the Unix groups of cy"):
        await site.submit("cy")
    assert "gets no answer" in next(site.submitter.directory.warnings())
    answering.clear()
    monkeypatch.setattr(directory, "WAIT_WITHOUT", 0.01)
    await site.submit()
    with pytest.raises(Refused, match="could not look up the Unix groups of dee"):
        await site.submit("dee")
    members.add("dee")
    answering.set()
    deadline = time.monotonic() + 30
    while (unix_groups(site.state, "dee"), unix_groups(site.state, "ann")) != ({"lab": True}, {"lab": False}):
        assert time.monotonic() < deadline
        await site.submitter.directory.refresh("ann")
        await asyncio.sleep(0.01)
    site.submitter.directory.leadership(False)


async def test_requests_and_filters_take_ranges():
    site = Site("")
    for name in ("w1", "w2", "w11"):
        site.replica.apply(Register(name, Facts(1, 1), "journal", "boot"))
    job = await site.submit(only_hosts=("w[2-3],w11",))
    assert job.spec.only_hosts == ("w2", "w3", "w11")
    assert (await site.update(job, only_hosts=["ALL"])).spec.only_hosts == ("*",)
    assert hosts_meant(site.state, "ALL,~w1") >= {"w2", "w11"}
    assert hosts_meant(site.state, "w[2-3]") == {"w2", "w3"}


async def test_a_user_sees_their_share_and_what_is_left():
    tree = "[projects.sci]\nshares = 3\n[projects.phys]\nparent = 'sci'\n[projects.art]\nusers = 'bob'\n"
    site = Site(
        tree + "[budgets.b]\nprojects = 'sci'\nper = 'user'\ncpu_hours = 10\n[budgets.c]\nusers = 'bob'\ngpu_hours = 1"
    )
    site.replica.start((await site.submit(project="phys", time_limit=3 * 3600)).id)
    await site.submit(project="phys", time_limit=11 * 3600)
    assert "takes 11 CPU-hours, and budget b has 10 in all" in site.warnings[-1]
    seen = await shares(site.state, "ann", 1000.0 + 3600)
    assert [(row.project, row.user, row.share, row.usage_part) for row in seen.shares] == [
        ("sci", "", 0.75, 1),
        ("sci", "ann", 0.375, 0),
        ("phys", "", 0.375, 1),
        ("phys", "ann", 0.375, 1),
    ]
    assert [(row.budget, row.instance, row.used, row.kept, row.left) for row in seen.budgets] == [
        ("b", {"user": "ann"}, 1, 2, 7)
    ]
