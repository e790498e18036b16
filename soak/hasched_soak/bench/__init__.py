"""Benchmarks. Each takes a size, does that much work, checks that it was done, and returns `figures`.

Most start a `cluster` of their own and load it over bare sockets (`wire`), so that the generator costs little of the
CPU time that it shares with the cluster. `core` and `gpu_packing` drive the scheduler's core alone, and `floor`
measures what the machine can do without hasched.
"""
