"""The controller's side of the link to the workers.

The log says what should run where, and each agent says what does. `hub` takes the agents' connections. On the leader,
a `session` for each agent compares the two once, when the agent connects, and `assignments` then sends every change as
the log makes it. Exits go the other way, and are acknowledged only once the log has them. `liveness` judges silence and
leases, and `faults` the jobs that a host could not start. Nothing here is stored: a new leader learns it all again.
"""
