"""Restoring: from a backup, or the folder of a surviving controller, to the snapshot that a new cluster starts from.

The source is only read. All work is done on a copy, which is migrated and verified like any snapshot. A controller's
folder is worth more than a backup of the same age: its log also has the entries that its snapshot lacks.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from hasched.deploy import successors
from hasched.model.errors import Invalid
from hasched.model.proof import BLINDED
from hasched.node.datadir import running_pid
from hasched.node.pki import new_token
from hasched.node.watermark_file import load_watermark
from hasched.persistence.backups import BACKUPS
from hasched.persistence.disk import LOG_FILE, SNAPSHOT_FILE
from hasched.persistence.snapshots import Snapshots
from hasched.state import Changes, State, UnreadableEntry, apply
from hasched.state.restore import restore
from hasched_storage.database import database_files
from hasched_storage.errors import StorageError
from hasched_storage.log import SqliteLog


@dataclass(frozen=True)
class Restored:
    snapshot: Path
    """For `bootstrap_member`."""
    token: str
    """The secret of a new admin token."""
    as_of: float
    index: int
    """Of the last entry of the old cluster's log that it holds."""
    lost: int
    held: int
    next_id: int
    epoch: int
    blinded: bool
    """It has kept tokens of which no controller can give a proof."""
    source: str
    """The old cluster's id."""

    def note_successor(self, cluster_id: str) -> None:
        successors.note(successors.Successor(self.source, cluster_id, time.time(), self.next_id))


@contextmanager
def restored(
    source: Path, scratch: Path, admin: str, *, same_authority: bool, next_id: int = 0, keep_tokens: bool = False
) -> Iterator[Restored]:
    """The snapshot lasts as long as the block, in a folder under `scratch`."""
    from_folder = source.is_dir()
    original = source / SNAPSHOT_FILE if from_folder else source
    if not original.is_file():
        raise Invalid(f"there is no {original}; give a file from `hasched backup`, or the folder of a controller")
    if pid := running_pid(original.parent) if original.name == SNAPSHOT_FILE else None:
        raise Invalid(f"the controller in {original.parent} is running as process {pid}; stop it first")
    with TemporaryDirectory(prefix=".restoring-", dir=scratch) as name:
        folder = Path(name)
        copy_stores(original, folder, with_log=from_folder)
        try:
            outcome = _prepare(folder, admin, same_authority, from_folder, next_id, keep_tokens, _issued(original))
        except (StorageError, UnreadableEntry) as error:
            message = str(error).replace(str(folder / SNAPSHOT_FILE), str(original)).replace(name, str(source))
            raise Invalid(f"cannot restore: {message}") from None
        yield outcome


def _issued(source: Path) -> int:
    """The next id by the watermark of the controller whose folder holds the file, which may be far newer."""
    above = source.resolve().parent
    mark = load_watermark(above.parent if above.name == BACKUPS else above)
    return mark.next_id if mark else 0


def copy_stores(snapshot: Path, folder: Path, *, with_log: bool) -> None:
    _copy(snapshot, folder / SNAPSHOT_FILE)
    if with_log:
        _copy(snapshot.with_name(LOG_FILE), folder / LOG_FILE)


def replayed(snapshots: Snapshots, *, with_log: bool) -> tuple[State, Changes, tuple[int, int]]:
    """The state of copied stores, what of it the snapshot lacks, and the last index and term that they know of."""
    state, index, term = snapshots.load()
    changes, reached = Changes(), (index, term)
    if with_log:
        changes, reached = _replay(snapshots.path.with_name(LOG_FILE), _cluster_id(snapshots), state, index, term)
    if not state.header.entries:
        raise Invalid("this controller had not yet caught up, so it holds nothing; use another, or a backup")
    return state, changes, reached


def _cluster_id(snapshots: Snapshots) -> str:
    with snapshots.file.reading() as reader:
        return reader.meta.cluster_id


def _copy(database: Path, target: Path) -> None:
    """With its side files, which hold the last transactions of a controller that was killed."""
    for file in database_files(database):
        shutil.copyfile(file, target.with_name(target.name + file.name.removeprefix(database.name)))


def _prepare(
    folder: Path, admin: str, same_authority: bool, with_log: bool, next_id: int, keep_tokens: bool, issued: int
) -> Restored:
    with Snapshots(folder / SNAPSHOT_FILE) as snapshots:
        state, changes, (index, term) = replayed(snapshots, with_log=with_log)
        now, as_of, before = time.time(), state.time, dict(state.counts)
        source = _cluster_id(snapshots)
        token, secret = new_token(admin, "admin", created=now, note="made when the cluster was restored")
        changes.merge(
            restore(
                state,
                now,
                token,
                same_authority=same_authority,
                next_id=next_id,
                keep_tokens=keep_tokens,
                issued=issued,
                least_id=successors.above_all(source, as_of, now),
            )
        )
        snapshots.write(changes, index, term)
    lost, held = state.counts["lost"] - before["lost"], max(0, state.counts["held"] - before["held"])
    blinded = any(each.hash.startswith(BLINDED) for each in state.tokens.values())
    made = (state.next_id, state.epoch, blinded, source)
    return Restored(folder / SNAPSHOT_FILE, secret, as_of, index, lost, held, *made)


def _replay(path: Path, cluster_id: str, state: State, index: int, term: int) -> tuple[Changes, tuple[int, int]]:
    """Applies the whole log. Its last entries may have been acknowledged without this member knowing it."""
    if not path.exists():
        raise StorageError(f"{path} is missing; to do without the log, give the folder's {SNAPSHOT_FILE} as the file")
    with closing(SqliteLog.open(path, cluster_id)) as log:
        log_state, entries = log.load()
    changes = Changes()
    if (index, term) == log_state.base or (index, term) in (entry[1:] for entry in entries):
        for data, number, _ in entries:
            if number > index and data:
                changes.merge(apply(state, data)[1])
        return changes, (max(index, log_state.last_index), max(term, log_state.term))
    if log_state.base[0] > index:
        raise StorageError(f"{path} starts after the snapshot ends; to do without it, give the {SNAPSHOT_FILE}")
    # The snapshot had just come from the leader, and replaces this log.
    return changes, (index, max(term, log_state.term))
