"""Making, joining and restoring clusters. All of it writes nodes' folders, from which the daemons then start.

`bootstrap` gives each controller the same first snapshot, once. A controller that is equipped at any later time starts
empty and may not vote until it has caught up, which is what makes a lost disk safe. `restore` prepares that first
snapshot from a backup, `join` gets a worker its certificate from a running cluster, and `local` keeps a whole cluster
in one folder and runs it as background processes.
"""
