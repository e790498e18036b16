"""`cancel`, `hold`, `release`, `suspend`, `resume` and `signal`: one action on the jobs that match.

A name, a queue or a state selects only the caller's own jobs, an admin's too, unless `--user` or `--all-users` says
otherwise: a slip of the hand must not end other people's work.
"""

import argparse
from collections.abc import Iterable
from contextlib import suppress

from hasched.cli.output import note, print_json
from hasched.cli.parsing import Parser, job_id, nonempty, states, typed
from hasched.client import jobs, routes
from hasched.client.answers import Controlled
from hasched.client.errors import ClientError
from hasched.client.requests import ControlRequest
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.units import parse_signal

_LINGER = 2.0
_DONE = {
    "cancel": "cancelled",
    "hold": "held",
    "release": "released",
    "requeue": "requeued",
    "suspend": "suspended",
    "resume": "resumed",
    "signal": "signalled",
}


def cancel(argv: list[str]) -> int:
    parser = picking_parser("cancel", "End jobs. A running one gets TERM, then KILL after the cluster's grace period.")
    parser.add_argument("--no-wait", action="store_true", help="do not wait a moment for running jobs to be gone")
    args = parser.parse_intermixed_args(argv)
    return _act("cancel", args, linger=not args.no_wait)


def hold(argv: list[str]) -> int:
    return _plain("hold", "Keep waiting jobs from starting.", argv)


def release(argv: list[str]) -> int:
    return _plain("release", "Let held jobs start.", argv)


def suspend(argv: list[str]) -> int:
    return _plain("suspend", "Pause running jobs. They free their CPUs, and keep their memory and GPUs.", argv)


def resume(argv: list[str]) -> int:
    return _plain("resume", "Continue suspended jobs, once their CPUs are free.", argv)


def signal(argv: list[str]) -> int:
    parser = picking_parser("signal", "Send a signal to running jobs.", "USR1 ")
    parser.add_argument("-s", "--signal", type=typed(parse_signal), help="in place of the first word; may be a number")
    parser.add_argument("--to", choices=("all", "main", "steps"), default="all", help="which of the job's processes")
    named = next((word for word in argv[:1] if word[:1].isalpha()), None)
    args = parser.parse_intermixed_args(["--signal", *argv] if named else argv)
    if not args.signal:
        raise Invalid("name the signal first, like 'hasched signal USR1 42', or give its number with -s")
    return _act("signal", args, {"signal": args.signal, "to": args.to})


def _plain(action: str, description: str, argv: list[str]) -> int:
    return _act(action, picking_parser(action, description).parse_intermixed_args(argv))


def picking_parser(action: str, description: str, first: str = "", example: str = "") -> Parser:
    example = example or f"hasched {action} {first}42 43_7\nhasched {action} {first}--name sweep --queue gpu"
    parser = Parser(action, f"{description}\nA job must meet every condition given.", example, json=True)
    add = parser.add_argument
    add("ids", nargs="*", type=job_id, metavar="ID", help="a job, a whole array, or ID_INDEX for one element")
    add("--name", type=nonempty, help="your jobs of this name")
    add("-q", "--queue", type=nonempty, help="your jobs in this queue")
    add("--state", type=states, action="extend", metavar="STATES", help="your jobs in these states")
    whose = parser.add_mutually_exclusive_group().add_argument
    whose("-u", "--user", type=nonempty, help="this user's jobs")
    whose("--mine", "--all", action="store_true", help="all your jobs")
    whose("--all-users", action="store_true", help="everybody's jobs (admins)")
    return parser


def selector(transport: Transport, args: argparse.Namespace) -> ControlRequest:
    groups = {"active": jobs.WAITING + jobs.LIVE, "ended": jobs.ENDED}
    chosen = [state for word in args.state or () for state in groups.get(word, (word,))]
    user = args.user
    if args.mine or not (args.ids or args.user or args.all_users):
        user = routes.WHOAMI.call(transport)["user"]
    return {**jobs.conditions(user, args.name, args.queue, chosen), "all": args.all_users}


def require_a_choice(action: str, args: argparse.Namespace) -> None:
    if not any((args.ids, args.name, args.queue, args.state, args.user, args.mine, args.all_users)):
        raise Invalid(f"say which jobs: give ids, --name, --queue, --user or --mine (see 'hasched {action} --help')")


def _act(action: str, args: argparse.Namespace, extra: ControlRequest | None = None, linger: bool = False) -> int:
    require_a_choice(action, args)
    with Transport() as transport:
        result = jobs.control(transport, action, args.ids or None, selector(transport, args) | (extra or {}))
        missed = result["skipped"].keys() - (_ended(transport, result["skipped"]) if action == "cancel" else set())
        if linger and result["ids"]:
            with suppress(ClientError):  # The order is in the log, whatever becomes of this look at its effect.
                if not jobs.poll(transport, result["ids"][: jobs.MAX_IDS], _LINGER, _LINGER)["finished"]:
                    note("Some are still being stopped; 'hasched wait' waits for them.")
    report(action, args, result)
    return 1 if missed else 0


def report(action: str, args: argparse.Namespace, result: Controlled, *, always: bool = False) -> None:
    """The number of jobs is left out where they were named, unless `always`."""
    if args.json:
        print_json(result)
    elif always or not args.ids:
        number = f"at least {result['count']}" if result["more"] else str(result["count"])
        print(f"{number} {'job' if number == '1' else 'jobs'} {_DONE[action]}")
    for job, reason in result["skipped"].items():
        note(f"hasched: job {job} was not {_DONE[action]}: {reason}")


def _ended(transport: Transport, ids: Iterable[str]) -> set[str]:
    """A job that ends by itself just before it is cancelled is no failure of the command."""
    return {str(job["id"]) for job in jobs.by_id(transport, {"state": ["ended"]}, list(ids))}
