"""A controller's files, which restore and the simulator also read.

The log is synced before anything is acknowledged, and the snapshot follows a few seconds behind, so the state is always
the snapshot plus the rest of the log. `disk.py` keeps the two together, `snapshots.py` turns changes into rows and rows
into a state, and `history.py` reads the jobs that have left memory.
"""
