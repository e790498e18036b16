"""A link that signs a browser in to the dashboard.

The link carries a token of its own, which soon expires. It stands in the fragment, which a browser never sends.
"""

from contextlib import suppress

from hasched.client import routes
from hasched.client.answers import NewToken
from hasched.client.errors import Unavailable
from hasched.client.transport import Transport

LIFETIME = 3600.0


def dashboard_link(transport: Transport, lifetime: float, read_only: bool) -> tuple[str, NewToken]:
    status, caller = routes.STATUS.call(transport), routes.WHOAMI.call(transport)
    role = "viewer" if read_only else caller["role"]
    token = routes.CREATE_TOKEN.call(transport, {"role": role, "lifetime": lifetime, "note": "dashboard"})
    advertised = next(each["url"] for each in status["controllers"] if each["name"] == status["leader"])
    return f"{_reachable(transport, advertised)}/#token={token['secret']}", token


def _reachable(transport: Transport, advertised: str) -> str:
    """Behind a port mapping, the address that a controller advertises is not the one that works from here."""
    for endpoint in transport.endpoints.all:
        with suppress(Unavailable):
            if not endpoint.path and transport.ask(endpoint, routes.READY.path).status == 200:
                return endpoint.url
    return advertised.rstrip("/")
