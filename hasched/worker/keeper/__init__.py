"""The keeper: the process that runs a host's attempts, at most once each, and outlives its agent.

`machine` makes every decision, with no I/O. `daemon` feeds it the agent's orders (`protocol`) and carries out its
effects: it writes to the `journal`, and starts an `attempt` only once the journal has it. An attempt uses `launch` to
build its commands, `process` to start, confine and find them, and `streams` to keep their output. `steps` runs
those of `srun`. The `sampler`
measures it, and its `conduct` says whether it broke a bound. An exit is journalled before the agent hears of it.

A keeper that dies loses its live attempts: the next one kills them and says so.
"""
