"""Turns Slurm's configuration into a cluster config.

`syntax` cuts the files into settings, and enters each in the ledger of `notes`. The translators (`hosts`, `queues`,
`policy`, `accounts`, `limits`) write what they understand into a `draft`, and tell the ledger which settings they
carried over and which changed their meaning on the way. Whatever is left is then listed with the advice in `keys`. So a
setting can be missing from the config only by being in the list. `importer` runs it all, and checks the result as
`hasched config check` would.
"""
