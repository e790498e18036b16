"""`hasched shares`."""

from hasched.cli import views
from hasched.cli.output import print_json, print_table
from hasched.cli.parsing import Parser, nonempty
from hasched.client import routes
from hasched.client.transport import Transport


def main(argv: list[str]) -> int:
    parser = Parser(
        "shares",
        "Shows your share of the cluster beside your part of its recent usage, and what is left of your budgets.",
        "hasched shares\nhasched shares --all",
        json=True,
    )
    whose = parser.add_mutually_exclusive_group().add_argument
    whose("-u", "--user", type=nonempty, help="for this user")
    whose("-a", "--all", action="store_true", help="for every project and user")
    args = parser.parse_args(argv)
    with Transport() as transport:
        user = None if args.all else args.user or routes.WHOAMI.call(transport)["user"]
        answer = routes.SHARES.call(transport, query={"user": user})
    if args.json:
        print_json(answer)
        return 0
    rows, path = [], list[str]()
    for row in answer["shares"]:
        path[row["depth"] :] = [] if row["user"] else [row["project"]]
        rows.append(["/".join(path), row["user"], row["shares"], f"{row['share']:.1%}", f"{row['usage_part']:.1%}"])
    print_table(["project", "user", "shares", "share", "usage"], rows)
    if answer["budgets"]:
        print()
        print_table(
            ["budget", "for", "unit", "cap", "used", "kept", "left", "renews"],
            (
                [each["budget"], [f"{name}={value}" for name, value in each["instance"].items()] or "all", each["unit"]]
                + [_hours(hours) for hours in (each["cap"], each["used"], each["kept"], each["left"])]
                + [views.moment(each["until"]) or "never"]
                for each in answer["budgets"]
            ),
        )
    return 0


def _hours(hours: float) -> str:
    return f"{hours:.4f}" if 0 < hours < 0.1 else f"{hours:.2f}"
