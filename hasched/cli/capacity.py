"""`queues`, `workers`, `limits`, `resources` and `reservation`: what the cluster has, and how much of it is in use."""

import time
from collections.abc import Callable
from typing import TypeVar

from hasched.cli import views
from hasched.cli.output import cell, note, print_json, print_listing, print_outcome
from hasched.cli.parsing import Parser, duration, future_moment, names, nonempty, run_action, typed
from hasched.client import routes
from hasched.client.answers import Acknowledged, LimitUse, QueueView, ReservationView, ResourceView, WorkerView
from hasched.client.errors import ClientError
from hasched.client.requests import ReservationRequest
from hasched.client.submission import wire
from hasched.client.transport import LONG_PATIENCE, Transport
from hasched.model.errors import Invalid
from hasched.model.hostnames import host_words, short_hosts, shortened
from hasched.model.units import format_size

Answer = TypeVar("Answer")
Cells = dict[str, object]

MAX_POLL_SECONDS = 2.0

_hosts = typed(host_words)


def _fetch(
    command: str, description: str, argv: list[str], route: routes.ClientRoute[None, None, Answer]
) -> tuple[Answer, bool]:
    """The answer of a command whose one option is `--json`, and whether that was given."""
    args = Parser(command, description, f"hasched {command}\nhasched {command} --json", json=True).parse_args(argv)
    with Transport() as transport:
        return route.call(transport), args.json


def queues(argv: list[str]) -> int:
    def row(queue: QueueView) -> Cells:
        return {
            "name": queue["name"] + ("*" if queue["default"] else ""),
            "state": "open" if queue["open"] else "closed",
            "default_time": views.duration(queue["default_time"]),
            "max_time": views.duration(queue["max_time"]),
            "tasks": f"{queue['min_tasks']}-{queue['max_tasks'] or ''}",
            "hosts": shortened(queue["hosts"]) or "all",
            "users": queue["users"] or "all",
        } | {state: queue["jobs"].get(state, 0) for state in states}

    states = ("pending", "held", "running", "suspended")
    headers = (
        "name",
        "state",
        "priority",
        *states,
        "default_time",
        "max_time",
        "tasks",
        "hosts",
        "users",
        "description",
    )
    answer, as_json = _fetch(
        "queues", "List the queues with their jobs and bounds. The default one has a *.", argv, routes.QUEUES
    )
    print_listing(answer, answer["queues"], headers, row, as_json)
    return 0


def limits(argv: list[str]) -> int:
    def row(use: LimitUse) -> Cells:
        amount: Callable[[float], str] = format_size if use["resource"] == "mem" else cell
        return {
            "for": [f"{dimension}={name}" for dimension, name in use["instance"].items()] or "all",
            "used": amount(use["used"]),
            "cap": amount(use["cap"]) + (f"({use['percent']:g}%)" if use["percent"] else ""),
        }

    headers = ("limit", "for", "resource", "used", "cap")
    answer, as_json = _fetch("limits", "Show each limit's counters against their caps.", argv, routes.LIMITS)
    print_listing(answer, answer["limits"], headers, row, as_json)
    return 0


def resources(argv: list[str]) -> int:
    def row(resource: ResourceView) -> Cells:
        amounts = {"used": resource["used"], "total": resource["total"]} if resource["name"] == "mem" else {}
        return {key: format_size(amount) for key, amount in amounts.items() if amount is not None}

    headers = ("name", "kind", "scope", "used", "total", "description")
    answer, as_json = _fetch(
        "resources", "Show the resources that jobs can ask for, and their use.", argv, routes.RESOURCES
    )
    print_listing(answer, answer["resources"], headers, row, as_json)
    return 0


def workers(argv: list[str]) -> int:
    actions = {"list": _list_workers, "drain": _drain, "resume": _resume, "remove": _remove, "revoke": _revoke}
    return run_action("workers", actions, argv, "hasched workers\nhasched workers drain n07 --reason 'bad fan'", "list")


def _list_workers(argv: list[str]) -> int:
    """List the workers, with what they offer and what is in use."""

    def row(worker: WorkerView) -> Cells:
        used = worker["used_resources"]
        drain = worker["drain"] + (f" ({worker['drained_by']})" if worker["drained_by"] else "")
        return {
            "cpus": f"{worker['used_cpus']}/{worker['cpus']}",
            "mem": f"{format_size(worker['used_mem_mb'])}/{format_size(worker['mem_mb'])}",
            "gpus": f"{worker['used_gpus']}/{len(worker['gpus'])}" if worker["gpus"] else "",
            "resources": [f"{name}={used.get(name, 0):g}/{total:g}" for name, total in worker["resources"].items()],
            "note": "; ".join(filter(None, (drain, *worker.get("notes", ())))),
            "unenforced": "; ".join(worker.get("unenforced", ())),
        }

    headers = ("name", "state", "jobs", "cpus", "mem", "gpus", "resources", "tags", "isolation", "containers")
    answer, as_json = _fetch("workers", "List the workers. Amounts are used/offered.", argv, routes.WORKERS)
    print_listing(answer, answer["workers"], (*headers, "version", "note", "unenforced"), row, as_json)
    return 0


def _drain(argv: list[str]) -> int:
    """Give workers no new jobs; running ones go on."""
    parser = _hosts_parser("drain", _drain.__doc__, "n[01-04] --reason 'new disks'")
    parser.add_argument("--reason", default="drained by hand", metavar="TEXT")
    parser.add_argument("--wait", action="store_true", help="return only when no job is left on them")
    parser.add_argument("--timeout", type=duration, metavar="DURATION", help="with --wait: fail after so long")
    args = parser.parse_intermixed_args(argv)
    if args.timeout is not None and not args.wait:
        raise Invalid("--timeout goes with --wait")
    hosts = wire(_flat(args.hosts))
    with Transport() as transport:
        answer = routes.DRAIN.call(transport, {"names": hosts, "reason": wire(args.reason)})
        if args.wait:
            _wait_until_empty(transport, set(answer["names"]), args.timeout)
    return print_outcome(answer, f"{'drained' if args.wait else 'draining'}: {', '.join(answer['names'])}", args.json)


def _wait_until_empty(transport: Transport, hosts: set[str], timeout: float | None) -> None:
    """Whoever waits is about to reboot the hosts, so success must mean that they are empty and will stay so."""
    deadline, pause, told = time.monotonic() + (float("inf") if timeout is None else timeout), 0.05, ""
    while True:
        patience = min(max(deadline - time.monotonic(), transport.patience), LONG_PATIENCE)
        views = [each for each in routes.WORKERS.call(transport, patience=patience)["workers"] if each["name"] in hosts]
        if resumed := [each["name"] for each in views if not each["drain"]]:
            raise ClientError(f"{short_hosts(resumed)} was resumed meanwhile, and takes jobs again")
        if not (busy := short_hosts(each["name"] for each in views if each["jobs"])):
            return
        if (left := deadline - time.monotonic()) <= 0:
            raise ClientError(f"jobs still run on {busy}; the drain stays in force")
        if busy != told:
            note(f"waiting for the jobs on {(told := busy)}")
        time.sleep(min(pause := min(pause * 1.5, MAX_POLL_SECONDS), left))


def _resume(argv: list[str]) -> int:
    """Let drained workers take jobs again."""
    args = _hosts_parser("resume", _resume.__doc__, "n[01-04]").parse_intermixed_args(argv)
    hosts = wire(_flat(args.hosts))
    with Transport() as transport:
        answer = routes.UNDRAIN.call(transport, {"names": hosts, "reason": ""})
    return print_outcome(answer, f"resumed: {', '.join(answer['names'])}", args.json)


def _hosts_parser(action: str, description: str | None, example: str) -> Parser:
    parser = Parser(f"workers {action}", description or "", f"hasched workers {action} {example}", json=True)
    parser.add_argument("hosts", nargs="+", type=_hosts, metavar="WORKER", help="names, like n07 or n[01-04]")
    return parser


def _flat(hosts: list[list[str]]) -> list[str]:
    if not any(hosts):
        raise Invalid("the list of workers is empty")
    return [name for word in hosts for name in word]


def _remove(argv: list[str]) -> int:
    """Forget workers that are gone for good."""
    args = _hosts_parser("remove", _remove.__doc__, "n07").parse_intermixed_args(argv)
    return _each_worker(routes.REMOVE_WORKER, "removed", args.hosts, args.json)


def _revoke(argv: list[str]) -> int:
    """Refuse workers' certificates from now on."""
    args = _hosts_parser("revoke", _revoke.__doc__, "n07").parse_intermixed_args(argv)
    return _each_worker(routes.REVOKE_WORKER, "revoked", args.hosts, args.json)


def _each_worker(
    route: routes.ClientRoute[None, None, Acknowledged], done: str, hosts: list[list[str]], as_json: bool
) -> int:
    every = _flat(hosts)
    with Transport() as transport:
        for name in every:
            route.at(name).call(transport)
            if not as_json:
                print(f"{done}: {cell(name)}")
    if as_json:
        print_json({"names": every})
    return 0


def reservation(argv: list[str]) -> int:
    actions = {"list": _list_reservations, "create": _create_reservation, "delete": _delete_reservation}
    example = "hasched reservation create --start 'tomorrow 8:00' --duration 4h --hosts 'n[01-08]'"
    return run_action("reservation", actions, argv, example, "list")


def _list_reservations(argv: list[str]) -> int:
    """List the reservations."""

    def row(each: ReservationView) -> Cells:
        return {
            "start": views.moment(each["start"]),
            "end": views.moment(each["end"]),
            "users": each["users"] or "nobody",
        }

    answer, as_json = _fetch("reservation list", "List the reservations.", argv, routes.RESERVATIONS)
    headers = ("name", "start", "end", "users", "created_by", "hosts")
    print_listing(answer, answer["reservations"], headers, row, as_json)
    return 0


def _create_reservation(argv: list[str]) -> int:
    """Set hosts aside, and print the reservation's name."""
    parser = Parser(
        "reservation create",
        "Set hosts aside, and print the reservation's name. Other jobs start there only if they end in time.",
        "hasched reservation create --start 'tomorrow 8:00' --duration 4h --hosts 'n[01-08]'\n"
        "hasched reservation create course --duration 2h --hosts gpu1 --users ada,bo",
        json=True,
    )
    add = parser.add_argument
    add("word", nargs="?", default="", metavar="NAME", help="made up unless given")
    add("--name", default="", help="the same")
    add("--start", type=future_moment, metavar="TIME", help="by default now")
    add("--duration", type=duration, required=True)
    add("--hosts", type=_hosts, action="extend", required=True, help="names, ranges, groups, patterns or ALL")
    add("--users", type=names, action="extend", default=[], help="who may use it; nobody, for maintenance")
    args = parser.parse_args(argv)
    if not args.duration:
        raise Invalid("--duration must be above zero")
    if not args.hosts:
        raise Invalid("--hosts is empty; for every host, write ALL")
    body: ReservationRequest = {
        "name": args.name or args.word,
        "start": args.start,
        "duration": args.duration,
        "hosts": args.hosts,
        "users": args.users,
    }
    with Transport() as transport:
        answer = routes.RESERVE.call(transport, wire(body))
    return print_outcome(answer, answer["name"], args.json)


def _delete_reservation(argv: list[str]) -> int:
    """End a reservation."""
    parser = Parser("reservation delete", "End a reservation.", "hasched reservation delete course", json=True)
    parser.add_argument("name", type=nonempty, metavar="NAME")
    args = parser.parse_args(argv)
    with Transport() as transport:
        answer = routes.UNRESERVE.at(args.name).call(transport)
    return print_outcome(answer, f"deleted: {args.name}", args.json)
