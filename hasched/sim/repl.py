"""The REPL's commands: a line goes in, and text and tables come out. The terminal is `hasched.cli.repl`'s business."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hasched.model.errors import Invalid, nearest
from hasched.node.datadir import write_file
from hasched.scheduler import protocol, recording
from hasched.sim.debugger import DECISION_TYPES, EVENT_TYPES, Breakpoint, Debugger
from hasched.sim.inspector import Inspector, Table
from hasched.sim.runs import SimRun, Step
from hasched.sim.words import Words, parse_job

_SHORT = {
    "s": "step",
    "c": "continue",
    "u": "until",
    "b": "break",
    "i": "info",
    "q": "quit",
    "exit": "quit",
    "?": "help",
}
_BREAK_KINDS = ("job", "event", "decision", "time")
_TIMES = "TIME is 90m or 1:30:00 from the start, or +10m or -10m from now. In a recording 18:00:05 is a time of day."


class _Command(NamedTuple):
    action: Callable[[str], None]
    usage: str
    summary: str


class Repl:
    """Carries out one line at a time against a run, and keeps no terminal of its own."""

    def __init__(
        self,
        run: SimRun,
        words: Words,
        show: Callable[[str | Table], None],
        pace: Callable[[Step], None] = lambda step: None,
        source: Path | None = None,
    ) -> None:
        self.debugger = Debugger(run)
        self.finished = False
        self.logging = False
        self._words = words
        self._show = show
        self._pace = pace
        self._source = source
        self._inspector = Inspector(self.debugger, words)
        self._numbers = itertools.count(1)
        self._topics = [*self._inspector.topics, "breakpoints", "checkpoints"]
        self._commands = {
            "step": _Command(self._step, "[N]", "take N steps; a step is a batch of events, a round, or both"),
            "continue": _Command(self._continue, "", "run to a breakpoint or to the end"),
            "until": _Command(self._until, "TIME", "run to a time, or go back to it"),
            "back": _Command(self._back, "[N]", "go back N steps"),
            "restart": _Command(self._restart, "", "go back to the start"),
            "break": _Command(self._break, "job ID | event TYPE | decision TYPE | time TIME", "set a breakpoint"),
            "delete": _Command(self._delete, "N | all", "remove breakpoints"),
            "info": _Command(self._info, "TOPIC [NAME | all]", "show " + ", ".join(self._topics)),
            "why": _Command(self._why, "JOB", "say why a job waits, or why it ran where it did"),
            "log": _Command(self._log, "on | off", "print every step that continue and until pass"),
            "snapshot": _Command(self._snapshot, "FILE", "save the cluster and its jobs as they are now"),
            "help": _Command(self._help, "[COMMAND]", "list the commands"),
            "quit": _Command(self._quit, "", "leave"),
        }

    def execute(self, line: str) -> None:
        """Raises `Invalid` for a bad command, which changes nothing."""
        word, rest = _first_word(line)
        if word and not word.startswith("#"):
            name = self._name(word)
            command = self._commands[name]
            if bool(rest) != bool(command.usage) and not command.usage.startswith("[") and name != "break":
                raise Invalid(f"usage: {name} {command.usage}".rstrip())
            command.action(rest)

    def _name(self, word: str) -> str:
        name = _SHORT.get(word.lower(), word.lower())
        if name not in self._commands:
            raise Invalid(f"there is no command {word!r}; {nearest(name, self._commands)}")
        return name

    def completions(self, before: list[str]) -> list[str]:
        """The words that can follow those in `before`."""
        match [_SHORT.get(word, word) for word in before[:1]] + before[1:]:
            case [] | ["help"]:
                return list(self._commands)
            case ["info"]:
                return self._topics
            case ["info", topic] if names := self._inspector.names(topic):
                return [*names, "all"]
            case ["why"] | ["break", "job"]:
                return self._inspector.names("job")
            case ["break"]:
                return list(_BREAK_KINDS)
            case ["break", "event" | "decision" as kind]:
                return _types(kind)
            case ["delete"]:
                return [*map(str, self.debugger.breakpoints), "all"]
            case ["log"]:
                return ["on", "off"]
        return []

    def _move(self, *, steps: int | None = None, until: float | None = None) -> None:
        def show(step: Step, last: bool) -> None:
            self._pace(step)
            if last or self.logging or steps is not None:
                for line in self._words.log(step):
                    self._show(line)

        self._say_where(self.debugger.forward(show, steps=steps, until=until))

    def _say_where(self, cause: str = "") -> None:
        self._show(f"at {self._words.time(self.debugger.now)}, step {self.debugger.steps:,}" + (cause and f": {cause}"))

    def _step(self, text: str) -> None:
        self._move(steps=_number(text or "1"))

    def _continue(self, _: str) -> None:
        self._move()

    def _until(self, text: str) -> None:
        time = self._words.parse_time(text, self.debugger.now)
        if time >= self.debugger.now:
            self._move(until=time)
        else:
            self.debugger.back_to(time)
            self._say_where()

    def _back(self, text: str) -> None:
        self.debugger.back(_number(text or "1"))
        self._say_where()

    def _restart(self, _: str) -> None:
        self.debugger.back(self.debugger.steps)
        self._say_where()

    def _break(self, text: str) -> None:
        kind, what = _first_word(text)
        if not kind:
            self._info("breakpoints")
            return
        if kind == "job" and what:
            point = Breakpoint("job", parse_job(what, self._words.names))
        elif kind == "time" and what:
            point = Breakpoint("time", self._words.parse_time(what, self.debugger.now))
        elif kind in ("event", "decision"):
            if (what := what.lower() or "any") not in _types(kind):
                raise Invalid(f"there is no {kind} {what!r}; {nearest(what, _types(kind))}")
            point = Breakpoint("event" if kind == "event" else "decision", what)
        else:
            raise Invalid(f"usage: break {self._commands['break'].usage}")
        self.debugger.breakpoints[number := next(self._numbers)] = point
        self._show(self._breakpoint(number))

    def _breakpoint(self, number: int) -> str:
        point = self.debugger.breakpoints[number]
        value = self._words.time(float(point.value)) if point.kind == "time" else point.value
        return f"breakpoint {number}: {point.kind} {value}"

    def _delete(self, text: str) -> None:
        if text == "all":
            self.debugger.breakpoints.clear()
        elif self.debugger.breakpoints.pop(_number(text), None) is None:
            raise Invalid(f"there is no breakpoint {text}; 'info breakpoints' lists them")

    def _info(self, text: str) -> None:
        word, name = _first_word(text)
        topic = next(
            (each for each in self._topics if word.lower() in (each, each + "s", each.removesuffix("s"))), None
        )
        if topic is None:
            raise Invalid(f"there is no topic {word!r}; {nearest(word, self._topics)}")
        if topic == "breakpoints":
            for line in [self._breakpoint(number) for number in self.debugger.breakpoints] or ["none"]:
                self._show(line)
        elif topic == "checkpoints":
            self._show(Table(("step", "time"), [(c.step, self._words.time(c.time)) for c in self.debugger.checkpoints]))
        else:
            for part in self._inspector.topics[topic](name):
                self._show(part)

    def _why(self, text: str) -> None:
        for part in self._inspector.why(text):
            self._show(part)

    def _log(self, text: str) -> None:
        if text not in ("on", "off"):
            raise Invalid("usage: log on | off")
        self.logging = text == "on"

    def _snapshot(self, text: str) -> None:
        now = self.debugger.now
        checkpoint = recording.member(protocol.encode(self.debugger.run.ingest.checkpoint(now)))
        try:
            path = Path(text.strip("'\"")).expanduser()
            if self._source and path.exists() and path.samefile(self._source):
                raise Invalid("that is the file being simulated")
            write_file(path, recording.opening("", now, snapshot=True) + checkpoint)
        except (OSError, ValueError, RuntimeError) as error:
            raise Invalid(f"cannot write {text}: {getattr(error, 'strerror', None) or error}") from None
        self._show(f"saved {path}; 'hasched sim' goes on from it")

    def _help(self, text: str) -> None:
        for name in [self._name(text)] if text else self._commands:
            command = self._commands[name]
            self._show(f"{name} {command.usage}".rstrip())
            self._show(f"    {command.summary}")
            if text and name == "break":
                for kind in ("event", "decision"):
                    self._show(f"    {kind} types: {', '.join(_types(kind))}")
        if not text or "TIME" in command.usage:
            self._show(_TIMES)

    def _quit(self, _: str) -> None:
        self.finished = True


def _first_word(text: str) -> tuple[str, str]:
    first, *rest = text.split(None, 1) or [""]
    return first, "".join(rest).strip()


def _types(kind: str) -> list[str]:
    return [*(EVENT_TYPES if kind == "event" else DECISION_TYPES), "any"]


def _number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16 and int(text)):
        raise Invalid(f"{text!r} is not a whole number above zero")
    return int(text)
