"""`hasched backup` and `hasched restore`."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from hasched.cli.output import note, print_outcome
from hasched.cli.parsing import Parser, absolute_path, count
from hasched.client import routes
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.text import to_wire
from hasched.model.units import format_moment

if TYPE_CHECKING:
    from hasched.deploy.restore import Restored


def backup(argv: list[str]) -> int:
    parser = Parser(
        "backup",
        "Saves the cluster's jobs, history, usage, config and tokens to a file, while the cluster keeps working.\n"
        "The file holds users' scripts and environments, so only its owner can read it.\n"
        "It needs a token of the role backup or admin.",
        "hasched backup /backups/hasched.db\nhasched backup - | gzip > hasched.db.gz",
        json=True,
    )
    parser.add_argument("file", metavar="FILE", help="an earlier backup there is replaced; - is standard output")
    args = parser.parse_args(argv)
    if args.file == "-":
        return _backup_to_output(args.json)
    from hasched_storage.database import sync_path

    target = Path(os.path.realpath(args.file))
    _check_target(target)
    draft = target.with_name(f".{target.name[:200]}.{os.getpid()}")
    try:
        index = _fetch(draft, f"{args.file} is as it was")
        sync_path(draft)
        draft.replace(target)
        sync_path(target.parent)
    finally:
        draft.unlink(missing_ok=True)
    size = target.stat().st_size
    line = f"Saved the cluster as of log entry {index} to {args.file} ({size / 2**20:.1f} MiB), and verified it."
    return print_outcome({"file": str(target), "bytes": size, "index": index}, line, args.json)


def _backup_to_output(as_json: bool) -> int:
    """By way of a temporary file, since a pipe cannot take back a download that breaks off or fails its check."""
    if as_json:
        raise Invalid("standard output can take the backup or --json, not both")
    if sys.stdout.isatty():
        raise Invalid("a backup is not text; send it to a file or a pipe, as in: hasched backup - | gzip > FILE")
    with TemporaryDirectory(prefix="hasched-backup-") as folder:
        index = _fetch(draft := Path(folder, "backup.db"), "nothing was written")
        with draft.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()
    note(f"Wrote the cluster as of log entry {index}, verified.")
    return 0


def _fetch(draft: Path, otherwise: str) -> int:
    """Returns the index of the last log entry in it."""
    from hasched.persistence.snapshots import verify_file
    from hasched_storage.errors import StorageError

    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file, Transport() as transport:
        transport.download(routes.BACKUP.path, file)
    try:
        return verify_file(draft)[0]
    except StorageError as error:
        raise Invalid(f"the backup that arrived cannot be used, and {otherwise}: {error}") from None


def _check_target(target: Path) -> None:
    """Nothing but an earlier backup, or an empty file, is ever replaced."""
    from hasched.persistence.snapshots import FORMAT
    from hasched_storage.database import database_files, stored_version
    from hasched_storage.errors import StorageError

    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise Invalid(f"{target.parent} is not a folder that you can write to; choose another place")
    if not target.exists() or (target.is_file() and not target.stat().st_size):
        return
    if not target.is_file() or database_files(target) != [target]:
        raise Invalid(f"{target} is a folder, a device or a database in use; name a plain file")
    try:
        stored_version(target, FORMAT)
    except StorageError:
        raise Invalid(f"{target} exists and is not a backup; choose another name, or remove it first") from None


def restore(argv: list[str]) -> int:
    args = _restore_parser().parse_intermixed_args(argv)
    from hasched.deploy.bootstrap import Deployment, new_cluster_id, parse_members
    from hasched.deploy.local import LocalCluster, first_admin
    from hasched.deploy.restore import restored
    from hasched.node.ca import Authority

    folder, members = args.dir, parse_members(args.members)
    _check_options(args, folder)
    admin = first_admin(args.admin)
    old_authority = args.ca or (_controller_of(args.source) if members and not args.new_ca else None)
    authority = Authority.load(old_authority) if old_authority else None
    made = not folder.exists()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with restored(
            args.source,
            folder,
            admin,
            same_authority=bool(authority),
            next_id=args.next_id,
            keep_tokens=args.keep_tokens,
        ) as outcome:
            if members:
                deployment = Deployment(authority or Authority.create(), new_cluster_id(), members, tuple(args.alias))
                deployment.write(folder, outcome.snapshot, outcome.token, args.worker)
                outcome.note_successor(deployment.cluster_id)
            elif outcome.blinded:
                raise Invalid(
                    "this backup was taken with a backup token, so its tokens work only over TLS; "
                    "for a local cluster, leave out --keep-tokens"
                )
            else:
                local = LocalCluster.bootstrap_from(folder, args.port, outcome.snapshot, outcome.token)
                outcome.note_successor(local.layout.cluster_id)
    finally:
        if made and not any(folder.iterdir()):
            folder.rmdir()
    return _report(outcome, folder, list(members), bool(authority), args)


def _controller_of(source: Path) -> Path | None:
    """The folder whose CA goes with the source: itself, or the one whose own backup it is."""
    from hasched.node.pki import CA_KEY_FILE
    from hasched.persistence.backups import BACKUPS

    if source.is_dir():
        return source
    above = source.absolute().parent
    return above.parent if above.name == BACKUPS and (above.parent / CA_KEY_FILE).exists() else None


def _restore_parser() -> Parser:
    parser = Parser(
        "restore",
        "Makes a new cluster from a backup, or from the folder of a stopped controller (but see recover).\n"
        "Jobs that were running become lost, and pending ones held. With no controllers named, the new cluster is\n"
        "a local one, for `hasched up`.",
        "hasched restore hasched.db --dir restored\n"
        "hasched restore /var/lib/hasched/controller --dir new c1=ctl1 c2=ctl4 c3=ctl5",
        json=True,
    )
    add = parser.add_argument
    add("source", type=Path, metavar="FILE", help="a backup, or a controller's folder; it is only read")
    add("members", nargs="*", metavar="NAME=HOST[:PORT]", help="a controller of the new cluster, as for init")
    add("--dir", type=absolute_path, default="hasched-restored", help="where to write (default: %(default)s)")
    add("--admin", type=to_wire, metavar="USER", help="whom the new admin token is for (default: you)")
    add("--port", type=count, metavar="FIRST", help="for a local cluster: use the nine ports from this one up")
    add("--next-id", type=count, default=0, metavar="ID", help="where job ids go on (default: above any in use)")
    add("--keep-tokens", action="store_true", help="keep the backup's tokens, though some may have been revoked since")
    add("--alias", action="append", default=[], metavar="HOST", help="another name that clients use for controllers")
    add("--worker", action="append", default=[], metavar="NAME", help="also write a worker's folder")
    authority = parser.add_mutually_exclusive_group().add_argument
    authority(
        "--ca", type=Path, metavar="DIR", help="keep the CA of this old controller, so that no worker joins again"
    )
    authority("--new-ca", action="store_true", help="make a new CA even when the source is in a controller's folder")
    return parser


def _check_options(args: argparse.Namespace, folder: Path) -> None:
    if args.members and args.port:
        raise Invalid("--port is for a local cluster; give a controller's port as in c1=HOST:PORT")
    if not args.members and (args.alias or args.worker or args.ca):
        raise Invalid("--alias, --worker and --ca are for a cluster on plain hosts; name its controllers, as c1=HOST")
    if (folder / "cluster.toml").exists() or (folder / "client.toml").exists():
        raise Invalid(f"{folder} holds a cluster already; restore into an empty folder, with --dir")


def _report(outcome: "Restored", folder: Path, members: list[str], kept_ca: bool, args: argparse.Namespace) -> int:
    if args.json:
        fields = ("as_of", "index", "lost", "held", "next_id", "epoch")
        answer = {"dir": str(folder), "kept_ca": kept_ca, "kept_tokens": args.keep_tokens}
        answer |= {name: getattr(outcome, name) for name in fields}
        return print_outcome(answer, "", args.json)
    print(f"Restored the cluster as of {format_moment(outcome.as_of)} (log entry {outcome.index}) into {folder}.")
    print(f"Running jobs now lost: {outcome.lost}. Pending jobs now held, as they may have run since: {outcome.held}.")
    print(f"Job ids go on from {outcome.next_id}. {folder / 'client.toml'} holds a new admin token.")
    if args.keep_tokens:
        print("The backup's tokens work again. Revoke any that were revoked since, unless workers have kept the CA.")
    else:
        print("No other token works, as any may have been revoked since. Make new ones, or restore with --keep-tokens.")
    if not members:
        print(f"Start it with: hasched up --dir {shlex.quote(str(folder))}")
        return 0
    print("Stop every old controller for good. Then move each new folder to its host, keeping no copy, and run there:")
    print("  hasched controller --dir FOLDER")
    if kept_ca:
        print("Workers keep their certificates. One that knows no new controller's address needs it in worker.toml.")
    else:
        print("The cluster has a new CA, so each worker must run `hasched join` again. Its folder and name stay.")
    return 0
