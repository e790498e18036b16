"""The keeper's decisions, on a made-up clock and disk."""

import random
from math import inf

import pytest
from msgspec.structs import replace

from hasched.model.jobs import Signal, Stop, TimeWarning
from hasched.model.launch import Peer, Wanted
from hasched.worker.keeper.journal import records
from hasched.worker.keeper.journal.records import JournalState, encode, replay
from hasched.worker.keeper.machine import (
    GATHER_EXITS,
    PORT_PATIENCE,
    YOUNG,
    Halt,
    KeeperMachine,
    Launch,
    Pause,
    Result,
    Send,
    Write,
)
from hasched.worker.keeper.protocol import Abort, Assign, Disown, Ended, Forget, Obey, Renew
from tests.worker.keeper.harness import assignment


class Driver:
    def __init__(self):
        self.now = 0.0
        self.disk = encode(JournalState("j", 1, 1).lines())
        self.restart()

    def restart(self, boot="boot"):
        """What was not synced is lost."""
        self.cache, self.ticket = b"", 0
        self.machine = KeeperMachine("w1", boot, replay(self.disk)[0])

    def take(self):
        effects = self.machine.take()
        for write in (effect for effect in effects if isinstance(effect, Write)):
            self.cache, self.ticket = self.cache + encode(write.lines), max(self.ticket, write.ticket)
        return [effect for effect in effects if not isinstance(effect, Write)]

    def sync(self):
        before = self.take()
        self.disk, self.cache = self.disk + self.cache, b""
        self.machine.synced(self.ticket, self.now)
        return before + self.take()

    def order(self, order):
        self.machine.receive(order, self.now)
        return self.take()

    def steer(self, job, **wanted):
        return self.order(Assign((replace(job, wanted=replace(job.wanted, **wanted)),)))

    def run(self, job):
        self.steer(job)
        assert self.sync() == [Launch(job, None, None)]
        self.machine.started(job.key, 1, self.now)
        return job

    def next(self):
        self.now = self.machine.next_due()
        self.machine.tick(self.now)
        return self.now, self.take()

    def finish(self, job, code=0):
        self.machine.gone(job.key, Result(exit_code=code), self.now)
        self.machine.tick(self.now + GATHER_EXITS)
        return self.told()

    def told(self):
        [ended] = self.sync()
        [held] = ended.held
        return held.exit


@pytest.fixture
def driver():
    return Driver()


def test_launch_and_report_each_wait_for_the_disk(driver):
    job = assignment()
    assert driver.steer(job) == driver.steer(job) == []
    assert driver.sync() == [Launch(job, None, None)]
    driver.machine.gone(job.key, Result(exit_code=3), 1.0)
    assert driver.take() == driver.order(Forget((job.key,))) == []
    assert [held.exit for held in driver.machine.held()] == [None]
    assert driver.told().exit_code == 3


def test_exits_share_a_sync_while_young_attempts_run(driver):
    first, second, _ = (driver.run(assignment()) for _ in range(3))
    driver.take()
    for job in (first, second):
        driver.machine.gone(job.key, Result(exit_code=0), driver.now)
        assert driver.sync() == []
        driver.now += GATHER_EXITS / 4
    assert driver.next() == (GATHER_EXITS, [])
    [ended] = driver.sync()
    assert [held.key for held in ended.held] == [first.key, second.key]
    assert driver.machine.next_due() == inf


@pytest.mark.parametrize("others", ["old", "ended"])
def test_an_exit_waits_for_nothing_that_is_unlikely_to_follow(driver, others):
    first, second = driver.run(assignment()), driver.run(assignment())
    if others == "old":
        driver.now = YOUNG
    else:
        driver.machine.gone(second.key, Result(exit_code=0), driver.now)
    driver.machine.gone(first.key, Result(exit_code=0), driver.now)
    [ended] = driver.sync()
    assert ended.held[-1].key == first.key


def test_time_suspended_does_not_count(driver):
    job = driver.run(assignment(wanted=Wanted(time_limit=100), warning=TimeWarning("USR2", 30, "steps"), grace=5))
    driver.now = 10
    assert driver.steer(job, suspended=True) == [Pause(job.key, True)]
    assert driver.machine.next_due() == inf
    driver.now = 1010
    assert driver.steer(job) == [Pause(job.key, False)]
    assert driver.next() == (1070, [Send(job.key, "USR2", "steps")])
    assert driver.next() == (1100, [Halt(job.key, "TERM")])
    assert driver.steer(job, stop=Stop("cancel", grace=60)) == []
    assert driver.next() == (1105, [Halt(job.key, "KILL")])
    assert driver.machine.next_due() == inf
    assert driver.finish(job).outcome == "timeout"


def test_a_raised_limit_warns_again_and_an_early_warning_comes_halfway(driver):
    job = driver.run(assignment(wanted=Wanted(time_limit=60), warning=TimeWarning("USR1", 90)))
    assert driver.next() == (30, [Send(job.key, "USR1")])
    assert driver.steer(job, time_limit=600) == []
    assert driver.next() == (510, [Send(job.key, "USR1")])
    assert driver.steer(job, time_limit=100) == [Halt(job.key, "TERM")]


def test_what_happens_after_the_command_has_ended_changes_nothing(driver):
    job = driver.run(assignment(wanted=Wanted(time_limit=5)))
    driver.machine.over(job.key, 4.0)
    driver.now = 50
    assert driver.steer(job, stop=Stop("cancel")) == []
    report = driver.finish(job)
    assert (report.outcome, report.ran_for) == ("exited", 4.0)


def test_each_signal_is_sent_once(driver):
    job, signals = driver.run(assignment()), (Signal(1, "HUP"), Signal(2, "HUP", "main"))
    assert driver.steer(job, signals=signals[:1]) == [Send(job.key, "HUP")]
    assert driver.steer(job, signals=signals) == [Send(job.key, "HUP", "main")]
    assert driver.steer(job, signals=signals) == []


def test_a_lease_is_needed_to_start_and_cannot_be_shortened_or_revived(driver):
    job, driver.now = assignment(lease=10), 100
    assert driver.steer(job) == driver.sync() == driver.order(Renew(((job.key, 99),))) == []
    assert driver.order(Renew(((job.key, 110),))) == [Launch(job, None, None)]
    driver.order(Renew(((job.key, 120), (job.key, 115))))
    assert driver.next() == (120, [Halt(job.key, "KILL")])
    driver.order(Renew(((job.key, 500),)))
    report = driver.finish(job)
    assert (report.outcome, report.exit_code) == ("fenced", None)


def test_a_lease_cuts_a_grace_short(driver):
    job = assignment(lease=10)
    driver.steer(job), driver.order(Renew(((job.key, 10),))), driver.sync()
    assert driver.steer(job, stop=Stop("preempt", grace=30, signal="USR1")) == [Halt(job.key, "USR1")]
    assert driver.next() == (10, [Halt(job.key, "KILL")])


def test_a_later_host_does_not_wait_for_the_port_for_good(driver):
    job = assignment(launch="each", peers=(Peer("w0", 1, 1), Peer("w1", 1, 1)))
    assert driver.steer(job) == driver.sync() == []
    assert driver.next() == (PORT_PATIENCE, [Launch(job, None, None)])


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"journal": "other"}, "lost"),
        ({"wanted": Wanted(Stop("cancel"))}, "stopped"),
        ({"env": "unsent"}, "launch_failed"),
    ],
)
def test_what_may_not_start_still_gets_an_exit(driver, fields, outcome):
    driver.steer(assignment(**fields))
    assert driver.told().outcome == outcome


def test_abort_spares_what_has_started(driver):
    driver.run(assignment())
    driver.steer(assignment())
    assert driver.order(Abort("a GPU has vanished")) == []
    assert driver.told().outcome == "host_failed"


def test_a_later_epoch_kills_the_earlier_ones_attempts_and_frees_their_numbers(driver):
    done, running = driver.run(assignment()), driver.run(assignment())
    driver.finish(done), driver.order(Forget((done.key,)))
    assert driver.steer(assignment(epoch=2)) == driver.sync() == []
    assert driver.order(Obey(2, 1)) == [Halt(running.key, "KILL")]
    driver.finish(running), driver.order(Forget((running.key,))), driver.order(Obey(1, 9))
    assert driver.steer(assignment(epoch=1)) == driver.sync() == []
    driver.run(replace(done, epoch=2)), driver.run(replace(running, epoch=2))


def test_a_later_keeper_looks_only_for_processes_that_were_not_reaped(driver):
    job = driver.run(assignment())
    for pid in (10, 11, 12):
        driver.machine.spawned(job.key, pid, 5.0)
    driver.machine.still_running(job.key, {10, 12})
    driver.sync()
    assert list(replay(driver.disk)[0].spawned[job.key]) == [10, 12]


def test_a_restarted_host_says_so(driver):
    driver.run(assignment())
    driver.restart("another boot")
    assert driver.told().reason == "the host restarted"


@pytest.mark.parametrize("seed", range(20))
def test_no_order_of_events_starts_an_attempt_twice_or_takes_an_exit_back(driver, seed):
    rng, jobs = random.Random(seed), [assignment(job=number) for number in range(1, 30)]
    launched, running, told, forgotten = [], set(), {}, set()
    for _ in range(600):
        job, effects = rng.choice(jobs), []
        match rng.choices(["assign", "sync", "end", "forget", "disown", "crash", "compact"], [8, 6, 8, 4, 1, 1, 1])[0]:
            case "assign":
                effects = driver.steer(job)
            case "sync":
                effects = driver.sync()
            case "end" if job.key in running:
                running.remove(job.key)
                driver.machine.gone(job.key, Result(exit_code=job.job), 0.0)
            case "forget" if job.key in told:
                forgotten.add(job.key)
                effects = driver.order(Forget((job.key,)))
            case "disown":
                effects = driver.order(Disown((job.key,)))
            case "crash":
                running.clear()
                driver.restart()
            case "compact":
                effects = driver.sync()
                driver.disk = encode(driver.machine.ledger.lines())
        for effect in effects:
            if isinstance(effect, Launch):
                launched.append(effect.assignment.key)
                running.add(effect.assignment.key)
            elif isinstance(effect, Ended):
                assert not running & {held.key for held in effect.held}
                told |= {held.key: held for held in effect.held}
        standing = driver.machine.ledger.exited
        assert all(standing.get(key) == held for key, held in told.items() if key not in forgotten)
    assert len(launched) == len(set(launched)) > 10


def test_a_torn_tail_is_harmless_and_any_other_damage_is_noticed(driver):
    driver.finish(driver.run(assignment()))
    data = driver.disk
    for size in range(data.index(b"\n") + 1, len(data) + 1):
        ledger, sound = replay(data[:size])
        assert sound and ledger == replay(data[: data.rindex(b"\n", 0, size) + 1])[0]
    for place in range(len(data)):
        assert not replay(data[:place] + bytes([data[place] ^ 0x40]) + data[place + 1 :])[1]
    assert not replay(data[:-20] + bytes(20))[1]
    assert not replay(b"")[1]


def test_only_the_latest_forgotten_attempts_are_remembered(monkeypatch):
    monkeypatch.setattr(records, "MAX_FORGOTTEN", 2)
    ledger = JournalState()
    ledger.add(records.Forgotten(((1, 1), (2, 1), (3, 1))))
    assert list(ledger.forgotten) == [(2, 1), (3, 1)]
