"""Making, joining and restoring clusters."""
