"""The decoder's complaints about types and bounds, in the words of somebody who writes JSON or a query string."""

import re

import msgspec
from msgspec import Struct, inspect

from hasched.model.errors import nearest

_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}
_FOUND = _TYPES | {"float": "a number with a decimal point"}
_BOUNDS = {">=": "of at least", "<=": "of at most", ">": "above", "<": "below"}
_MISSING = re.compile(r"missing field `(\w+)`\Z")
_MISMATCH = re.compile(
    r"(?:(?P<place>[\w.\[\]]+): )?expected `(?P<wanted>[^`]+)`"
    r"(?:, got `(?P<found>\w+)`|(?P<length> of length)? (?P<relation>[<>]=?) (?P<bound>[-+.e0-9]+))?"
)


def complaint(error: msgspec.ValidationError, kind: type[Struct], *, query: bool = False) -> str:
    """Names the field and what it takes. In a `query` string every value is text, and none can be null."""
    message = _placed(error, kind)
    if not (match := _MISMATCH.fullmatch(message)):
        return _MISSING.sub(r"missing field '\1'", message)
    place = match["place"] or "the body"
    if place.endswith("[...]"):
        place = f"a value in {place.removesuffix('[...]')}"
    types = [_TYPES.get(name, name) for name in match["wanted"].split(" | ") if not (query and name == "null")]
    expected = f"{place}: expected {' or '.join(types)}"
    if not match["relation"]:
        return expected if query or not match["found"] else f"{expected}, got {_FOUND.get(match['found'], 'null')}"
    if match["length"] and (match["relation"], match["bound"]) == (">=", "1"):
        return f"{place}: must not be empty"
    unit = (" characters" if match["wanted"] == "str" else " items") if match["length"] else ""
    return f"{expected} {_BOUNDS[match['relation']]} {_number(match['bound'])}{unit}"


def _placed(error: msgspec.ValidationError, kind: type[Struct]) -> str:
    """The library's message with the place first, and with the nearest valid word where one was unknown."""
    problem, _, path = str(error).rpartition(" - at `$") if " - at `$" in str(error) else (str(error), "", "")
    path = path.removesuffix("`")
    types = _types_at(inspect.type_info(kind), path)
    if problem.startswith("Object contains unknown field `"):
        word = problem.partition("`")[2][:-1][:80]
        fields = [field.encode_name for each in types if isinstance(each, inspect.StructType) for field in each.fields]
        problem = f"unknown field {word!r}; {nearest(word, fields)}"
    elif problem.startswith("Invalid enum value "):
        word = problem.removeprefix("Invalid enum value ").strip("'")[:80]
        words = [str(value) for each in types if isinstance(each, inspect.LiteralType) for value in each.values]
        problem = f"unknown value {word!r}; {nearest(word, words)}"
    else:
        problem = problem.replace("Object missing required", "missing").replace("Expected", "expected")
    return f"{path.removeprefix('.')}: {problem}" if path else problem


def _types_at(root: inspect.Type, path: str) -> list[inspect.Type]:
    types = _alternatives(root)
    for name in re.findall(r"\.(\w+)|\[[^]]*\]", path):
        inner: list[inspect.Type] = []
        for each in types:
            if isinstance(each, inspect.StructType):
                inner += [field.type for field in each.fields if field.encode_name == name]
            elif isinstance(each, inspect.VarTupleType):
                inner.append(each.item_type)
        types = [alternative for each in inner for alternative in _alternatives(each)]
    return types


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [alternative for each in kind.types for alternative in _alternatives(each)]
    return [kind]


def _number(text: str) -> str:
    digits = text.removesuffix(".0")
    return f"{int(digits):,}" if digits.lstrip("-").isdigit() else text
