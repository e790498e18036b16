"""The controller daemon: one replica, its API, its scheduler process and, on the leader, the links to workers."""
