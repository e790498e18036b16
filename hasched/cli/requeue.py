"""`requeue`: it picks jobs as `cancel` does, and changes them as `update` does."""

import argparse
from typing import Any

from hasched.cli.control import picking_parser, report, require_a_choice, selector
from hasched.cli.output import note, warn
from hasched.cli.submit import UPDATE_OPTIONS, changes_of
from hasched.client.answers import Requeued
from hasched.client.requeue import requeue
from hasched.client.transport import Transport
from hasched.options.native import NATIVE
from hasched.options.table import Layer

_DESCRIPTION = """Give running or ended jobs a new attempt, also those in the history. A running one is stopped first.
The options of 'hasched update' change what they ask for. Here --name and --queue pick jobs,
so those two changes are --new-name and --new-queue."""
_EXAMPLE = "hasched requeue 22 --state failed --mem 8G\nhasched requeue 42 --with-dependents"
_RENAMED = {"--name": ["-J", "--new-name"], "--queue": ["--new-queue"]}
_NAMED_DEPENDENTS = 5


class _Change(argparse.Action):
    """Collects an option for the table that `update` reads it by."""

    def __call__(self, _: Any, namespace: argparse.Namespace, value: Any, __: Any = None) -> None:
        namespace.changes = [*namespace.changes, self.const if self.nargs == 0 else f"{self.const}={value}"]


def main(argv: list[str]) -> int:
    dialect = NATIVE.extended(*UPDATE_OPTIONS)
    parser = picking_parser("requeue", _DESCRIPTION, example=_EXAMPLE)
    parser.add_argument("--with-dependents", action="store_true", help="also the jobs that their failure cancelled")
    parser.add_argument("--hold", action="store_true", help="hold them, until 'hasched release'")
    for option in dialect.options:
        if (name := option.names[-1]) != "--hold":
            names, nargs = _RENAMED.get(name, option.names), None if option.value else 0
            parser.add_argument(
                *names, action=_Change, dest="changes", default=[], const=name, nargs=nargs, help=argparse.SUPPRESS
            )
    args = parser.parse_intermixed_args(argv)
    require_a_choice("requeue", args)
    dialect.scan(args.changes, line := Layer())
    changes = changes_of(line)
    with Transport() as transport:
        body = selector(transport, args) | ({"hold": True} if args.hold else {})
        dependents = "requeue" if args.with_dependents else "list"
        result = requeue(transport, args.ids or None, body, changes=changes, dependents=dependents)
    for warning in dict.fromkeys(result["warnings"]):
        warn(warning)
    report("requeue", args, result, always=bool(args.state))
    if result["dependents"] and not args.json:
        _tell_of_dependents(args, result)
    return 1 if result["skipped"] else 0


def _tell_of_dependents(args: argparse.Namespace, result: Requeued) -> None:
    count, ids = result["dependent_count"], list(map(str, dict.fromkeys(result["dependents"])))
    jobs = f"{count:,} dependent {'job' if count == 1 else 'jobs'}"
    named = ", ".join(ids[:_NAMED_DEPENDENTS]) + (", ..." if len(ids) > _NAMED_DEPENDENTS else "")
    if args.with_dependents:
        print(f"{jobs} requeued: {named}")
        return
    # Without a state, the command would stop what is running again by now.
    roots = " ".join(map(str, args.ids or result["ids"]))
    note(f"The earlier end cancelled {jobs} too: {named}. To bring them back:")
    note(f"  hasched requeue {roots} --state failed --with-dependents")
