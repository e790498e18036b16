"""`submit`, `run` and `update`: the commands that take job options.

People call `submit` in loops, so it imports only what it needs, and reads its options by the table that also reads
`#HASCHED` lines rather than with argparse.
"""

import sys

from hasched.cli.output import note, print_json, warn
from hasched.client import routes
from hasched.client.errors import ConfigError, Unavailable
from hasched.client.submission import complete, complete_for_other, send, settled, surroundings, wire
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.options.native import NATIVE, SECTIONS, SUBMISSION
from hasched.options.table import Dialect, Layer, Option, Settings, amount, field, fixed, job_ref
from hasched.options.translate import merge, translate

_HELP = Option("-h --help", "show this help", fixed(help=True))
_JSON = Option("--json", "print JSON", fixed(json=True))
_WAIT = Option("--wait", "wait for the job, and exit 0 only if it ends done", fixed(wait=True))
_PTY = Option("--pty", "give the command a terminal", fixed(pty=True))
_PIPE = Option("--pipe", "pass standard input on to the command", fixed(pipe=True))
_THROTTLE = Option("--throttle N", "how many elements of the array run at once; 0 is any", field("throttle", amount))
_NO_DEPENDENCIES = Option("--no-dependencies", "stop waiting for other jobs", fixed(after=[]))
_EACH_LINE = Option(
    "--each-line FILE", "an array with an element for each line, which it gets in HASCHED_ENTRY", field("each_line")
)
UPDATE_OPTIONS = (_THROTTLE, _NO_DEPENDENCIES)

_SUBMIT_HELP = """usage: hasched submit [OPTIONS] (SCRIPT [ARG...] | -- COMMAND [ARG...])

Submit a job and print its id. It runs in this folder, with this environment.
A script is copied now, and may set options in #HASCHED, #SBATCH or #BSUB lines; the command line wins.
The script - is read from standard input.
{options}
example:
  hasched submit -c 4 --mem 8G -t 2h train.sh
  hasched submit --array 1-100%10 -- sh -c 'echo $HASCHED_ARRAY_INDEX'
  hasched submit --each-line files.txt -- sh -c 'gzip "$HASCHED_ENTRY"'"""
_RUN_HELP = """usage: hasched run [OPTIONS] -- COMMAND [ARG...]

Run a command as a job, show its output, and exit with its code. Ctrl-C cancels it.
{options}
example:
  hasched run -n 4 --launch each -- hostname
  hasched run --gpus 1 --pty -- bash"""
_UPDATE_HELP = """usage: hasched update ID OPTIONS

Change what a waiting job asks for. Of a running job, only the time limit and the labels can change.
{options}
example:
  hasched update 42 -t 4h -q long"""


def submit(argv: list[str]) -> int:
    extra = [_EACH_LINE, _THROTTLE, *SUBMISSION, _WAIT, _JSON, _HELP]
    dialect, line = NATIVE.extended(*extra), Layer()
    words = _scan("submit", dialect, argv, line)
    if line.settings.get("help"):
        return print_help(_SUBMIT_HELP, extra)
    if not words:
        raise Invalid("nothing to submit: give a script, or a command after -- (see 'hasched submit --help')")
    layers = _layers(words, dialect, line)
    entries = _take_lines(layers, line, reads_input=words[0] == "-" and not line.separated)
    spec, switches = _understand([*layers, line])
    if switches.get("dry_run"):
        return _dry_run(spec, switches)
    with Transport() as transport:
        if entries:
            from hasched.client.lines import upload

            spec |= upload(transport, entries)
        ids, warnings = _send(transport, spec, switches)
        if switches.get("json"):
            print_json({"id": ids[0], "ids": ids, "warnings": warnings})
        else:
            print(ids[0])
        if not switches.get("wait"):
            return 0
        from hasched.cli.wait import wait_for

        sys.stdout.flush()
        return wait_for(transport, ids)


def read_job(words: list[str], dialect: Dialect, line: Layer) -> tuple[Settings, Settings]:
    """The spec and the switches, from the options in `line` and the script or command that follows them."""
    return _understand([*_layers(words, dialect, line), line])


def _layers(words: list[str], dialect: Dialect, line: Layer) -> list[Layer]:
    return [Layer({"command": words})] if line.separated else _script_layers(words, dialect)


def _take_lines(layers: list[Layer], line: Layer, reads_input: bool) -> list[str]:
    if line.settings.keys().isdisjoint(("each_line", "throttle")):
        return []
    from hasched.client.lines import take_lines

    if reads_input and line.settings.get("each_line") == "-":
        raise Invalid("the script and the lines cannot both come from standard input")
    return take_lines(line.settings, merge(layers).settings.get("array", ""))


def run(argv: list[str]) -> int:
    extra = [_PTY, _PIPE, *SUBMISSION, _HELP]
    line = Layer()
    words = _scan("run", NATIVE.extended(*extra), argv, line)
    if line.settings.get("help"):
        return print_help(_RUN_HELP, extra)
    if not words:
        raise Invalid("nothing to run: give a command after -- (see 'hasched run --help')")
    if "array" in line.settings:
        raise Invalid("run shows the output of one job; for an array use 'hasched submit --wait'")
    spec, switches = _understand([Layer({"command": words} | _interaction(line.settings)), line])
    if switches.get("dry_run"):
        return _dry_run(spec, switches)
    from hasched.console.attach import attach

    with Transport() as transport:
        ids, _ = _send(transport, spec, switches)
        return attach(transport, ids[0])


def _interaction(switches: Settings) -> Settings:
    if not switches.get("pty"):
        return {"interactive": "pipe"} if switches.get("pipe") else {}
    from hasched.console.terminal import size_variables

    return {"interactive": "pty", "variables": size_variables()}


def update(argv: list[str]) -> int:
    extra = [*UPDATE_OPTIONS, _JSON, _HELP]
    dialect, line = NATIVE.extended(*extra), Layer()
    words = _scan("update", dialect, argv, line)
    leftovers = _scan("update", dialect, words[1:], line)
    changes = line.settings
    if changes.get("help"):
        return print_help(_UPDATE_HELP, extra)
    as_json = changes.pop("json", False)
    if not words or leftovers or not changes:
        raise Invalid("give one job's id and the options to change, like 'hasched update 42 -t 4h'")
    changes = changes_of(line)
    with Transport() as transport:
        job = routes.UPDATE.at(job_ref(words[0])).call(transport, {"changes": wire(changes)})
    for warning in job["warnings"]:
        warn(warning)
    if as_json:
        print_json(job)
    return 0


def changes_of(line: Layer) -> Settings:
    """The fields that the options of an update set."""
    changes = line.settings
    if "variables" in changes or "inherit_env" in changes:
        raise Invalid("a job's environment cannot change; submit it again")
    for warning in line.warnings:
        warn(warning)
    return settled(changes)


def _scan(command: str, dialect: Dialect, argv: list[str], line: Layer) -> list[str]:
    try:
        return dialect.scan(argv, line)
    except Invalid as error:
        raise Invalid(f"{error} (see 'hasched {command} --help')") from None


def _script_layers(words: list[str], dialect: Dialect) -> list[Layer]:
    from hasched.options.scripts import read_directives, read_script

    path, *arguments = words
    try:
        script = read_script(path)
    except Invalid as error:
        raise Invalid(f"{error}. To run a command, put -- before it") from None
    name = "stdin" if path == "-" else path
    given = Layer({"command": [name, *arguments], "script": script})
    if arguments and arguments[0].startswith("--") and any(arguments[0] in option.names for option in dialect.options):
        given.warnings.append(f"{arguments[0]} comes after the script, so it goes to the script, not to hasched")
    return [given, *read_directives(script, name)]


def _understand(layers: list[Layer]) -> tuple[Settings, Settings]:
    fields, switches, warnings = translate(layers)
    if "wrap" in switches:
        raise Invalid("--wrap stands in place of a script, so a script cannot hold it")
    for warning in warnings:
        warn(warning)
    if switches.get("user") and (switches.get("dry_run") or wire(switches["user"]) != _own_name()):
        # The script may be that user's work, so only the command line can ask for a variable of ours.
        return complete_for_other(fields, surroundings(), layers[-1].settings.get("variables", ())), switches
    return complete(fields, surroundings()), switches


def _own_name() -> str:
    with Transport() as transport:
        return routes.WHOAMI.call(transport)["user"]


def _send(transport: Transport, spec: Settings, switches: Settings) -> tuple[list[int], list[str]]:
    options = {key: switches[key] for key in ("key", "user", "strict", "dry_run") if key in switches}
    ids, warnings = send(transport, [spec], **options)
    for warning in warnings:
        warn(warning)
    return ids, warnings


def _dry_run(spec: Settings, switches: Settings) -> int:
    """The environment is left out, since it may hold secrets and this output gets pasted."""
    from hasched.cli.output import print_fields
    from hasched.cli.views import spec_fields

    shown = {key: value for key, value in spec.items() if key != "env"}
    if switches.get("json"):
        print_json(shown)
    else:
        print_fields(spec_fields(shown))
    try:
        with Transport(patience=2) as transport:
            _send(transport, spec, switches)
    except (ConfigError, Unavailable):
        note("No cluster answered, so queues, resources and requests are not checked.")
    return 0


def print_help(text: str, extra: list[Option]) -> int:
    lines = [""]
    for title, options in (SECTIONS | {"this command": extra}).items():
        lines.append(f"{title}:")
        lines += (f"  {', '.join(option.names) + ' ' + option.value:<30} {option.note}" for option in options)
        lines.append("")
    print(text.format(options="\n".join(lines)))
    return 0
