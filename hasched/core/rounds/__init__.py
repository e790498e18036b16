"""Which jobs start now.

`round` examines the first job of each group, in the lineup's order. `pending` finds the groups that no free room would
help, which are parked. A job that lacks only room may take it from others (`preemption`), or reserve what running jobs
will free (`backfill`); `blocked` keeps that room from the rest of the round. `borrowing` steers a job away from memory
that others have borrowed, and `traces` records why it went where it did. In a long queue, `shortlist` tells which
groups are worth examining.
"""
