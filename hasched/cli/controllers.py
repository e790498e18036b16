"""`hasched controllers`: list the controllers of a running cluster, and add or remove one."""

from hasched.cli import views
from hasched.cli.output import note, print_json, print_table
from hasched.cli.parsing import Parser, nonempty, run_action
from hasched.client import routes
from hasched.client.answers import ControllerView
from hasched.client.transport import Transport
from hasched.model.text import printable

_EXAMPLE = "hasched controllers\nhasched controllers add c4=ctl4.example.org\nhasched controllers remove c2"


def main(argv: list[str]) -> int:
    return run_action("controllers", {"list": _list, "add": _add, "remove": _remove}, argv, _EXAMPLE, "list")


def _list(argv: list[str]) -> int:
    """List the controllers."""
    args = Parser("controllers list", "List the controllers.", "hasched controllers", json=True).parse_args(argv)
    with Transport() as transport:
        answer = routes.CONTROLLERS.call(transport)
    if args.json:
        print_json(answer)
        return 0
    keys = ("name", "role", "lag", "version", "url", "raft", "link")
    print_table(keys, ([member.get(key) for key in keys] for member in answer["controllers"]))
    note(_tolerance(answer["controllers"]))
    return 0


def _add(argv: list[str]) -> int:
    """Add a controller, and print the command that its host joins with."""
    from hasched.deploy.bootstrap import parse_members

    parser = Parser(
        "controllers add",
        "Add a controller, and print the command that its host joins with.\n"
        "It gets no vote until it has caught up, so the cluster is none the weaker meanwhile.",
        "hasched controllers add c4=ctl4.example.org",
        json=True,
    )
    parser.add_argument("member", metavar="NAME=HOST[:PORT]", help="it takes PORT (default: 7700) and the next two")
    args = parser.parse_args(argv)
    ((name, at),) = parse_members([args.member]).items()
    with Transport() as transport:
        members = routes.CONTROLLERS.call(transport)["controllers"]
        added = routes.ADD_CONTROLLER.call(transport, {"name": name, "url": at.url, "raft": at.raft, "link": at.link})
    urls = " ".join(member["url"] for member in members if member["role"] in ("leader", "follower"))
    command = f"hasched join {urls} --token {added['secret']}"
    if args.json:
        print_json({**added, "command": command})
    else:
        note(f"Added {name}. Run this on its host by {views.moment(added['expires'])}, and then start it there:")
        print(printable(command))
    return 0


def _remove(argv: list[str]) -> int:
    """Remove a controller, dead or alive."""
    parser = Parser(
        "controllers remove",
        "Remove a controller, dead or alive. A leader hands over first. The removed one stops, and cannot come back.",
        "hasched controllers remove c2",
        json=True,
    )
    parser.add_argument("name", type=nonempty, metavar="NAME")
    args = parser.parse_args(argv)
    with Transport() as transport:
        before = routes.CONTROLLERS.call(transport)["controllers"]
        left = [member for member in before if member["name"] != args.name]
        # The client's config may name only the one that is about to go.
        transport.endpoints.add(member["url"] for member in left)
        answer = routes.REMOVE_CONTROLLER.at(args.name).call(transport)
    if args.json:
        print_json(answer)
    else:
        print(f"Removed {printable(args.name)}. Delete its folder, which holds the CA's key. {_tolerance(left)}")
    return 0


def _tolerance(members: list[ControllerView]) -> str:
    voters = [member for member in members if member["role"] != "joining"]
    working = sum(member["role"] in ("leader", "follower") for member in voters)
    spare = max(0, working - len(voters) // 2 - 1)
    return f"Voting: {working} of {len(voters)}. The cluster outlives the loss of {spare or 'none'} of them."
