"""Where one job fits. Nothing here changes a room: the caller charges what it is given.

`search` lists the checks that tell how many tasks each host can take, with `limits` among them. `place` deals the tasks
out to hosts, which `ranking` puts in order, and `devices` picks GPUs and cores on each. `scoreboard` is a short cut to
the same answer for a job of one host. `explain` counts which check turned each host away, for the pending reason.
"""
