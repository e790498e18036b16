"""What every daemon needs, whether it is a controller or a worker.

A node is a folder and the one process that has locked it (`datadir`). The folder has the node's `settings`, and its
certificate and key. Nodes trust each other by certificates alone: the cluster's authority (`ca`) signs a role and a
name, and `pki` turns the folder's files into TLS contexts and reads that identity from a peer. `channel` is either end
of a worker's connection to the leader. `logs` and `loops` set up the process's logging and event loop.
"""
