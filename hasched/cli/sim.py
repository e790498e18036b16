"""`hasched sim`: replays a recording, or runs a workload through the scheduler core on a virtual clock."""

import argparse
import contextlib
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import msgspec

from hasched.cli import parsing
from hasched.cli.output import print_json, print_table, warn
from hasched.core import plugins
from hasched.core.admission import check_config
from hasched.model.config import Config
from hasched.model.configfile import MAX_CONFIG_BYTES, added_tables, parse_config, with_settings
from hasched.model.decisions import Pend
from hasched.model.errors import Invalid
from hasched.model.events import JobChanged
from hasched.model.text import decode_file, printable
from hasched.sim.meter import Meter
from hasched.sim.reader import Recording
from hasched.sim.replay import Replay
from hasched.sim.report import Outcome, figure_rows, group_waits, render_report
from hasched.sim.runs import Policy, RunDifference, SimRun, Step, steps_of, unchanged
from hasched.sim.simulation import Simulation
from hasched.sim.sources import open_source
from hasched.sim.swf import NO_ESTIMATE
from hasched.sim.words import Words, count
from hasched.sim.workload import Arrival, Workload
from hasched.sim.world import DEFAULT_RUN_TIME
from hasched.version import __version__

MAX_WARNINGS = 10
PROGRESS_AFTER = 1.0
PROGRESS_LINE_EVERY = 10.0

_DESCRIPTION = """Drive the scheduler core from a file: a recording (or a controller's folder), a snapshot or
backup, a scenario, a trace in the Standard Workload Format, or the output of sacct --parsable2. No cluster is needed or
touched."""
_EXAMPLE = """hasched sim today.rec --verify
hasched sim today.rec --interactive
hasched sim history.txt --config cluster.toml
hasched sim trace.swf.gz --set scheduler.backfill=none --report backfill.html"""


def _parser() -> parsing.Parser:
    parser = parsing.Parser("sim", _DESCRIPTION, _EXAMPLE, json=True)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE")
    add("--config", type=Path, metavar="FILE", help="use this cluster config or slurm.conf instead of the file's own")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change one key of the config; repeatable")
    add("--compare", action="append", default=[], metavar="CHANGE", help="add a run with a KEY=VALUE or config file")
    add("--report", type=Path, metavar="FILE.html", help="write a page that compares the runs, with plots")
    add("--verify", action="store_true", help="stop at the first decision that differs from the recording")
    add("-i", "--interactive", action="store_true", help="step through the run and ask questions")
    add("--log", action="store_true", help="print each event and decision, in virtual time")
    add("--speed", type=_speed, metavar="FACTOR", help="virtual seconds for each real one, with the log")
    add("--cpus", type=parsing.count, metavar="N", help="a trace's machine size, instead of its MaxProcs header")
    add("--exact-estimates", action="store_true", help="take a trace's run times as its time limits")
    add("--no-limits", action="store_true", help="hide a trace's time limits from the scheduler")
    add("--check-starts", type=parsing.count, metavar="N", help="judge the estimated start of every Nth job by id")
    add(
        "--run-time",
        type=parsing.duration,
        default=DEFAULT_RUN_TIME,
        metavar="TIME",
        help="of jobs with no known run time or limit (default: 1h)",
    )
    add("--seed", type=int, default=0, metavar="N", help="of a simulated core's random choices")
    return parser


def _speed(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= (factor := float(text.removesuffix("x"))) < math.inf:
            return factor
    raise argparse.ArgumentTypeError(f"{text!r} is not a speed; 1 is real time, and 60 a minute each second")


def main(argv: list[str]) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.no_limits and args.exact_estimates:
        parser.error("--no-limits and --exact-estimates do not go together")
    for mode, others in (("interactive", ("verify", "json", "report", "compare")), ("verify", ("report", "compare"))):
        for other in others:
            if getattr(args, mode) and getattr(args, other):
                parser.error(f"--{mode} and --{other} do not go together")
    if args.report:
        compared = (Path(text) for text in args.compare if "=" not in text)
        _check_report_path(args.report, [args.file, args.config, *compared])
    session = _SimSession(args)
    return session.verify() if args.verify else session.converse() if args.interactive else session.measure()


def _check_report_path(path: Path, inputs: list[Path | None]) -> None:
    """Before the run, which may be long."""
    if path.is_dir() or not path.parent.is_dir():
        raise Invalid(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder does not exist"))
    if any(each and each.resolve() == path.resolve() for each in inputs):
        raise Invalid(f"the report would overwrite {path}; give it another name")


def _read_config(path: Path) -> Config:
    """One of ours, or a slurm.conf."""
    from hasched.migrate.importer import import_slurm
    from hasched.migrate.notes import Fate
    from hasched.migrate.syntax import looks_like_slurm_conf

    with parsing.reading(path):
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
        if len(data) > MAX_CONFIG_BYTES or not looks_like_slurm_conf(decode_file(data, str(path))):
            return parse_config(data, str(path))
        imported = import_slurm(path)
    counts = imported.ledger.counts()
    if lost := [f"{counts[fate]} {fate.value}" for fate in (Fate.LEFT_OUT, Fate.UNREADABLE) if counts[fate]]:
        warn(f"of the settings in {path}, {' and '.join(lost)}; 'hasched config import' lists them")
    return imported.config


@dataclass(frozen=True)
class _Change:
    """A policy as the command line gives it."""

    config: Path | None = None
    settings: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return " ".join(([str(self.config)] if self.config else []) + list(self.settings))

    def policy(self, changed: list[Config]) -> Policy:
        """It adds to `changed` each config that the settings are applied to."""
        if not self.label:
            return unchanged
        replacement = _read_config(self.config) if self.config else None

        def policy(config: Config) -> Config:
            changed.append(replacement or config)
            config = with_settings(replacement or config, self.settings)
            check_config(config)
            return config

        return policy


class _SimSession:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._change = _Change(args.config, tuple(args.set))
        self._warnings: list[str] = []
        self._plugins = plugins.discover()
        with parsing.reading(args.file):
            self._source = open_source(
                args.file,
                self._warn,
                args.cpus,
                exact_estimates=args.exact_estimates,
                no_limits=args.no_limits,
                config=lambda: args.config and _read_config(args.config),
            )
        if self._source.lab:
            self._change = _Change(None, tuple(args.set))
        self._workload: Workload | None = None
        if self._source.kind != "trace" and ((args.cpus and not self._source.lab) or args.exact_estimates):
            raise Invalid(f"--cpus and --exact-estimates are for traces, and {args.file} is a {self._source.kind}")
        if self._source.kind != "trace" and args.no_limits:
            raise Invalid(f"--no-limits is for traces, and {args.file} is a {self._source.kind}")

    def _warn(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < MAX_WARNINGS:
            self._warnings.append(message)
            warn(message)

    def _load_workload(self) -> Workload:
        if self._workload is None:
            self._workload = self._source.workload(self._plugins)
            for cause, number in self._workload.skipped.items():
                hint = "; --exact-estimates takes their run times instead" * (cause == NO_ESTIMATE)
                self._warn(f"skipped {count(number, 'record')} with {cause}{hint}")
            for warning in self._workload.warnings:
                self._warn(warning)
            unknown = sum(type(each) is Arrival and each.run_time is None for each in self._workload.timeline)
            if unknown and self._source.kind != "scenario":
                self._warn(
                    f"no run time is known for {count(unknown, 'job')}; each runs to its limit, or for --run-time"
                )
            # The workload lives as long as the process, so the collector need never walk it.
            gc.freeze()
        return self._workload

    def _run(self, change: _Change | None, *, tracing: bool = False) -> SimRun:
        """Without a change, a recording as it was."""
        if change is None and self._source.kind == "recording":
            assert isinstance(self._source.content, Recording)
            return Replay(self._source.content, self._plugins, tracing=tracing)
        change, args, changed = change or _Change(), self._args, list[Config]()
        policy = change.policy(changed)
        run = Simulation(
            self._load_workload(), self._plugins, policy, seed=args.seed, run_time=args.run_time, tracing=tracing
        )
        self._warn_of_additions(change, changed)
        return run

    def _warn_of_additions(self, change: _Change, changed: list[Config]) -> None:
        for warning in added_tables(changed, change.settings):
            self._warn(warning)

    def _words(self, run: SimRun) -> Words:
        return Words(run.start, self._workload.names if self._workload else {})

    def _watch(self, run: SimRun, label: str) -> Iterator[Step]:
        """The run's steps, paced and logged, or with their progress shown."""
        args, words, pace = self._args, self._words(run), _pacer(self._args.speed)
        logging = args.log or args.speed
        with _progress(label, run, shown=not logging) as tick:
            for step in steps_of(run):
                tick()
                if logging:
                    pace(step)
                    for line in words.log(step):
                        print(printable(line), file=sys.stderr if args.json else sys.stdout, flush=bool(args.speed))
                for problem in step.problems:
                    self._warn(f"at {words.time(step.time)}: {problem}")
                yield step

    def converse(self) -> int:
        from hasched.cli import repl  # Only the REPL needs prompt_toolkit.
        from hasched.sim.repl import Repl

        run = self._run(self._change if self._change.label else None, tracing=True)
        pace = _pacer(self._args.speed, lambda: session.debugger.interrupted)
        session: Repl = Repl(run, self._words(run), repl.show, pace, self._args.file)
        session.logging = bool(self._args.log or self._args.speed)
        return repl.converse(session)

    def verify(self) -> int:
        if self._source.kind != "recording" or not isinstance(self._source.content, Recording):
            kind = f"{self._args.file} is a {self._source.kind}"
            raise Invalid(f"--verify needs a recording, and {kind}; 'hasched record export FILE' fetches one")
        changed: list[Config] = []
        run, meter = Replay(self._source.content, self._plugins, self._change.policy(changed)), Meter()
        difference = None
        for step in self._watch(run, "verifying"):
            meter.observe(step)
            if difference := step.difference:
                break
        self._warn_of_additions(self._change, changed)
        if difference and (others := run.versions - {__version__}):
            self._warn(
                f"hasched {', '.join(sorted(others))} made this recording, and {__version__} may decide otherwise"
            )
        if self._args.json:
            verdict = {"verified": difference is None, "difference": msgspec.to_builtins(difference)}
            print_json(verdict | self._document([Outcome("recorded", meter, meter.figures())], 0))
        else:
            self._print_verdict(meter, difference, self._words(run))
        return 1 if difference else 0

    def _print_verdict(self, meter: Meter, difference: RunDifference | None, words: Words) -> None:
        if difference is None:
            print(f"verified: {count(meter.decisions, 'decision')} in {count(meter.rounds, 'round')}, all as recorded")
            if not meter.rounds:
                warn("there was nothing to compare: this controller did not lead while it recorded")
            return
        print(f"not verified: round {meter.rounds:,}, at {words.time(difference.time)}")
        print("\n".join(map(printable, words.difference(difference))))

    def measure(self) -> int:
        args, change = self._args, self._change
        as_given = "recorded" if self._source.kind == "recording" else "hasched" if self._source.lab else "unchanged"
        changes: dict[str, _Change | None] = {}
        if not change.label or args.report:
            changes[as_given] = None
        if (change.label and args.report) or (args.compare and not change.label):
            # A simulation assumes things that a recording knows, so only another simulation is a fair match.
            changes.setdefault("hasched" if self._source.lab else "unchanged", _Change())
        if change.label:
            changes[change.label] = change
        chief = list(changes).index(change.label or as_given)
        for text in args.compare:
            other = (
                _Change(change.config, (*change.settings, text))
                if "=" in text
                else _Change(Path(text), change.settings)
            )
            changes[other.label] = other
        runs = {label: self._run(each) for label, each in changes.items()}
        outcomes = [self._outcome(label, runs.pop(label)) for label in changes]
        if lab := self._source.lab:
            meter = Meter()
            for step in lab.as_it_was():
                meter.observe(step)
            outcomes, chief = [Outcome("Slurm", meter, meter.figures()), *outcomes], chief + 1
        if args.report:
            args.report.write_text(render_report(args.file.name, outcomes), encoding="utf-8")
        if args.json:
            print_json(self._document(outcomes, chief))
        else:
            print_table((), [["run", *(each.label for each in outcomes)], *figure_rows(outcomes)], header=False)
            for kind in ("queue", "user") if lab else ():
                titles = [f"{figure}, {each.label}" for figure in ("mean wait", "longest") for each in outcomes]
                print()
                print_table((), [[kind, "jobs", *titles], *group_waits(outcomes, f"{kind}s")], header=False)
        return 0

    def _outcome(self, label: str, run: SimRun) -> Outcome:
        meter, differences, capped = Meter(), 0, dict[str, str]()
        for step in self._watch(run, label):
            meter.observe(step)
            for each in step.decisions or () if self._source.lab else ():
                if isinstance(each, Pend) and each.reason.code in ("limit", "budget", "never_fits"):
                    capped.setdefault(each.reason.code, each.reason.text)
            if self._args.check_starts:
                _note_starts(run, step, meter, self._args.check_starts)
            differences += step.difference is not None
        if differences:
            self._warn(f"the replay left the recording in {count(differences, 'round')}; --verify shows the first")
        for cause, number in run.world.refused.items() if isinstance(run, Simulation) else ():
            self._warn(f"{label}: refused {count(number, 'job')}: {cause}")
        for reason in capped.values():
            self._warn(f"{label}: some jobs waited for more than room, such as one of which 'why' said: {reason}")
        figures = meter.figures()
        if figures.waiting and isinstance(run, Simulation):
            self._warn(f"{label}: {count(figures.waiting, 'job')} never started; --interactive and 'info job' say why")
        return Outcome(label, meter, figures)

    def _document(self, outcomes: list[Outcome], chief: int) -> dict[str, object]:
        runs = [{"label": each.label, **msgspec.to_builtins(each.figures)} for each in outcomes]
        skipped = self._workload.skipped.total() if self._workload else 0
        about = {"source": self._source.kind, "skipped": skipped, "warnings": self._warnings}
        return runs[chief] | about | ({"runs": runs} if len(runs) > 1 else {})


def _note_starts(run: SimRun, step: Step, meter: Meter, every: int) -> None:
    """Asks what a user would be told who has just submitted a job."""
    for event in step.events:
        if isinstance(event, JobChanged) and event.job.submitted == event.time and event.job.id % every == 0:
            why = run.ingest.core.why(event.job.id, step.time)
            if why.estimated_start is not None:
                meter.expect(why.job, step.time, why.estimated_start)


def _pacer(speed: float | None, interrupted: Callable[[], bool] = bool) -> Callable[[Step], None]:
    """Sleeps from one step to the next. After a jump back in virtual time it starts afresh."""
    last: tuple[float, float] | None = None

    def pace(step: Step) -> None:
        nonlocal last
        if speed and last:
            due = last[1] + (step.time - last[0]) / speed
            while (left := due - time.monotonic()) > 0.001 and not interrupted():
                time.sleep(min(left, 0.25))
        last = step.time, time.monotonic()

    return pace


@contextlib.contextmanager
def _progress(label: str, run: SimRun, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. A long run gets a bar on a terminal, else a line now and then."""
    on_terminal = sys.stderr.isatty()
    due = time.monotonic() + (PROGRESS_AFTER if on_terminal else PROGRESS_LINE_EVERY) if shown else math.inf
    with contextlib.ExitStack() as stack:

        @lru_cache(maxsize=1)
        def bar() -> Callable[[float], None]:
            from rich.console import Console
            from rich.markup import escape
            from rich.progress import Progress

            progress = stack.enter_context(Progress(console=Console(stderr=True), transient=True, auto_refresh=False))
            task = progress.add_task(escape(printable(label)), total=1)
            return lambda done: progress.update(task, completed=done, refresh=True)

        def tick() -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + (0.2 if on_terminal else PROGRESS_LINE_EVERY)
                if on_terminal:
                    bar()(run.progress())
                else:
                    print(f"{printable(label)}: {run.progress():.0%}", file=sys.stderr)

        yield tick
