"""Plain connections to a local cluster's ports, for what the real client would hide or never send."""

import http.client
import json
import tomllib
from contextlib import closing, contextmanager
from functools import cache

from hasched.node import pki

_context = cache(pki.client_context)


@cache
def _member(folder, name):
    return tomllib.loads((folder / name / "controller.toml").read_text())["members"][name]


def connect(cluster, name, certificate=None):
    """To the API port of a controller, or with a node's folder to its link port."""
    member = _member(cluster.dir, name)
    if certificate:
        return http.client.HTTPSConnection(member["link"], context=_context(certificate), timeout=30)
    return http.client.HTTPConnection(member["url"].removeprefix("http://"), timeout=30)


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"}


def exchange(connection, method, path, body=None, headers=None):
    """The status, and the answer if it is JSON. Any other is left unread, since it may never end."""
    connection.request(method, path, None if body is None else json.dumps(body), headers or {})
    response = connection.getresponse()
    if response.headers.get_content_type() == "application/json":
        return response.status, json.load(response)
    connection.close()
    return response.status, None


def ask(cluster, name, method, path, headers=None, certificate=None):
    with closing(connect(cluster, name, certificate)) as connection:
        return exchange(connection, method, path, headers=headers)


@contextmanager
def event_stream(cluster, name, query="", headers=None):
    """An iterator of (id, kind, data), which ends with the stream."""
    with closing(connect(cluster, name)) as connection:
        connection.request("GET", f"/v1/events?{query}", headers=bearer(cluster.token) | (headers or {}))
        response = connection.getresponse()
        assert response.status == 200, response.read()
        yield _events(response)


def _events(response):
    fields = {}
    for line in response:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if name:
            fields[name] = value
        elif "event" in fields:
            yield fields["id"], fields.pop("event"), json.loads(fields["data"])
