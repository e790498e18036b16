"""What must hold of any cluster and any stream of events. HASCHED_TEST_SEEDS sets how many seeds are slow tests."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from hasched.core import Core
from hasched.model import commands, events
from hasched.model.config import covers
from hasched.model.decisions import Dispatch, Preempt, Resume
from hasched.state import snapshot_events, validate_state
from tests.core.chaos import Chaos

SEEDS = [
    pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2))
    for seed in range(int(os.environ.get("HASCHED_TEST_SEEDS", 20)))
]
STEPS = 120


def drawn(share, allocation, resource):
    gpus = sum(1 if use.exclusive else use.percent / 100 for use in share.gpus)
    known = {"tasks": share.tasks, "cpus": share.cpus, "mem": share.mem_mb + share.assured_mb, "gpus": gpus}
    return known.get(resource, share.amounts.get(resource, 0))


def limit_use(state):
    """Worked out from the state machine's records alone."""
    use = Counter()
    for job in state.jobs.values():
        project = job.spec.project if job.spec.project in state.config.projects else ""
        who = {"user": job.user, "queue": job.spec.queue, "project": project}
        for name, limit in state.config.limits.items() if job.live_attempt else ():
            if not (covers(limit.users, {}, job.user) and covers(limit.queues, {}, job.spec.queue)):
                continue
            allocation, counted = job.live_attempt.allocation, set()
            for share in (share for share in allocation.shares if covers(limit.hosts, {}, share.host)):
                instance = tuple((who | {"host": share.host})[each] for each in limit.per)
                for resource in limit.caps:
                    once = 0 if instance in counted else {"jobs": 1, **allocation.shared}.get(resource, 0)
                    use[name, instance, resource] += once + drawn(share, allocation, resource)
                counted.add(instance)
    return use


def check_request(job, allocation, state):
    spec, shares, text = job.spec, allocation.shares, " ".join(job.spec.requests)
    facts = [state.workers[share.host].facts for share in shares]
    if "{" in text:
        return
    least = spec.tasks or (spec.hosts or 1) * (spec.tasks_per_host or 1)
    assert least <= sum(share.tasks for share in shares) <= (spec.max_tasks or least)
    assert len(shares) == (spec.hosts or (1 if "hosts=1" in text and "ptile" not in text else len(shares)))
    assert set(spec.include_hosts) <= {share.host for share in shares}
    assert "same" not in text or len({each.attributes["model"] for each in facts}) == 1
    for share, host in zip(shares, facts, strict=True):
        assert share.cpus == (host.cpus if spec.exclusive else share.tasks * max(spec.cpus or 1, 2 * ("core" in text)))
        assert share.mem_mb >= (spec.mem_mb or 0) * share.tasks
        assert len({use.index for use in share.gpus}) == spec.gpus * share.tasks
        assert share.assured_mb == (0 if share.mem_mb or host.level == 1 else host.mem_mb // host.cpus * share.cpus)
        assert len(share.cores) == (2 * share.tasks if host.level == 1 else share.cpus) * ("core" in text)
        assert "fast" not in text or "fast" in host.tags
        assert "ptile" not in text or "hosts=1" in text or share.tasks <= 2


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_over_allocated_and_no_limit_is_passed(seed):
    def watch(chaos, decisions):
        state, use = chaos.state, limit_use(chaos.state)
        started = [each for each in decisions if isinstance(each, Dispatch)]
        for dispatch in started:
            check_request(state.jobs[dispatch.job], dispatch.allocation, state)
        for (name, instance, resource), used in use.items():
            cap = state.config.limits[name].caps[resource]
            most = cap.value * state.workers[instance[-1]].facts.cpus / 100 if cap.percent else cap.value
            # A limit may have been lowered under running jobs, but then nothing more may start against it.
            assert used <= max(most, chaos.before[name, instance, resource]) + 1e-9
        shown = {(row.limit, tuple(row.instance.values()), row.resource): row.used for row in chaos.core.limits()}
        assert {key: used for key, used in shown.items() if used} == pytest.approx(+use)

    class Watched(Chaos):
        def round(self):
            self.before = limit_use(self.state)
            return super().round()

    chaos = Watched(seed, races=False, watch=watch).play(STEPS)
    validate_state(chaos.state)
    assert chaos.refusals == []
    assert any(isinstance(each, Dispatch) for decisions in chaos.decisions for each in decisions)


@pytest.mark.parametrize("seed", SEEDS)
def test_snapshots_caching_tracing_and_questions_change_no_decision(seed):
    def reload(chaos, _):
        if len(chaos.decisions) % 7 == seed % 7:
            chaos.core = Core.load(chaos.core.save())

    def ask(chaos, _):
        for job_id in chaos.core.job_ids()[:: 1 + len(chaos.decisions) % 5]:
            why, view = chaos.core.why(job_id, chaos.now + 5), chaos.core.job(job_id)
            assert why.reason or view.job.state not in ("pending", "held")
        assert chaos.core.summary().hosts == len(chaos.core.hosts())
        assert chaos.core.resources()

    expected = Chaos(seed).play(STEPS).decisions
    assert Chaos(seed, watch=reload).play(STEPS).decisions == expected
    assert Chaos(seed, Core(seed, caching=False)).play(STEPS).decisions == expected
    assert Chaos(seed, Core(seed, tracing=True), watch=ask).play(STEPS).decisions == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_a_core_that_lived_through_races_knows_what_a_new_one_would_and_misses_no_start(seed):
    class Remembering(Chaos):
        soft = ()

        def push(self, *told):
            super().push(*told)
            soft = (events.WorkerSilence, events.ResourceValues)
            self.soft += tuple(each for each in told if isinstance(each, soft))

    chaos = Remembering(seed)
    for _ in range(6):
        chaos.races = True
        chaos.play(STEPS // 6)
        for job in chaos.live():
            for share in job.live_attempt.allocation.shares:
                chaos.push(events.JobUsage(chaos.now, job.id, share.host, {}))
        chaos.settle()
        fresh = Core(seed)
        assert fresh.push([*snapshot_events(chaos.state), *chaos.soft]) == []
        decided = fresh.run_round(chaos.now).decisions
        assert not [each for each in decided if isinstance(each, Dispatch | Preempt | Resume)]
        assert (fresh.hosts(), fresh.queues()) == (chaos.core.hosts(), chaos.core.queues())
        assert (fresh.limits(), fresh.job_ids()) == (chaos.core.limits(), chaos.core.job_ids())


@pytest.mark.parametrize("seed", SEEDS)
def test_once_the_cluster_empties_only_jobs_that_cannot_run_are_left(seed):
    chaos = Chaos(seed).play(STEPS // 2)
    chaos.commit(commands.Control("resume", commands.Selector(states=("suspended",))))
    for _ in range(500):
        chaos.now += 100
        chaos.settle()
        running = [job for job in chaos.live() if job.state == "running" or job.live_attempt.stop]
        if not running and chaos.due is None:
            break
        for job in running:
            chaos.finish(job)
    else:
        raise AssertionError("the cluster never emptied")
    for job_id in chaos.core.job_ids():
        reason = chaos.core.why(job_id, chaos.now).reason
        stuck = chaos.live()
        assert stuck or reason.code not in ("not_examined", "behind_reservation", "preempting", "begin_time")
    silent = {host.name for host in chaos.core.hosts() if host.state == "silent"}
    for job in chaos.live():
        assert silent & {share.host for share in job.live_attempt.allocation.shares}


@pytest.mark.slow
def test_the_hash_seed_changes_no_decision():
    def digest(hash_seed):
        command = [sys.executable, "-m", "tests.core.chaos", "1", "2", "3"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout

    assert digest("1") == digest("2") != b""
