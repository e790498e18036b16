"""Random clusters and workloads, played through the real state machine. A seed reproduces a run.

As a program it prints a digest of the decisions of the seeds given.
"""

import hashlib
import random
import sys

import msgspec

from hasched.core import Core
from hasched.model import commands, events
from hasched.model.cluster import Facts, Gpu, Reservation
from hasched.model.commands import Call, Refusal, Selector
from hasched.model.decisions import Binding
from hasched.model.jobs import Dependency, Exit, JobSpec
from hasched.model.levels import LEVEL
from hasched.state import State, apply_calls, events_of
from tests.core.rig import config_of

USERS = ("ann", "bob", "cy")
REQUESTS = (
    "fast",
    "select[model==a || ncpus>4]",
    "select[ut<0.6] order[ut]",
    "select[mem>2000]",
    "rusage[mem=1500]",
    "rusage[mem=700/task:lic=1]",
    "rusage[lic=1/task]",
    "rusage[scratch=2.5]",
    "rusage[scratch=4/job]",
    "rusage[tmp=30]",
    "rusage[diskio.read=20:diskio.write=30:diskio.block=4k]",
    "span[hosts=1]",
    "span[ptile=2]",
    "same[model]",
    "affinity[core(2)]",
    "order[-slots]",
)
WHOLE_REQUESTS = (
    "1*{rusage[mem=1000:lic=1]} + 3*{span[ptile=2]}",
    "2*{fast} + 1*{rusage[ngpus=1]}",
    "{fast rusage[lic=2]} || {select[model==b]}@2",
)
LIMITS = (
    '[limits.a]\nper = ["user"]\ncpus = {n}',
    '[limits.b]\nqueues = ["low"]\njobs = 3\ngpus = 2',
    '[limits.c]\nper = ["user", "host"]\ncpus = "75%"\njobs = 3',
    '[limits.d]\nhosts = ["w1", "w2"]\nusers = ["ann", "bob"]\ntasks = 5\nmem = 5000',
    '[limits.e]\nper = ["project"]\nlic = 2\nscratch = 6\n[projects.p]',
)
CONFIG = """
[scheduler]
picker = "{picker}"
backfill = "{backfill}"
host_policy = "{host_policy}"
gpu_policy = "{gpu_policy}"
[queues.normal]
default = true
priority = 5
[queues.low]
open = {open}
[queues.high]
priority = 9
preempts = ["low", "normal"]
preempt_mode = "{mode}"
preempt_grace = {grace}
[resources.lic]
scope = "shared"
total = 3
[resources.scratch]
total = 7.5
[resources.fast]
kind = "static"
[resources.diskio]
kind = "diskio"
options = {{ total = 400, blocks = {{ 4k = {{ read = 1.75, write = 5.09 }} }} }}
"""


class Chaos:
    """`watch(chaos, decisions)` follows each round. With `races`, the state moves on under decisions in flight."""

    def __init__(self, seed, core=None, races=True, watch=None):
        self.rng, self.state, self.core = random.Random(seed), State(), core or Core(seed)
        self.races, self.watch = races, watch or (lambda chaos, decisions: None)
        self.now, self.in_flight, self.decisions, self.refusals = 1000.0, [], [], []
        self.claim = self.sequence = 0
        self.silent, self.due = set(), None
        self.configure()
        for number in range(self.rng.randint(2, 6)):
            self.join(f"w{number + 1}")
        self.commit(commands.Claim("c1"))

    def commit(self, command, user=""):
        (result,), changes = apply_calls(self.state, self.now, 0.0, [Call(command, user)], LEVEL)
        self.push(*events_of(self.state, changes))
        assert not changes.faults
        return result

    def push(self, *told):
        assert self.core.push(told) == []
        for event in told:
            if isinstance(event, events.Claimed):
                self.claim, self.sequence = event.claim, 0

    def configure(self):
        choice = self.rng.choice
        text = CONFIG.format(
            picker=choice(["fcfs", "priority", "fairshare", "adaptive", "adaptive", "adaptive"]),
            backfill=choice(["easy", "easy", "sjbf", "none"]),
            host_policy=choice(["balance", "binpack", "spread", "fragmentation,binpack", "numa,spread", "random"]),
            gpu_policy=choice(["numa,spread", "binpack", "topology-aware", "fragmentation", "mutex"]),
            open=choice(["true"] * 5 + ["false"]),
            mode=choice(["requeue", "suspend"]),
            grace=choice([0, 20]),
        )
        limits = [each.format(n=self.rng.randint(4, 12)) for each in LIMITS if self.rng.random() < 0.35]
        self.commit(commands.ApplyConfig(config_of(text + "\n".join(limits))))

    def join(self, name):
        rng = self.rng
        cpus, count = rng.choice([2, 4, 8]), rng.choice([0, 0, 2, 4])
        links = [tuple(1 + (one // 2 == other // 2) for other in range(count)) for one in range(count)]
        facts = Facts(
            cpus,
            rng.choice([4000, 8000]),
            gpus=tuple(Gpu(index, "A100", 8000, index // 2, links=links[index]) for index in range(count)),
            numa=(tuple(range(cpus // 2)), tuple(range(cpus // 2, cpus))),
            tags=("fast",) * rng.randint(0, 1),
            attributes={"model": rng.choice("ab")},
            level=rng.choice([1, LEVEL, LEVEL, LEVEL]),
        )
        self.commit(commands.Register(name, facts, "journal", "boot"))

    def spec(self):
        rng = self.rng

        def maybe(chance, **fields):
            return fields if rng.random() < chance else {}

        tasks = rng.randint(2, 6)
        size = rng.choice(
            [
                *[{}] * 4,
                {"tasks": tasks},
                {"tasks": tasks, "max_tasks": tasks + 3},
                {"tasks": tasks, "hosts": 2},
                {"hosts": 2, "tasks_per_host": 2},
                {"tasks": 2, "include_hosts": ("w2",)},
                {"requests": (rng.choice(WHOLE_REQUESTS),)},
            ]
        )
        fields = {
            **maybe(0.4, requests=tuple(rng.sample(REQUESTS, rng.randint(1, 2)))),
            **size,
            **maybe(0.3, cpus=rng.randint(1, 4)),
            **maybe(0.3, mem_mb=rng.choice([500, 2000])),
            **maybe(0.04, mem_per_host_mb=rng.choice([0, 3000])),
            **maybe(0.12, gpus=rng.randint(1, 2)),
            **maybe(0.12, gpus=1, gpu_percent=rng.choice([20, 50]), gpu_mem_mb=rng.choice([1000, 5000])),
            **maybe(0.05, exclusive=True),
            **maybe(0.15, exclusion_group="g", exclusion_scope=rng.choice(["gpu", "host"])),
            **maybe(0.6, time_limit=rng.choice([60, 300, 3000])),
            **maybe(0.1, estimate=rng.choice([30, 600])),
            **maybe(0.1, array=rng.choice(["1-6", "1-9%2"])),
            **maybe(0.05, begin=self.now + 100),
            **maybe(0.05, reservation="r"),
            **maybe(0.2, priority=rng.randint(0, 2), project=rng.choice("pq")),
            **maybe(0.05 * bool(self.state.jobs), after=(Dependency(self.some_job(), "ended"),)),
        }
        return JobSpec(command=("true",), queue=rng.choice(["normal", "normal", "low", "low", "high"]), **fields)

    def some_job(self):
        return self.rng.choice([job.id for job in self.state.jobs.values() if job.ended is None] or [1])

    def live(self):
        return [job for job in self.state.jobs.values() if job.live_attempt]

    def finish(self, job):
        attempt = job.live_attempt
        outcome = "stopped" if attempt.stop else "exited"
        exits = tuple(Exit(job.id, attempt.number, share.host, outcome, 0) for share in attempt.allocation.shares)
        self.commit(commands.Report("journal", exits))

    def act(self):
        rng, roll, host = self.rng, self.rng.random(), self.rng.choice(sorted(self.state.workers))
        if roll < 0.36:
            jobs = (commands.Submission(self.spec()),) * rng.choice([1, 1, 1, 3])
            self.commit(commands.Submit(jobs), rng.choice(USERS))
        elif roll < 0.68:
            if ending := [job for job in self.live() if job.state == "running" or job.live_attempt.stop]:
                self.finish(rng.choice(ending))
        elif roll < 0.78:
            action = rng.choice(["cancel", "hold", "release", "release", "requeue", "suspend", "resume", "resume"])
            self.commit(commands.Control(action, Selector(ids=(self.some_job(),))))
        elif roll < 0.81:
            self.commit(commands.Update(self.some_job(), rng.choice([{"priority": 3}, {"mem_mb": 900}])))
        elif roll < 0.88:
            self.push(events.ResourceValues(self.now, host, {"ut": rng.random(), "tmp": rng.choice([10.0, 100.0])}))
        elif roll < 0.91 and self.live():
            job = rng.choice(self.live())
            used = {"mem": rng.choice([100.0, 2500.0]), "tmp": 10.0}
            self.push(events.JobUsage(self.now, job.id, job.live_attempt.allocation.shares[0].host, used))
        elif roll < 0.93:
            self.commit(commands.Drain((host,), rng.choice(["", "", "repair"])))
        elif roll < 0.95:
            draw = rng.random()
            refused = {"ann": "no such user"} if draw > 0.7 else {}
            self.push(events.WorkerSilence(self.now, host, draw < 0.3, "no room" if draw < 0.1 else "", refused))
        elif roll < 0.965:
            self.configure()
        elif roll < 0.975:
            self.join(f"w{len(self.state.workers) + 1}")
        elif roll < 0.99:
            start = self.now + rng.choice([0, 200])
            self.commit(commands.CreateReservation(Reservation("r", start, start + 300, (host,), ("ann",))))
        else:
            self.commit(commands.Claim("c1"))

    def round(self):
        outcome = self.core.run_round(self.now)
        assert not outcome.problems, outcome.problems
        self.due = outcome.next_due
        self.decisions.append(outcome.decisions)
        if binding := tuple(each for each in outcome.decisions if isinstance(each, Binding)):
            self.in_flight.append(commands.Decide(self.claim, self.sequence, self.state.config_version, binding))
            self.sequence += 1
        while self.in_flight and not (self.races and self.rng.random() < 0.4):
            if isinstance(result := self.commit(batch := self.in_flight.pop(0)), Refusal):
                self.refusals.append(result.message)
            elif declined := tuple(each for each in batch.decisions if getattr(each, "job", 0) in result.skipped):
                self.refusals += result.skipped.values()
                self.push(events.Declined(self.now, declined))
        self.watch(self, outcome.decisions)
        return binding

    def play(self, steps):
        for _ in range(steps):
            self.now += self.rng.choice([0, 1, 10, 60])
            for _ in range(self.rng.choice([0, 1, 1, 2, 4])):
                self.act()
            self.round()
        return self

    def settle(self):
        self.races = False
        for _ in range(50):
            busy = bool(self.in_flight)
            if not self.round() and not busy:
                return
        raise AssertionError("the core goes on deciding though nothing happens")


if __name__ == "__main__":
    played = [Chaos(int(seed)).play(120).decisions for seed in sys.argv[1:]]
    print(hashlib.sha256(msgspec.json.encode(played)).hexdigest())
