"""The OpenAPI document, made from the route table and the types that it names."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from hasched.controller.api.route import Route
from hasched.model.api import Failure
from hasched.model.api.cluster import Health, NoLeader
from hasched.model.api.events import ConfigEvent, JobEvent, WorkerEvent
from hasched.version import __version__

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_EVENTS = (JobEvent, WorkerEvent, ConfigEvent)
_DESCRIPTION = "Memory is in MiB, durations are in seconds, and points in time are in seconds since the epoch."
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A request that is repeated under the same key takes effect once, and gets its first answer.",
    "schema": {"type": "string", "minLength": 1, "maxLength": 256},
}


def document(routes: Sequence[Route]) -> Schema:
    named = [kind for route in routes for kind in (route.body, route.answer) if isinstance(kind, type)]
    types = list(dict.fromkeys([*named, *_EVENTS, Failure, NoLeader]))
    references, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Schema] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "hasched", "version": __version__, "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, schemas: dict[Any, Schema]) -> Schema:
    answer = {route.answer: {}} if isinstance(route.answer, str) else _json(schemas[route.answer])
    operation: Schema = {
        "operationId": "_".join(re.findall(r"[a-z0-9]+", f"{route.method.lower()} {route.path.removeprefix('/v1')}")),
        "summary": route.summary,
        "x-role": route.access,
        "security": [] if route.access == "public" else [{"token": []}],
        "parameters": [*_path_parameters(route), *_query_parameters(route), *([_KEY] if route.writes else [])],
        "responses": {
            "200": {"description": "Success.", "content": answer},
            "default": {"description": "Refused or unavailable.", "content": _json(schemas[Failure])},
        },
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": _json(schemas[route.body])}
    if unready := {"/v1/status": NoLeader, "/readyz": Health}.get(route.path):
        operation["responses"]["503"] = {"description": "This member's own view.", "content": _json(schemas[unready])}
    return operation


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _path_parameters(route: Route) -> list[Schema]:
    names = re.findall(r"{(\w+)}", route.path)
    return [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]


def _query_parameters(route: Route) -> list[Schema]:
    if route.query is None:
        return []
    schema = msgspec.json.schema(route.query)["$defs"][route.query.__name__]
    return [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": field}
        for name, field in schema["properties"].items()
    ]
