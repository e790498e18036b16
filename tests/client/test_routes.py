"""The client's routes and types are those of the controller."""

import re
from pathlib import Path
from typing import Any, TypedDict, get_args, get_type_hints

import msgspec
import pytest
from msgspec import inspect

import hasched
from hasched.client import answers, requests, routes
from hasched.controller.api.table import ROUTES
from hasched.model.api import events
from hasched.model.commands import Action
from hasched.model.jobs import JobSpec

PACKAGE = Path(hasched.__file__).parent
SERVED = {(route.method, route.path): route for route in ROUTES}
TYPES = get_type_hints(routes, localns={"answers": answers, "requests": requests})
NAMES = [name for name, value in vars(routes).items() if isinstance(value, routes.ClientRoute)]
OBJECTS = (inspect.StructType, inspect.TypedDictType)
LISTS = (inspect.ListType, inspect.VarTupleType)


def choices(kind):
    if isinstance(kind, inspect.Metadata):
        return choices(kind.type)
    return [one for each in kind.types for one in choices(each)] if isinstance(kind, inspect.UnionType) else [kind]


def misfits(sent, taken, way, path="$"):
    """Where a value of the type `sent` is none of `taken`. `way` is `answer`, `body` or `query`."""
    for one in choices(sent):
        if way == "query" and isinstance(one, inspect.NoneType):
            continue
        problems = [list(misfits_of_one(one, other, way, path)) for other in choices(taken)]
        yield from max(problems, key=lambda found: len(found[0])) if all(problems) else ()


def misfits_of_one(sent, taken, way, path):
    if isinstance(sent, OBJECTS) and isinstance(taken, OBJECTS):
        ours, theirs = ({field.encode_name: field for field in each.fields} for each in (sent, taken))
        # The client may pass over a field of an answer, and leave out one of a request that has a default.
        needed = theirs if way == "answer" else {*ours, *(name for name in theirs if theirs[name].required)}
        for name in needed:
            if name in ours and name in theirs:
                yield from misfits(ours[name].type, theirs[name].type, way, f"{path}.{name}")
            else:
                yield f"{path}.{name} is on one side only"
    elif isinstance(sent, LISTS) and isinstance(taken, LISTS):
        yield from misfits(sent.item_type, taken.item_type, way, f"{path}[]")
    elif isinstance(sent, inspect.DictType) and isinstance(taken, inspect.DictType):
        yield from misfits(sent.value_type, taken.value_type, way, f"{path}[]")
    elif not plain_fit(sent, taken, way):
        yield f"{path} differs"


def plain_fit(sent, taken, way):
    match sent, taken:
        case inspect.AnyType(), inspect.StructType() if taken.cls is JobSpec:
            return True  # As in a submit, the controller checks its fields.
        case inspect.LiteralType(), inspect.LiteralType():
            return set(sent.values) <= set(taken.values)
        case inspect.StrType(), inspect.LiteralType():
            return way != "answer"  # A user's word, which the controller checks.
        case (inspect.LiteralType(), inspect.StrType()) | (inspect.IntType(), inspect.FloatType()):
            return True
    return type(sent) is type(taken)


def compare(sent, taken, way):
    return list(misfits(inspect.type_info(sent), inspect.type_info(taken), way))


@pytest.mark.parametrize("name", NAMES)
def test_the_controller_serves_the_route_with_these_types(name):
    route, (query, body, answer) = getattr(routes, name), get_args(TYPES[name])
    for path in {route.path.replace("{action}", action) for action in get_args(Action)}:
        served = SERVED[route.method, path]
        assert route.reads == served.reads
        assert (body is None) == (served.body is None) or body is bytes
        assert (answer is bytes) == isinstance(served.answer, str)
        assert not query or compare(query, served.query, "query") == []
        assert body in (None, bytes) or compare(body, served.body, "body") == []
        assert answer is bytes or compare(served.answer, answer, "answer") == []


@pytest.mark.parametrize("name", ["JobEvent", "WorkerEvent", "ConfigEvent"])
def test_the_events_have_these_types(name):
    assert compare(getattr(events, name), getattr(answers, name), "answer") == []


@pytest.mark.parametrize(
    ("ours", "way", "problem"),
    [
        ({"ids": list[str]}, "answer", "$.ids[] differs"),
        ({"count": int}, "answer", "$.count is on one side only"),
        ({"next": str}, "answer", "$.next differs"),
        ({"next": str}, "body", "$.ids is on one side only"),
        ({"ids": list[int], "more": Any}, "body", "$.more is on one side only"),
    ],
)
def test_a_difference_is_noticed(ours, way, problem):
    theirs = msgspec.defstruct("Theirs", [("ids", tuple[int, ...]), ("next", str | None, None)])
    pair = (TypedDict("Ours", ours), theirs)
    assert compare(*(reversed(pair) if way == "answer" else pair), way) == [problem]


def test_no_command_spells_a_path():
    folders = ("cli", "client", "compat", "console", "deploy")
    files = [file for folder in folders for file in (PACKAGE / folder).rglob("*.py")]
    assert [file.name for file in files if re.search(r"""["']/v1/""", file.read_text())] == ["routes.py"]


def test_the_dashboard_calls_routes_that_are_served():
    scripts = "".join(file.read_text() for file in (PACKAGE / "web").glob("*.js"))
    calls = set(re.findall(r"""(?<![.\w])(get|post|request)\(["`]([^"`]+)""", scripts))
    assert len(calls) > 10
    for verb, path in calls:
        assert ("POST" if verb == "post" else "GET", f"/v1/{path.replace('$', '')}") in SERVED
