"""The scenarios of the sequential suite, in the order in which they run.

A scenario is a function that takes a `stage`, sets a scene on it and asserts what is peculiar to that scene. Those that
can share a cluster come first, and each leaves it idle and healthy for the next. Those that are `alone` come last.
"""

from hasched_soak.scenarios import controllers, lab, matrix, pools, recovery, scale, upgrade, users, workers
from hasched_soak.scenarios.stage import Scenario

_ALL = [
    each
    for module in (matrix, controllers, recovery, workers, pools, lab, scale, users, upgrade)
    for each in module.SCENARIOS
]
SCENARIOS: dict[str, Scenario] = {each.name: each for each in sorted(_ALL, key=lambda each: each.alone)}
