"""Records a log that goes through most rules of `apply`, with the state's checksum after each entry.

`python -m tests.formats.make_log N` writes `logs/N.jsonl.xz` under the code of level N. Once a release has that level,
the file is never written again: every later release must replay it to the same checksums.
"""

import json
import lzma
import sys
from pathlib import Path
from zlib import crc32

import msgspec
from msgspec.structs import replace

from hasched.model import commands as c
from hasched.model.cluster import Enrollment, Member, Reservation, Token
from hasched.model.config import Config
from hasched.model.decisions import Capacity, Preempt
from hasched.model.jobs import TimeWarning
from hasched.model.lines import name_of
from hasched.model.schedules import Schedule
from hasched.state import State, apply
from hasched.state.blobs import blobs_of
from hasched.state.checksum import row_sum
from hasched.state.rows import TABLES
from tests.state.harness import FACTS, spec
from tests.state.walk import CONFIG, HOSTS, USERS, Walk, small_bounds

FOLDER = Path(__file__).parent / "logs"
SEEDS, STEPS = 3, 400
SITE = {
    "queues": {
        "normal": {"default": True, "default_mem_per_cpu": 10, "max_mem_per_cpu": 100, "max_array": 5},
        "gpu": {"users": ["@lab"], "default_mem_per_gpu": 50, "max_hosts": 1},
    },
    "budgets": {"hourly": {"cpu_hours": 1, "period": "1h"}},
}


def recount(state):
    """`State.checksum`, worked out from nothing."""
    sums = (row_sum(table, *pair) for table in TABLES for pair in getattr(state, table).items())
    return crc32(msgspec.json.encode(state.header)) + sum(sums)


def outcome(state, results):
    return [recount(state), [getattr(result, "code", "done") for result in results]]


class WideWalk(Walk):
    def pool_step(self):
        rng, state, name = self.rng, self.state, self.rng.choice(("burst-1", "burst-1", "burst-2"))
        if not state.config.pools or rng.random() < 0.1:
            pool = {"cpus": 4, "max": 2, "start": ["start"], "stop": [rng.choice(("stop", "halt"))]}
            return c.ApplyConfig(msgspec.convert(CONFIG | {"pools": {"burst": pool}}, Config))
        if (host := state.pool_hosts.get(name)) is None:
            id_ = f"t{state.header.entries}"
            return c.StartHost(name, Token(id_, f"hash of {id_}", "", "join"), state.config_version)
        admit, register = c.AdmitHost(name, host.token, rng.choice("kl")), c.Register(name, FACTS, "j", "boot")
        retire = c.RetireHost(name, host.token, rng.choice(("starting", "up")))
        return rng.choice((admit, register, retire, retire, c.ForgetHost(name, host.token), c.RemoveWorker(name)))

    def step(self):
        super().step()
        if self.state.level >= 3 and self.rng.random() < 0.25:
            self.m.apply(self.schedule_step())
        if self.state.level >= 3 and self.rng.random() < 0.2:
            self.sweep_step()

    def sweep_step(self):
        rng, user, page = self.rng, self.rng.choice(USERS), self.rng.choice(("a\nb\nc", "d\ne\nf"))
        if rng.random() < 0.4:
            asked = spec(array="1-3", lines=(name_of(page),), retries=1, grow=2.0, mem_mb=10, time_limit=50.0)
            upload, submit = c.Upload({name_of(page): page}), c.Submit((c.Submission(asked),))
            self.m.apply(*(c.Call(each, user) for each in rng.choice(((upload, submit), (upload,), (submit,)))))
            return
        id_ = rng.choice((self.any_id(), rng.choice([1, *self.history])))
        updates = rng.choice(((), (c.Update(id_, {"mem_mb": 20}),)))
        control = c.Control("requeue", c.Selector((id_,)), updates=updates, order=1)
        job, order = self.history.get(id_), getattr(self.m.call(control, "root", admin=True), "version", 0)
        if job and order:
            records = tuple(self.history[each] for each in (job.parent, id_) if each in self.history)
            texts = {name: "{}" for each in records for name in blobs_of(each)}
            recall = c.Recall(replace(control, order=order), (id_,), records, self.state.header.recalls)
            self.m.apply(c.Call(c.Upload(texts), "root", True), c.Call(recall, "root", True))
            self.history = {each: kept for each, kept in self.history.items() if each not in self.state.jobs}

    def schedule_step(self):
        rng, user, name, due = self.rng, self.rng.choice(USERS), self.rng.choice("nm"), self.m.time + 60
        text, cron, overlap = rng.choice("ajk"), rng.choice(("@daily", "@hourly")), rng.random() < 0.5
        new = Schedule(user=user, name=name, cron=cron, zone="UTC", job=text, command="x", due=due, overlap=overlap)
        if (old := self.state.schedules.get(new.key)) and rng.random() < 0.65:
            revision, submit = old.revision - (rng.random() < 0.1), c.Submit((c.Submission(spec()),))
            passing = c.PassSchedule(user, name, revision, rng.choice((None, due)), rng.choice(("", "refused")))
            return c.Call(passing) if rng.random() < 0.3 else c.Call(c.RunSchedule(name, revision, due, submit), user)
        change = c.ChangeSchedule(rng.choice(("pause", "resume", "resume", "delete")), user, name, due)
        crontab = rng.choice((c.SetCrontab(user), c.SetCrontab(user, "text", (new,), {text: "{}"})))
        command = rng.choice((c.CreateSchedule(new, "{}", rng.random() < 0.7), change, change, crontab))
        return c.Call(command, *rng.choice(((user,), (user,), ("ann",), ("root", True))))

    def rare(self):
        rng, host, name, now = self.rng, self.rng.choice(HOSTS), self.rng.choice("abc"), self.m.time
        if rng.random() < 0.4:
            return super().rare()
        queues = {"normal": {"default": True, "default_time": 60, "default_mem": 100}, "gpu": {"cpus_per_gpu": 2}}
        config = CONFIG | rng.choice(({}, {"queues": queues, "qos": {"high": {"priority": 5}}}))
        asked = spec(
            queue=rng.choice(("", "gpu", "gpu,normal")),
            qos=rng.choice(("", "", "high")),
            gpus=rng.randint(0, 1),
            mem_limit=rng.choice(("", "1G/host")) if self.state.level >= 3 else "",
            container=rng.choice(("", "a.sif")) if self.state.level >= 3 else "",
            warning=rng.choice((None, TimeWarning("USR1"), TimeWarning("USR1", 5.0))),
            time_limit=rng.choice((None, 100.0, 100.0, 1e12)) if self.state.level == 1 else 100.0,
        )
        job = self.live_job()
        admin = [
            c.ApplyConfig(msgspec.convert(config, Config)),
            c.CreateToken(Token(name, f"hash of {name}", "ann", rng.choice(("user", "admin")), expires=now + 99)),
            c.RevokeToken(name),
            c.Enroll(Enrollment(f"host-{name}", name, revoked=rng.random() < 0.3), rng.random() < 0.5),
            c.CreateReservation(Reservation(name, now, now + 200, (host,), USERS)),
            c.DeleteReservation(name),
            c.SeeMember(Member(name, version="1")),
            c.Audit("backup"),
            c.Purge(now - 3000),
            c.RemoveWorker(host),
            c.Drain((host,), rng.choice(("", "", "repairs"))),
            c.Claim("scheduler"),
            c.Update(self.any_id(), rng.choice(({"queue": "gpu"}, {"time_limit": 9.0}, {"gpus": 1}, {"nope": 1}))),
            self.m.batch(Capacity(host, {"disk": 2.5})),
            self.m.batch(Preempt(job.id, len(job.attempts), 0, "warn", "USR1", 5.0)) if job else c.Continue(),
        ]
        if self.state.level >= 3:
            revoked = Enrollment(f"host-{name}", name, revoked=True, stamp=1)
            admin += [c.RevokeAgain(1, (name,), ("dee",), (revoked,)), c.ResumeAccess()]
            admin += [c.ApplyConfig(msgspec.convert(CONFIG | SITE, Config))] * 3
            admin += [c.NoteGroups(("lab",), {rng.choice(USERS): rng.choice(({}, {"lab": True}, {"lab": False}))})] * 2
            admin += [self.m.batch(Preempt(job.id, len(job.attempts), 0, "cancel"))] if job else []
        if self.state.level >= 3 and rng.random() < 0.35:
            return c.Call(self.pool_step(), "root", admin=True)
        if rng.random() < 0.3:
            return c.Call(c.Submit((c.Submission(asked),)), rng.choice(USERS))
        return c.Call(rng.choice(admin), "root", admin=True)


def record(seed):
    walk, state = WideWalk(seed, check=False), State()
    for _ in range(STEPS):
        walk.step()
    return [[entry.decode(), outcome(state, apply(state, entry)[0])] for entry in walk.m.log]


if __name__ == "__main__":
    for patch in small_bounds():
        patch.start()
    text = "".join(json.dumps(record(seed)) + "\n" for seed in range(SEEDS))
    (FOLDER / f"{sys.argv[1]}.jsonl.xz").write_bytes(lzma.compress(text.encode()))
