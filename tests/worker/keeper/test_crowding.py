"""Workers that cannot see each other, on a made-up host whose kernel shares each core evenly."""

import os
import random
from collections import Counter

import pytest

from hasched.model.jobs import Share
from hasched.worker.keeper.process import cores, crowding, keyring
from hasched.worker.keeper.process.crowding import CoreUse
from hasched.worker.keeper.process.isolation import SPREAD_EVERY, Isolation
from hasched.worker.keeper.process.tracking import ProcessTree
from hasched.worker.keeper.protocol import KeeperSettings
from hasched.worker.waiting import Condition
from tests.worker.keeper.harness import assignment

CORES = tuple(range(8))


class Host:
    def __init__(self):
        self.now, self.jobs = 0.0, {}
        self.times = dict.fromkeys(CORES, CoreUse(0.0, 0.0))

    def start(self, share):
        """On a worker of its own."""
        worker = Isolation(KeeperSettings(name="w1", cores=CORES, cpus=4, cgroup="off"), "token")
        job = assignment("true", share=share)
        tree = ProcessTree(job.key, "", -1, 0.0, Condition())
        worker.confine(job, tree)
        self.jobs[tree] = worker
        return tree

    def run(self, busy, rounds=60):
        for _ in range(rounds):
            load = Counter(core for tree in busy for core in tree.cores)
            for tree in busy:
                tree.cpu_seconds += sum(SPREAD_EVERY / load[core] for core in tree.cores)
            for core, (user, idle) in self.times.items():
                used = SPREAD_EVERY * bool(load[core])
                self.times[core] = CoreUse(user + used, idle + SPREAD_EVERY - used)
            self.now += SPREAD_EVERY
            for worker in self.jobs.values():
                worker.spread(self.now)


@pytest.fixture
def host(monkeypatch):
    host = Host()
    monkeypatch.setattr(crowding, "core_times", lambda: dict(host.times))
    monkeypatch.setattr(crowding, "random", random.Random(1))
    monkeypatch.setattr(cores.Marks, "_lock", lambda *_: cores.fcntl.F_UNLCK)
    monkeypatch.setattr(keyring, "new_keyring", lambda: None)
    yield host
    for worker in host.jobs.values():
        os.close(worker._marks._folder)


@pytest.mark.parametrize("sizes", [(1, 1), (1, 1, 1, 1, 1), (4, 2, 1), (4, 4)])
def test_jobs_of_workers_in_separate_containers_end_up_on_cores_of_their_own(host, sizes):
    trees = [host.start(Share("w1", 1, size)) for size in sizes]
    assert set.intersection(*(set(tree.cores) for tree in trees))
    host.run(trees)
    settled = [tree.cores for tree in trees]
    assert tuple(map(len, settled)) == sizes and len({core for each in settled for core in each}) == sum(sizes)
    host.run(trees)
    assert [tree.cores for tree in trees] == settled


def test_a_job_stays_if_it_sleeps_or_has_named_its_cores(host):
    sleeper, named = host.start(Share("w1", 1, 1)), host.start(Share("w1", 1, 1, cores=(7,)))
    other = host.start(Share("w1", 1, 1, cores=(7,)))
    before = sleeper.cores
    host.run([named, other])
    assert (sleeper.cores, named.cores, other.cores) == (before, (7,), (7,))


def test_the_kernel_has_an_account_of_each_core():
    times = crowding.core_times()
    assert times.keys() >= os.sched_getaffinity(0) and sum(map(sum, times.values())) > 0
