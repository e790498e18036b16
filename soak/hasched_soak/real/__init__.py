"""A cluster of real processes on loopback, and the faults that can be done to it without root.

The `rig` starts each node through the `launcher`, which can move its clock and plant `bugs`, and routes every
connection through the proxies of `network`. `faults` act on those and on the nodes' folders. A `trial` is one case on a
rig: its `jobs` write marks of their own, and it ends by draining the cluster. `processes` and `lifeline` see to it that
no process outlives the run. `release` installs the last release, for the upgrade.
"""
