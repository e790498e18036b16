"""`hasched recover`."""

import dataclasses
import shlex
from pathlib import Path

from hasched.cli.output import print_json
from hasched.cli.parsing import Parser, absolute_path
from hasched.client import routes
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.text import printable
from hasched.model.units import format_moment


def main(argv: list[str]) -> int:
    parser = Parser(
        "recover",
        "Makes a stopped controller a cluster of one, in place, when a majority of the controllers is gone for good.\n"
        "Running jobs go on. Waiting jobs are held until the workers have said what they ran.",
        "hasched recover --dir /var/lib/hasched/controller\nhasched recover --accept-loss",
        json=True,
    )
    what = parser.add_mutually_exclusive_group(required=True).add_argument
    what("--dir", type=absolute_path, help="the folder of the controller that is left")
    what("--accept-loss", action="store_true", help="on a running cluster: give up what status says may be lost")
    parser.add_argument("--force", action="store_true", help="even though another controller leads")
    args = parser.parse_args(argv)
    if args.dir:
        return _recover(args.dir, args.force, args.json)
    if args.force:
        raise Invalid("--force goes with --dir")
    with Transport() as transport:
        answer = routes.ACCEPT_LOSS.call(transport)
    lines = [
        "The lost log entries are given up. Workers that were kept out come back, and kill the jobs that the cluster "
        "does not know.",
        "A controller that had the entries moves its files to diverged/, and catches up.",
    ]
    if not any(answer["names"]):
        lines = ["The tokens from before the recovery work again. A worker that comes back later may yet revoke some."]
    return _report(answer, lines, args.json)


def _report(answer: object, lines: list[str], as_json: bool) -> int:
    if as_json:
        print_json(answer)
    else:
        print(*map(printable, lines), sep="\n")
    return 0


def _recover(folder: Path, force: bool, as_json: bool) -> int:
    from hasched.deploy.recover import KEPT, TOKEN_FILE, recover

    done = recover(folder, force=force)
    lines = [
        f"{done.name} is now a cluster of one, as of {format_moment(done.as_of)} (log entry {done.index}).",
        f"Running jobs, which go on: {done.running}. Held until the workers have said what they ran: {done.held}.",
        f"Job ids go on from {done.next_id}. The old files are in {folder / KEPT}.",
        "Tokens work again once half of the workers have said which were revoked, as a rule within seconds.",
        f"{folder / TOKEN_FILE} holds a new admin token, which works at once.",
        *([f"{', '.join(done.left_behind)} can no longer take part."] if done.left_behind else []),
        f"Start it as usual, or with: hasched controller --dir {shlex.quote(str(folder))}",
        "Then grow the cluster again with `hasched controllers add`, or a local one with `hasched up --controllers 3`.",
    ]
    return _report({"dir": str(folder)} | dataclasses.asdict(done), lines, as_json)
