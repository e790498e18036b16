"""A state machine driven through encoded entries, and checked after each of them."""

import msgspec

from hasched.model import commands as c
from hasched.model.cluster import Facts, Gpu
from hasched.model.config import Config
from hasched.model.decisions import Dispatch
from hasched.model.jobs import Allocation, Exit, JobSpec, Share
from hasched.model.levels import LEVEL
from hasched.state import Changes, State, apply, validate_state

START = 1_900_000_000.0
FACTS = Facts(4, 8000, gpus=(Gpu(0, mem_mb=8000), Gpu(1, mem_mb=8000)))


def entry(time, elapsed, *calls, level=LEVEL):
    raws = [msgspec.Raw(call if isinstance(call, bytes) else msgspec.json.encode(call)) for call in calls]
    return msgspec.json.encode(c.Entry(level, time, elapsed, raws))


def spec(**fields):
    return JobSpec(**{"command": ("true",)} | fields)


def submission(*specs, **stamps):
    return c.Submit(tuple(map(c.Submission, specs)), **stamps)


def on(*hosts, shared=None, **amounts):
    return Allocation(tuple(Share(host, **{"tasks": 1, "cpus": 1} | amounts) for host in hosts), shared or {})


class Machine:
    """Starts with the workers w1, w2 and w3, whose journals are j-w1 and so on, and with a claim."""

    def __init__(self, check=True, level=LEVEL, **config):
        self.level = level
        self.state, self.time, self.check = State(), START, check
        self.log, self.unsaved, self.changes, self.listeners = [], Changes(), Changes(), []
        self.configure(**config)
        for name in ("w1", "w2", "w3"):
            self.register(name)
        self.ok(c.Claim("scheduler"))

    def apply(self, *calls, elapsed=1.0, faults=False):
        self.time += elapsed
        self.log.append(entry(self.time, elapsed, *calls, level=self.level))
        results, self.changes = apply(self.state, self.log[-1])
        self.unsaved.merge(self.changes)
        assert bool(self.changes.faults) == faults, self.changes.faults
        for listener in self.listeners:
            listener(self.changes)
        if self.check:
            validate_state(self.state)
        return results

    def call(self, command, user="", admin=False, key=None, **options):
        return self.apply(c.Call(command, user, admin, key), **options)[0]

    def ok(self, command, user="", **options):
        result = self.call(command, user, **options)
        assert isinstance(result, c.Done), result
        return result

    def refused(self, command, user="", **options):
        """The refusal as `code: message`."""
        result = self.call(command, user, **options)
        assert isinstance(result, c.Refusal), result
        return f"{result.code}: {result.message}"

    def settle(self):
        """Commits `Continue` as a leader would, and returns how often."""
        entries = 0
        while self.state.has_work:
            self.ok(c.Continue(), elapsed=0.0)
            entries += 1
        return entries

    def configure(self, **config):
        return self.ok(c.ApplyConfig(msgspec.convert(config, Config)))

    def register(self, name, journal=None, boot="boot", facts=FACTS):
        return self.ok(c.Register(name, facts, journal or f"j-{name}", boot))

    def submit(self, user="ann", **fields):
        return self.ok(submission(spec(**fields)), user).ids[0]

    def batch(self, *decisions):
        header = self.state.header
        return c.Decide(header.claim.number, header.sequence, header.config_version, decisions)

    def dispatch(self, id_, allocation=None):
        return Dispatch(id_, len(self[id_].attempts) + 1, allocation or on("w1"), self[id_].revision)

    def start(self, id_, allocation=None):
        self.ok(self.batch(self.dispatch(id_, allocation)))
        return id_

    def exit(self, id_, code=0, host="w1", outcome="exited", **fields):
        exit_ = Exit(id_, len(self[id_].attempts), host, outcome, code, **fields)
        return self.ok(c.Report(f"j-{host}", (exit_,)))

    def run(self, id_, code=0):
        self.exit(self.start(id_), code)
        return id_

    def control(self, action, *ids, by="ann", signal="", **selector):
        return self.ok(c.Control(action, c.Selector(ids, **selector), signal), by)

    def __getitem__(self, id_):
        return self.state.job(id_)

    def states(self, *ids):
        return [self[id_].state for id_ in ids]
