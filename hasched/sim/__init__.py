"""The simulated driver of the scheduler core: replay, what-if runs, their reports and the REPL."""
