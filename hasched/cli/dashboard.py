"""`hasched dashboard`: a link that signs the browser in.

The link carries a token of its own, which soon expires. It stands in the fragment, which a browser never sends.
"""

from contextlib import suppress

from hasched.cli import parsing, views
from hasched.cli.output import note, print_json
from hasched.client import routes
from hasched.client.errors import Unavailable
from hasched.client.transport import Transport

LIFETIME = 3600.0


def main(argv: list[str]) -> int:
    parser = parsing.Parser(
        "dashboard",
        "Print a link that opens the dashboard, signed in.",
        "hasched dashboard --read-only --for 8h",
        json=True,
    )
    parser.add_argument(
        "--for",
        dest="lifetime",
        type=parsing.lifetime,
        default=LIFETIME,
        metavar="TIME",
        help="how long the link works (default: 1h)",
    )
    parser.add_argument("--read-only", action="store_true", help="sign in as a viewer, as for a screen on the wall")
    options = parser.parse_args(argv)
    with Transport() as transport:
        status, caller = routes.STATUS.call(transport), routes.WHOAMI.call(transport)
        role = "viewer" if options.read_only else caller["role"]
        token = routes.CREATE_TOKEN.call(transport, {"role": role, "lifetime": options.lifetime, "note": "dashboard"})
    advertised = next(each["url"] for each in status["controllers"] if each["name"] == status["leader"])
    link = f"{_reachable(transport, advertised)}/#token={token['secret']}"
    if options.json:
        print_json({"url": link, "user": token["user"], "role": role, "expires": token["expires"]})
    else:
        print(link)
        note(f"it signs in as {token['user']} ({role}) until {views.moment(token['expires'])}; keep it to yourself")
    return 0


def _reachable(transport: Transport, advertised: str) -> str:
    """Behind a port mapping, the address that a controller advertises is not the one that works from here."""
    for endpoint in transport.endpoints.all:
        with suppress(Unavailable):
            if not endpoint.path and transport.ask(endpoint, routes.READY.path).status == 200:
                return endpoint.url
    return advertised.rstrip("/")
