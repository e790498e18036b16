"""`scrontab`. Each entry is a schedule, and the cluster keeps the file's text beside them."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from hasched.client import routes
from hasched.client.errors import ClientError, Refused
from hasched.client.schedules import local_zone, matching
from hasched.client.submission import complete_for_other, surroundings
from hasched.client.transport import Transport
from hasched.compat import line
from hasched.compat.line import CommandLine, UsageError, complain, connect, warn
from hasched.model import rlimits
from hasched.model.errors import Invalid
from hasched.model.given import COMMANDS_VARIABLE, PROFILE_VARIABLE
from hasched.model.text import decode_file, printable, to_bytes, to_wire
from hasched.options.crontab import CronEntry, read_crontab
from hasched.options.scripts import read_input
from hasched.options.table import Layer, Option, Settings, field, fixed
from hasched.options.translate import translate

if TYPE_CHECKING:
    from hasched.client.requests import ScheduleEntry

OPTIONS = [
    Option("-e", "edits the crontab with `$VISUAL` or `$EDITOR`", fixed(edit=True)),
    Option("-l", "prints it", fixed(list=True)),
    Option("-r", "removes it, and cancels its jobs that have not started", fixed(remove=True)),
    Option("-u USER", "another user's (admins)", field("user")),
]
_LINE = CommandLine("scrontab [-u USER] [FILE | -e | -l | -r]", "scrontab -e", OPTIONS, mixed=True)
MAX_BYTES = 128 * 1024
_NAME_LENGTH = 256
_TEMPLATE = """\
# Each entry submits a job at set times. The #SCRON lines before it take the options of sbatch.
# The job starts in your home folder, with the variables of a login.
#
# MINUTE HOUR DAY MONTH WEEKDAY COMMAND, as in:
# #SCRON --time 30
# 30 2 * * * ./backup.sh
"""


def scrontab(argv: list[str]) -> int:
    given, words = _LINE.read(argv)
    asked, user = given.settings.keys() - {"user"}, to_wire(given.settings.get("user", ""))
    if len(asked) + len(words) > 1 or ("user" in given.settings and not user):
        raise UsageError("give one of a file, -e, -l and -r, and a name with -u (see 'scrontab --help')")
    with connect() as transport:
        if "list" in asked:
            return _list(transport, user)
        if "remove" in asked:
            _remove(transport, user)
        elif "edit" in asked or (not words and sys.stdin.isatty()):
            return _edit(transport, user)
        elif (text := _read(words[0] if words else "-")).strip():
            _install(transport, user, text)
        else:
            raise Invalid("the new crontab is empty; to remove yours, use -r")
    return 0


def _stored(transport: Transport, user: str) -> str:
    return routes.CRONTAB.call(transport, query={"user": user})["text"]


def _list(transport: Transport, user: str) -> int:
    if not (text := _stored(transport, user)):
        print(f"no crontab for {printable(user or line.own_name(transport))}", file=sys.stderr)
        return 1
    if sys.stdout.isatty():
        text = "\n".join(printable(each.expandtabs()) for each in text.split("\n"))
    sys.stdout.buffer.write(to_bytes(text))
    return 0


def _remove(transport: Transport, user: str) -> None:
    rows = (row for row in matching(transport, {"user": user}) if row["in_crontab"])
    jobs = [row["last_job"] or 0 for row in rows if row["last_state"] in ("pending", "held", "running")]
    _install(transport, user, "")
    if jobs:
        routes.CONTROL.at("cancel").call(transport, {"ids": jobs, "states": ["pending", "held"]})


def _edit(transport: Transport, user: str) -> int:
    """An edit that is not installed stays in its file."""
    before, editor = _stored(transport, user) or _TEMPLATE, os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with tempfile.NamedTemporaryFile(prefix="scrontab-", delete=False) as file:
        file.write(to_bytes(before))
    while True:
        try:
            if code := subprocess.run(["sh", "-c", f'{editor} "$1"', "sh", file.name]).returncode:
                raise Invalid(f"the editor {editor} ended with {code}")
            if (text := _read(file.name)) != before:
                _install(transport, user, text)
            Path(file.name).unlink()
            return 0
        except (Invalid, ClientError) as error:
            complain("scrontab", str(error))
        if not (sys.stdin.isatty() and _wants_another_try()):
            complain("scrontab", f"the edit is not installed; it is kept in {file.name}")
            return 1


def _wants_another_try() -> bool:
    print("Edit it again? [Y/n] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().lower().startswith(("y", "\n"))


def _read(path: str) -> str:
    name, data = read_input(path, MAX_BYTES)
    if len(data) > MAX_BYTES:
        raise Invalid(f"{name} is larger than the {MAX_BYTES >> 10} KiB that a crontab may be")
    if "\0" in (text := decode_file(data, name)):
        raise Invalid(f"{name} is not a crontab: it holds NUL bytes, as a program or unmarked UTF-16 does")
    return text if text.endswith("\n") or not text else f"{text}\n"


def _install(transport: Transport, user: str, text: str) -> None:
    entries, warnings = read_crontab(text)
    warn("scrontab", warnings)
    zone, seen, schedules = local_zone() if entries else "", Counter[str](), list["ScheduleEntry"]()
    for entry in entries:
        # By its own words, so that an entry keeps its due time and its last job when other lines change.
        name = "scrontab-" + hashlib.sha256(to_bytes(f"{entry.cron} {entry.command}")).hexdigest()[:8]
        seen[name] += 1
        name += f"-{seen[name]}" * (seen[name] > 1)
        schedules.append({"name": name, "cron": entry.cron, "zone": zone, "job": _job(entry)})

    def by_line(message: str) -> str:
        return re.sub(r"^entries\[([0-9]+)\]", lambda found: f"line {entries[int(found[1])].line}", message)

    try:
        answer = routes.SET_CRONTAB.call(transport, {"text": text, "entries": schedules}, query={"user": user})
    except Refused as error:
        raise Refused(by_line(str(error)), error.status, error.code) from None
    warn("scrontab", map(by_line, answer["warnings"]))


def _job(entry: CronEntry) -> Settings:
    """Nothing of this shell reaches it but the variables that `--export` names."""
    # Everybody sees a job's name, so it has none of the command's arguments or variables.
    program = os.path.basename(next((word for word in entry.command.split() if "=" not in word), ""))
    script = {"command": [entry.command], "name": program[:_NAME_LENGTH], "script": f"#!/bin/sh\n{entry.command}\n"}
    try:
        fields, switches, warnings = translate([Layer(script), entry.options])
        if unfit := sorted(switches.keys() & {"wrap", "wait", "dry_run"}):
            raise Invalid(f"an entry cannot have --{unfit[0].replace('dry_run', 'test-only')}")
    except Invalid as error:
        raise Invalid(f"line {entry.line}: {error}") from None
    warn("scrontab", (f"line {entry.line}: {warning}" for warning in warnings))
    variables = fields.get("variables", [])
    job = complete_for_other(fields, surroundings() | {"cwd": ""}, variables)
    named = {variable.partition("=")[0] for variable in variables}
    job["env"] = env = {rlimits.LOGIN: rlimits.LOGIN_BENEATH} | (job["env"] or {})
    env[PROFILE_VARIABLE] = " ".join(name for name in ("PATH", "LANG") if name not in named)
    if line.installed_in:
        env[COMMANDS_VARIABLE] = folder = to_wire(line.installed_in)
        env["PATH"] = f"{folder}:{env.get('PATH', '/usr/local/bin:/usr/bin:/bin')}"
    return job
