"""`Client` can do all that a user's commands can. A new command or option fails here until Python has it too."""

import inspect
import re
from contextlib import suppress
from typing import Unpack, get_args, get_origin

import pytest

from hasched import Client, JobOptions
from hasched.cli.main import SECTIONS, main
from hasched.client.schedules import Schedules
from hasched.options.native import NATIVE

USERS_COMMANDS = [name for title in SECTIONS.keys() - {"Operate", "Set up"} for name in SECTIONS[title]]
METHODS = {
    "submit": ["submit", "submit_script", "check"],
    "run": ["run", "check"],
    "jobs": ["list"],
    "show": ["get", "steps", "script", "environment", "summary"],
    "requeue": ["requeue", "cancel"],
    "logs": ["logs", "read_logs"],
    "shares": ["shares", "budgets"],
}
"""Where they are not just the method of the command's name."""
FOR_A_TERMINAL = {"--help", "--json", "--csv", "--quiet", "--no-header", "--pty"}
SPELLED_OTHERWISE = {
    "--from": "since",
    "--for": "lifetime",
    "--stdout": "stream",
    "--stderr": "stream",
    "--pipe": "input",
    "--no-input": "input",
    "--no-dependencies": "after",
    "--to": "until",
}
NEED_NO_ARGUMENT = {
    "submit": {"--dry-run": "check", "--wait": "wait", "--user": "for admins"},
    "run": {"--dry-run": "check", "--user": "for admins"},
    "show": {"--script": "script", "--env": "environment"},
    "jobs": {"--all": "always"},
    "history": {"--all": "always"},
    "cancel": {"--no-wait": "always"},
}
ALL_MEANS = {"shares": "all_users"}
JOB_OPTIONS = {name for option in NATIVE.options for name in option.names}


def arguments_of(method):
    found = set()
    for name, parameter in inspect.signature(method, eval_str=False).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            found.add(name)
            continue
        kind = parameter.annotation
        kind = eval(kind, method.__globals__) if isinstance(kind, str) else kind
        if get_origin(kind) is Unpack:
            found |= get_args(kind)[0].__annotations__.keys()
    return found


def options_of(command, capsys):
    with suppress(SystemExit):
        main([command, "--help"])
    lines = re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE)
    return {option for line in lines for option in re.findall(r"--[a-z-]+", line)}


def test_each_action_on_schedules_has_its_method(capsys):
    with suppress(SystemExit):
        main(["schedule", "--help"])
    actions = set(re.findall(r"^  ([a-z]+)  ", capsys.readouterr().out, re.MULTILINE))
    assert actions == {name for name in vars(Schedules) if not name.startswith("_")}


@pytest.mark.parametrize("command", sorted({*USERS_COMMANDS} - {"schedule"}))
def test_a_command_has_its_methods_and_each_option_an_argument(command, capsys):
    arguments = set().union(*(arguments_of(getattr(Client, name)) for name in METHODS.get(command, [command])))
    options = options_of(command, capsys) - FOR_A_TERMINAL - NEED_NO_ARGUMENT.get(command, {}).keys()
    if arguments >= JobOptions.__annotations__.keys():
        options -= JOB_OPTIONS  # `test_the_options_cover_the_job_spec` holds those.
    spelled = SPELLED_OTHERWISE | {"--all": ALL_MEANS.get(command, "mine")}
    missing = {option for option in options if not {option[2:].replace("-", "_"), spelled.get(option)} & arguments}
    assert missing == set()


def test_the_options_are_found(capsys):
    assert options_of("history", capsys) > {"--since", "--from", "--mine", "--limit"}
    assert options_of("update", capsys) > {"--mem", "--throttle"}
