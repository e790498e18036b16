"""TOML that a person wrote: the one parser, and the checks whose errors name the key and the fix.

The cluster config, scenarios, node settings and the client config all come through here. `tomlrecords` applies these
checks by a record's types. The client calls them itself, since importing msgspec would add half to a `submit`.
"""

import os
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from json import dumps
from typing import Any, cast

from hasched.model.errors import Invalid, nearest
from hasched.model.text import decode_file, to_bytes

Document = dict[str, Any]
Key = tuple[str | int, ...]

MAX_FILE_BYTES = 1 << 20
MAX_KEY_PARTS = 32
"""The parser's time and memory grow with the square of a dotted key's parts."""
_NEXT_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""


def read_document(path: str | os.PathLike[str]) -> Document:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Invalid(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB; is it a file of settings?")
    return load_document(data, str(path))


def load_document(text: str | bytes, name: str) -> Document:
    clean = decode_file(text if isinstance(text, bytes) else to_bytes(text), name)
    if clean.count(".") >= MAX_KEY_PARTS and (long := re.search(f"(?:{_NEXT_PART}){{{MAX_KEY_PARTS}}}", clean)):
        line = clean.count("\n", 0, long.start()) + 1
        raise Invalid(f"{name} is nested too deeply: line {line} has a key of more than {MAX_KEY_PARTS} parts")
    try:
        return tomllib.loads(clean)
    except RecursionError:
        raise Invalid(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise Invalid(f"{name} is not valid TOML: {error}{_quote_line(clean, str(error))}") from None


def _quote_line(text: str, message: str) -> str:
    if not (found := re.search(r"at line (\d+)", message)):
        return ""
    line = text.split("\n")[int(found[1]) - 1].strip()
    if any(char.isspace() and not char.isascii() for char in line):
        return f": {line[:80]!r}; it has a special blank, as pasted text may, where TOML wants a plain one"
    unquoted = re.fullmatch(r"[\w.-]+\s*=\s*[^\"'\[{\s].*", line)
    return f": {line[:80]!r}" + ('; text goes in straight quotes, as in "5m"' if unquoted else "")


def typed_value(text: str) -> object:
    """A TOML value where the text is one, else the text, so that nobody has to quote words through a shell."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, str | int | float | list | dict) else text


def key_path(dotted: str) -> list[str]:
    """The words of a dotted key, or none if it is not one."""
    try:
        nested = tomllib.loads(f"{dotted} = 0")
    except (ValueError, RecursionError):
        return []
    path = []
    while isinstance(nested, dict) and len(nested) == 1:
        ((word, nested),) = nested.items()
        path.append(word)
    return path


def spell(key: Key) -> str:
    """A key as it would be written in the file. Positions in a list count from 1."""
    words = (f"[{part + 1}]" if isinstance(part, int) else "." + _spell_word(part) for part in key)
    return "".join(words).removeprefix(".")


def _spell_word(word: str) -> str:
    return word if re.fullmatch(r"[A-Za-z0-9_-]+", word) else dumps(word, ensure_ascii=False)


def refuse(key: Key, problem: str) -> Invalid:
    return Invalid(f"{spell(key)}: {problem}" if key else problem)


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts the file's name before any refusal from within."""
    try:
        yield
    except Invalid as error:
        raise Invalid(f"{source}: {error}") from None


def expect(value: object, kind: type, wanted: str, key: Key) -> Any:
    if type(value) is not kind:
        raise refuse(key, f"expected {wanted}, not {describe(value)}")
    return value


def describe(value: object) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return str(value).lower() if isinstance(value, bool) else repr(value)[:80] if isinstance(value, str) else str(value)


def table(value: object, key: Key) -> Document:
    return cast(Document, expect(value, dict, "a table", key))


def check_keys(given: Document, known: Collection[str], key: Key = ()) -> None:
    for name in given:
        if name not in known:
            raise refuse((*key, name), f"unknown key; {nearest(name.lower(), known)}")


def string(value: object, key: Key) -> str:
    return cast(str, expect(value, str, "text in quotes", key))


def array(value: object, key: Key, *, of_words: bool = False) -> list[object]:
    """Where it is a list of words, a lone word stands for a list of one."""
    if of_words and isinstance(value, str):
        if re.search(r"[,\s]", value):
            raise refuse(key, f'expected a list such as ["a", "b"], not {describe(value)}')
        return [value]
    wanted = f"a list of tables, each headed [[{spell(key)}]]" if isinstance(value, dict) else "a list"
    return cast(list[object], expect(value, list, wanted, key))
