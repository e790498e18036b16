"""Builds small runs by hand. A new one is a sound run, to which a test adds one thing."""

from itertools import count

from hasched_soak.checks import check
from hasched_soak.evidence import (
    Call,
    Demands,
    Evidence,
    Fault,
    Final,
    FinalAttempt,
    Mark,
    Plan,
    ReplicaDigest,
    Reply,
    Seen,
    Site,
    Step,
)


class SampleRun:
    def __init__(self):
        self.site = Site()
        digests = [ReplicaDigest(name, 9, "same") for name in self.site.controllers]
        self.evidence = Evidence(site=self.site, demands=Demands(jobs=0), digests=digests, end=100, listed=100)
        self.plans = {}
        self._ids, self._keys = count(1), count(1)

    def call(self, op, at, reply=None, took=0.1, **step):
        if op not in ("read", "list"):
            step.setdefault("key", f"k{next(self._keys)}")
        call = Call("client", "c1", at, at + took, Step(op=op, **step), reply or Reply("acknowledged", 200))
        self.evidence.calls.append(call)
        return call

    def submit(self, at=0.0, **fields):
        id_ = next(self._ids)
        plan = self.plans[id_] = Plan(name=f"j{id_}", **fields)
        self.call("submit", at, Reply("acknowledged", 200, (id_,)), plans=(plan,))
        return id_

    def order(self, op, job, at, acted=True):
        self.call(op, at, Reply("acknowledged", 200, (job,) * acted), job=job)

    def wrote(self, job, kind, *times, attempt=1, host="w1"):
        self.evidence.marks += [Mark(kind, time, self.plans[job].name, job, attempt, host) for time in times]

    def element(self, array, index):
        id_ = next(self._ids)
        self.plans[id_] = self.plans[array]
        return id_, {"parent": array, "index": index}

    def read(self, job, at, state="running", attempt=1, priority=0, took=0.1):
        seen = state and Seen(state, attempt, priority)
        self.call("read", at, Reply("acknowledged", 200 if seen else 404, seen=seen), took, job=job)

    def ran(self, job, start, stop, code=0, attempt=1, host="w1", **more):
        """With a `code` of None it was killed."""
        last = "alive" if code is None else "end"
        for kind, time in (("start", start), (last, stop)):
            ended = code if kind == "end" else None
            self.evidence.marks.append(Mark(kind, time, self.plans[job].name, job, attempt, host, code=ended, **more))

    def listed(self, job, state="done", exit_code=0, outcomes=("w1:exited",), stop_reason="", **more):
        """`outcomes` has HOST:OUTCOME for each attempt."""
        pairs = [each.split(":") for each in outcomes]
        attempts = tuple(FinalAttempt(n, {host: how}, (host,), stop_reason) for n, (host, how) in enumerate(pairs, 1))
        fields = {"name": self.plans[job].name, "attempt": len(attempts), "attempts": attempts} | more
        self.evidence.finals.append(Final(id=job, state=state, exit_code=exit_code, **fields))

    def job(self, start, stop, host="w1", devices=(), **fields):
        """One that runs once and is done."""
        id_ = self.submit(**fields)
        self.ran(id_, start, stop, host=host, gpus=devices)
        self.listed(id_, outcomes=[f"{host}:exited"])
        return id_

    def fault(self, start, end, kind="fault", target="w1", **harm):
        self.evidence.faults.append(Fault(kind=kind, target=target, start=start, end=end, **harm))

    def broken(self):
        self.evidence.marks.sort(key=lambda mark: mark.time)
        return {f"{violation.promise} {violation.rule}" for violation in check(self.evidence)}
