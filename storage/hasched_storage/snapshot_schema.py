"""The tables of the snapshot database.

Every row has a key, a `record` of JSON, and a checksum of the two. Further columns repeat parts of the record, for
queries and for people with an SQLite shell. `meta` has one row, with the log position and, for each table, the number
of rows and the sum of their checksums, which is how a lost or stale row is noticed.
"""

from typing import Any

from sqlalchemy import Column, Float, Index, Integer, MetaData, Table, Text, text
from sqlalchemy.types import TypeEngine

from hasched_storage.database import Format

metadata = MetaData()


def _table(name: str, key: type[TypeEngine[Any]], /, **columns: type[TypeEngine[Any]]) -> Table:
    return Table(
        name,
        metadata,
        Column("key", key, primary_key=True, autoincrement=False),
        Column("checksum", Integer, nullable=False),
        *(Column(column, kind) for column, kind in columns.items()),
        # Last, so that the other columns can be read without following a long record's overflow pages.
        Column("record", Text, nullable=False),
    )


def _job_table(name: str) -> Table:
    return _table(
        name,
        Integer,
        state=Text,
        user=Text,
        queue=Text,
        project=Text,
        name=Text,
        parent=Integer,
        elements=Integer,
        submitted=Float,
        ended=Float,
    )


def _usage_table(name: str) -> Table:
    return _table(
        name,
        Text,
        start=Integer,
        user=Text,
        project=Text,
        queue=Text,
        cpus=Integer,
        cpu_ms=Integer,
        gpu_percent=Integer,
        gpu_percent_ms=Integer,
    )


meta = _table("meta", Integer)
jobs = _job_table("jobs")
history = _job_table("history")
usage_by_quarter = _usage_table("usage_by_quarter")
usage_by_second = _usage_table("usage_by_second")
for _name in ("configs", "audit", "notices", "work", "key_pages"):
    _table(_name, Integer)
for _name in ("workers", "reservations", "tokens", "enrollments", "members", "fair_usage", "blobs", "delivered"):
    _table(_name, Text)
# A file from before such a table gets it with its first row, so that until then an older release can use the file.
_table("letters", Integer).info["late"] = True
for _name in ("schedules", "crontabs", "uploads"):
    _table(_name, Text).info["late"] = True
history_texts = _table("history_texts", Text, user=Text, size=Integer, since=Float)
history_texts.info["late"] = True
Index("history_texts_by_since", history_texts.c.since)
Index("history_texts_by_user", history_texts.c.user, history_texts.c.since, history_texts.c.size)

for _name in ("user", "name", "state", "parent", "ended"):
    Index(f"history_by_{_name}", history.c[_name])
Index("history_arrays", history.c.key, sqlite_where=text("elements > 0"))

FORMAT = Format("snapshot", int.from_bytes(b"HSsn"), 1, metadata)
