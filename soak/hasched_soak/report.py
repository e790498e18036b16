"""The verdict of a suite, as data and as text: a summary, JSON and JUnit XML. `timeline` draws it as a page."""

import statistics
from collections import Counter
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import msgspec
from msgspec import Struct

from hasched.model.text import printable
from hasched_soak.checks import check
from hasched_soak.evidence import PROMISES, STEP_CODE, Evidence, Fault, LeaderSighting, Violation

FORMAT = 1
SHORTEST_GAP = 1.0
THROUGHPUT_STEPS = 240
SHOWN_VIOLATIONS = 30


class Timeline(Struct, frozen=True):
    """Times count from the start of the case."""

    seconds: float
    faults: list[Fault]
    leaders: list[LeaderSighting]
    step: float
    ended: list[int]
    """Tasks that ran to their end, in each step."""
    gaps: list[tuple[float, float]]
    """Periods in which clients were trying to write and no write was acknowledged."""


class Case(Struct, frozen=True, kw_only=True):
    """A scenario, a chaos run or a simulated seed."""

    name: str
    seconds: float
    """Of real time."""
    violations: list[Violation] = []
    figures: dict[str, float] = {}
    repeat: str = ""
    """The command that runs it again."""
    note: str = ""
    skipped: bool = False
    timeline: Timeline | None = None


class SuiteReport(Struct, frozen=True, kw_only=True):
    suite: str
    seed: int
    seconds: float
    cases: list[Case]
    logs: str = ""
    """The folder in which a failure's logs are kept."""

    @property
    def passed(self) -> bool:
        return any(not case.skipped for case in self.cases) and not any(case.violations for case in self.cases)

    @property
    def figures(self) -> dict[str, float]:
        """Over all cases. `longest_*` and `highest_*` are maxima, `median_*` medians, and the rest sums."""
        values: dict[str, list[float]] = {}
        for case in self.cases:
            for name, value in case.figures.items():
                values.setdefault(name, []).append(value)
        return {name: round(_combined(name, found), 3) for name, found in values.items()}


def _combined(name: str, values: list[float]) -> float:
    if name.startswith("median_"):
        return statistics.median(values)
    return max(values) if name.startswith(("longest_", "highest_")) else sum(values)


def judge(
    name: str, evidence: Evidence, seconds: float, repeat: str, *, timeline: bool = True, partial: bool = False
) -> Case:
    """Checks the evidence. A case that fails always has its timeline.

    A `partial` one broke off before its final listing, so only its findings count.
    """
    violations = [
        msgspec.structs.replace(found, time=None if found.time is None else round(found.time - evidence.start, 2))
        for found in (evidence.findings if partial else check(evidence))
    ]
    drawn = _timeline(evidence)
    return Case(
        name=name,
        seconds=round(seconds, 2),
        violations=violations,
        figures=_figures(evidence, drawn),
        repeat=repeat,
        timeline=drawn if timeline or violations else None,
    )


def _figures(evidence: Evidence, timeline: Timeline) -> dict[str, float]:
    outcomes = Counter(call.reply.outcome for call in evidence.calls)
    acted = Counter(step.op for step in {call.step for call in evidence.calls if call.step.job in call.reply.ids})
    gaps = [end - start for start, end in timeline.gaps]
    figures: dict[str, float] = {
        "faults": len(evidence.faults),
        "leader_changes": max(len({each.term for each in evidence.leaders if each.leader}) - 1, 0),
        "jobs": sum(not final.is_array for final in evidence.finals),
        "attempts_started": len({(mark.job, mark.attempt) for mark in evidence.marks}),
        "attempts_lost": sum(
            not {"lost", "fenced"}.isdisjoint(attempt.outcomes.values())
            for final in evidence.finals
            for attempt in final.attempts
        ),
        "holds": acted["hold"],
        "suspensions": acted["suspend"],
        "signals_taken": sum(mark.kind == "signal" for mark in evidence.marks),
        "steps_recorded": sum(final.derived_exit_code == STEP_CODE for final in evidence.finals),
        "calls_acknowledged": outcomes["acknowledged"],
        "calls_refused": outcomes["refused"],
        "calls_unknown": outcomes["unknown"],
        "write_gaps": len(gaps),
    }
    if evidence.users_shut_out:
        figures["users_shut_out"] = evidence.users_shut_out
    if evidence.scheduled:
        figures["scheduled_jobs"] = len(evidence.scheduled)
    if evidence.floods:
        figures |= {"floods": len(evidence.floods), "highest_memory_mb": max(each.peak_mb for each in evidence.floods)}
    if probes := [each.ended - each.begun for flood in evidence.floods for each in flood.probes]:
        figures |= {"probes": len(probes), "longest_probe_seconds": round(max(probes), 2)}
    if gaps:
        figures |= {"median_gap_seconds": round(statistics.median(gaps), 2), "longest_gap_seconds": round(max(gaps), 2)}
    return figures


def _timeline(evidence: Evidence) -> Timeline:
    zero, seconds = evidence.start, max(evidence.end - evidence.start, 1.0)
    step = max(1.0, round(seconds / THROUGHPUT_STEPS))
    ended = [0] * (int(seconds / step) + 1)
    for mark in evidence.marks:
        if mark.kind == "end" and 0 <= mark.time - zero <= seconds:
            ended[int((mark.time - zero) / step)] += 1
    replace = msgspec.structs.replace
    return Timeline(
        round(seconds, 2),
        [replace(each, start=round(each.start - zero, 2), end=round(each.end - zero, 2)) for each in evidence.faults],
        [replace(each, time=round(each.time - zero, 2)) for each in evidence.leaders],
        step,
        ended,
        [(round(start - zero, 2), round(end - zero, 2)) for start, end in _gaps(evidence)],
    )


def _gaps(evidence: Evidence) -> list[tuple[float, float]]:
    """From the first failed write after an acknowledged one to the next that is acknowledged."""
    writes = sorted((call for call in evidence.calls if call.step.key), key=lambda call: call.ended)
    good = [at for at, call in enumerate(writes) if call.acknowledged]
    gaps = []
    for before, after in pairwise(good):
        start = max(writes[before].ended, min(call.begun for call in writes[before + 1 : after + 1]))
        if writes[after].ended - start >= SHORTEST_GAP:
            gaps.append((start, writes[after].ended))
    return gaps


def describe(violation: Violation) -> str:
    when = "" if violation.time is None else f" at {violation.time:.2f} s"
    return printable(f"{violation.promise} {violation.rule}{when}: {violation.detail}")


def verdicts(report: SuiteReport) -> list[tuple[str, str, int]]:
    """Each promise that the suite checks, with its count of violations."""
    counts = Counter(violation.promise for case in report.cases for violation in case.violations)
    unchecked = {
        name for name, figure in (("P9", "recordings_verified"), ("P10", "floods")) if figure not in report.figures
    }
    return [(name, text, counts[name]) for name, text in PROMISES.items() if name not in unchecked or counts[name]]


def summary(report: SuiteReport) -> str:
    failed = [case for case in report.cases if case.violations]
    lines = []
    for case in failed[:SHOWN_VIOLATIONS]:
        lines += [f"FAILED {case.name}", *(f"  {describe(each)}" for each in case.violations[:SHOWN_VIOLATIONS])]
        lines += [f"  repeat with: {case.repeat}", ""]
    lines += [f"{name:<4}{f'{count} broken' if count else 'held':<11}{text}" for name, text, count in verdicts(report)]
    lines += ["", *(f"{name.replace('_', ' '):<22}{value:,.10g}" for name, value in report.figures.items())]
    ran = sum(not case.skipped for case in report.cases)
    verdict = "PASSED" if report.passed else "FAILED"
    lines += [
        "",
        f"{verdict}: {report.suite}, seed {report.seed}, {len(failed)} of {ran} failed, {report.seconds:.0f} s",
    ]
    if report.logs:
        lines.append(f"logs and evidence: {report.logs}")
    return "\n".join(lines)


def to_json(report: SuiteReport) -> str:
    head = {"format": FORMAT, "passed": report.passed, "figures": report.figures}
    return msgspec.json.format(msgspec.json.encode(head | msgspec.to_builtins(report))).decode()


def to_junit(report: SuiteReport) -> str:
    suite = ElementTree.Element(
        "testsuite",
        name=f"hasched.soak.{report.suite}",
        tests=str(len(report.cases)),
        failures=str(sum(bool(case.violations) for case in report.cases)),
        errors="0",
        skipped=str(sum(case.skipped for case in report.cases)),
        time=f"{report.seconds:.2f}",
    )
    for case in report.cases:
        test = ElementTree.SubElement(
            suite, "testcase", classname=suite.attrib["name"], name=case.name, time=f"{case.seconds:.2f}"
        )
        if case.skipped:
            ElementTree.SubElement(test, "skipped", message=case.note)
        if case.violations:
            failure = ElementTree.SubElement(test, "failure", message=describe(case.violations[0]))
            failure.text = "\n".join([*map(describe, case.violations), f"repeat with: {printable(case.repeat)}"])
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def save_evidence(evidence: Evidence, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(evidence))
