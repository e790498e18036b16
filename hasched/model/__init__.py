"""Frozen, typed data that every other part shares. It imports nothing else of ours.

The records follow a job's way: `api` is what clients send and get, `commands` what the log holds, `jobs`, `cluster` and
`config` what the state keeps, `events` and `decisions` what the scheduler hears and says, and `link` and `launch` what
workers do. Records are stored without their defaults, so a default never changes, and `levels` says how to add to them.
"""
