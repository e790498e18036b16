"""Whether a heavy user harmed anybody else: P10.

The promise is for a machine that has a core for each daemon, and the harness runs them all on whatever there is. So a
time counts divided by its `slowdown`, which the kernel gives: how much longer the daemons took for waiting for a core.
"""

from collections.abc import Iterator

from hasched_soak.checks.dossier import Dossier, merged
from hasched_soak.evidence import Flood, Violation

MOST_SECONDS = 2.0
MOST_MEMORY_MB = 1024
STARVED = 5.0
"""Beyond this slowdown, an ordinary step of a controller may outlast the election timeout."""


def _is_calm(dossier: Dossier, start: float, end: float) -> bool:
    return not any(
        first <= end and start <= last for first, last in merged(dossier.evidence.faults, dossier.site.slack)
    )


def _without_elections(dossier: Dossier) -> Iterator[Flood]:
    """An election fails requests too, and is judged by itself."""
    return (flood for flood in dossier.evidence.floods if flood.terms[0] == flood.terms[1])


def others_are_served(dossier: Dossier) -> Iterator[Violation]:
    for flood in _without_elections(dossier):
        for probe in flood.probes:
            took = probe.ended - probe.begun
            if _is_calm(dossier, probe.begun, probe.ended) and (probe.problem or took > MOST_SECONDS * probe.slowdown):
                what = probe.problem or f"took {took:.1f} s, at a slowdown of {probe.slowdown:.1f}"
                yield Violation("P10", "user_starved", f"during {flood.name}, another user's job {what}", probe.begun)


def no_election_follows(dossier: Dossier) -> Iterator[Violation]:
    for flood in dossier.evidence.floods:
        starved = flood.slowdown > STARVED
        if flood.terms[0] != flood.terms[1] and _is_calm(dossier, flood.start, flood.end) and not starved:
            detail = f"during {flood.name}, the term went from {flood.terms[0]} to {flood.terms[1]}"
            yield Violation("P10", "election", detail, flood.end)


def memory_is_bounded(dossier: Dossier) -> Iterator[Violation]:
    for flood in dossier.evidence.floods:
        if flood.peak_mb > MOST_MEMORY_MB:
            yield Violation("P10", "memory", f"by the end of {flood.name}, a daemon had {flood.peak_mb} MB", flood.end)


def floods_took_place(dossier: Dossier) -> Iterator[Violation]:
    for flood in _without_elections(dossier):
        if flood.refusal and _is_calm(dossier, flood.start, flood.end):
            yield Violation("run", "bad_answer", f"during {flood.name}, {flood.refusal}", flood.end)


RULES = (others_are_served, no_election_follows, memory_is_bounded, floods_took_place)
