"""`sshare`: shares against usage.

`FairShare` is Slurm's classic factor: 1 with no usage, and 0.5 where usage equals the share.
"""

from collections import Counter
from typing import NamedTuple

from hasched.compat import reports, words
from hasched.compat.columns import print_lines
from hasched.compat.line import ONE_CLUSTER, CommandLine, connect, listed, named_cluster
from hasched.compat.slurm.accounts import Association, Site, print_filled
from hasched.options.table import Option, fixed, word_list


class Standing(NamedTuple):
    of: Association
    usage: float
    share_part: float
    """This and the next are among its siblings: the users and the accounts directly below the same one."""
    usage_part: float
    cluster_part: float
    cluster: str
    minutes: tuple[str, str]
    """Of its budgets: the caps, and the use."""


def _level(row: Standing) -> str:
    return f"{row.share_part / row.usage_part:.6f}" if row.usage_part else "inf"


FIELDS: reports.Fields[Standing] = {
    "Account": (-20, lambda row: row.of.account),
    "User": (10, lambda row: row.of.user),
    "Cluster": (10, lambda row: row.cluster),
    "Partition": (12, lambda _: ""),
    "RawShares": (10, lambda row: row.of.shares),
    "NormShares": (11, lambda row: f"{row.share_part:.6f}"),
    "RawUsage": (11, lambda row: round(row.usage)),
    "NormUsage": (11, lambda row: f"{row.cluster_part:.6f}"),
    "EffectvUsage": (13, lambda row: f"{row.usage_part:.6f}"),
    "FairShare": (10, lambda row: f"{2 ** (-row.usage_part / row.share_part):.6f}" if row.of.user else ""),
    "LevelFS": (10, _level),
    "GrpTRESMins": (30, lambda row: row.minutes[0]),
    "GrpTRESRaw": (30, lambda row: row.minutes[1]),
    "TRESRunMins": (30, lambda _: ""),
}
_USUAL = "Account User RawShares NormShares RawUsage EffectvUsage FairShare"
_LONG = "Account User RawShares NormShares RawUsage NormUsage EffectvUsage FairShare LevelFS GrpTRESMins TRESRunMins"

OPTIONS = [
    listed("-u --users NAMES", "these users; by default yourself", "users", words.users),
    Option("-a --all", "all users", fixed(everybody=True)),
    listed("-A --accounts NAMES", "these projects", "accounts"),
    Option("-U --Users", "no rows for the projects themselves", fixed(only_users=True)),
    listed("-o --format FIELDS", "columns, like `User,RawUsage%20`", "fields", word_list),
    Option("-l --long", "more columns", fixed(long=True)),
    Option("-e --helpformat", "lists the fields", fixed(list_fields=True)),
    *reports.OPTIONS,
    Option("-m --partition -v --verbose", "accepted: shares are not by queue"),
    ONE_CLUSTER,
]
VARIABLES = {"SLURM_CLUSTERS": "--clusters"}
_LINE = CommandLine("sshare [OPTIONS]", "sshare -a", OPTIONS)


def sshare(argv: list[str]) -> int:
    settings = _LINE.settings(argv, VARIABLES)
    if settings.get("list_fields"):
        print_lines(FIELDS)
        return 0
    columns = reports.columns(settings.get("fields") or (_LONG if "long" in settings else _USUAL).split(), FIELDS)
    with connect() as transport:
        named_cluster("sshare", transport, settings)
        site = Site(transport)
        rows = _standings(site)
    users = {*(site.users if "everybody" in settings else settings.get("users", [site.caller]))}
    users |= set() if "only_users" in settings else {""}
    shown = (
        row for row in rows if row.of.user in users and row.of.account in settings.get("accounts", [row.of.account])
    )
    print_filled(columns, shown, settings)
    return 0


def _usage(site: Site) -> Counter[tuple[str, str]]:
    """By account and user. An account's own, under the empty user, is the sum of all below it."""
    found = Counter[tuple[str, str]]()
    for row in site.standing["shares"]:
        if row["user"]:
            account = row["project"] if site.accounts else ""
            for key in ((account, row["user"]), *((name, "") for name in site.path(account))):
                found[key] += round(row["usage"])
    return found


def _standings(site: Site) -> list[Standing]:
    def parent(of: Association) -> str | None:
        return of.account if of.user else site.project(of.account).parent or None

    associations, usage, shares = site.associations(), _usage(site), Counter[str | None]()
    for each in associations:
        shares[parent(each)] += each.shares
    total = sum(amount for (_, user), amount in usage.items() if user) or 1
    rows = []
    for each in associations:
        used, above = usage[each.account, each.user], parent(each)
        siblings = total if above is None else usage[above, ""] or 1
        parts = each.shares / shares[above], used / siblings, used / total
        rows.append(Standing(each, used, *parts, site.cluster["name"], site.budget_minutes(each)))
    return rows
