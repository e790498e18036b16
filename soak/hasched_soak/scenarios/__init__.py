"""The scenarios of the sequential suite, in the order in which they run."""

from hasched_soak.scenarios import controllers, lab, matrix, scale, workers
from hasched_soak.scenarios.stage import Scenario

_ALL = (*matrix.SCENARIOS, *controllers.SCENARIOS, *workers.SCENARIOS, *lab.SCENARIOS, *scale.SCENARIOS)
SCENARIOS: dict[str, Scenario] = {each.name: each for each in sorted(_ALL, key=lambda each: each.alone)}
