"""What the two suites of real processes share: their options, their folders, and how they end."""

import argparse
import asyncio
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Coroutine
from pathlib import Path

from msgspec.structs import replace

from hasched.cli.parsing import Parser
from hasched_soak.command import output_folder, progress, publish
from hasched_soak.evidence import Violation
from hasched_soak.real.bugs import BUGS
from hasched_soak.real.lifeline import ENDINGS, run_guarded
from hasched_soak.real.rig import Broken
from hasched_soak.real.trial import Trial
from hasched_soak.report import Case, SuiteReport, judge, save_evidence

Body = Callable[[Path, list[Case]], Coroutine[None, None, None]]
"""Runs its cases in the folder, and adds each to the list as it ends."""


def add_options(parser: Parser) -> None:
    parser.add_argument("--keep", action="store_true", help="keep the logs and the evidence even of a run that passes")
    parser.add_argument(
        "--plant",
        action="append",
        default=[],
        choices=sorted(name for name, bug in BUGS.items() if bug.promise),
        metavar="BUG",
        help="run the product with a bug, to see the suite fail: %(choices)s",
    )


def repeat_command(suite: str, options: argparse.Namespace, *words: str) -> str:
    planted = [word for bug in options.plant for word in ("--plant", bug)]
    return shlex.join(["hasched", "soak", suite, "--seed", str(options.seed), *words, *planted])


def case_of(trial: Trial, name: str, repeat: str) -> Case:
    evidence = trial.evidence
    case = judge(name, evidence, evidence.end - evidence.start, repeat, partial=not trial.complete)
    save_evidence(evidence, trial.rig.folder / "evidence" / f"{name}.json")
    return case


def run_suite(suite: str, options: argparse.Namespace, body: Body) -> int:
    return run_guarded(lambda: _run(suite, options, body))


def _run(suite: str, options: argparse.Namespace, body: Body) -> int:
    folder, began = output_folder(options, suite), time.monotonic()
    work = Path(tempfile.mkdtemp(prefix="run-", dir=folder))
    cases: list[Case] = []
    try:
        asyncio.run(_until_signal(body(work, cases)))
    except asyncio.CancelledError:
        progress(f"interrupted; every process has been ended, and the logs are in {work}")
        return 130
    except Broken as error:
        violation = Violation(error.promise, error.rule, str(error))
        cases.append(Case(name="start", seconds=0, violations=[violation], repeat=repeat_command(suite, options)))
    report = SuiteReport(suite=suite, seed=options.seed, seconds=round(time.monotonic() - began, 1), cases=cases)
    if report.passed and not options.keep:
        shutil.rmtree(work, ignore_errors=True)
    else:
        report = replace(report, logs=str(work))
    return publish(report, folder, json=options.json)


async def _until_signal(work: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(work)
    for number in ENDINGS:
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    await task
