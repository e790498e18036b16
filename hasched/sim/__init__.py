"""The simulated driver of the scheduler core: replay, what-if runs, their reports and the REPL.

`sources` tells what a file is. A recording can be replayed as it happened (`replay`). It, a scenario, a trace or a
snapshot can also be read into a `workload`, which a `simulation` plays against a made-up cluster (`world`) under any
config. Both kinds of run move forward by the same steps (`runs`), so one `meter` measures them and one `debugger` moves
them back and forth for the `repl`.
"""
