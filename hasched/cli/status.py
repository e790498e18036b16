"""`status` and `leader`: the controllers, and which of them leads."""

import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from hasched.cli import views
from hasched.cli.output import print_fields, print_json, print_table, warn
from hasched.cli.parsing import Parser, run_action
from hasched.client import routes
from hasched.client.answers import Status, Transferred, WorkerBrief
from hasched.client.config import Endpoint
from hasched.client.errors import ClientError, Unavailable
from hasched.client.transport import Transport
from hasched.model.text import printable, to_wire

_ELECTION = 3.0
"""Long enough to sit out an election, and short enough for somebody who is looking into an outage."""
_NAMED_WORKERS = 8


def status(argv: list[str]) -> int:
    args = Parser(
        "status",
        "Show the controllers, workers and job counts.\nWith no leader, show each member's own view and exit 1.",
        "hasched status\nhasched status --json",
        json=True,
    ).parse_args(argv)
    with Transport(patience=_ELECTION) as transport:
        try:
            answer = routes.STATUS.call(transport)
        except Unavailable as error:
            _print_own_views(transport, str(error), args.json)
            raise
    if args.json:
        print_json(answer)
    else:
        _print_status(answer)
    return 0


def _print_status(answer: Status) -> None:
    scheduler = answer["scheduler"]
    age = scheduler["last_round_age"]
    rounds = "no round yet" if age is None else f"last round {views.duration(age)} ago"
    backup = answer.get("last_backup")
    versions = f"epoch {answer['epoch']}, config version {answer['config_version']}, level {answer.get('level', 1)}"
    print_fields(
        [
            ("cluster", f"{answer['cluster']} ({versions})"),
            ("leader", answer["leader"]),
            ("scheduler", rounds + (f", {scheduler['restarts']} restarts" if scheduler["restarts"] else "")),
            ("workers", _workers(answer["workers"])),
            ("jobs", views.counts(answer["jobs"]) or "none"),
            ("backup", "none" if backup is None else f"{views.duration(max(0, answer['time'] - backup))} ago"),
        ]
    )
    print()
    keys = ("name", "role", "term", "applied", "lag", "version")
    rows = (
        [*(member.get(key) for key in keys), views.duration(member["clock_skew"]), member["url"]]
        for member in answer["controllers"]
    )
    print_table(("controller", *keys[1:], "skew", "url"), rows)
    sys.stdout.flush()
    for warning in answer["warnings"]:
        warn(warning)


def _workers(workers: list[WorkerBrief]) -> str:
    parts = []
    for state, number in Counter(worker["state"] for worker in workers).most_common():
        named = [worker["name"] for worker in workers if worker["state"] == state]
        parts.append(f"{number} {state}" + (f" ({', '.join(named)})" if number <= _NAMED_WORKERS else ""))
    return ", ".join(parts) or "none"


def _print_own_views(transport: Transport, reason: str, as_json: bool) -> None:
    def own_view(endpoint: Endpoint) -> dict[str, object]:
        unknown = {"name": None, "role": "unreachable", "term": None, "applied": None, "leader": None, "problem": ""}
        try:
            return {**unknown, **(routes.HEALTH.ask(transport, endpoint, 1.0)[1] or {}), "url": endpoint.url}
        except ClientError as error:
            return {**unknown, "url": endpoint.url, "problem": str(error)}

    with ThreadPoolExecutor() as pool:
        members = list(pool.map(own_view, transport.endpoints.preferred))
    if as_json:
        print_json({"leader": None, "controllers": members, "error": {"code": "unavailable", "message": reason}})
    else:
        keys = ("name", "role", "term", "applied", "leader", "url", "problem")
        print_table(("controller", *keys[1:]), ([member[key] for key in keys] for member in members))


def leader(argv: list[str]) -> int:
    return run_action(
        "leader", {"show": _show_leader, "transfer": _transfer}, argv, "hasched leader transfer c2", "show"
    )


def _show_leader(argv: list[str]) -> int:
    """Print the leader's name."""
    args = Parser("leader show", "Print the leader's name.", "hasched leader", json=True).parse_args(argv)
    with Transport() as transport:
        return _print_leader(routes.STATUS.call(transport), args.json)


def _transfer(argv: list[str]) -> int:
    """Hand the leadership to another controller."""
    parser = Parser(
        "leader transfer", "Hand over, and print the new leader's name.", "hasched leader transfer c2", json=True
    )
    parser.add_argument(
        "name", nargs="?", type=to_wire, default="", metavar="NAME", help="by default the one furthest ahead"
    )
    parser.add_argument("--to", type=to_wire, default="", metavar="NAME", help="the same")
    args = parser.parse_args(argv)
    with Transport() as transport:
        return _print_leader(routes.TRANSFER.call(transport, {"to": args.to or args.name}), args.json)


def _print_leader(answer: Transferred, as_json: bool) -> int:
    print(json.dumps({"leader": answer["leader"]}) if as_json else printable(answer["leader"]))
    return 0
