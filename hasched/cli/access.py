"""`whoami`, `token`, `user` and `audit`: who may do what, and what admins did."""

from hasched.cli import views
from hasched.cli.output import note, print_fields, print_json, print_listing, print_outcome
from hasched.cli.parsing import Parser, count, lifetime, nonempty, run_action
from hasched.client import routes
from hasched.client.answers import AuditView, TokenView
from hasched.client.jobs import paged
from hasched.client.requests import PageQuery, TokenRequest
from hasched.client.submission import wire
from hasched.client.transport import Transport
from hasched.model.errors import Invalid

_TOKEN_EXAMPLE = "hasched token create --user ada --expires 90d\nhasched token create --role join --vouch --expires 1h"


def whoami(argv: list[str]) -> int:
    args = Parser("whoami", "Show who the cluster takes you for.", "hasched whoami", json=True).parse_args(argv)
    with Transport() as transport:
        me = routes.WHOAMI.call(transport)
    if args.json:
        print_json(me)
    else:
        known = [("user", me["user"]), ("role", me["role"]), ("token", me["token"])]
        more = [
            ("expires", views.moment(me["expires"])),
            ("vouched by", me["host"]),
            ("config", transport.config.source),
        ]
        print_fields([*known, *more])
    return 0


def token(argv: list[str]) -> int:
    return run_action("token", {"create": _create, "list": _list, "revoke": _revoke}, argv, _TOKEN_EXAMPLE, "list")


def _create(argv: list[str]) -> int:
    """Make a token, and print it this once."""
    parser = Parser("token create", "Make a token, and print it this once.", _TOKEN_EXAMPLE, json=True)
    add = parser.add_argument
    add("word", nargs="?", default="", metavar="USER", help="whose it is; by default yours")
    add("-u", "--user", default="", help="the same")
    roles = ("admin", "user", "viewer", "join", "backup")
    add("--role", choices=roles, default="user", help="a join token only enrolls workers, a backup token only backs up")
    add("--join", dest="role", action="store_const", const="join", help="short for --role join")
    add("--vouch", action="store_true", help="hosts that join with it may vouch for their users")
    add("--expires", type=lifetime, metavar="DURATION", help="how long it lasts; a join token, a day by default")
    add("--note", default="", metavar="TEXT")
    args = parser.parse_args(argv)
    if args.vouch and args.role != "join":
        raise Invalid("--vouch is for join tokens; add --role join")
    body: TokenRequest = {
        "user": args.user or args.word,
        "role": args.role,
        "lifetime": args.expires,
        "note": args.note,
        "vouch": args.vouch,
    }
    with Transport() as transport:
        made = routes.CREATE_TOKEN.call(transport, wire(body))
    if not args.json:
        until = f", until {views.moment(made['expires'])}" if made["expires"] else ""
        note(f"Token {made['id']} for {made['user']} ({made['role']}){until}. It is not shown again.")
    return print_outcome(made, made["secret"], args.json)


def _list(argv: list[str]) -> int:
    """List tokens, without their secrets."""

    def row(each: TokenView) -> dict[str, str]:
        role = each["role"] + ("+vouch" if each["vouch"] else "")
        return {
            "role": role,
            "parent": each.get("parent", ""),
            "created": views.moment(each["created"]),
            "expires": views.moment(each["expires"]) or "never",
        }

    args = Parser("token list", "List tokens, without their secrets.", "hasched token list", json=True).parse_args(argv)
    with Transport() as transport:
        answer = routes.TOKENS.call(transport)
    headers = ("id", "user", "role", "created", "expires", "parent", "note")
    print_listing(answer, answer["tokens"], headers, row, args.json)
    return 0


def _revoke(argv: list[str]) -> int:
    """End a token at once, and those made with it."""
    description = "End a token at once, and every token that was made with it."
    parser = Parser("token revoke", description, "hasched token revoke 5f3a9c01", json=True)
    parser.add_argument("id", type=nonempty, metavar="ID", help="as 'hasched token list' shows it")
    parser.add_argument("--keep-children", action="store_true", help="end only this one, as when replacing it (admins)")
    args = parser.parse_args(argv)
    with Transport() as transport:
        answer = routes.REVOKE_TOKEN.at(args.id).call(transport, query={"keep_children": args.keep_children})
    more = f", and {answer['children']} made with it" if answer.get("children") else ""
    return print_outcome(answer, f"revoked: {args.id}{more}", args.json)


def user(argv: list[str]) -> int:
    actions = {"lock": _lock, "unlock": _unlock, "locked": _locked}
    return run_action("user", actions, argv, "hasched user lock ada\nhasched user unlock ada", "locked")


def _lock(argv: list[str]) -> int:
    """Lock a user out, on hosts that vouch too."""
    description = "Lock a user out: revoke their tokens and all made with them, and let no host vouch for them."
    parser = Parser("user lock", description, "hasched user lock ada", json=True)
    parser.add_argument("user", type=nonempty, metavar="USER")
    args = parser.parse_args(argv)
    with Transport() as transport:
        answer = routes.LOCK.at(wire(args.user)).call(transport)
    if not args.json:
        note(f"Their jobs go on; `hasched cancel --user {args.user}` ends them.")
    return print_outcome(answer, f"locked out: {args.user}; tokens revoked: {answer['revoked']}", args.json)


def _unlock(argv: list[str]) -> int:
    """Let a user in again. Their tokens stay revoked."""
    parser = Parser(
        "user unlock", "Let a user in again. Their tokens stay revoked.", "hasched user unlock ada", json=True
    )
    parser.add_argument("user", type=nonempty, metavar="USER")
    args = parser.parse_args(argv)
    with Transport() as transport:
        answer = routes.UNLOCK.at(wire(args.user)).call(transport)
    return print_outcome(answer, f"not locked out: {args.user}", args.json)


def _locked(argv: list[str]) -> int:
    """List the users who are locked out."""
    args = Parser("user locked", "List the users who are locked out.", "hasched user locked", json=True).parse_args(
        argv
    )
    with Transport() as transport:
        answer = routes.LOCKS.call(transport)
    print_listing(answer, [{"user": name} for name in answer["users"]], ("user",), dict, args.json)
    return 0


def audit(argv: list[str]) -> int:
    parser = Parser("audit", "List what admins did, newest first.", "hasched audit --limit 20", json=True)
    parser.add_argument("--limit", type=count, default=100, metavar="N", help="at most this many (default 100)")
    args = parser.parse_args(argv)

    def fetch(query: PageQuery) -> tuple[list[AuditView], str | None]:
        page = routes.AUDIT.call(transport, query=query)
        return page["entries"], page["next"]

    with Transport() as transport:
        entries = list(paged(fetch, args.limit))
    headers = ("time", "user", "action", "detail")
    print_listing(
        {"entries": entries}, entries, headers, lambda entry: {"time": views.moment(entry["time"])}, args.json
    )
    return 0
