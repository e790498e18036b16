"""The state machine on raft."""
