"""The simulator's REPL on a terminal, with completion and history, or on a pipe, where it prints a transcript."""

import os
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from hasched.cli.output import note, print_table
from hasched.model.errors import Invalid
from hasched.model.text import decode_lines, printable
from hasched.sim.inspector import Table
from hasched.sim.repl import Repl

PROMPT = "(sim) "


def show(part: str | Table) -> None:
    if isinstance(part, str):
        print(printable(part))
    elif part.rows:
        print_table(part.headers or ("", ""), part.rows, header=bool(part.headers))


def converse(repl: Repl) -> int:
    """From a pipe, a command that fails does not stop the rest, and makes the exit code 2."""
    on_terminal = sys.stdin.isatty()
    failed = False
    for line in _typed_lines(repl) if on_terminal else _piped_lines():
        try:
            _execute(repl, line)
        except Invalid as error:
            sys.stdout.flush()
            note(f"error: {error}")
            failed = True
        sys.stdout.flush()
        if repl.finished or (repl.debugger.interrupted and not on_terminal):
            break
    return 0 if on_terminal else 130 if repl.debugger.interrupted else 2 if failed else 0


def _execute(repl: Repl, line: str) -> None:
    """Ctrl-C stops between two steps, never inside one."""
    before = signal.signal(signal.SIGINT, lambda *_: setattr(repl.debugger, "interrupted", True))
    try:
        repl.execute(line)
    finally:
        signal.signal(signal.SIGINT, before)


def _piped_lines() -> Iterator[str]:
    for line in filter(None, map(str.strip, decode_lines(sys.stdin.buffer, "the input"))):
        print(PROMPT + printable(line.replace("\t", " ")))
        yield line


def _typed_lines(repl: Repl) -> Iterator[str]:
    session: PromptSession[str] = PromptSession(
        PROMPT, history=_history(), completer=_Words(repl), complete_while_typing=False
    )
    print("'help' lists the commands; Tab completes them.")
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _history() -> History:
    try:
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "hasched", "sim-history")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except (OSError, RuntimeError):
        return InMemoryHistory()
    return FileHistory(path)


class _Words(Completer):
    def __init__(self, repl: Repl) -> None:
        self._repl = repl

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        *before, typed = document.text_before_cursor.split(" ")
        words = self._repl.completions([word for word in before if word])
        return [Completion(word, -len(typed)) for word in words if word.startswith(typed) and word.isprintable()]
