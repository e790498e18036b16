"""What must hold along any history. The harness also runs `validate_state` after every entry."""

import ast
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from msgspec.structs import replace

import hasched
from hasched.model.events import JobChanged, JobEnded
from hasched.persistence.snapshots import Snapshots
from hasched.state import Changes, State, apply, digest, events_of, snapshot_events, validate_state
from hasched.state.rows import TABLES
from tests.state.harness import Machine
from tests.state.walk import Walk, small_bounds

ROOT = Path(hasched.__file__).parent.parent


@pytest.fixture
def bounds():
    with ExitStack() as stack:
        for patch in small_bounds():
            stack.enter_context(patch)
        yield


def contents(state):
    """`repr` also tells a tuple from a list, which are stored alike."""
    rows = [repr(sorted(getattr(state, table).items())) for table in TABLES]
    return digest(state), state.checksum, repr(state.header), rows


def jobs_seen(events, jobs):
    for event in events:
        if isinstance(event, JobChanged):
            # An element's throttle only repeats that of its array.
            jobs[event.job.id] = replace(event.job, throttle=0) if event.job.parent else event.job
        elif isinstance(event, JobEnded):
            jobs.pop(event.id, None)
    return jobs


@pytest.mark.usefixtures("bounds")
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))])
def test_a_replica_loaded_at_any_point_stays_equal_to_the_live_one(seed, tmp_path):
    walk = Walk(seed)
    m, followed = walk.m, {}
    m.listeners.append(lambda changes: jobs_seen(events_of(m.state, changes), followed))
    Snapshots.bootstrap(tmp_path / "s.db", "id", State(), 0, 0)
    with closing(Snapshots(tmp_path / "s.db", "id")) as snapshots:
        loaded, index, _ = snapshots.load()
        for _ in range(12):
            for _ in range(walk.rng.randint(1, 40)):
                walk.step()
                assert all(used.cpus <= 4 for used in m.state.used.values())
                assert m.state.shared.get("lic", 0) <= 10**6
            for entry in m.log[index:]:
                apply(loaded, entry)
            assert contents(loaded) == contents(m.state)
            assert followed == jobs_seen(snapshot_events(m.state), {})
            snapshots.write(m.unsaved, len(m.log), 1)
            m.unsaved = Changes()
            loaded, index, _ = snapshots.load()
            assert contents(loaded) == contents(m.state)
            validate_state(loaded)
    assert m.state.header.archived


def test_the_digest_tells_states_apart():
    digests = set()
    for name in ("a", "b", "a"):
        m = Machine()
        m.submit(name=name)
        digests.add(digest(m.state))
    assert len(digests) == 2


def test_snapshot_events_are_captured_at_the_call(m):
    m.submit()
    events = snapshot_events(m.state)
    m.run(1), m.submit()
    assert [(job.id, job.state) for job in jobs_seen(events, {}).values()] == [(1, "pending")]


def python(*words, **env):
    done = subprocess.run([sys.executable, *words], cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_hash_seeds_make_no_difference():
    first, second = (python("-m", "tests.state.walk", PYTHONHASHSEED=seed) for seed in "12")
    assert first == second
    assert len(set(first.split())) == 3


IMPURE = {"asyncio", "datetime", "io", "os", "pathlib", "secrets", "socket", "subprocess", "threading", "time", "uuid"}


@pytest.mark.parametrize("package", ["state", "core"])
def test_no_source_imports_a_clock_a_socket_or_files(package):
    files = list((ROOT / "hasched" / package).rglob("*.py"))
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                assert not {module.partition(".")[0] for module in modules} & IMPURE, f"{file}:{node.lineno}"


def test_nothing_impure_is_called_while_they_run():
    assert python("-m", "tests.state.purity").split("\n") == [
        "state and core: []",
        "control: ['open', 'random', 'socket.__new__', 'time']",
        "",
    ]
