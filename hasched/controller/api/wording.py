"""The decoder's complaints about types and bounds, in the words of somebody who writes JSON or a query string."""

import re

import msgspec
from msgspec import Struct

from hasched.controller.service.base import explain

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
    message = explain(error, kind)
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


def _number(text: str) -> str:
    digits = text.removesuffix(".0")
    return f"{int(digits):,}" if digits.lstrip("-").isdigit() else text
