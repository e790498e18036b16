"""Whether steps were recorded as they ended, and attached jobs lasted as long as their clients: P3, P4 and P8."""

from collections.abc import Iterator

from hasched_soak.checks.dossier import Dossier, merged
from hasched_soak.evidence import MOST_STEPS, STEP_CODE, Violation


def steps_are_recorded(dossier: Dossier) -> Iterator[Violation]:
    for final, plan in dossier.jobs():
        if final.step_count > MOST_STEPS * plan.steps:
            yield Violation(
                "P3", "step_repeated", f"job {final.id} has {final.step_count} steps, more than it asked for"
            )
        marks = (mark for task in dossier.attempts.get(final.id, {}).get(final.attempt, []) for mark in task.marks)
        ended = next((mark for mark in marks if mark.kind == "step" and mark.code == STEP_CODE), None)
        # The steps of a host that was lost go with it.
        is_reported = final.state in ("done", "failed") and final.exit_code is not None
        if ended and is_reported and final.derived_exit_code != STEP_CODE:
            detail = f"a step of job {final.id} exited with {STEP_CODE}, and the job says {final.derived_exit_code}"
            yield Violation("P4", "step_forgotten", detail, ended.time)


def attached_jobs_follow_their_clients(dossier: Dossier) -> Iterator[Violation]:
    """A leader has surely heard a call at some time between its start and its answer."""
    site, listed = dossier.site, dossier.evidence.listed
    for final, plan in dossier.jobs() if listed is not None else ():
        calls = dossier.calls("attend", final.id)
        if not (plan.attached and calls and listed):
            continue
        heard = [call for call in calls if final.id in call.reply.ids]
        starts = [calls[0].begun, *(call.begun for call in heard)]
        last = max((call.ended for call in heard), default=listed)
        # An answer that no longer names the job shows that it had ended by then.
        too_late = (call.ended for call in calls if call.acknowledged and not call.reply.ids and call.begun > last)
        ends = [*(call.ended for call in heard), min(too_late, default=listed)]
        if final.state == "cancelled" and all(b - a < site.gone_after for a, b in zip(starts, ends, strict=True)):
            yield Violation("P4", "abandoned_early", f"job {final.id} was cancelled while its client kept calling")
        silent_from = max(call.ended for call in calls) + site.slack
        if heard and final.state != "cancelled" and _longest_calm(dossier, silent_from) > site.gone_after + site.slack:
            yield Violation("P8", "never_abandoned", f"job {final.id} is still {final.state}, and its client is gone")


def _longest_calm(dossier: Dossier, start: float) -> float:
    """In which one leader has surely led, up to the listing."""
    evidence = dossier.evidence
    faults = [fault for fault in evidence.faults if fault.control]
    breaks = [*merged(faults, dossier.site.slack), *((each.time, each.time) for each in evidence.leaders)]
    longest, listed = 0.0, evidence.listed or 0.0
    for begun, over in sorted([*breaks, (listed, listed)]):
        longest, start = max(longest, min(begun, listed) - start), max(start, over)
    return longest


RULES = (steps_are_recorded, attached_jobs_follow_their_clients)
