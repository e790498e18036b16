"""The controller daemon: one replica, its API, its scheduler process and, on the leader, the links to workers.

All of it runs on one event loop, around one `Replica`. A request goes from `api` through `service` to a proposal. What
the log then commits comes back to the replica's listeners: the `supervisor` passes it to the scheduler, `workers` to
the agents, and `notify` to the receivers. None of them changes the state but through the log.
"""
