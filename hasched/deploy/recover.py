"""Recovering: a stopped controller's folder becomes that of a cluster of one, in place, and the jobs run on.

The epoch stays, so workers keep their attempts. The cluster's id changes, so no lost controller is ever spoken to
again. The term jumps far ahead, so a worker that has met the survivor obeys none of them, and its watermark stops them.

The new files are made in `STAGING`, which gets its name only once they are whole. Putting them in place can be cut
short at any point, and is then finished by the next run.
"""

import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import tomli_w

from hasched.client import routes
from hasched.client.config import Endpoint
from hasched.client.errors import ClientError
from hasched.controller.replication import addresses
from hasched.controller.settings import REMOVED_FILE, Addresses, ControllerSettings
from hasched.deploy import successors
from hasched.deploy.bootstrap import bootstrap_member, new_cluster_id
from hasched.deploy.join import ask
from hasched.deploy.local import LocalCluster
from hasched.deploy.restore import copy_stores, replayed
from hasched.model.errors import Invalid
from hasched.model.tomlfile import read_document
from hasched.node import pki
from hasched.node.datadir import lock_folder, write_file
from hasched.node.settings import read_settings
from hasched.persistence.disk import LOG_FILE, SNAPSHOT_FILE, dated_folder
from hasched.persistence.snapshots import Snapshots
from hasched.state import UnreadableEntry
from hasched.state.restore import recover as recover_state
from hasched_storage import database
from hasched_storage.errors import StorageError

SETTINGS_FILE = "controller.toml"
SCRATCH = ".recovering-"
STAGING = "recovered"
REPORT_FILE = "report.json"
TOKEN_FILE = "admin.token"
KEPT = "before-recovery"
TERM_GAP = 100_000
INDEX_GAP = 100_000_000
"""So that a client's place in the stream of events names no other event."""
ASK_SECONDS = 2.0


@dataclass(frozen=True)
class Recovered:
    name: str
    as_of: float
    index: int
    """Of the last entry of the old cluster's log that the survivor had."""
    running: int
    held: int
    next_id: int
    left_behind: tuple[str, ...]


def recover(folder: Path, *, force: bool) -> Recovered:
    if not (folder / SETTINGS_FILE).is_file():
        raise Invalid(f"{folder} has no {SETTINGS_FILE}; give the folder of the controller that is left, with --dir")
    lock = lock_folder(folder)
    try:
        if not (folder / STAGING / REPORT_FILE).exists():
            settings = read_settings(ControllerSettings, folder / SETTINGS_FILE)
            if not force:
                _check_no_leader(folder, settings)
            _stage(folder, settings)
        return _put_in_place(folder)
    except (StorageError, UnreadableEntry) as error:
        message = re.sub(rf"/{re.escape(SCRATCH)}\w+", "", str(error))
        raise Invalid(f"cannot recover: {message}") from None
    finally:
        _give_to_owner(folder)
        os.close(lock)


def _check_no_leader(folder: Path, settings: ControllerSettings) -> None:
    """Asks at the link ports. An API may be closed to the controllers, or have a certificate of another authority."""
    book = addresses.AddressBook(settings, folder)
    others = [book[each.name] for each in book.controllers.members if each.name != settings.name]
    if not others:
        return
    tls = pki.client_context(folder)

    def leads(other: Addresses) -> bool:
        try:
            _, health = ask(Endpoint(f"https://{other.link}"), tls, "GET", routes.HEALTH.path, timeout=ASK_SECONDS)
        except (OSError, ValueError, ClientError):
            return False
        return health.get("role") == "leader"

    with ThreadPoolExecutor() as pool:
        leaders = [other.url for other in compress(others, pool.map(leads, others))]
    if leaders:
        raise Invalid(
            f"the controller at {leaders[0]} leads a majority, so there is nothing to recover, and what it has "
            f"accepted since {settings.name} stopped would be lost; stop the other controllers first, or give --force"
        )


def _stage(folder: Path, settings: ControllerSettings) -> None:
    name, cluster_id, now = settings.name, new_cluster_id(), time.time()
    if not (folder / SNAPSHOT_FILE).exists():
        raise Invalid(f"{folder} has no {SNAPSHOT_FILE}; use another controller, or `hasched restore` a backup")
    book = addresses.AddressBook(settings, folder)
    with TemporaryDirectory(prefix=SCRATCH, dir=folder) as scratch:
        work, new = Path(scratch), Path(scratch, "new")
        copy_stores(folder / SNAPSHOT_FILE, work, with_log=True)
        with Snapshots(work / SNAPSHOT_FILE) as snapshots:
            state, changes, (index, term) = replayed(snapshots, with_log=True)
            as_of, held = state.time, state.counts["held"]
            members = (state.header.controllers or book.controllers).members
            # By the clock, so that of two survivors that were both recovered, the workers obey the later.
            term = max(term + TERM_GAP, int(now))
            admins = (each for each in state.tokens.values() if each.role == "admin")
            admin = min(((each.created, each.user) for each in admins), default=(0.0, "root"))[1]
            token, secret = pki.new_token(admin, "admin", created=now, note="made when the cluster was recovered")
            changes.merge(recover_state(state, now, term, name, token))
            snapshots.write(changes, index, term)
        new.mkdir(mode=0o700)
        bootstrap_member(new, cluster_id, work / SNAPSHOT_FILE, index + INDEX_GAP, term)
        alone = {"cluster_id": cluster_id, "members": {name: msgspec.to_builtins(settings.advertised)}, "added": {}}
        write_file(new / SETTINGS_FILE, tomli_w.dumps(read_document(folder / SETTINGS_FILE) | alone))
        write_file(new / TOKEN_FILE, secret + "\n")
        others = tuple(each.name for each in members if each.name != name)
        report = Recovered(name, as_of, index, len(state.live), state.counts["held"] - held, state.next_id, others)
        write_file(new / REPORT_FILE, msgspec.json.encode(report))
        successors.note(successors.Successor(settings.cluster_id, cluster_id, now, state.next_id))
        shutil.rmtree(folder / STAGING, ignore_errors=True)
        new.rename(folder / STAGING)
        database.sync_path(folder)


def _put_in_place(folder: Path) -> Recovered:
    """The settings go first: with them, a controller that is started too early refuses the old stores."""
    staging, kept = folder / STAGING, dated_folder(folder / KEPT)
    report = msgspec.json.decode((staging / REPORT_FILE).read_bytes(), type=Recovered)
    kept.mkdir(mode=0o700, parents=True)
    if (staging / SETTINGS_FILE).exists():
        shutil.copy(folder / SETTINGS_FILE, kept)
        (staging / SETTINGS_FILE).replace(folder / SETTINGS_FILE)
    for name in (SNAPSHOT_FILE, LOG_FILE):
        if (staging / name).exists():
            database.set_aside(folder / name, kept)
            (staging / name).rename(folder / name)
    if (staging / TOKEN_FILE).exists():
        (staging / TOKEN_FILE).replace(folder / TOKEN_FILE)
    for name in (addresses.FILE, REMOVED_FILE):
        (folder / name).unlink(missing_ok=True)
    database.sync_path(folder)
    _update_local_cluster(folder, report.name)
    shutil.rmtree(staging)
    return report


def _update_local_cluster(folder: Path, name: str) -> None:
    """Otherwise `up` would start the lost controllers again. On a plain host, a cluster.toml may be anything."""
    if folder.name == name and (folder.parent / "ca").is_dir() and (local := LocalCluster.open(folder.parent)):
        cluster_id = read_document(folder / SETTINGS_FILE)["cluster_id"]
        local.layout = msgspec.structs.replace(local.layout, cluster_id=cluster_id, added={})
        local.keep_only([name])
        local.save()
        if (path := folder.parent / "client.toml").exists():
            write_file(path, tomli_w.dumps(read_document(path) | {"token": (folder / TOKEN_FILE).read_text().strip()}))


def _give_to_owner(folder: Path) -> None:
    """Root may recover a controller that runs as another user."""
    owner = folder.stat()
    if os.geteuid() == 0 and owner.st_uid != 0:
        written = [folder / name for name in ("pid", SETTINGS_FILE, TOKEN_FILE, SNAPSHOT_FILE, LOG_FILE, KEPT)]
        for path in filter(Path.exists, [*written, *(folder / KEPT).rglob("*")]):
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
