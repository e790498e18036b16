"""Shell completion.

The scripts only pass the words typed so far to `hasched completion words`, which reads the candidates from each
command's own help. So they never go out of date, and they cover commands that other packages add.
"""

import io
import re
from contextlib import redirect_stderr, redirect_stdout, suppress

from hasched.cli.main import COMMANDS, added_commands, dispatch
from hasched.cli.parsing import Parser
from hasched.model.errors import Invalid

_SCRIPTS = {
    "bash": """\
_hasched() {
    mapfile -t COMPREPLY < <("$1" completion words "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _hasched hasched""",
    "zsh": """\
#compdef hasched
_hasched() {
    local -a found
    found=(${(f)"$(${words[1]} completion words "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( ${#found} )); then compadd -a found; else _files; fi
}
if [[ ${funcstack[1]} == _hasched ]]; then _hasched "$@"; else compdef _hasched hasched; fi""",
    "fish": """\
function __hasched_words
    set -l typed (commandline -opc)
    set -l current (commandline -ct)
    set -e typed[1]
    hasched completion words $typed "$current" 2>/dev/null; or __fish_complete_path "$current"
end
complete -c hasched -f -a '(__hasched_words)'""",
}
_EXAMPLE = """\
source <(hasched completion bash)
source <(hasched completion zsh)
hasched completion fish > ~/.config/fish/completions/hasched.fish"""


def main(argv: list[str]) -> int:
    if argv[:1] == ["words"]:
        found = candidates(argv[1:-1], argv[-1] if argv[1:] else "")
        print(*found, sep="\n", end="\n" if found else "")
        return 0 if found else 1
    parser = Parser("completion", "Print the completion script for a shell.", _EXAMPLE)
    parser.add_argument("shell", choices=list(_SCRIPTS))
    print(_SCRIPTS[parser.parse_args(argv).shell])
    return 0


def candidates(typed: list[str], current: str) -> list[str]:
    """What the word `current` could become after `typed`. None means that the shell should offer files."""
    return sorted({word for word in _vocabulary(typed, current) if word.startswith(current)})


def _vocabulary(typed: list[str], current: str) -> list[str]:
    if not typed or typed == ["help"]:
        return ["--help", "--version"] if current.startswith("-") else [*COMMANDS, *added_commands()]
    if "--" in typed:
        return []
    text = _help(typed[:1])
    listed = re.search(r"(?<!\w )\{([\w,-]+)\}|^usage: hasched \S+ \{([\w,-]+)\}", text)
    actions = (listed[1] or listed[2]).split(",") if listed else []
    if len(typed) > 1 and typed[1] in actions:
        text = _help(typed[:2])
    elif actions and len(typed) == 1 and not current.startswith("-"):
        return actions
    elif default := re.search(r"^  (\S+) .*\(the default\)$", text, re.MULTILINE):
        text = _help([typed[0], default[1]])
    if current.startswith("-"):
        rows = re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE)
        return [name for row in rows for name in re.findall(r"(?:^|, )(--?\w[\w-]*)", row)]
    choices = re.search(rf" {re.escape(typed[-1])} \{{?([a-z]+(?:[|,][a-z]+)+)", text) if typed[-1][:1] == "-" else None
    return re.split("[|,]", choices[1]) if choices else []


def _help(command: list[str]) -> str:
    with redirect_stdout(io.StringIO()) as text, redirect_stderr(io.StringIO()), suppress(SystemExit, Invalid):
        dispatch([*command, "--help"])
    return text.getvalue()
