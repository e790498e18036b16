"""One self-contained HTML page that compares runs: a table of figures, and plots as inline SVG. It has no script."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from hasched.model.text import printable
from hasched.model.units import format_duration
from hasched.sim.meter import Figures, Meter, StartFigures

Points = list[tuple[float, float]]
Ticks = list[tuple[float, str]]

BUCKETS = 240
MAX_GROUP_ROWS = 20
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 920, 250, 58, 24, 12, 28
_COLOURS = ("#2f7ed8", "#e0701a", "#14997a", "#c2569a", "#8a7a10", "#7a62d0", "#d43d3d", "#708090")
_TIME_STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_WAIT_TICKS = (0, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 30 * 86400, 365 * 86400)
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 0 }
p { margin: .2rem 0 .6rem; opacity: .8 } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .9rem; text-align: right; border-bottom: 1px solid #8884 }
th:first-child { text-align: left; padding-left: 0 } tbody th { font-weight: 400 }
svg { width: 100%; height: auto } svg text { font-size: 12px; fill: currentColor } svg line { stroke: #8884 }
polyline { fill: none; stroke-width: 1.7; stroke-linejoin: round }
.key { margin-right: 1.2rem } b { font-weight: 400 }
"""


@dataclass(frozen=True)
class Outcome:
    label: str
    meter: Meter
    figures: Figures


def _starts(starts: StartFigures | None) -> str:
    if starts is None:
        return ""
    error = format_duration(starts.median_error)
    return f"{starts.within_factor_two:.0%} of {starts.jobs:,} within a factor of two, median error {error}"


ROWS: tuple[tuple[str, Callable[[Figures], str]], ...] = (
    ("jobs", lambda figures: f"{figures.jobs:,}"),
    ("started", lambda figures: f"{figures.started:,}"),
    ("left waiting", lambda figures: f"{figures.waiting:,}"),
    ("mean wait", lambda figures: format_duration(figures.mean_wait)),
    ("median wait", lambda figures: format_duration(figures.median_wait)),
    ("95th percentile wait", lambda figures: format_duration(figures.p95_wait)),
    ("99th percentile wait", lambda figures: format_duration(figures.p99_wait)),
    ("longest wait", lambda figures: format_duration(figures.max_wait)),
    ("mean wait of the widest 1%", lambda figures: format_duration(figures.widest_mean_wait)),
    ("mean bounded slowdown", lambda figures: f"{figures.mean_bounded_slowdown:,.2f}"),
    ("CPU utilisation", lambda figures: f"{figures.utilization:.1%}"),
    ("GPU utilisation", lambda figures: f"{figures.gpu_utilization:.1%}" if figures.gpu_utilization else ""),
    ("preemptions", lambda figures: f"{figures.preemptions:,}" if figures.preemptions else ""),
    ("makespan", lambda figures: format_duration(figures.makespan)),
    ("estimated starts", lambda figures: _starts(figures.estimated_starts)),
)


def figure_rows(outcomes: Sequence[Outcome]) -> list[list[str]]:
    """A row for each figure that some run has: its title, then a cell for each run."""
    rows = [[title, *(show(outcome.figures) for outcome in outcomes)] for title, show in ROWS]
    return [row for row in rows if any(row[1:])]


def render_report(source: str, outcomes: Sequence[Outcome]) -> str:
    title = _text(f"Simulation of {source}")
    keys = [f'<b style="color:{_colour(n)}">&#9632;</b> {_text(outcome.label)}' for n, outcome in enumerate(outcomes)]
    legend = "<p>" + " ".join(f'<span class="key">{key}</span>' for key in keys) + "</p>"
    parts = [f"<h1>{title}</h1>", _table(keys, figure_rows(outcomes))]
    for heading, explanation, plot in _plots(outcomes):
        parts += [f"<h2>{heading}</h2><p>{explanation}</p>", plot, legend]
    for kind in ("queue", "user"):
        if len(rows := _group_rows(outcomes, f"{kind}s")) > 1:
            cut = f"<p>The {MAX_GROUP_ROWS} with the most jobs, of {len(rows)}.</p>" * (len(rows) > MAX_GROUP_ROWS)
            parts += [f"<h2>Mean wait by {kind}</h2>{cut}", _table(keys, rows[:MAX_GROUP_ROWS])]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}</style></head><body>\n" + "\n".join(parts) + "\n</body></html>\n"
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _colour(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def _table(headings: list[str], rows: list[list[str]]) -> str:
    head = "".join(f'<th scope="col">{heading}</th>' for heading in headings)
    body = "".join(
        f'<tr><th scope="row">{_text(title)}</th>' + "".join(f"<td>{cell or '-'}</td>" for cell in cells) + "</tr>"
        for title, *cells in rows
    )
    return f"<div><table><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table></div>"


def _group_rows(outcomes: Sequence[Outcome], kind: str) -> list[list[str]]:
    tables = [getattr(outcome.figures, kind) for outcome in outcomes]
    sizes = {name: group.started for table in tables for name, group in table.items()}
    return [
        [name, *(format_duration(table[name].mean_wait) if name in table else "" for table in tables)]
        for name in sorted(sizes, key=lambda name: -sizes[name])
    ]


def group_waits(outcomes: Sequence[Outcome], kind: str) -> list[list[str]]:
    """For each of the `queues` or `users`, the busiest first: its jobs, and each run's mean and longest wait."""
    tables = [getattr(outcome.figures, kind) for outcome in outcomes]
    sizes = {name: group.started for table in reversed(tables) for name, group in table.items()}
    return [
        [
            name,
            f"{sizes[name]:,}",
            *(format_duration(table[name].mean_wait) if name in table else "" for table in tables),
            *(format_duration(table[name].max_wait) if name in table else "" for table in tables),
        ]
        for name in sorted(sizes, key=lambda name: (-sizes[name], name))
    ]


def _plots(outcomes: Sequence[Outcome]) -> list[tuple[str, str, str]]:
    meters = [outcome.meter for outcome in outcomes]
    start = min((meter.times[0] for meter in meters if meter.times), default=0.0)
    span = max((meter.times[-1] - start for meter in meters if meter.times), default=0.0) or 1.0
    percents = [(share / 4, f"{25 * share}%") for share in range(5)]
    used = [_averaged(meter.times, meter.utilizations, start, span) for meter in meters]
    queued = [_averaged(meter.times, meter.queue_lengths, start, span) for meter in meters]
    longest_queue = max((value for points in queued for _, value in points), default=0.0)
    longest_wait = math.log1p(max(10.0, *(outcome.figures.max_wait for outcome in outcomes)))
    wait_ticks = [(math.log1p(wait), format_duration(wait)) for wait in _WAIT_TICKS if math.log1p(wait) <= longest_wait]
    since = f"by time since the first job, averaged over {format_duration(span / BUCKETS)}"
    return [
        (
            "Utilisation",
            f"The share of CPUs in use, {since}.",
            _plot("Utilisation", used, span, _times(span), percents),
        ),
        (
            "Queue length",
            f"Pending jobs, {since}.",
            _plot("Queue length", queued, span, _times(span), _counts(longest_queue)),
        ),
        (
            "Waits",
            "The share of started jobs that waited no longer than each time. Higher is better.",
            _plot(
                "Waits",
                [_cumulative(meter.waits, longest_wait) for meter in meters],
                longest_wait,
                wait_ticks,
                percents,
            ),
        ),
    ]


def _averaged(times: Sequence[float], values: Sequence[float], start: float, span: float) -> Points:
    """The mean of a step function over each of `BUCKETS` equal spans, as far as the run lasted."""
    if not times:
        return []
    moments = np.asarray(times) - start
    area = np.concatenate(([0.0], np.cumsum(np.asarray(values)[:-1] * np.diff(moments))))
    edges = np.linspace(0, span, BUCKETS + 1)
    means = np.diff(np.interp(edges, moments, area)) * BUCKETS / span
    return [(float(x + span / BUCKETS / 2), float(y)) for x, y in zip(edges, means, strict=False) if x <= moments[-1]]


def _cumulative(waits: Sequence[float], extent: float) -> Points:
    ordered = sorted(math.log1p(wait) for wait in waits)
    places = [extent * (n / BUCKETS) for n in range(BUCKETS + 1)] if ordered else []
    return [(place, bisect_right(ordered, place) / len(ordered)) for place in places]


def _round_step(least: float) -> int:
    return next(step for power in range(20) for digit in (1, 2, 5) if (step := int(digit * 10**power)) >= least)


def _times(span: float) -> Ticks:
    step = next((step for step in _TIME_STEPS if step >= span / 9), None) or 86400 * _round_step(span / 9 / 86400)
    return [(time, format_duration(time)) for time in range(0, int(span) + 1, step)]


def _counts(highest: float) -> Ticks:
    step = _round_step(highest / 5)
    return [(step * n, f"{step * n:,}") for n in range(max(1, math.ceil(highest / step)) + 1)]


def _plot(name: str, series: list[Points], extent: float, x_ticks: Ticks, y_ticks: Ticks) -> str:
    def x(value: float) -> str:
        return f"{_LEFT + value / extent * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_HEIGHT - _BOTTOM - value / y_ticks[-1][0] * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name}">']
    for value, label in y_ticks:
        parts.append(f'<line x1="{x(0)}" x2="{x(extent)}" y1="{y(value)}" y2="{y(value)}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(value)}" dy="4" text-anchor="end">{label}</text>')
    for value, label in x_ticks:
        parts.append(f'<line x1="{x(value)}" x2="{x(value)}" y1="{_TOP}" y2="{y(0)}"/>')
        parts.append(f'<text x="{x(value)}" y="{_HEIGHT - 8}" text-anchor="middle">{label}</text>')
    for position, points in enumerate(series):
        path = " ".join(f"{x(across)},{y(up)}" for across, up in points)
        # Every other run is dashed, so that equal runs do not hide each other.
        dashes = ' stroke-dasharray="7 3"' * (position % 2)
        parts.append(f'<polyline stroke="{_colour(position)}"{dashes} points="{path}"/>')
    return "".join(parts) + "</svg>"
