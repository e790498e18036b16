"""A job's request, compiled for the hosts.

The `catalog` merges a job's flags, its `-R` text and its queue's settings into a `Shape`. What cannot change while the
fleet stands (tags, users, GPU models, levels) becomes a mask of hosts. What is consumed becomes a cost for each task,
host or job. A `select[]` that reads a changing value stays a function of the room (`selection`).
"""
