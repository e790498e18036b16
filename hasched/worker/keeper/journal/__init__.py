"""What a keeper must not forget: which attempts it has accepted, and how each ended.

`records` defines the lines and their sum, the ledger, which the keeper also holds in memory. `file` appends them, syncs
in batches, and rewrites the file from the ledger when it has grown or a write has failed. A journal has a random id,
and an assignment names the journal that may run it, so a worker that has lost its journal starts nothing twice.
"""
