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

from hasched.model import commands as c
from hasched.model.cluster import Enrollment, Member, Reservation, Token
from hasched.model.config import Config
from hasched.model.decisions import Capacity, Preempt
from hasched.model.jobs import TimeWarning
from hasched.state import State, apply
from hasched.state.rows import TABLES
from tests.state.harness import spec
from tests.state.walk import CONFIG, HOSTS, USERS, Walk, small_bounds

FOLDER = Path(__file__).parent / "logs"
SEEDS, STEPS = 3, 400


def recount(state):
    """`State.checksum`, worked out from nothing."""
    rows = ((table, pair) for table in TABLES for pair in getattr(state, table).items())
    encode = msgspec.json.encode
    return crc32(encode(state.header)) + sum(crc32(encode(pair), crc32(table.encode())) for table, pair in rows)


def outcome(state, results):
    return [recount(state), [getattr(result, "code", "done") for result in results]]


class WideWalk(Walk):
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
