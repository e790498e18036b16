"""The live driver of the scheduler core: a child process of each controller, and its recording.

The controller's `feed` sends a snapshot and then every event, as lines of the `protocol`. The `driver` takes them in on
every controller, so a follower's scheduler is warm at a failover. Only one may decide, and only from an up-to-date
view. For that the leader commits a fencing token, its claim, and the driver runs rounds only once it has read that
claim back. Events and decisions go into the `recording` before any decision is sent.

`launch` starts the process, and `inline` runs the same driver in one event loop for simulated clusters.
"""
