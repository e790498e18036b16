"""The keeper's record on disk of what it started and how that ended."""
