"""The config's users and projects as Slurm's associations, for `sacctmgr` and `sshare`.

Tools ask which accounts a user may name, and take an empty list as leave to try any. A config without projects lets a
job name any, so its users have just the association with no account.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from hasched.client import routes
from hasched.client.transport import Transport
from hasched.compat import reports
from hasched.compat.columns import Column
from hasched.compat.line import own_name
from hasched.model.config import Config, Project, User
from hasched.model.lists import takes_in
from hasched.model.projects import NamedProjects, lineage, takes_in_project, users_of
from hasched.options.table import Settings

Row = TypeVar("Row")
_READ = ("groups", "users", "projects", "limits", "qos", "budgets")


class Association(NamedTuple):
    account: str
    user: str
    """Empty in the row of the account itself."""
    shares: int


class Site:
    def __init__(self, transport: Transport, also: Iterable[str] = ()) -> None:
        """The users are those that the config names, those with usage, the caller, and `also`."""
        whole = routes.CONFIG.call(transport)["config"]
        self.cluster, self.scheduler = whole["cluster"], whole["scheduler"]
        self.config = config = msgspec.convert({key: whole[key] for key in _READ if key in whole}, Config)
        self.named = NamedProjects(config)
        self.caller = own_name(transport)
        lists = (*config.groups.users.values(), *(project.users for project in config.projects.values()))
        listed = {
            name for names in lists for name in names if set(name).isdisjoint("*?[~") and not name.startswith("@")
        } - config.groups.users.keys()
        active = {row["user"] or "" for row in routes.USAGE.call(transport, query={"by": ["user"]})["rows"]}
        self.standing = routes.SHARES.call(transport)
        self.users = sorted({*config.users, *listed, *active, *self.standing["unix_groups"], *also, self.caller} - {""})
        self.accounts = sorted(self.named.names) if config.projects else []

    def user(self, name: str) -> User:
        return self.config.users.get(name, User())

    def project(self, name: str) -> Project:
        return self.config.projects.get(name, Project())

    def lists(self, names: tuple[str, ...], user: str) -> bool:
        """A user whose Unix groups the leader has never looked up is in none."""
        return bool(takes_in(names, self.config.groups.users, (user,), self.standing["unix_groups"].get(user)))

    def path(self, account: str) -> tuple[str, ...]:
        return lineage(account, self.config)[::-1]

    def budget_minutes(self, of: Association) -> tuple[str, str]:
        """The cap and the use of the budgets that count just this association's jobs, as Slurm writes resources."""
        least: dict[str, tuple[float, float]] = {}
        for name, budget in self.config.budgets.items():
            mine = {"user": of.user, "project": of.account}
            by_user = ("user" in budget.per and self.lists(budget.users, of.user)) or budget.users == (of.user,)
            by_project = "project" in budget.per and takes_in_project(budget.projects, self.config, of.account)
            by_project = by_project or budget.projects == (of.account,)
            if of.user:
                own = by_user and takes_in_project(budget.projects, self.config, of.account)
            else:
                own = by_project and not budget.users and "user" not in budget.per
            if not own or budget.queues or "queue" in budget.per:
                continue
            rows = [
                row
                for row in self.standing["budgets"]
                if row["budget"] == name and row["instance"].items() <= mine.items()
            ]
            for unit, tres in (("cpu_hours", "cpu"), ("gpu_hours", "gres/gpu")):
                if (cap := getattr(budget, unit)) is not None:
                    found = cap, sum(row["used"] for row in rows if row["unit"] == unit)
                    least[tres] = min(found, least.get(tres, found))
        caps, used = (",".join(f"{tres}={round(60 * pair[at])}" for tres, pair in least.items()) for at in (0, 1))
        return caps, used

    def accounts_of(self, user: str) -> list[str]:
        own = [name for name in self.accounts if self.lists(users_of(name, self.config), user)]
        return own if own and self.user(user).project else ["", *own]

    def associations(self) -> list[Association]:
        """In the order of the tree, each account led by its own row."""
        found = [Association(name, "", self.project(name).shares) for name in self.accounts]
        found += (
            Association(name, user, self.user(user).shares) for user in self.users for name in self.accounts_of(user)
        )
        return sorted(found, key=lambda each: (self.path(each.account), each.user))

    def qos_of(self, user: str) -> list[str]:
        return sorted({"normal", *(name for name, qos in self.config.qos.items() if self.lists(qos.users, user))})


def print_filled(columns: Sequence[Column[Row]], rows: Iterable[Row], settings: Settings) -> None:
    """Without the rows that would be blank, which a tool would take for an account with an empty name."""
    filled = (row for row in rows if any(column.field.value(row) != "" for column in columns))
    reports.print_report(columns, filled, settings)
