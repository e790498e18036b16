"""Slurm's commands.

Each is a function of its own name, from its words to an exit code, beside the table of its options. `--help` and the
table in the docs are made from that one. `srun` has two helpers: `layout` places its tasks, and `tasks` runs them.
"""
