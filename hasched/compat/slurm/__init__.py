"""Slurm's commands.

Each is a function of its own name, from its words to an exit code, beside the table of its options. `--help` and the
table in the docs are made from that one.

`srun` reads `srun_options` and `programs`. `layout` says what its step asks of the job, and `launching` sees the step
through: `parts` tells each host its tasks, and `tasks` follows their `streams` into `stepfiles`.
`older` stands in where a host runs an earlier release.
"""
