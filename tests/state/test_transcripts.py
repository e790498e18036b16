"""Sequences of log entries, with what each did. They also pin the stored forms, which must stay readable for good.

In a transcript, `>` starts a call as the log holds it, and the indented lines under it are its outcome. Set
HASCHED_REGENERATE=1 to write the outcomes afresh, and then read the difference. The snapshot of a released format is
never written again.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from hasched.persistence.history import History
from hasched.persistence.snapshots import Snapshots
from hasched.state import Changes, validate_state
from tests.state.harness import START, Machine

FOLDER = Path(__file__).parent / "transcripts"


def outcome(m, call):
    (result,) = m.apply(call.encode())
    yield msgspec.json.encode(result).decode()
    for job in m.changes.jobs.values():
        attempt = job.live_attempt
        facts = [
            job.state,
            job.array and f"with {job.array.counts}",
            job.waits_for and f"waiting for {[each.job for each in job.waits_for]}",
            attempt and attempt.stop and f"told to stop ({attempt.stop.then})",
            job.reason and f"because {job.reason}",
        ]
        yield f"job {job.id} is " + ", ".join(filter(None, facts))
    for name, worker in m.changes.workers.items():
        yield f"{name} is {worker.state}" + (f", drained because {worker.drain}" if worker.drain else "")
    if m.changes.claimed:
        yield f"the claim is {m.state.claim.number}"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.txt")), ids=lambda path: path.stem)
def test_transcript(path, m):
    lines = []
    for line in path.read_text().splitlines():
        if not line.startswith("    "):
            lines.append(line)
        if line.startswith("> "):
            lines += (f"    {each}" for each in outcome(m, line[2:]))
    if os.environ.get("HASCHED_REGENERATE"):
        path.write_text("\n".join(lines) + "\n")
    assert lines == path.read_text().splitlines()


async def test_a_snapshot_of_format_1_loads_and_takes_entries(tmp_path):
    with closing(sqlite3.connect(tmp_path / "snapshot.db")) as connection:
        connection.executescript((FOLDER / "snapshot-1.sql").read_text())
    with Snapshots(tmp_path / "snapshot.db", "cluster") as snapshots:
        m, history = Machine(), History(snapshots)
        m.state = snapshots.load()[0]
        validate_state(m.state)
        assert (history.job(1).exit_code, m.states(2, 3, 4, 5)) == (3, ["running", "running", "pending", "pending"])
        assert (await history.usage(m.state, START, [0, START + 99], ["user"], {})).groups == {("ann",): [(2, 0)]}
        m.exit(3)
        m.run(4)
        assert m[5].waits_for == ()


def test_a_snapshot_of_format_1_gets_the_table_of_letters_with_its_first_row(tmp_path):
    with closing(sqlite3.connect(tmp_path / "snapshot.db")) as connection:
        connection.executescript((FOLDER / "snapshot-1.sql").read_text())
    m = Machine()
    with Snapshots(tmp_path / "snapshot.db", "cluster") as snapshots:
        m.state, m.unsaved = snapshots.load()[0], Changes()
        m.configure(mail={"server": "localhost"})
        m.control("cancel", m.submit(mail_type="END"))
        snapshots.write(m.unsaved, 99, 1)
    with Snapshots(tmp_path / "snapshot.db", "cluster") as snapshots:
        assert [letter.to for letter in snapshots.load()[0].letters.values()] == ["ann"]
