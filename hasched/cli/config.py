"""`config`: the cluster's replicated, versioned config. The cluster parses it, since it alone knows its plugins."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hasched.cli import views
from hasched.cli.output import note, print_json, print_listing, print_outcome, print_text, warn
from hasched.cli.parsing import Parser, amount, reading, run_action
from hasched.client import routes
from hasched.client.answers import ConfigResult
from hasched.client.errors import ConfigError, Refused
from hasched.client.requests import ConfigRequest
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.text import decode_file, to_wire

_MAX_BYTES = 1 << 20


def main(argv: list[str]) -> int:
    actions = {"check": _check, "apply": _apply, "show": _show, "history": _history, "rollback": _rollback}
    actions["import"] = _import
    return run_action("config", actions, argv, "hasched config show > cluster.toml\nhasched config apply cluster.toml")


def _check(argv: list[str]) -> int:
    """Check a file, and show what applying it would change."""
    parser = Parser("config check", _check.__doc__ or "", "hasched config check cluster.toml", json=True)
    parser.add_argument("file", metavar="FILE", help="TOML; - is standard input")
    args = parser.parse_args(argv)
    text = read_config(args.file)
    try:
        with Transport() as transport, blaming(args.file):
            result = routes.CHECK_CONFIG.call(transport, {"text": text})
    except ConfigError as error:
        from hasched.model.configfile import parse_config

        parse_config(text, args.file)
        warn(warning := f"only the file was checked: {error}")
        unchecked = {"version": None, "changed": None, "diff": [], "warnings": [warning]}
        return print_outcome(unchecked, f"{args.file} is valid", args.json)
    return _report(result, f"{args.file} is valid" + ("" if result["changed"] else ", and changes nothing"), args.json)


def _apply(argv: list[str]) -> int:
    """Make a file the cluster's config, and show the difference."""
    parser = Parser(
        "config apply", _apply.__doc__ or "", "hasched config apply cluster.toml --note 'gpu queue'", json=True
    )
    parser.add_argument("file", metavar="FILE", help="TOML; - is standard input")
    parser.add_argument("--note", type=to_wire, default="", metavar="TEXT", help="kept in the history")
    parser.add_argument("--if-version", type=amount, metavar="N", help="only if this version is still the current one")
    args = parser.parse_args(argv)
    body: ConfigRequest = {"text": read_config(args.file), "note": args.note, "expected": args.if_version}
    with Transport() as transport, blaming(args.file):
        result = routes.APPLY_CONFIG.call(transport, body)
    return _report(result, _now_current(result), args.json)


def _show(argv: list[str]) -> int:
    """Print the config as TOML."""
    parser = Parser("config show", _show.__doc__ or "", "hasched config show --version 3", json=True)
    parser.add_argument("--version", type=amount, metavar="N", help="an earlier one")
    args = parser.parse_args(argv)
    with Transport() as transport:
        view = routes.CONFIG.call(transport, query={"version": args.version})
    if args.json:
        print_json(view)
    else:
        print_text(view["text"])
    return 0


def _history(argv: list[str]) -> int:
    """List the versions."""
    args = Parser("config history", _history.__doc__ or "", "hasched config history", json=True).parse_args(argv)
    with Transport() as transport:
        answer = routes.CONFIG_HISTORY.call(transport)
    headers = ("version", "time", "user", "note")
    print_listing(
        answer, answer["versions"], headers, lambda version: {"time": views.moment(version["time"])}, args.json
    )
    return 0


def _rollback(argv: list[str]) -> int:
    """Apply an earlier version again, as a new one."""
    parser = Parser("config rollback", _rollback.__doc__ or "", "hasched config rollback 3", json=True)
    parser.add_argument("version", nargs="?", type=amount, metavar="VERSION", help="by default the one before this")
    parser.add_argument("--note", type=to_wire, default="", metavar="TEXT", help="kept in the history")
    args = parser.parse_args(argv)
    with Transport() as transport:
        result = routes.ROLLBACK.call(transport, {"version": args.version, "note": args.note})
    return _report(result, _now_current(result), args.json)


def _import(argv: list[str]) -> int:
    """Print a config made from Slurm's, and list what it does not carry over. No cluster is needed."""
    example = "hasched config import /etc/slurm/slurm.conf --accounts accounts.cfg > cluster.toml"
    parser = Parser("config import", _import.__doc__ or "", example)
    parser.add_argument("file", type=Path, metavar="SLURM_CONF", help="gres.conf is read from its folder")
    parser.add_argument("--accounts", type=Path, metavar="DUMP", help="from 'sacctmgr dump CLUSTER file=DUMP'")
    args = parser.parse_args(argv)
    from hasched.migrate.importer import import_slurm
    from hasched.migrate.notes import Fate

    with reading(args.file):
        imported = import_slurm(args.file, args.accounts)
    print_text(imported.text)
    sys.stdout.flush()
    for line in imported.ledger.lines():
        note(line)
    counts = imported.ledger.counts()
    if counts:
        note(", ".join(f"{counts[fate]} {fate.value}" for fate in Fate if counts[fate]) + "; the rest is carried over")
    return 1 if counts[Fate.UNREADABLE] else 0


def read_config(path: str, *, first: bool = False) -> str:
    """Only a new cluster's `first` config may be empty."""
    with reading(path), open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise Invalid(f"{path} is larger than the {_MAX_BYTES >> 20} MiB that a config may be")
    text = decode_file(data, path)
    # What `config show > FILE` leaves when it fails would otherwise wipe every queue and limit.
    if not (first or text.strip()):
        raise Invalid(f"{path} is empty; for the default config, give a file that holds just a comment")
    return text


@contextmanager
def blaming(file: str) -> Iterator[None]:
    """Turns the cluster's refusal of a config into a mistake in this file."""
    try:
        yield
    except Refused as error:
        if error.code != "invalid":
            raise
        raise Invalid(f"{file}: {error}") from None


def _now_current(result: ConfigResult) -> str:
    return (
        f"applied as version {result['version']}"
        if result["changed"]
        else f"no setting changed; the current version is {result['version']}"
    )


def _report(result: ConfigResult, verdict: str, as_json: bool) -> int:
    for warning in result["warnings"]:
        warn(warning)
    if as_json:
        print_json(result)
    else:
        print_text("\n".join([*result["diff"], to_wire(verdict), ""]))
    return 0
