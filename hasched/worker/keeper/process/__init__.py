"""Starting, finding, confining and killing a job's processes.

`isolation` decides what an attempt is confined to, and notes it in the attempt's `ProcessTree`: a cgroup (`cgroups`,
under the one that `delegation` finds, with a filter from `devices`), `cores`, a `keyring`, and an OOM score (`memory`).
`spawn` has a `starter` make each process from its `plan`, by `vfork`. The process takes all that on, and the job's user
(`accounts`), before it execs (`become`). `tracking` keeps hold of every descendant, so that none outlives the attempt,
and `shm` of the shared memory that does.
Nothing here knows why an attempt starts or stops.
"""
