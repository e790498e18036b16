"""Requests in and answers out: bounded reading, strict decoding with errors that name the fix, and JSON responses."""

import asyncio
import logging
from functools import cache
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct, inspect

from hasched.controller.api.wording import complaint
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service.base import STATUS, Refused, check_no_nul
from hasched.model.api import MAX_BODY, MAX_DEPTH, Error, Failure, Request
from hasched.model.errors import Invalid, nearest
from hasched.model.text import decode

log = logging.getLogger(__name__)

BODY_SECONDS = 30.0
RETRY_AFTER = "1"
MAX_MESSAGE = 4000
_JSON = {"Content-Type": "application/json", "Cache-Control": "no-store"}

encode = msgspec.json.Encoder().encode


def respond(answer: Struct, status: int = 200) -> web.Response:
    response = web.Response(body=encode(answer), status=status, headers=_JSON)
    if status == 503 or (isinstance(answer, Failure) and answer.error.code == "overloaded"):
        response.headers["Retry-After"] = RETRY_AFTER
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def describe(error: Exception) -> Error:
    if isinstance(error, Unavailable):
        return Error(code="unavailable", message=str(error), maybe_applied=error.maybe_applied)
    if not isinstance(error, Refused | Invalid):
        log.error("a request failed", exc_info=error)
        return Error(code="internal", message="the controller failed on this request; its log has the details")
    # Messages quote what the client sent, which may be long, or not valid Unicode.
    message = str(error)[:MAX_MESSAGE].encode("utf-8", "replace").decode()
    return Error(code=error.code if isinstance(error, Refused) else "invalid", message=message)


def failure(error: Exception) -> web.Response:
    described = describe(error)
    return respond(Failure(error=described), STATUS[described.code])


def too_large(most: int = MAX_BODY) -> Refused:
    return Refused("too_large", f"the request's body is over the limit of {most >> 20} MiB; send it in parts")


async def read_body(request: web.Request) -> bytes:
    try:
        if request.content.is_eof():
            return await request.read()
        async with asyncio.timeout(BODY_SECONDS):
            return await request.read()
    except TimeoutError:
        raise Refused("timeout", f"the request's body did not arrive within {BODY_SECONDS:g} s") from None
    except web.HTTPRequestEntityTooLarge:
        raise too_large() from None
    except (web.RequestPayloadError, ConnectionError):
        raise Invalid("the request's body was cut short or badly framed") from None


@cache
def _decoder(kind: type[Struct]) -> msgspec.json.Decoder[Struct]:
    return msgspec.json.Decoder(kind)


def decode_body(data: bytes, kind: type[Struct]) -> Struct:
    text = decode(data, "the body")
    try:
        body = _decoder(kind).decode(text or "{}")
    except msgspec.ValidationError as error:
        raise Invalid(complaint(error, kind)) from None
    except msgspec.DecodeError as error:
        problem = str(error).removeprefix("JSON is malformed: ")
        hint = "; JSON has no NaN or Infinity" if "NaN" in text or "Infinity" in text else ""
        raise Invalid(f"the body is not valid JSON: {problem}{hint}") from None
    except RecursionError:
        raise Invalid(f"the body is nested more than {MAX_DEPTH} deep") from None
    # JSON has one spelling for a NUL, so most bodies need no walk.
    if "\\u0000" in text:
        check_no_nul(body)
    return body


@cache
def query_fields(kind: type[Struct]) -> dict[str, inspect.Type]:
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.StructType)
    return {
        field.encode_name: field.type.type if isinstance(field.type, inspect.Metadata) else field.type
        for field in info.fields
    }


@cache
def _empty(kind: type[Struct]) -> Struct:
    return msgspec.convert({}, kind)


def decode_query(request: web.Request, kind: type[Struct]) -> Struct:
    """An empty value counts as not given, but for a flag, which it sets, and a filter, where it is refused."""
    try:
        if not request.query_string:
            return _empty(kind)
        return msgspec.convert(_query_values(request, kind), kind, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"in the query string, {complaint(error, kind, query=True)}") from None


def _query_values(request: web.Request, kind: type[Struct]) -> dict[str, Any]:
    fields, values = query_fields(kind), dict[str, Any]()
    for name, text in request.query.items():
        if name not in fields:
            raise Invalid(f"unknown query parameter {name[:80]!r}; {nearest(name[:80], fields)}")
        if "\0" in text:
            raise Invalid(f"the query parameter {name!r} holds a NUL byte")
        if isinstance(fields[name], inspect.BoolType):
            values[name] = text or True
        elif isinstance(fields[name], inspect.VarTupleType):
            # A job's name is free text, so a comma in it is not a separator.
            values.setdefault(name, []).extend(filter(None, [text] if name == "name" else text.split(",")))
        elif text:
            values[name] = text
    for name in kind.filters if issubclass(kind, Request) else ():
        if name in request.query and not values.get(name):
            raise Invalid(f"the query parameter {name!r} is empty; give it a value, or leave it out")
    return values
