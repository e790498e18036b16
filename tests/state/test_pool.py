"""Sharing values between jobs saves memory, and must change nothing that a replica could show."""

import msgspec
from msgspec import inspect

from hasched.model.jobs import Job, TimeWarning
from hasched.state import State
from hasched.state.checks import digest
from hasched.state.rows import TABLES, Header
from tests.state.harness import Machine


def reloaded(state):
    loaded = State(state.header)
    for table in TABLES:
        rows = sorted(getattr(state, table).items())
        if table == "jobs":
            rows = [(id_, msgspec.json.decode(msgspec.json.encode(job), type=Job)) for id_, job in rows]
        loaded.load(table, rows)
    return loaded


def test_a_default_and_the_same_value_given_load_to_one_digest():
    machine = Machine()
    machine.submit("ann", command=("x", "a"), time_limit=600.0, warning=TimeWarning("USR1"))
    machine.submit("ann", command=("x", "b"), time_limit=600.0, warning=TimeWarning("USR1", 60.0))
    assert digest(reloaded(machine.state)) == digest(machine.state)


def test_loaded_jobs_share_what_they_have_in_common():
    machine = Machine()
    for number in range(30):
        machine.submit("ann", command=("train", f"--fold={number % 3}"), cwd="/home/ann", cpus=1 + (number == 29))
    loaded = reloaded(machine.state)
    specs = [job.spec for job in loaded.jobs.values()]
    assert loaded.jobs == machine.state.jobs
    assert len(set(map(id, specs))) == 4
    assert len({id(spec.cwd) for spec in specs}) == len({id(spec.command[0]) for spec in specs}) == 1


def fields_under(kind, seen):
    if isinstance(kind, inspect.StructType) and kind.cls not in seen:
        seen.add(kind.cls)
        for field in kind.fields:
            yield kind.cls, field
            yield from fields_under(field.type, seen)
    for name in ("type", "item_type", "value_type"):
        if hasattr(kind, name):
            yield from fields_under(getattr(kind, name), seen)
    for each in getattr(kind, "types", ()):
        yield from fields_under(each, seen)


def test_no_stored_number_has_a_default_of_another_type_than_it_decodes_to():
    """60 equals 60.0, so the pool would swap one for the other, and the digest tells them apart."""
    seen = set()
    kinds = inspect.multi_type_info([Header, *(row for _, row in TABLES.values())])
    fields = [each for kind in kinds for each in fields_under(kind, seen)]
    whole = [(owner.__name__, field) for owner, field in fields if type(field.default) is int]
    assert TimeWarning in seen and whole
    assert [(owner, field.name) for owner, field in whole if "FloatType" in repr(field.type)] == []
