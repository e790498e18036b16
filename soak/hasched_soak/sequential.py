"""`hasched soak sequential`: one named fault at a time on real processes, with recovery checked after each.

Scenarios follow each other on one cluster. A new one is started after a failure, so that it cannot spread, and around
a scenario that must be alone. Before a cluster is put away, its recordings are replayed, as a case of their own.
"""

import argparse
import random
from collections import deque
from fnmatch import fnmatchcase
from functools import partial
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from hasched.cli.output import print_json, print_table
from hasched.cli.parsing import duration, names
from hasched.model.errors import Invalid, nearest
from hasched_soak.command import progress, suite_parser
from hasched_soak.evidence import Demands
from hasched_soak.real import release
from hasched_soak.real.rig import Rig
from hasched_soak.real.suite import add_options, case_of, repeat_command, run_suite
from hasched_soak.real.trial import verify_recordings
from hasched_soak.report import Case, describe
from hasched_soak.scenarios import SCENARIOS
from hasched_soak.scenarios.stage import SITE, Scenario, Stage


def choose(patterns: list[str]) -> list[Scenario]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in SCENARIOS):
            raise Invalid(f"no scenario is called {pattern!r}; {nearest(pattern, SCENARIOS)} (--list shows them all)")
    return [each for name, each in SCENARIOS.items() if any(fnmatchcase(name, word) for word in patterns or ["*"])]


class _Sequence:
    def __init__(self, options: argparse.Namespace, scenarios: list[Scenario]) -> None:
        self._options, self._total = options, len(scenarios)
        self._left = deque(scenarios)
        self._seconds = 0.0

    async def run(self, folder: Path, cases: list[Case]) -> None:
        progress(f"{self._total} scenarios with seed {self._options.seed}, in {folder}")
        for each in list(self._left):
            if reason := each.why_unavailable():
                self._left.remove(each)
                cases.append(Case(name=each.name, seconds=0, skipped=True, note=reason))
                progress(f"{each.name} is skipped: {reason}")
        for number in count(1):
            if not self._goes_on():
                break
            released = None
            if self._left[0].from_release:
                progress(f"installing release {release.VERSION}")
                released = await release.install(folder / f"release{number}")
            (home := folder / f"cluster{number}").mkdir()
            async with Rig.running(home, SITE, self._options.plant, released) as rig:
                played = await self._play_on(rig, cases)
                cases.append(await self._replay(rig, f"recordings-{number}", played))
        cases += [Case(name=each.name, seconds=0, skipped=True, note="--duration was over") for each in self._left]

    def _goes_on(self) -> bool:
        return bool(self._left) and (self._options.duration is None or self._seconds < self._options.duration)

    async def _play_on(self, rig: Rig, cases: list[Case]) -> list[str]:
        played = []
        while True:
            scenario = self._left.popleft()
            played.append(scenario.name)
            cases.append(case := await self._play(rig, scenario))
            if case.violations or scenario.alone or not self._goes_on() or self._left[0].alone:
                return played

    async def _play(self, rig: Rig, scenario: Scenario) -> Case:
        number = self._total - len(self._left)
        rig.note(f"scenario {scenario.name}")
        stage = Stage(rig, f"t{number}-", random.Random(f"{self._options.seed} {scenario.name}"), Demands())
        stage.flood_scale = self._options.scale
        await stage.carry_out(partial(scenario.body, stage))
        words = ["--only", scenario.name, *["--scale", f"{stage.flood_scale:g}"] * (stage.flood_scale != 1)]
        case = case_of(stage, scenario.name, repeat_command("sequential", self._options, *words))
        self._seconds += case.seconds
        verdict = f"FAILED: {describe(case.violations[0])}" if case.violations else "ok"
        progress(f"{number:3}/{self._total} {scenario.name:<32}{case.seconds:5.1f} s  {verdict}")
        return replace(case, note=scenario.summary)

    async def _replay(self, rig: Rig, name: str, played: list[str]) -> Case:
        began = rig.now()
        violations, figures = await verify_recordings(rig)
        return Case(
            name=name,
            seconds=round(rig.now() - began, 2),
            violations=violations,
            figures=figures,
            repeat=repeat_command("sequential", self._options, "--only", ",".join(played)),
            note=f"The recordings of the cluster that ran {played[0]} to {played[-1]} are replayed.",
        )


def main(argv: list[str]) -> int:
    parser = suite_parser(
        "sequential",
        "Starts a cluster on loopback, deals it one named fault at a time, and checks every promise after each.\n"
        "It needs no root, and touches no other cluster.",
        "hasched soak sequential --list\nhasched soak sequential --only 'leader-*' --out results",
    )
    add = parser.add_argument
    add("--list", action="store_true", help="name the scenarios, and run none")
    add("--only", action="extend", type=names, default=[], metavar="NAME", help="names or patterns, with commas")
    add("--duration", type=duration, metavar="T", help="run a sample, chosen by the seed, for about this long")
    add("--scale", type=float, default=1.0, metavar="N", help="multiplies the heavy user's floods; default: 1")
    add_options(parser)
    options = parser.parse_args(argv)
    if not 0.01 <= options.scale <= 10:
        raise Invalid("--scale must be from 0.01 to 10")
    scenarios = choose(options.only)
    if options.list:
        if options.json:
            print_json([{"name": each.name, "summary": each.summary} for each in scenarios])
        else:
            print_table(("name", "what happens"), [(each.name, each.summary) for each in scenarios])
        return 0
    if options.duration is not None:
        random.Random(options.seed).shuffle(scenarios)
        scenarios.sort(key=lambda each: each.alone)
    return run_suite("sequential", options, _Sequence(options, scenarios).run)
