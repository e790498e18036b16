"""Fault injection, checkers and benchmarks that drive hasched from outside.

A run has three stages. `clients` put a `workload` to a cluster while faults strike it. Jobs, clients and faults each
record what they saw as `evidence`. Then `checks` judge that evidence against the promises, and `report` gives the
verdict. The suites differ only in the first stage: `sequential` plays `scenarios` and `chaos` deals random faults, both
on `real` processes, and `sim` runs everything in one process on a virtual clock. `bench` measures speed, with no faults
but the ones that it times.
"""
