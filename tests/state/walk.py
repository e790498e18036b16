"""A seeded random walk over the commands, sensible and not. Run as a module, it prints the digests of a few walks."""

import random
from unittest import mock

from msgspec.structs import replace

from hasched.model import commands as c
from hasched.model.arrays import from_ids
from hasched.model.cluster import Token
from hasched.model.decisions import Preempt, Resume
from hasched.model.jobs import Dependency, Exit, GpuUse, StepHistory, StepRecord, StepUsage
from hasched.state import digest
from hasched.state.elements import compact_element, last_id
from hasched.state.endings import ending
from tests.state.harness import FACTS, Machine, on, spec

HOSTS, USERS = ("w1", "w2", "w3"), ("ann", "bob")
ACTIONS = ("cancel", "hold", "release", "release", "requeue", "suspend", "resume", "signal")
OUTCOMES = ("exited",) * 8 + ("stopped", "stopped", "timeout", "memory", "host_failed", "fenced", "lost")
MAIL_TYPES = ("ALL,TIME_LIMIT_80", "ALL,TIME_LIMIT_80,ARRAY_TASKS")
CONFIG = {
    "notify": {"one": {"url": "u"}, "two": {"url": "u"}},
    "mail": {"server": "localhost"},
    "resources": {"lic": {"scope": "shared", "total": 1}},
    "cluster": {"max_attempts": 4},
}


def small_bounds():
    """So that archiving and unfinished work happen all the time."""
    return [
        mock.patch("hasched.state.store.KEEP_ENDED", 6),
        mock.patch("hasched.state.txn.ENTRY_BUDGET", 1),
        mock.patch("hasched.state.upkeep.ENTRY_BUDGET", 2),
        mock.patch("hasched.state.upkeep.SLICES", 1),
        mock.patch("hasched.state.sweeps.LEAST_BUDGET", 1),
        mock.patch("hasched.state.sweeps.MANY_ELEMENTS", 2),
        mock.patch("hasched.state.waits.LONG", 1),
        mock.patch("hasched.state.letters.MAX_OF_A_USER", 5),
        mock.patch("hasched.model.idsets.MAX_RANGES", 1),
    ]


class Walk:
    def __init__(self, seed, check=True):
        self.rng = random.Random(seed)
        self.m = Machine(check, **CONFIG)
        self.state = self.m.state
        self.history = {}
        self.m.listeners.append(lambda changes: self.history.update(changes.archived))

    def step(self):
        rng = self.rng
        makers = [self.submit] * 3 + [self.decide] * 5 + [self.report] * 4 + [self.control] * 3 + [self.rare]
        if rng.random() < 0.03:
            self.m.time += rng.choice((-3600, 3600))
        makers += [self.mail] * bool(self.state.letters)
        calls = [rng.choice(makers)() for _ in range(rng.randint(1, 3))]
        self.m.apply(*calls, elapsed=rng.choice((0.0, 0.25, 3.1, 70.0)))
        if rng.random() < 0.2:
            self.m.settle()

    def any_id(self):
        return self.rng.randint(max(1, self.state.next_id - 25), self.state.next_id)

    def submit(self):
        rng = self.rng
        after = tuple(
            Dependency(self.any_id(), rng.choice(("done", "failed", "ended", "started")))
            for _ in range(rng.choice((0, 0, 1, 2, 4)))
        )
        if self.state.level >= 3 and rng.random() < 0.15:
            after += tuple(Dependency(self.any_id(), on, group=1) for on in ("done", "failed", "started"))
        array = rng.choice(("", "", "", "1-4", "1-4%2", "2,4"))
        arrays = {id_: job.spec.array for id_, job in sorted((self.history | self.state.jobs).items()) if job.array}
        for _ in range(rng.choice((0, 1, 1, 2)) if array and arrays else 0):
            after += (Dependency(rng.choice(list(arrays)[-9:]), rng.choice(("done", "failed", "started")), True),)
        done = from_ids(id_ for id_, job in self.history.items() if job.state == "done")
        ends = {each.job: ending(self.state, self.history[each.job]) for each in after if each.job in self.history}
        stamps = {
            "archived_unrun": {id_: end for id_, end in ends.items() if end in ("unrun", "unmet")},
            "archived": {each.job: self.history[each.job].state for each in after if each.job in self.history},
            "archived_done": {each.job: done for each in after if each.each},
            "archived_arrays": {each.job: arrays[each.job] for each in after if each.each},
        }
        if any(each.each for each in after):
            stamps["unrun_elements"] = self.unrun_elements()
        job = spec(
            command=("true", *["long"] * rng.choice((0,) * 19 + (400,))),
            name=rng.choice("xy"),
            array=array,
            after=after,
            hold=rng.random() < 0.1,
            flavor=rng.choice(("", "slurm")),
            as_given=rng.choice(((), ("nice=1",))),
            no_time_limit=rng.random() < 0.1,
            unmet_is_cancel=rng.random() < 0.2,
            singleton=rng.random() < 0.1,
            retries=rng.randint(0, 1),
            on_lost=rng.choice(("fail", "requeue", "fence")),
            launch=rng.choice(("once", "each")),
            project=rng.choice(("", "p")),
            priority=rng.choice((0, 0, 2)),
            **rng.choice(({}, {}, {"mail_type": rng.choice(MAIL_TYPES), "time_limit": 500.0})),
        )
        env = rng.choice("abc")
        key = rng.choice((None, c.RequestKey(str(rng.randrange(40)), "digest", rng.random() < 0.3)))
        return c.Call(c.Submit((c.Submission(job, env),), {env: "{}"}, **stamps), rng.choice(USERS), key=key)

    def unrun_elements(self):
        arrays = [job for job in self.history.values() if job.array]
        compact = (compact_element(job, id_) for job in arrays for id_ in range(job.id + 1, last_id(job) + 1))
        ends = {job.id: ending(self.state, job) for job in (*self.history.values(), *filter(None, compact))}
        ids = {end: from_ids(id_ for id_ in ends if ends[id_] == end) for end in ("unrun", "unmet")}
        return {end: each for end, each in ids.items() if each}

    def decide(self):
        rng = self.rng
        jobs = filter(None, map(self.state.job, range(1, self.state.next_id)))
        ready = [job for job in jobs if job.state == "pending" and not job.array and not job.waits_for]
        decisions = []
        for job in rng.sample(ready, min(len(ready), 2)):
            gpus = rng.choice(((), (), (GpuUse(rng.randrange(2), 50, 10),)))
            shared = rng.choice(({}, {"lic": 0.1}, {"lic": 0.3}))
            decisions.append(
                self.m.dispatch(job.id, on(*rng.sample(HOSTS, rng.randint(1, 2)), gpus=gpus, shared=shared))
            )
        if (job := self.live_job()) and rng.random() < 0.4:
            preempt = Preempt(job.id, len(job.attempts), 0, rng.choice(("requeue", "suspend")))
            decisions.append(Resume(job.id, len(job.attempts)) if job.state == "suspended" else preempt)
        return c.Call(self.m.batch(*decisions))

    def live_job(self):
        return self.state.jobs[self.rng.choice(sorted(self.state.live))] if self.state.live else None

    def report(self):
        rng = self.rng
        if (job := self.live_job()) is None:
            return c.Call(c.Continue())
        attempt = job.attempts[-1]
        share, journal = rng.choice(list(zip(attempt.allocation.shares, attempt.journals, strict=True)))
        ran_for = rng.choice((None, rng.random() * 2000))
        exit_ = Exit(job.id, attempt.number, share.host, rng.choice(OUTCOMES), rng.choice((0, 0, 1)), ran_for=ran_for)
        if exit_.outcome == "host_failed" and rng.random() < 0.7:
            exit_ = replace(exit_, passing=True, fault="prolog")
        if self.state.level >= 3 and share is attempt.allocation.shares[0] and rng.random() < 0.3:
            step = StepRecord(number=0, name="x", state="failed", ended=1.5, exit_code=2, used=StepUsage(0.25))
            exit_ = replace(exit_, steps=StepHistory(1, 2, 0, 0.25, (step,)), gpu_percent=12.5, gpu_mem_mb=7)
        expire = c.Expire(share.host, ((job.id, attempt.number),))
        return c.Call(expire if rng.random() < 0.05 else c.Report(journal, (exit_,)))

    def control(self):
        rng = self.rng
        caller = rng.choice((("root", True), ("root", True), ("ann", False)))
        if rng.random() < 0.15:
            changes = rng.choice(({"priority": 1}, {"cpus": 2}, {"after": []}, {"throttle": 1}, {"name": "x"}))
            return c.Call(c.Update(self.any_id(), changes), *caller)
        if self.state.level >= 3 and rng.random() < 0.2:
            return rng.choice((c.Call(c.Attach(self.any_id()), *caller), c.Call(c.Abandon(self.some_attached()))))
        named = c.Selector((self.any_id(), self.any_id()))
        selector = rng.choice((named, named, named, c.Selector(user="ann", name="x"), c.Selector(states=("held",))))
        hold = self.state.level >= 3 and rng.random() < 0.2
        as_done = self.state.level >= 3 and rng.random() < 0.2
        return c.Call(c.Control(rng.choice(ACTIONS), selector, "HUP", as_done=as_done, hold=hold), *caller)

    def mail(self):
        marks = tuple((id_, len(self.state.jobs[id_].attempts), 80) for id_ in sorted(self.state.live))
        return c.Call(self.rng.choice((c.Remind(marks), c.Mailed(min(self.state.letters)))))

    def some_attached(self):
        return (self.any_id(), *sorted(self.state.attached)[:1])

    def rare(self):
        rng, host = self.rng, self.rng.choice(HOSTS)
        register = c.Register(host, FACTS, rng.choice((f"j-{host}", "other")), rng.choice(("boot", "next")))
        delivered = c.Delivered(rng.choice(("one", "two")), rng.randint(0, self.state.header.next_notice))
        common = (c.Lose(host), register, register, register, c.Drain(HOSTS, ""), delivered)
        return c.Call(self.access() if rng.random() < 0.25 and self.state.level > 1 else rng.choice(common))

    def access(self):
        rng, id_, user = self.rng, self.rng.choice("stuv"), self.rng.choice(USERS)
        create = c.CreateToken(Token(id_, f"hash of {id_}", user, "user", parent=rng.choice(("", *"stuv"))))
        return rng.choice(
            (create, create, c.RevokeToken(id_, rng.random() < 0.3), c.LockUser(user, rng.random() < 0.4))
        )


if __name__ == "__main__":
    for patch in small_bounds():
        patch.start()
    for seed in range(3):
        walk = Walk(seed, check=False)
        for _ in range(300):
            walk.step()
        print(digest(walk.state))
