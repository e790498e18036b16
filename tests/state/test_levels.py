"""The checked-in schema, and what a replica makes of entries of each level."""

import hashlib

import msgspec
import pytest

from hasched.model import commands as c
from hasched.model import levels, schema
from hasched.model.cluster import Facts
from hasched.model.jobs import JobSpec, TimeWarning
from hasched.model.levels import LEVEL
from hasched.state import State, UnreadableEntry, apply, digest
from tests.state import schema as tool
from tests.state.harness import START, Machine, entry, on, spec, submission

RELEASED = {1: "70ad8236cc36cad8", 2: "b759d948727a6921"}
GOOD = c.Call(submission(spec()), "ann")


def test_the_schema_changes_only_with_the_level():
    hint = "a stored record has changed: raise LEVEL, and run `python -m tests.state.schema`"
    assert tool.described() == schema.lines_at(LEVEL), hint


@pytest.mark.parametrize("level", RELEASED)
def test_a_released_schema_never_changes(level):
    assert hashlib.sha256((tool.FOLDER / f"{level}.jsonl").read_bytes()).hexdigest()[:16] == RELEASED[level]


@pytest.mark.parametrize("level", range(2, LEVEL + 1))
def test_a_level_only_adds(level):
    assert list(tool.breaches(schema.lines_at(level - 1), schema.lines_at(level))) == []


@pytest.mark.parametrize(
    ("at", "change", "allowed"),
    [
        ("JobSpec.name", {"type": {"is": "str", "max_length": 999}}, True),
        ("JobSpec.name", {"type": {"union": ["str", "none"]}}, True),
        ("JobSpec.on_lost", {"type": {"enum": ["fail", "fence", "new", "requeue"]}}, True),
        ("JobSpec.new", {"type": "str", "default": ""}, True),
        ("JobSpec.new", {"type": "str"}, False),
        ("JobSpec.name", {"type": {"is": "str", "max_length": 9}}, False),
        ("JobSpec.after", {"type": {"list": "Dependency", "max_length": 9}}, False),
        ("JobSpec.priority", {"type": {"is": "int", "ge": 0}}, False),
        ("JobSpec.hold", {"type": "str"}, False),
        ("JobSpec.on_lost", {"type": {"enum": ["fail"]}}, False),
        ("JobSpec.on_lost", {"default": "requeue"}, False),
        ("Submit", {"tag": "send"}, False),
    ],
)
def test_which_changes_a_level_may_make(at, change, allowed):
    old = schema.lines_at(1)
    assert (not list(tool.breaches(old, old | {at: old.get(at, {}) | change}))) == allowed


def changed(old, new):
    data = msgspec.json.encode(GOOD)
    assert old in data
    return data.replace(old, new)


@pytest.mark.parametrize("level", [1, LEVEL])
@pytest.mark.parametrize(
    "call",
    [
        b'{"command":{"type":"from_the_future"}}',
        b"7",
        changed(b'"spec":{', b'"spec":{"image":"alpine",'),
        changed(b'"spec":{', b'"spec":{"on_lost":"migrate",'),
        changed(b'"jobs"', b'"atomic":true,"jobs"'),
        b'{"command":{"type":"apply_config","config":{"cluster":{"new_key":1}}}}',
    ],
)
def test_a_call_that_cannot_be_read_stops_the_replica_and_changes_nothing(call, level):
    m = Machine(level=level)
    before = digest(m.state)
    with pytest.raises(UnreadableEntry):
        m.apply(GOOD, call)
    assert digest(m.state) == before


@pytest.mark.parametrize("data", [b"\xff{", b"[]", b'{"format":1}', entry(START, 0.0, GOOD, level=LEVEL + 1)])
def test_an_entry_that_cannot_be_read_stops_the_replica(data):
    with pytest.raises(UnreadableEntry):
        apply(State(), data)


@pytest.mark.parametrize("limit", [1e12, float("inf")])
def test_a_value_out_of_bounds_in_a_released_log_is_refused_as_it_was(limit):
    config = msgspec.structs.replace(Machine().state.config.cluster, lease=limit)
    bad = submission(spec(time_limit=limit)) if limit < 1e99 else c.ApplyConfig(c.Config(cluster=config))
    results = Machine(level=1).apply(c.Call(bad), GOOD)
    assert (results[0].code, results[1].ids) == ("invalid", (1,))
    with pytest.raises(UnreadableEntry):
        Machine().apply(c.Call(bad))


def test_the_first_entry_of_a_level_raises_the_cluster_for_good():
    m, seen = Machine(level=1), []
    for m.level in (1, 2, 1):
        m.ok(c.Continue())
        seen.append(m.state.level)
    assert seen == [1, 2, 2]


def test_what_a_newer_worker_says_is_held_back():
    call = c.Call(c.Register("w1", Facts(4, 100, tags=("x",), level=2), "journal", "boot"))
    assert levels.excess_of(call, msgspec.json.encode(call), 1).level == 2
    assert levels.held_back(call, 1).command.facts == Facts(4, 100, tags=("x",))
    assert levels.held_back(call, 2) == call


@pytest.fixture
def newer(monkeypatch):
    """As if these options had come, in whole or in part, only with level 2."""
    first = dict(schema.lines_at(1))
    del first["JobSpec.stdin"], first["JobSpec.priority"], first["TimeWarning.to"]
    first["JobSpec.launch"] = {"type": {"enum": ["once", "each"]}, "default": "once"}
    by_level = {1: first} | {level: schema.lines_at(level) for level in range(2, LEVEL + 1)}
    monkeypatch.setattr(schema, "lines_at", by_level.__getitem__)
    caches = (schema.types_at, levels._reader, levels._newer_for_workers)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.usefixtures("newer")
@pytest.mark.parametrize(
    ("fields", "level"),
    [
        ({}, 1),
        ({"launch": "each", "warning": TimeWarning("USR1"), "stdout": "x"}, 1),
        ({"priority": 5}, 1),
        ({"stdin": "x"}, 2),
        ({"launch": "mpi"}, 2),
        ({"warning": TimeWarning("USR1", to="main")}, 2),
    ],
)
def test_a_job_needs_the_level_of_the_options_that_reach_its_worker(fields, level):
    assert levels.worker_level(spec(**fields)) == level


@pytest.mark.usefixtures("newer")
def test_a_job_is_not_dispatched_to_a_worker_that_would_drop_an_option():
    m = Machine()
    m.register("w1", facts=Facts(4, 8000))
    id_ = m.submit(stdin="x")
    assert "would ignore part of it" in m.refused(m.batch(m.dispatch(id_)))
    m.register("w1", facts=Facts(4, 8000, level=2))
    assert m[m.start(id_, on("w1", mem_mb=1))].state == "running"


@pytest.mark.usefixtures("newer")
def test_an_update_cannot_bring_in_a_newer_field():
    m = Machine(level=1)
    call = c.Call(c.Update(m.submit(), {"priority": 5}))
    assert levels.excess_of(call, msgspec.json.encode(call), 1).level == 2
    assert m.refused(call.command).startswith("invalid")
    m.level = 2
    m.ok(call.command)
    assert m[1].spec.priority == 5


def test_the_checksum_does_not_depend_on_which_equal_spec_a_replica_kept():
    spelled_out = changed(b'"spec":{', b'"spec":{"warning":{"signal":"USR1","before":60.0},')
    kept, forgetful = Machine(), Machine()
    for m in (kept, forgetful):
        m.submit(warning=TimeWarning("USR1"))
    forgetful.state.pool.__init__()
    for m in (kept, forgetful):
        m.apply(spelled_out)
    assert kept.state.checksum == forgetful.state.checksum


def test_no_other_option_has_a_default_that_could_be_stored_in_two_ways():
    """The pool swaps a spec for an equal one. For such a default, add the field to its `_spell_alike`."""
    lines, records = schema.lines_at(LEVEL), {JobSpec.__name__}
    for _ in range(5):
        types = [str(line.get("type")) for at, line in lines.items() if at.partition(".")[0] in records]
        records |= {name for name in lines if any(repr(name) in each for each in types)}
    plain = (None, False, 0, "", [])
    odd = {
        at
        for at, line in lines.items()
        if at.partition(".")[0] in records
        and "enum" not in line.get("type", "")
        and (line.get("default") not in plain or isinstance(line.get("default"), float))
    }
    assert odd == {"TimeWarning.before"}


@pytest.mark.parametrize("table", ["jobs", "workers", "configs", "audit"])
def test_the_checksum_notices_a_missing_row(table):
    m = Machine()
    m.submit()
    before = m.state.checksum
    m.state.put(table, next(iter(getattr(m.state, table))), None)
    assert m.state.checksum != before
