"""The checker of every suite: evidence in, violations out. No I/O.

`dossier` indexes the evidence, and each other module has the rules of a few promises. A rule may rest on the product's
own account only to excuse something, and only where a fault that the harness injected bears that account out.
"""

from collections import Counter

from hasched_soak.checks import (
    attempts,
    capacity,
    controls,
    fairness,
    pools,
    progress,
    requests,
    schedules,
    steps,
    stops,
)
from hasched_soak.checks.dossier import Dossier
from hasched_soak.evidence import PROMISES, Evidence, Violation

MOST_PER_RULE = 20


def check(evidence: Evidence) -> list[Violation]:
    """In the order of the promises, with at most `MOST_PER_RULE` of each kind."""
    dossier = Dossier(evidence)
    rules = (
        *requests.RULES,
        *attempts.RULES,
        *controls.RULES,
        *stops.RULES,
        *capacity.RULES,
        *fairness.RULES,
        *pools.RULES,
        *progress.RULES,
        *schedules.RULES,
        *steps.RULES,
    )
    counts: Counter[str] = Counter()
    kept = []
    for violation in (*evidence.findings, *(found for rule in rules for found in rule(dossier))):
        counts[violation.rule] += 1
        if counts[violation.rule] <= MOST_PER_RULE:
            kept.append(violation)
    return sorted(kept, key=lambda violation: list(PROMISES).index(violation.promise))
