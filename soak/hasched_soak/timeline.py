"""A report as one HTML page that needs no script and loads nothing: the verdict, and a chart for each case.

A chart has lanes on one time axis: the leader, the gaps in which no write succeeded, the throughput, and the faults of
each target. Every shape has a tooltip.
"""

from collections.abc import Iterator
from html import escape

from hasched_soak.evidence import Fault
from hasched_soak.report import Case, SuiteReport, Timeline, describe, verdicts

WIDTH, LABELS, ROW = 1180, 120, 16
THROUGHPUT_HEIGHT = 60
MOST_CHARTS = 100
COLOURS = (
    *("#4477aa", "#ee7733", "#228833", "#aa3377", "#66ccee", "#997700", "#332288", "#ee99aa"),
    *("#44aa99", "#882255", "#ccbb44", "#777777", "#6699cc", "#994455", "#117755", "#bb88ee"),
    *("#000000", "#99dd55", "#ff00aa", "#bbbbbb"),
)
RED = "#cc3311"
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 1200px; padding: 0 1rem; color: #1c2128; }
table { border-collapse: collapse; } td { padding: 2px 18px 2px 0; } .number { text-align: right; }
.tables { display: flex; flex-wrap: wrap; gap: 1rem 4rem; align-items: flex-start; }
.good { color: #116329; } .bad { color: #cc3311; font-weight: 600; } .quiet { color: #59636e; }
details { border-top: 1px solid #d8dee4; padding: 6px 0; } summary { cursor: pointer; }
svg { width: 100%; font-size: 11px; } svg text { fill: #59636e; } code { overflow-wrap: anywhere; }
.key { display: inline-block; margin-right: 14px; }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 4px; }
"""


def to_html(report: SuiteReport) -> str:
    title = escape(f"hasched soak {report.suite}, seed {report.seed}")
    promises = "".join(
        f"<tr><td>{name}<td>{escape(text)}<td>{_verdict(not count, 'held', f'{count} broken')}"
        for name, text, count in verdicts(report)
    )
    figures = "".join(
        f"<tr><td>{escape(name.replace('_', ' '))}<td class=number>{value:,.10g}"
        for name, value in report.figures.items()
    )
    cases = sorted(report.cases, key=lambda case: (not case.violations, case.timeline is None))[:MOST_CHARTS]
    rest = len(report.cases) - len(cases)
    return (
        f"<!doctype html><html lang=en><meta charset=utf-8><title>{title}</title><style>{STYLE}</style>"
        f"<h1>{title}: {_verdict(report.passed, 'passed', 'failed')}</h1>"
        f"<div class=tables><table>{promises}</table><table>{figures}</table></div><h2>Cases</h2>"
        + "".join(_case(case, unfold=at == 0 or bool(case.violations)) for at, case in enumerate(cases))
        + (f"<p class=quiet>{rest:,} more are in the JSON report.</p>" if rest else "")
        + "</html>\n"
    )


def _verdict(good: bool, yes: str, no: str) -> str:
    return f"<span class=good>{yes}</span>" if good else f"<span class=bad>{no}</span>"


def _case(case: Case, unfold: bool) -> str:
    verdict = "skipped" if case.skipped else _verdict(not case.violations, "passed", "failed")
    violations = "".join(f"<li>{escape(describe(each))}" for each in case.violations)
    return (
        f"<details{' open' * unfold}><summary><b>{escape(case.name)}</b> {verdict} "
        f"<span class=quiet>{case.seconds:.1f} s. {escape(case.note)}</span></summary>"
        f"<ul>{violations}</ul>{_Chart(case, case.timeline).html() if case.timeline else ''}"
        f"<p><code>{escape(case.repeat)}</code></p></details>"
    )


class _Chart:
    def __init__(self, case: Case, timeline: Timeline) -> None:
        self._case, self._timeline = case, timeline
        kinds = sorted({fault.kind for fault in timeline.faults})
        self._colours = {kind: COLOURS[at % len(COLOURS)] for at, kind in enumerate(kinds)}
        self._y = 4.0

    def html(self) -> str:
        shapes = [*self._leaders(), *self._gaps(), *self._throughput(), *self._faults()]
        keys = "".join(
            f'<span class=key><i style="background:{colour}"></i>{escape(kind)}</span>'
            for kind, colour in self._colours.items()
        )
        body = "".join([*self._axis(), *shapes, *self._violations()])
        return (
            f'<svg role=img aria-label=timeline viewBox="0 0 {WIDTH} {self._y + 20:.0f}">{body}</svg><div>{keys}</div>'
        )

    def _x(self, time: float) -> float:
        return LABELS + (WIDTH - LABELS - 20) * min(max(time / self._timeline.seconds, 0), 1)

    def _bar(self, start: float, end: float, colour: str, tip: str, height: float = ROW - 4, drop: float = 0) -> str:
        width = max(self._x(end) - self._x(start), 1.5)
        return (
            f'<rect x="{self._x(start):.1f}" y="{self._y + drop:.1f}" width="{width:.1f}" height="{height:.1f}" '
            f'fill="{colour}"><title>{escape(tip)}</title></rect>'
        )

    def _label(self, text: str) -> str:
        return f'<text x="0" y="{self._y + 10:.0f}">{escape(text)}</text>'

    def _leaders(self) -> Iterator[str]:
        leaders = self._timeline.leaders
        ends = [*(each.time for each in leaders[1:]), self._timeline.seconds]
        for name in sorted({each.leader for each in leaders if each.leader}):
            yield self._label(f"{name} leads")
            for each, end in zip(leaders, ends, strict=True):
                if each.leader == name:
                    yield self._bar(each.time, end, "#1c2128", f"{name}, term {each.term}, from {each.time:.1f} s")
            self._y += ROW

    def _gaps(self) -> Iterator[str]:
        yield self._label("no write succeeds")
        for start, end in self._timeline.gaps:
            yield self._bar(start, end, RED, f"{end - start:.1f} s from {start:.1f} s")
        self._y += ROW + 6

    def _throughput(self) -> Iterator[str]:
        step, most = self._timeline.step, max([1, *self._timeline.ended])
        yield self._label("tasks ended")
        yield f'<text x="0" y="{self._y + 24:.0f}">peak {most / step:.1f}/s</text>'
        for at, count in enumerate(self._timeline.ended):
            if count:
                height = THROUGHPUT_HEIGHT * count / most
                tip = f"{count} in {step:g} s from {at * step:g} s"
                yield self._bar(at * step, (at + 0.9) * step, "#8c959f", tip, height, THROUGHPUT_HEIGHT - height)
        self._y += THROUGHPUT_HEIGHT + 10

    def _faults(self) -> Iterator[str]:
        lanes: dict[str, list[Fault]] = {}
        for fault in sorted(self._timeline.faults, key=lambda fault: fault.start):
            lanes.setdefault(fault.target.partition(" ")[0], []).append(fault)
        for lane, faults in sorted(lanes.items()):
            yield self._label(lane)
            busy_until: list[float] = []
            for fault in faults:
                row = next((at for at, end in enumerate(busy_until) if end <= fault.start), len(busy_until))
                busy_until[row : row + 1] = [fault.end]
                tip = f"{fault.kind} {fault.target}, {fault.start:.1f} to {fault.end:.1f} s"
                yield self._bar(fault.start, fault.end, self._colours[fault.kind], tip, ROW - 6, row * (ROW - 5))
            self._y += len(busy_until) * (ROW - 5) + 6

    def _axis(self) -> Iterator[str]:
        seconds = self._timeline.seconds
        steps = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)
        step = next((step for step in steps if seconds / step <= 16), int(seconds / 16))
        for time in range(0, int(seconds) + 1, step):
            x = f"{self._x(time):.1f}"
            yield f'<line x1="{x}" x2="{x}" y1="0" y2="{self._y:.0f}" stroke="#e6eaef"/>'
            yield f'<text x="{x}" y="{self._y + 14:.0f}" text-anchor="middle">{time // 60}:{time % 60:02}</text>'

    def _violations(self) -> Iterator[str]:
        for violation in self._case.violations:
            if violation.time is not None:
                x = f"{self._x(violation.time):.1f}"
                yield (
                    f'<line x1="{x}" x2="{x}" y1="0" y2="{self._y:.0f}" stroke="{RED}" stroke-width="2" '
                    f'stroke-dasharray="4 2"><title>{escape(describe(violation))}</title></line>'
                )
