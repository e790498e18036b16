"""Run times are learnt, and the new defaults adopted, only from level 2."""

import pytest

from hasched.model import commands, events
from hasched.model.cluster import Facts
from hasched.model.commands import Call
from hasched.model.configfile import parse_config, with_settings
from hasched.model.decisions import Dispatch
from hasched.model.defaults import named_keys, with_defaults
from hasched.model.jobs import Allocation, Exit, JobSpec, Share
from hasched.state import State, apply_calls, events_of, validate_state


def commit(state, command, level=2, user=""):
    (result,), changes = apply_calls(state, 1000.0, 0.0, [Call(command, user, admin=True)], level)
    assert isinstance(result, commands.Done), result
    validate_state(state)
    return result, events_of(state, changes)


def submit(state, name, level=2, **fields):
    spec = JobSpec(command=("true",), name=name, **fields)
    return commit(state, commands.Submit((commands.Submission(spec),)), level, "ann")[0].ids[0]


def run(state, name, seconds, level=2, outcome="exited"):
    job = submit(state, name, level)
    commit(state, commands.Claim("c1"), level)
    dispatch = Dispatch(job, 1, Allocation((Share("w1", 1, 1),)))
    commit(state, commands.Decide(state.claim.number, 0, state.config_version, (dispatch,)), level)
    commit(state, commands.Report("journal", (Exit(job, 1, "w1", outcome, 0, ran_for=seconds),)), level)


@pytest.mark.parametrize(("level", "expected"), [(1, [(0, 0)] * 3), (2, [(5000, 5000), (200, 5000), (5000, 5000)])])
def test_a_new_job_records_the_guess_of_its_users_runs(level, expected):
    state = State()
    commit(state, commands.Register("w1", Facts(4, 4096), "journal", "boot"), level)
    for name, seconds in (("train-1", 5000), ("test", 100), ("test", 300)):
        run(state, name, seconds, level)
    run(state, "train-2", 9, level, "lost")
    ids = (
        submit(state, "train-3", level),
        submit(state, "other", level),
        submit(state, "train-4", level, array="1-2") + 1,
    )
    assert [(state.job(each).guess, state.job(each).soft_limit) for each in ids] == expected


@pytest.mark.parametrize(
    ("text", "picker"),
    [
        ("", "adaptive"),
        ("# picker = 'fcfs'\n[scheduler]\nbackfill_depth = 5", "adaptive"),
        ("[scheduler]\npicker = 'fcfs'", "fcfs"),
        ("scheduler.backfill = 'easy'", "fcfs"),
        ("[scheduler]\npicker = 'fairshare'", "fairshare"),
    ],
)
def test_a_config_of_level_1_gets_the_new_default_unless_its_text_names_a_policy(text, picker):
    state, old = State(), with_defaults(parse_config(text), named_keys(text), new=False)
    commit(state, commands.ApplyConfig(old, text), level=1)
    assert state.config.scheduler.picker != "adaptive"
    told = [each.config for each in commit(state, commands.Continue())[1] if isinstance(each, events.ConfigChanged)]
    assert (state.config_version, state.config.scheduler.picker) == (1, picker)
    assert state.config == parse_config(text)
    assert told == [state.config] * (state.config != old)


@pytest.mark.parametrize(
    ("settings", "picker"),
    [(["half_life=1d"], "adaptive"), (["backfill=easy"], "fcfs"), (["backfill=none", "picker=adaptive"], "adaptive")],
)
def test_a_setting_counts_as_naming_its_key(settings, picker):
    assert with_settings(parse_config(""), settings).scheduler.picker == picker
