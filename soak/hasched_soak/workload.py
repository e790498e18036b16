"""The mixed load: which step a client takes next, given the answers so far. No I/O, and only the given randomness.

The load is closed: it keeps a bounded number of jobs in flight, so that a run drains quickly however long it was.
Jobs go to three queues and two users. `urgent` preempts `spare`, and the user `capped` is under a CPU limit.
"""

import json
import os
import random
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

from msgspec.structs import replace

from hasched.model.jobs import ENDED, LIVE, JobState, OnLost
from hasched.model.levels import LEVEL
from hasched_soak.evidence import Call, Op, Plan, Site, Step

CAPPED_USER = "capped"
PREEMPTED_QUEUE, PREEMPTING_QUEUE = "spare", "urgent"
POOL, POOL_QUEUE = "burst", "pooled"
RECENT = 40
ALTERNATIVES_LEVEL = 3
ASIDES: tuple[Op, ...] = ("hold", "suspend", "resume", "signal", "attend")
"""A client takes no pause after these, so they come on top of the rest of the load."""
LASTING_SECONDS = 2.0
"""A shorter job has seldom time to be suspended or signalled."""
_PICKERS = ("fcfs", "priority", "fairshare", "")
"""The last is the default, which goes by learnt run times. It is left unnamed, since 0.1.0 would refuse its name."""
_ON_LOST: tuple[OnLost, ...] = ("fail", "requeue", "fence")


def config_text(site: Site, user_cpus: int | None = None, more: str = "") -> str:
    """The cluster's config. `more` goes on within `[cluster]`, and may open further tables."""
    cap = user_cpus or site.user_cpus
    picker = _PICKERS[(cap - site.user_cpus) % len(_PICKERS)]
    line = picker and f'picker = "{picker}"'
    budget = '[budgets.roomy]\nper = ["user"]\ncpu_hours = 1e9\nperiod = "20s"\n' if site.budgeted else ""
    fixed, pool = (f'hosts = ["~{POOL}-*"]', _pool_text(site)) if site.pool else ("", "")
    return f"""\
[scheduler]
{line}

[queues.normal]
default = true
priority = 5
{fixed}

[queues.{PREEMPTED_QUEUE}]
priority = 1
{fixed}

[queues.{PREEMPTING_QUEUE}]
priority = 9
preempts = ["{PREEMPTED_QUEUE}"]
preempt_grace = 1
{fixed}

{pool}
[limits.{CAPPED_USER}]
users = ["{CAPPED_USER}"]
cpus = {cap}

{budget}
[resources.licence]
scope = "shared"
total = {site.licences}

[cluster]
silent_after = {site.silent_after}
lost_after = {site.lost_after}
lease = {site.lease}
kill_grace = {site.kill_grace}
{more}
"""


def _pool_text(site: Site) -> str:
    return f"""\
[queues.{POOL_QUEUE}]
hosts = ["{POOL}-*"]

[pools.{POOL}]
cpus = {site.cpus}
max = 2
start = {json.dumps([site.pool, "start"])}
stop = {json.dumps([site.pool, "stop"])}
idle_after = 1
join_timeout = {5 * site.slack}
stop_timeout = {site.slack}
"""


def job_spec(plan: Plan, command: list[str]) -> dict[str, Any]:
    """The job as the API takes it. The user goes beside it, in the request."""
    spec = {
        "command": command,
        "name": plan.name,
        "queue": plan.queue,
        "tasks": plan.tasks,
        "launch": "each" if plan.tasks > 1 else None,
        "hosts": plan.hosts,
        "only_hosts": list(plan.only_hosts),
        "cpus": plan.cpus,
        "mem_mb": plan.mem_mb,
        "gpus": plan.gpus,
        "gpu_percent": plan.gpu_percent,
        "requests": plan.licences and [f"rusage[licence={plan.licences}]"],
        "array": plan.array and f"1-{plan.array}" + (f"%{plan.throttle}" if plan.throttle else ""),
        "on_lost": plan.on_lost,
        "retries": plan.retries,
        "time_limit": plan.time_limit,
        "after": [{"job": job, "on": "ended"} | ({"group": 1} if plan.or_after else {}) for job in plan.awaited],
        "hold": plan.hold,
        "mail_type": plan.mail_type,
        "container": plan.container,
        "container_mounts": plan.container and [os.path.dirname(command[1])],
    }
    return {name: value for name, value in spec.items() if value}


class MixedLoad:
    """Shared by all the clients of a run. `prefix` keeps names and keys apart where runs share a cluster."""

    def __init__(
        self,
        site: Site,
        rng: random.Random,
        prefix: str = "",
        in_flight: int = 24,
        longest: float = 12.0,
        level: int = LEVEL,
    ):
        """It asks for nothing that a cluster at `level` would refuse."""
        self._site, self._rng, self._prefix, self._level = site, rng, prefix, level
        self._most_in_flight, self._longest = in_flight, longest
        self._numbers = count(1)
        self._registers: dict[str, tuple[int, str]] = {}
        self._in_flight: dict[int, Plan] = {}
        self._states: dict[int, JobState] = {}
        """Of the jobs in flight, as last seen."""
        self._held: deque[int] = deque()
        self._suspended: deque[int] = deque()
        self._attached = 0
        """The job that clients now say they are showing."""
        self._recent: deque[tuple[int, Plan]] = deque(maxlen=RECENT)
        self._submits: deque[Step] = deque(maxlen=RECENT)
        self._choices: dict[Callable[[str], Step | None], float] = {
            self._submit: 30,
            self._poll: 30,
            self._read: 18,
            self._write: 10,
            self._attend: 15,
            self._release: 4,
            self._hold: 4,
            self._signal: 4,
            self._resume: 3,
            self._suspend: 3,
            self._repeat: 3,
            self._cancel: 2,
            self._requeue: 1,
            self._configure: 0.5,
        }

    def next(self, client: str) -> Step:
        """A client must see each write through to a settled reply before it asks for another step."""
        if client not in self._registers:
            register = Plan(name=self._unique("register"), hold=True, runnable=False)
            return Step(op="submit", key=self._unique("k"), plans=(register,))
        (choice,) = self._rng.choices(list(self._choices), list(self._choices.values()))
        if step := choice(client):
            return step
        if choice in (self._hold, self._suspend, self._resume, self._signal):
            return self.next(client)
        return self._poll(client) or self._read(client)

    def last_steps(self) -> list[Step]:
        """What must be done once the clients have stopped, so that every job can run."""
        undoings = [self._release] * len(self._held) + [self._resume] * len(self._suspended)
        return [step for undo in undoings if (step := undo(""))]

    def learn(self, call: Call) -> None:
        step, reply = call.step, call.reply
        if not call.acknowledged:
            return
        if step.op == "submit" and step not in self._submits:
            self._submits.append(step)
            for id_, plan in zip(reply.ids, step.plans, strict=False):
                self._track(call.client, id_, plan)
        elif step.op in ("read", "list") and (reply.seen is None or reply.seen.state in ENDED):
            self._in_flight.pop(step.job, None)
            self._states.pop(step.job, None)
        elif reply.seen and step.job in self._in_flight:
            self._states[step.job] = reply.seen.state
        elif step.op in ("hold", "suspend") and step.job in reply.ids:
            (self._held if step.op == "hold" else self._suspended).append(step.job)

    def _track(self, client: str, id_: int, plan: Plan) -> None:
        if plan.attached:
            self._attached = id_
            return
        if not plan.runnable:
            self._registers.setdefault(client, (id_, plan.name))
            return
        self._in_flight[id_] = plan
        self._recent.append((id_, plan))
        if plan.hold:
            self._held.append(id_)

    def _unique(self, stem: str) -> str:
        return f"{self._prefix}{stem}{next(self._numbers)}"

    def _submit(self, client: str) -> Step | None:
        # Jobs that wait for a client must not crowd out those that run.
        if len(self._in_flight.keys() - {*self._held, *self._suspended}) >= self._most_in_flight:
            return None
        user = CAPPED_USER if self._rng.random() < 0.4 else "plain"
        plans = tuple(self._plan(user) for _ in range(self._rng.choice((1, 1, 1, 2, 3))))
        return Step(op="submit", key=self._rng.choice(("", "auto-")) + self._unique("k"), plans=plans)

    def _plan(self, user: str) -> Plan:
        rng = self._rng
        long = rng.random() < 0.2
        plan = Plan(
            name=self._unique("j"),
            seconds=round(rng.uniform(2, self._longest) if long else rng.uniform(0, 1.5), 1),
            code=rng.choice((0, 0, 0, rng.randrange(2, 100))),
            user=user,
            queue=rng.choices(("normal", PREEMPTED_QUEUE, PREEMPTING_QUEUE), (7, 2, 1))[0],
            on_lost=rng.choice(_ON_LOST),
            # A limit lets backfill work; this one is never reached.
            time_limit=rng.choice((None, 600.0)),
            hold=rng.random() < 0.04,
        )
        return replace(plan, **self._shape(plan))

    def _shape(self, plan: Plan) -> dict[str, Any]:
        rng, site = self._rng, self._site
        hosts = min(rng.choice((2, 2, 3)), len(site.workers))
        earlier = rng.choice(self._recent)[0] if self._recent else None
        other = self._recent[-1][0] if earlier and earlier % 2 and self._level >= ALTERNATIVES_LEVEL else None
        shapes: list[tuple[float, dict[str, Any]]] = [
            (4, {"cpus": rng.randint(1, site.cpus // 2)}),
            (1, {"array": rng.randint(2, 6), "throttle": rng.choice((0, 2)), "seconds": min(plan.seconds, 2.0)}),
            (1.5, {"tasks": hosts, "hosts": hosts, "gpus": rng.choice((0, 0, min(1, site.gpus)))}),
            (2, {"gpus": rng.randint(0, min(site.gpus, 3))}),
            (0.7, {"gpus": 1, "gpu_percent": rng.choice((30, 50, 70))} if site.gpus else {}),
            (1.5, {"licences": rng.randint(1, min(site.licences, 2))}),
            (0.7, {"fails": rng.randint(1, 2), "retries": rng.randint(0, 2), "seconds": min(plan.seconds, 2.0)}),
            (0.3, {"time_limit": 2.0, "seconds": 30.0}),
            (0.3, {"forks": True}),
            (0.7, {"steps": True, "seconds": max(plan.seconds, 1.5)}),
            (1, {"mem_mb": site.mem_mb // 2}),
            (0.7, {"after": earlier, "or_after": other}),
        ]
        return rng.choices([shape for _, shape in shapes], [weight for weight, _ in shapes])[0]

    def _poll(self, client: str) -> Step | None:
        if not self._in_flight:
            return None
        id_ = next(iter(self._in_flight))
        plan = self._in_flight[id_] = self._in_flight.pop(id_)
        return Step(op="read", job=id_, name=plan.name)

    def _read(self, client: str) -> Step:
        """Of what was written last, by any client."""
        id_, name = self._rng.choice(list(self._registers.values()))
        if self._recent and self._rng.random() < 0.3:
            id_, name = self._recent[-1][0], self._recent[-1][1].name
        return Step(op="list" if self._rng.random() < 0.25 else "read", job=id_, name=name)

    def _write(self, client: str) -> Step:
        return Step(op="write", key=self._unique("k"), job=self._registers[client][0], value=next(self._numbers))

    def _release(self, client: str) -> Step | None:
        return Step(op="release", key=self._unique("k"), job=self._held.popleft()) if self._held else None

    def _hold(self, client: str) -> Step | None:
        waiting = [id_ for id_ in self._in_flight if self._states.get(id_) == "pending"]
        unseen = [id_ for id_ in self._in_flight if id_ not in self._states]
        return self._order("hold", waiting or unseen[-1:])

    def _suspend(self, client: str) -> Step | None:
        return self._order("suspend", [id_ for id_ in self._lasting() if id_ not in self._suspended])

    def _resume(self, client: str) -> Step | None:
        return Step(op="resume", key=self._unique("k"), job=self._suspended.popleft()) if self._suspended else None

    def _signal(self, client: str) -> Step | None:
        return self._order("signal", self._lasting())

    def _attend(self, client: str) -> Step:
        """Now and then the clients move on to a new job, and leave the last one for the leader to cancel."""
        if self._attached and self._rng.random() < 0.93:
            return Step(op="attend", job=self._attached)
        plan = Plan(name=self._unique("shown"), hold=True, attached=True, runnable=False)
        return Step(op="submit", key=self._unique("k"), plans=(plan,))

    def _lasting(self) -> list[int]:
        """The jobs that are likeliest to be running when an order arrives."""
        ids = (id_ for id_, plan in self._in_flight.items() if plan.seconds > LASTING_SECONDS)
        return [id_ for id_ in ids if self._states.get(id_, "running") in LIVE]

    def _order(self, op: Op, ids: list[int]) -> Step | None:
        """Not for an array, since the answer does not tell the checker which of its elements were met."""
        plain = [id_ for id_ in ids if not self._in_flight[id_].array]
        return Step(op=op, key=self._unique("k"), job=self._rng.choice(plain)) if plain else None

    def _repeat(self, client: str) -> Step | None:
        """As a client does that never got its answer."""
        return self._rng.choice(self._submits) if self._submits else None

    def _cancel(self, client: str) -> Step | None:
        if not self._in_flight:
            return None
        return Step(op="cancel", key=self._unique("k"), job=self._rng.choice(list(self._in_flight)))

    def _requeue(self, client: str) -> Step | None:
        plain = [id_ for id_, plan in self._recent if not plan.array]
        return Step(op="requeue", key=self._unique("k"), job=self._rng.choice(plain)) if plain else None

    def _configure(self, client: str) -> Step:
        cap = self._site.user_cpus + self._rng.randint(-2, 3)
        return Step(
            op="configure", key=self._unique("k"), value=max(cap, self._site.cpus // 2, len(self._site.workers))
        )
