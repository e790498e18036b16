"""SQLite stores for the raft log and the snapshots. They know rows and checksums, but not what a record means.

`database.py` opens, migrates and replaces files, each all or nothing. `log.py` is the raft log, `snapshot.py` the
tables of the replicated state, and `usage.py` the sums behind usage reports. Every row is checked when it is read, and
all trouble is a `StorageError`, whose kind tells damage from a full disk or a newer format.
"""
