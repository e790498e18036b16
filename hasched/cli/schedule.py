"""`hasched schedule`: jobs that the cluster submits again at set times."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hasched.cli.output import note, print_json, print_listing, print_outcome, warn
from hasched.cli.parsing import Parser, nonempty, run_action
from hasched.cli.submit import print_help, read_job
from hasched.client import routes
from hasched.client.schedules import local_zone, matching
from hasched.client.submission import wire
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.units import format_moment
from hasched.options.native import NATIVE, SUBMISSION
from hasched.options.table import Layer, Option, field, fixed

if TYPE_CHECKING:
    from hasched.client.answers import ScheduleView
    from hasched.client.requests import ScheduleRequest, SubmitQuery

_EXAMPLE = "hasched schedule create nightly --cron '30 2 * * *' -t 2h -- ./backup.sh"
_CREATE_HELP = f"""usage: hasched schedule create NAME --cron WHEN [OPTIONS] (SCRIPT [ARG...] | -- COMMAND [ARG...])

Submit a job at each due time. It runs in this folder, with this environment and the script as they are now.
{{options}}
example:
  {_EXAMPLE}"""
_OPTIONS = [
    Option("--cron WHEN", "MINUTE HOUR DAY MONTH WEEKDAY, like '30 2 * * *'; or @daily", field("cron")),
    Option("--tz ZONE", "like Europe/Berlin; by default this host's", field("zone")),
    Option("--overlap", "submit a job even while the last has not ended", fixed(overlap=True)),
    Option("--replace", "take the place of your schedule of this name, if there is one", fixed(replace=True)),
    *(option for option in SUBMISSION if "--key" not in option.names),
    Option("--json", "print JSON", fixed(json=True)),
    Option("-h --help", "show this help", fixed(help=True)),
]
_CHANGES = {"pause": routes.PAUSE_SCHEDULE, "resume": routes.RESUME_SCHEDULE, "delete": routes.DELETE_SCHEDULE}


def main(argv: list[str]) -> int:
    actions = {"create": _create, "list": _list, "pause": _pause, "resume": _resume, "delete": _delete}
    return run_action("schedule", actions, argv, f"{_EXAMPLE}\nhasched schedule list", default="list")


def _create(argv: list[str]) -> int:
    """Submit a job at each due time of a cron expression."""
    dialect, line = NATIVE.extended(*_OPTIONS), Layer()
    try:
        named = dialect.scan(argv, line)
        words = [] if line.separated else dialect.scan(named[1:], line)
    except Invalid as error:
        raise Invalid(f"{error} (see 'hasched schedule create --help')") from None
    if line.settings.get("help"):
        return print_help(_CREATE_HELP, _OPTIONS)
    if not words or "cron" not in line.settings:
        raise Invalid(f"give a name, --cron, and a script or a command after --, as in: {_EXAMPLE}")
    own = {key: wire(line.settings.pop(key)) for key in ("cron", "zone", "overlap", "replace") if key in line.settings}
    job, switches = read_job(words, dialect, line)
    request: ScheduleRequest = {
        "name": wire(named[0]),
        "cron": own["cron"],
        "zone": own["zone"] if "zone" in own else local_zone(),
        "job": job,
        "overlap": "overlap" in own,
        "replace": "replace" in own,
        "user": wire(switches.get("user", "")),
    }
    query: SubmitQuery = {"strict": "strict" in switches, "dry_run": "dry_run" in switches}
    with Transport() as transport:
        made = routes.CREATE_SCHEDULE.call(transport, request, query=query)
    for warning in made["warnings"]:
        warn(warning)
    when = f"next due at {format_moment(made['due'])}" if made["due"] else "paused"
    verb = "would be" if query["dry_run"] else "is"
    return print_outcome(made, f"{made['name']} ({made['cron']}, {made['zone']}) {verb} {when}", "json" in switches)


def _list(argv: list[str]) -> int:
    """List schedules, with their next due time and what became of the last."""
    parser = Parser("schedule list", _list.__doc__ or "", "hasched schedule list", json=True)
    parser.add_argument("-u", "--user", type=nonempty, default=None, help="of this user (admins)")
    parser.add_argument("-a", "--all", action="store_true", help="of all users (admins)")
    options = parser.parse_args(argv)
    with Transport() as transport:
        rows = list(matching(transport, {"user": options.user or "", "all": options.all}))
    headers = ["name", *["user"] * options.all, "cron", "zone", "next", "last", "job", "result", "command"]
    print_listing({"schedules": rows}, rows, headers, _worded, options.json)
    for row in rows if not options.json else ():
        if row["problem"]:
            note(f"{row['user'] + '/' if options.all else ''}{row['name']}: {row['problem']}")
    return 0


def _worded(row: ScheduleView) -> dict[str, object]:
    results = {"skipped": "skipped", "failed": "not submitted"}
    return {
        "next": format_moment(row["due"]) if row["due"] else "paused",
        "last": row["last_due"] and format_moment(row["last_due"]),
        "job": row["last_job"],
        "result": results.get(row["outcome"], row["last_state"]),
    }


def _pause(argv: list[str]) -> int:
    """Submit no more of a schedule's jobs until it is resumed."""
    return _change("pause", _pause.__doc__, argv)


def _resume(argv: list[str]) -> int:
    """Go on from the next due time."""
    return _change("resume", _resume.__doc__, argv)


def _delete(argv: list[str]) -> int:
    """Delete a schedule. The jobs that it has submitted go on."""
    return _change("delete", _delete.__doc__, argv)


def _change(action: str, summary: str | None, argv: list[str]) -> int:
    parser = Parser(f"schedule {action}", summary or "", f"hasched schedule {action} nightly", json=True)
    parser.add_argument("names", nargs="*", type=nonempty, metavar="NAME")
    parser.add_argument("-u", "--user", type=nonempty, default=None, help="of this user (admins)")
    parser.set_defaults(all=False)
    if action != "delete":
        parser.add_argument("-a", "--all", action="store_true", help="those of all users, or of --user (admins)")
    options = parser.parse_intermixed_args(argv)
    if bool(options.names) == options.all:
        parser.error("name the schedules" + (", or give --all alone" if action != "delete" else ""))
    with Transport() as transport:
        chosen = [(options.user or "", name) for name in options.names]
        if options.all:
            listed = matching(transport, {"user": options.user or "", "all": True})
            chosen = [(row["user"], row["name"]) for row in listed]
        for user, name in chosen:
            _CHANGES[action].at(name).call(transport, query={"user": user})
    if options.json:
        print_json({"names": [name for _, name in chosen]})
    return 0
