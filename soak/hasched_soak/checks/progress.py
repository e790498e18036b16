"""Whether the cluster came to rest in one state (P6, P8), and whether the run was hard enough to mean anything."""

from collections import defaultdict
from collections.abc import Iterator

from hasched.model.jobs import ENDED
from hasched_soak.checks.dossier import Dossier
from hasched_soak.evidence import Violation


def replicas_agree(dossier: Dossier) -> Iterator[Violation]:
    by_index: dict[int, set[tuple[str, str]]] = defaultdict(set)
    for digest in dossier.evidence.digests:
        by_index[digest.applied].add((digest.controller, digest.digest))
    for index, found in sorted(by_index.items()):
        if len({digest for _, digest in found}) > 1:
            states = ", ".join(f"{name} has {digest[:12]}" for name, digest in sorted(found))
            yield Violation("P6", "replicas_differ", f"at index {index}, {states}")
    if not any({name for name, _ in found} >= set(dossier.site.controllers) for found in by_index.values()):
        yield Violation("P6", "never_compared", "the controllers were never all seen at one log index")


def everything_ran(dossier: Dossier) -> Iterator[Violation]:
    for final in dossier.evidence.finals:
        if (plan := dossier.plans.get(final.name)) is None or not plan.runnable:
            continue
        elements = len(dossier.elements.get(final.id, ()))
        if final.state not in ENDED:
            detail = f"job {final.id} is still {final.state} after the drain: {final.reason or 'no reason given'}"
            yield Violation("P8", "stalled", detail)
        elif final.is_array and elements != plan.array and not dossier.asked("cancel", final):
            detail = f"array {final.id} has ended with {elements} of its {plan.array} elements"
            yield Violation("P8", "elements_missing", detail)


def requests_were_served(dossier: Dossier) -> Iterator[Violation]:
    """A rejected request is load that the run did not have, and a 500 is a bug whatever the faults."""
    for call in dossier.evidence.calls:
        step, reply = call.step, call.reply
        rejected = reply.settled and not call.acknowledged
        if rejected or reply.status == 500:
            detail = f"{call.controller} answered a {step.op} with {reply.status}: {reply.error}"
            yield Violation("run", "bad_answer", detail, call.ended)


def enough_happened(dossier: Dossier) -> Iterator[Violation]:
    evidence, demands = dossier.evidence, dossier.evidence.demands
    reads = sum(call.acknowledged and call.step.op in ("read", "list") for call in evidence.calls)
    ended = len({task.first.job for task in dossier.tasks if task.code is not None})
    for rule, what, seen, least in (
        ("too_few_faults", "faults", len(evidence.faults), demands.faults),
        ("too_little_load", "jobs that ran to their end", ended, demands.jobs),
        ("too_little_load", "successful reads", reads, demands.reads),
    ):
        if seen < least:
            yield Violation("run", rule, f"the run had {seen} {what}, and needs {least} to count")


RULES = (replicas_agree, everything_ran, requests_were_served, enough_happened)
