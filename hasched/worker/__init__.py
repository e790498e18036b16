"""A worker is two processes, so that the one that talks to the cluster can be replaced while jobs run.

The agent (`daemon` wires it together) keeps nothing. `finder` gives it the leader, `agent` passes orders down and exits
up, and `keeper_link` connects it to the keeper, starting one where there is none. `monitor` watches the host, and
`relay` serves its users. The keeper (`keeper`) owns the jobs' processes and the journal that says what became of them.
"""
