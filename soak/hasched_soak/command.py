"""What the commands of the three suites share: their options, the progress lines, and publishing a report."""

import argparse
import secrets
import sys
import tempfile
from pathlib import Path

from hasched.cli.parsing import Parser, amount
from hasched_soak.report import SuiteReport, summary, to_json, to_junit
from hasched_soak.timeline import to_html


def suite_parser(suite: str, description: str, example: str) -> Parser:
    """With `--seed`, `--out` and `--json`."""
    parser = Parser(f"soak {suite}", description, example, json=True)
    parser.add_argument("--seed", type=amount, default=secrets.randbelow(10**6), metavar="N", help="default: random")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for the reports; default: a new temporary folder")
    return parser


def output_folder(options: argparse.Namespace, suite: str) -> Path:
    """Called before the run, so that a folder that cannot be made costs no time."""
    folder: Path = options.out or Path(tempfile.mkdtemp(prefix=f"hasched-soak-{suite}-"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder.resolve()


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def publish(report: SuiteReport, folder: Path, *, json: bool) -> int:
    """Writes the report in every form, prints it, and returns the exit code."""
    for name, render in (("report.json", to_json), ("junit.xml", to_junit), ("timeline.html", to_html)):
        (folder / name).write_text(render(report), encoding="utf-8")
    print(to_json(report) if json else f"{summary(report)}\nreports: {folder}/{{timeline.html,report.json,junit.xml}}")
    return 0 if report.passed else 1
