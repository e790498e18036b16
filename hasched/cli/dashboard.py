"""`hasched dashboard`: a link that signs the browser in."""

from hasched.cli import parsing, views
from hasched.cli.output import note, print_json
from hasched.client.links import LIFETIME, dashboard_link
from hasched.client.transport import Transport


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
        link, token = dashboard_link(transport, options.lifetime, options.read_only)
    if options.json:
        print_json({"url": link, "user": token["user"], "role": token["role"], "expires": token["expires"]})
    else:
        print(link)
        who = f"{token['user']} ({token['role']})"
        note(f"it signs in as {who} until {views.moment(token['expires'])}; keep it to yourself")
    return 0
