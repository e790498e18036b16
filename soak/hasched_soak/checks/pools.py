"""P5 for host pools, by the provider's books: no host is started while it runs, and none is left running."""

from collections.abc import Iterator

from hasched_soak.checks.dossier import Dossier
from hasched_soak.evidence import Violation


def hosts_are_accounted_for(dossier: Dossier) -> Iterator[Violation]:
    running: set[str] = set()
    for event in dossier.evidence.host_events:
        if event.kind == "start" and event.host in running:
            yield Violation("P5", "host_started_twice", f"{event.host} was started again, with no stop between")
        (running.add if event.kind == "start" else running.discard)(event.host)
    for host in sorted(running):
        yield Violation("P5", "host_leaked", f"the pool is idle, and {host} was never stopped")


RULES = (hosts_are_accounted_for,)
