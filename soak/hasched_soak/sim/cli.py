"""`hasched soak sim`: runs seeds, in several processes if asked, and publishes one report for all of them."""

import argparse
import gc
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from hasched.cli.parsing import count, duration
from hasched.model.errors import Invalid
from hasched_soak.command import output_folder, progress, publish, suite_parser
from hasched_soak.real.processes import end_with
from hasched_soak.report import Case, SuiteReport, describe, save_evidence
from hasched_soak.sim.bugs import BUGS
from hasched_soak.sim.trial import simulate

SHORTEST, LONGEST = 20.0, 3600.0
MOST_SEEDS, MOST_JOBS = 1_000_000, 256
DRAWN = 5
"""The first seeds get a timeline even when they pass."""
PROGRESS_SECONDS = 10.0


def _options(argv: list[str]) -> argparse.Namespace:
    parser = suite_parser(
        "sim",
        "Runs the real logic of a whole cluster in one process, on a virtual clock, network and disk, under a mixed\n"
        "load and overlapping faults. Then it heals, drains and checks every promise. A seed repeats exactly.",
        "hasched soak sim --seed 1 --seeds 200 --jobs 2",
    )
    add = parser.add_argument
    add("--seeds", type=count, default=1, metavar="COUNT", help="how many to run, from --seed up; default: 1")
    add("--duration", type=duration, default=60.0, metavar="T", help="of the faults, in virtual time; default: 60s")
    add("--jobs", type=count, default=1, metavar="N", help="processes to run seeds in; default: 1")
    add("--keep", action="store_true", help="keep the log and the evidence even of a seed that passes")
    add(
        "--plant",
        action="append",
        default=[],
        choices=sorted(BUGS),
        metavar="BUG",
        help="run the product with a bug, to see the suite fail: %(choices)s",
    )
    options = parser.parse_args(argv)
    if not SHORTEST <= options.duration <= LONGEST:
        raise Invalid(f"--duration must be from {SHORTEST:g}s to 1h; for more, run more seeds")
    if options.seeds > MOST_SEEDS or options.jobs > MOST_JOBS:
        raise Invalid(f"one run takes at most {MOST_SEEDS:,} --seeds and {MOST_JOBS} --jobs")
    return options


def _run_seed(options: argparse.Namespace, logs: Path, seed: int) -> Case:
    case, evidence, log = simulate(seed, options.duration, options.plant, timeline=seed < options.seed + DRAWN)
    if case.violations or options.keep:
        save_evidence(evidence, logs / f"{seed}.json")
        (logs / f"{seed}.log").write_text("".join(f"{line}\n" for line in log), encoding="utf-8")
    return case


def _serve(parent: int) -> None:
    """Ctrl-C is left to the parent, which ends the others."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with(parent, signal.SIGKILL)


@contextmanager
def _mapper(processes: int) -> Iterator[Callable[[Callable[[int], Case], Iterable[int]], Iterable[Case]]]:
    if processes == 1:
        yield map
        return
    with multiprocessing.get_context("fork").Pool(processes, _serve, (os.getpid(),)) as pool:
        yield pool.imap


def main(argv: list[str]) -> int:
    options = _options(argv)
    folder = output_folder(options, "sim")
    logs, seeds = folder / "logs", range(options.seed, options.seed + options.seeds)
    progress(f"simulating {options.duration:g} s of faults for each of the seeds {seeds[0]} to {seeds[-1]}")
    began = shown = time.monotonic()
    cases: list[Case] = []
    # What is loaded by now lives for good, and need not be looked through after each seed.
    gc.freeze()
    try:
        with _mapper(min(options.jobs, options.seeds)) as each:
            for case in each(partial(_run_seed, options, logs), seeds):
                cases.append(case)
                if case.violations:
                    progress(f"FAILED {case.name}: {describe(case.violations[0])}")
                if time.monotonic() > shown + PROGRESS_SECONDS:
                    shown, failed = time.monotonic(), sum(bool(each.violations) for each in cases)
                    progress(f"{shown - began:5.0f} s: {len(cases)} of {len(seeds)} seeds, {failed} failed")
    except KeyboardInterrupt:
        progress(f"interrupted after {len(cases)} seeds; the logs of any that failed are in {logs}")
        return 130
    finally:
        gc.unfreeze()
    kept = options.keep or any(case.violations for case in cases)
    seconds = round(time.monotonic() - began, 1)
    report = SuiteReport(suite="sim", seed=options.seed, seconds=seconds, cases=cases, logs=str(logs) if kept else "")
    return publish(report, folder, json=options.json)
