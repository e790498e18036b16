"""Backups for a caller who may do nothing else. See `blinded` in `hasched.model.proof` for what they must not hold."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from hasched.model.proof import blinded
from hasched.persistence.snapshots import Snapshots, stored_rows
from hasched_storage import database
from hasched_storage import snapshot_schema as schema


def copy_blinded(snapshots: Snapshots, path: Path) -> tuple[int, int]:
    """Like `Snapshots.copy_to`. It copies twice, since the rows that are replaced linger in the first copy's pages."""
    draft = path.with_name(f"{path.name}.draft")
    try:
        snapshots.file.copy_to(draft)
        with Snapshots(draft) as copy:
            copy.file.open()
            with copy.file.reading() as reader:
                tokens = [replace(token, hash=blinded(token.hash)) for _, token in stored_rows(reader, "tokens")]
            with copy.file.writing() as writer:
                writer.put(schema.metadata.tables["tokens"], ((each.id, msgspec.json.encode(each)) for each in tokens))
            return copy.copy_to(path)
    finally:
        database.remove_database(draft)
