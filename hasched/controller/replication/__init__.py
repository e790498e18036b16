"""The state machine on raft.

`Replica` is what the rest of the controller sees. Calls go in through `proposals`, which checks them against the
cluster's level and batches them into entries. Committed entries come out through `fsm`, which applies them and keeps
the snapshot. `members` is what the controllers tell each other beside the log, and `agreement` compares their states.
`witness` finds out a controller that has gone back in time.
`membership` is the set of controllers as the log holds it, and `reach` finds those that nobody can dial.
"""
