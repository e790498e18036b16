"""Which call a pool sends where, with no cluster."""

import random

import pytest

from hasched.client.calls.backlog import MAX_BYTES_SENT, MAX_BYTES_UNREAD, Backlog, Call, Line, Load


def filled(count, size=1, retries=2):
    backlog, line = Backlog(retries), Line()
    calls = [Call(b"", b"", line, size) for _ in range(count)]
    for call in calls:
        backlog.add(call)
    return backlog, calls


@pytest.mark.parametrize(("seconds", "size", "sent"), [(1e-4, 1, 499), (1.0, 1, 1), (1e-4, MAX_BYTES_SENT, 1)])
def test_a_job_is_sent_as_much_as_its_last_calls_warrant(seconds, size, sent):
    load = Load()
    for _ in range(1000):
        load.took(seconds)
    assert len(filled(5000, size)[0].take(load, 2)) == pytest.approx(sent, rel=0.01)


def test_a_map_whose_reader_is_behind_gets_no_turn():
    backlog, calls = filled(3)
    calls[0].line.unread = MAX_BYTES_UNREAD + 1
    backlog.add(other := Call(b"", b"", Line(), 1))
    assert [call for _, call in backlog.take(Load(limit=9), 1)] == [other]
    assert not backlog.has_work


@pytest.mark.parametrize("seed", range(20))
def test_only_the_calls_that_kill_their_jobs_fail_though_answers_are_lost_with_them(seed):
    rng = random.Random(seed)
    backlog, calls = filled(200, retries=1)
    deadly, answered, failed = set(rng.sample(calls, 5)), [], []
    loads = [Load(limit=rng.randint(1, 30)) for _ in range(3)]
    while len(backlog) or any(load.calls for load in loads):
        load = rng.choice(loads)
        backlog.take(load, len(loads))
        if deadly & set(load.calls.values()):
            failed += backlog.lost(load)
        for number in list(load.calls):
            if rng.random() < 0.1:
                backlog.unstarted(load, number)
            else:
                load.took(1e-4)
                answered.append(load.pop(number))
    assert set(failed) == deadly
    assert sorted(map(id, answered + failed)) == sorted(map(id, calls))
    assert {call.deaths for call in failed} == {2}
