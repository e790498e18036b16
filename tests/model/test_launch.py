"""Job options reach a host by name."""

from typing import get_type_hints

import msgspec
import pytest

from hasched.model.jobs import Allocation, Attempt, Job, JobSpec, Share
from hasched.model.launch import SPEC_FIELDS, Assignment, assignment_of


def declared(record: type[msgspec.Struct], name: str) -> tuple[object, object]:
    """A field's type and default. Bounds are left out: a submission is checked once, as it arrives."""
    [field] = [field for field in msgspec.structs.fields(record) if field.name == name]
    return get_type_hints(record)[name], field.default


@pytest.mark.parametrize("name", sorted(SPEC_FIELDS))
def test_fields_of_one_name_agree_in_type_and_default(name):
    assert declared(Assignment, name) == declared(JobSpec, name)


def test_options_go_across_and_bulky_fields_go_as_hashes():
    options = {
        "command": ["run", "it"], "name": "n", "queue": "q", "project": "p", "qos": "high", "cwd": "/a", "chdir": "/b",
        "umask": 0o27, "warning": {"signal": "USR1"}, "launch": "each", "stdin": "i", "stdout": "o", "stderr": "e",
        "append": True, "interactive": "pty", "flavor": "lsf", "submit_host": "login",
    }  # fmt: skip
    spec = msgspec.convert(options, JobSpec)
    attempt = Attempt(1, 0.0, Allocation((Share("h", 1, 1),)))
    job = Job(7, "ann", spec, "running", 0.0, attempts=(attempt,), env="env-hash", script="script-hash")
    wire = msgspec.json.decode(msgspec.json.encode(assignment_of(job, "h", epoch=1)))
    assert wire.items() >= (options | {"env": "env-hash", "script": "script-hash"}).items()
