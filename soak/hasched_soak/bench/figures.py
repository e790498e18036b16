"""What a benchmark reports, and how it is printed."""

from collections.abc import Iterable

from msgspec import Struct

from hasched.cli.output import print_table

ROLES = ("leader", "followers", "schedulers", "agent", "keeper", "jobs", "generator")


class Spoiled(Exception):
    """The work that was timed was not done, or not done right, so its figures would mean nothing."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Spoiled(problem)


class Figure(Struct, frozen=True):
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    """The target, where there is one."""
    cpu_ms: dict[str, float] = {}
    """The CPU time of each role, for one operation."""

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.value >= self.at_least
        return None if self.at_most is None else self.value <= self.at_most

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f">= {_number(self.at_least)}"
        return "" if self.at_most is None else f"<= {_number(self.at_most)}"


class Measurement(Struct, frozen=True):
    """One benchmark at one size."""

    benchmark: str
    size: int
    figures: list[Figure]
    seconds: float
    other_load: float
    """The cores that processes outside the benchmark kept busy meanwhile."""
    problem: str | None = None


def print_report(measurements: Iterable[Measurement]) -> None:
    rows = [(each, figure) for each in measurements for figure in each.figures]
    print_table(
        ("benchmark", "size", "figure", "value", "unit", "target", "met", "other load"),
        (
            (of.benchmark, f"{of.size:,}", it.name, _number(it.value), it.unit, it.target, it.met, of.other_load)
            for of, it in rows
        ),
    )
    if costed := [(each, figure) for each, figure in rows if figure.cpu_ms]:
        print("\nMilliseconds of CPU time for one operation:")
        print_table(
            ("benchmark", "size", "figure", *ROLES, "all"),
            ((of.benchmark, f"{of.size:,}", it.name, *_costs(it.cpu_ms)) for of, it in costed),
        )


def _costs(cpu_ms: dict[str, float]) -> list[str]:
    return [f"{cost:.3f}" for cost in (*(cpu_ms[role] for role in ROLES), sum(cpu_ms.values()))]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
