"""A whole cluster in one process, on a virtual clock, network and disk. A seed settles everything that happens.

The product's own code runs from the API's routes down to raft's connections, and from the hub down to the keeper's
machine. Stand-ins take the place of sockets (`network`, `http`), SQLite (`disk`), and the keeper's files and processes
(`keeper`, `host`). `trial` puts load and `faults` on a `cluster`, while the `referee` watches.
"""
