"""Reads the jobs and the cluster out of a controller's snapshot database, or a backup, which is a copy of one."""

import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from hasched.model import idsets
from hasched.model.errors import Invalid
from hasched.model.events import Claimed, JobChanged
from hasched.persistence.snapshots import FORMAT, Snapshots
from hasched.sim.workload import Arrival, Happening, Workload
from hasched.state import State, snapshot_events
from hasched.state.waits import open_waits
from hasched_storage import database
from hasched_storage.errors import StorageError


def read_stored(path: Path) -> Workload:
    try:
        state = _load(path)
    except StorageError as error:
        raise Invalid(str(error)) from None
    timeline: list[Happening] = []
    for event in snapshot_events(state):
        if isinstance(event, JobChanged):
            timeline.append(_arrival(event, state))
        elif not isinstance(event, Claimed):
            timeline.append(event)
    return Workload(timeline)


def _load(path: Path) -> State:
    """The file is never written: one of an older format is migrated in a copy."""
    current = database.stored_version(path, FORMAT) >= FORMAT.version
    with tempfile.TemporaryDirectory() as folder:
        for file in () if current else database.database_files(path):
            shutil.copyfile(file, Path(folder, file.name))
        with Snapshots(path if current else Path(folder, path.name), read_only=current) as snapshots:
            return snapshots.load()[0]


def _arrival(event: JobChanged, state: State) -> Arrival:
    """An array that follows another element by element is made to wait for all of it."""
    job, slim = state.jobs[event.job.id], event.job
    after = open_waits(state, job)
    if job.array:
        slim = replace(slim, elements=idsets.ranges(idsets.union(job.array.ready, job.array.blocked)))
        after += tuple(each.dependency for each in job.array.awaits)
    return Arrival(event.time, slim, after=after)
