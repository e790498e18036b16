"""Loads submit rules. As a program, it runs them for a controller, in JSON lines over the socket on its standard input.

It answers a `Docket` with one line when the rule is loaded, and then one for each job.
"""

import os
import signal
import socket
import traceback
from collections.abc import Iterator
from importlib.metadata import entry_points

import msgspec
from msgspec import Struct

from hasched.model.config import SubmitRuleSettings
from hasched.model.errors import Invalid, nearest
from hasched.model.submitrules import Question, Ruling, SubmitRule, one_line, ruling_of

LOAD_SECONDS = 20


class Docket(Struct, frozen=True):
    rule: str
    settings: SubmitRuleSettings
    questions: list[Question]


def load_rule(name: str, settings: SubmitRuleSettings) -> SubmitRule:
    """Raises `Invalid`."""
    installed = entry_points(group="hasched.submit_rules")
    if name not in installed.names:
        raise Invalid(f"unknown submit rule {name!r}; {nearest(name, installed.names)}")
    try:
        rule = installed[name].load()(settings.options)
    except Invalid:
        raise
    except Exception as error:
        raise Invalid(f"the submit rule {name!r} failed to load: {type(error).__name__}: {error}") from error
    if not isinstance(rule, SubmitRule):
        raise Invalid(f"the submit rule {name!r} is not a subclass of {SubmitRule.__module__}.SubmitRule")
    return rule


def _rulings(docket: Docket, loaded: dict[str, tuple[SubmitRuleSettings, SubmitRule]]) -> Iterator[Ruling]:
    if docket.rule not in loaded or loaded[docket.rule][0] != docket.settings:
        try:
            loaded[docket.rule] = docket.settings, load_rule(docket.rule, docket.settings)
        except Invalid as error:
            yield Ruling(failure=one_line(error))
            return
    yield Ruling()
    for question in docket.questions:
        try:
            yield ruling_of(loaded[docket.rule][1], question)
        except Exception as error:
            # The error's text may quote the rule's options, which only admins may see.
            traceback.print_exc()
            yield Ruling(failure=f"it raised {type(error).__name__}, and the leader's log has the details")


def _serve() -> None:
    loaded: dict[str, tuple[SubmitRuleSettings, SubmitRule]] = {}
    link = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for line in link.makefile("rb"):
        # A rule that hangs must not outlive a controller that was killed meanwhile.
        signal.alarm(2 * LOAD_SECONDS)
        for ruling in _rulings(msgspec.json.decode(line, type=Docket), loaded):
            link.sendall(msgspec.json.encode(ruling) + b"\n")
            signal.alarm(2 * LOAD_SECONDS)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
