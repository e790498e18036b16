"""SQLite stores for the raft log and the snapshots."""
