"""Job scripts, and the directives at their top.

A directive is a line that starts with a dialect's marker, before the first command. Its words split as in a shell,
with nothing expanded, and an unquoted `#` starts a comment. Whatever looks like a directive and is not read as one
draws a warning, so that no request is dropped in silence.
"""

import re
import sys
from collections.abc import Sequence

from hasched.model.errors import Invalid
from hasched.model.text import decode_file
from hasched.options.native import NATIVE
from hasched.options.table import Dialect, Layer

MAX_SCRIPT_BYTES = 4 << 20
_MARKERS = ("#HASCHED", "#SBATCH", "#BSUB")
_LOOKALIKE = r"(?i)([\s\ufeff\u200b]*)(#HASCHED|#SBATCH|#BSUB|#PBS|#\$)(?=[\s:=-]|$)"
_PIECE = r"""\s+|#.*|"((?:[^"\\]|\\.)*)"|'([^']*)'|\\(.)|([^\s#"'\\]+)"""
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"


def read_input(path: str, most: int, what: str = "") -> tuple[str, bytes]:
    """The name for messages, and up to `most` + 1 bytes, of a file or of standard input for `-`."""
    name = "standard input" if path == "-" else path
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            return name, file.read(most + 1)
    except OSError as error:
        raise Invalid(f"cannot read {what}{name}: {error.strerror}") from None


def read_script(path: str) -> str:
    """The script at `path`, or on standard input for `-`, as clean text."""
    name, data = read_input(path, MAX_SCRIPT_BYTES, "the script ")
    text = decode_file(data[:MAX_SCRIPT_BYTES], name)
    if "\0" in text:
        raise Invalid(f"{name} is not a script: it holds NUL bytes, as a program or unmarked UTF-16 does")
    if len(data) > MAX_SCRIPT_BYTES:
        raise Invalid(f"{name} is larger than the {MAX_SCRIPT_BYTES >> 20} MiB that a script may be")
    if not text.strip():
        raise Invalid(f"the script in {name} is empty")
    # The kernel sees `#!` only in the first two bytes, and the script would silently go to another shell.
    return re.sub(r"\A[\s\ufeff]+(?=#! ?/)", "", text)


def read_directives(script: str, name: str, dialect: Dialect | None = None, *, pbs: bool = False) -> list[Layer]:
    """The layers that a script's directives give, the weakest first: Slurm's or LSF's, then our own.

    Without `dialect`, the first of Slurm's and LSF's that the script uses is read. Its layer sets `flavor`. With
    `pbs`, the dialect is Slurm's, and `#PBS` lines give a layer beneath it.
    """
    own = Layer()
    lines, strays = _find(script, (*_MARKERS, "#PBS") if pbs else _MARKERS)
    foreign = [line for line in lines if line[1] == "#PBS"]
    lines = [line for line in lines if line[1] != "#PBS"]
    dialect = dialect or _foreign(next((marker for _, marker, _ in lines if marker != NATIVE.marker), ""))
    readers = {dialect.marker: (dialect, Layer({"flavor": dialect.flavor}))} if dialect else {}
    readers[NATIVE.marker] = (NATIVE, own)
    for number, marker, text in lines:
        if marker in readers:
            _read_line(*readers[marker], text, f"{name}:{number}")
        elif dialect:
            strays.setdefault(f"{marker} lines are ignored, since {dialect.marker} is read", number)
    own.warnings += [f"{name}:{number}: {problem}" for problem, number in strays.items()]
    layers = [layer for _, layer in readers.values()]
    if foreign and dialect and not layers[0].settings.get("ignore_pbs"):
        layers.insert(0, _read_pbs(dialect, foreign, name))
    return layers


def _read_pbs(slurm: Dialect, lines: list[tuple[int, str, str]], name: str) -> Layer:
    from hasched.options.pbs import as_slurm

    layer = Layer()
    for number, _, text in lines:
        unread: list[str] = []
        try:
            slurm.scan(list(as_slurm(split_words(text), unread)), layer)
        except Invalid as error:
            raise Invalid(f"{name}:{number}: #PBS, read as {error}; --ignore-pbs skips such lines") from None
        layer.warnings += [f"{name}:{number}: #PBS {words} is ignored" for words in unread]
    return layer


def _find(script: str, markers: Sequence[str]) -> tuple[list[tuple[int, str, str]], dict[str, int]]:
    """The directives as (line, marker, text), and for each kind of look-alike the first line that has it."""
    lines = []
    strays: dict[str, int] = {}
    first_command = 0
    lookalike = re.compile(_LOOKALIKE)
    for number, line in enumerate(script.split("\n"), 1):
        found = lookalike.match(line)
        if not found:
            if not first_command and line.strip() and not line.lstrip().startswith("#"):
                first_command = number
        elif found[2].upper() not in markers:
            if not first_command:
                strays.setdefault(f"{found[2]} lines are ignored: they are for another scheduler", number)
        elif first_command:
            strays.setdefault(f"{found[2]} is ignored after the first command, in line {first_command}", number)
        elif found[1] or found[2] not in markers:
            strays.setdefault(f"ignored: a directive starts its line with {found[2].upper()}, in capitals", number)
        else:
            lines.append((number, found[2], line[found.end() :]))
    return lines, strays


def _foreign(marker: str) -> Dialect | None:
    """Each table is imported only for a script that uses it."""
    if marker == "#SBATCH":
        from hasched.options.slurm import SLURM

        return SLURM
    if marker == "#BSUB":
        from hasched.options.lsf import LSF

        return LSF
    return None


def _read_line(dialect: Dialect, layer: Layer, text: str, place: str) -> None:
    known = len(layer.warnings)
    try:
        _refuse_leftovers(dialect.scan(split_words(text), layer))
    except Invalid as error:
        raise Invalid(f"{place}: {error}") from None
    layer.warnings[known:] = [f"{place}: {warning}" for warning in layer.warnings[known:]]


def _refuse_leftovers(words: Sequence[str]) -> None:
    if words and words[0] in ("hetjob", "packjob"):
        raise Invalid(f"{words[0]} is not supported: use a compound request, like -R '1*{{...}} + 8*{{...}}'")
    if words:
        raise Invalid(f"{words[0]!r} is not an option; quote a value that has spaces, and start a comment with #")


def split_words(text: str) -> list[str]:
    words: list[str] = []
    piece, position, in_word = re.compile(_PIECE), 0, False
    while position < len(text):
        found = piece.match(text, position)
        if not found:
            raise Invalid("a directive cannot go on in the next line" if text[position] == "\\" else "a quote is open")
        position = found.end()
        if found.lastindex is None:
            in_word = False
            continue
        if found[4] and re.search(f"(^|=)[{_CURLY_QUOTES}]", found[4]):
            raise Invalid(f"{found[4]} has a typographic quote; type a plain \" or ' instead")
        part = re.sub(r'\\(["\\])', r"\1", found[1]) if found[1] else found[found.lastindex]
        words.append(words.pop() + part if in_word else part)
        in_word = True
    return words
