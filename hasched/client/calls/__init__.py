"""Python calls that run on the cluster, with no shared file system.

`executor` makes a job of each call. `pool` runs calls in the warm processes of a few jobs: its `backlog` decides which
call goes where, a `lane` carries them to one job and back, and `maps` feeds it from an iterator. `once` and `warm` are
the programs that run in the jobs. They are sent as source text, so a worker needs only Python and cloudpickle.

To the controllers and workers, calls and results are opaque bytes. Only the user's own job and client unpickle them.
"""
