"""`sacctmgr show`: users, projects, QoS and limits from the config, which only `hasched config` changes."""

import re
from collections.abc import Callable
from typing import NamedTuple

from hasched.client import routes
from hasched.client.transport import Transport
from hasched.compat import reports
from hasched.compat.columns import size, span
from hasched.compat.line import CommandLine, UsageError, connect, names
from hasched.compat.slurm.accounts import Association, Site, print_filled
from hasched.model.errors import nearest
from hasched.model.projects import takes_in_project
from hasched.options.table import Option, fixed, word_list

Row = dict[str, object]

_WIDTHS = {
    "Cluster": 10,
    "Account": 10,
    "User": 10,
    "Partition": 10,
    "Share": 9,
    "Priority": 10,
    "QOS": 20,
    "Def QOS": 9,
    "Def Acct": 10,
    "Admin": 9,
    "Descr": 20,
    "Org": 20,
    "Name": 10,
    "Type": 8,
    "ID": 6,
    "Par Name": 10,
    "Flags": 40,
    "ControlHost": 15,
    "ControlPort": 12,
    "RPC": 5,
    "GraceTime": 10,
    "Preempt": 10,
    "PreemptMode": 11,
    "GrpJobs": 7,
    "GrpTRES": 13,
    "GrpSubmit": 9,
    "GrpWall": 11,
    "GrpTRESMins": 13,
    "GrpTRESRunMins": 13,
    "MaxJobs": 7,
    "MaxTRES": 13,
    "MaxTRESPerNode": 14,
    "MaxSubmit": 9,
    "MaxWall": 11,
    "MaxTRESMins": 13,
    "MaxNodes": 8,
    "MaxCPUs": 8,
    "MaxTRESPU": 13,
    "MaxJobsPU": 9,
    "MaxSubmitPU": 11,
    "MinTRES": 13,
    "UsageFactor": 11,
}
_ALIASES = {
    "defaultaccount": "DefAcct",
    "defaultqos": "DefQOS",
    "fairshare": "Share",
    "description": "Descr",
    "organization": "Org",
    "adminlevel": "Admin",
    "parentname": "ParName",
    "qoslevel": "QOS",
    "accounts": "Account",
    "maxwallduration": "MaxWall",
    "maxwalldurationperjob": "MaxWall",
    "maxsubmitjobs": "MaxSubmit",
    "maxtresperuser": "MaxTRESPU",
    "maxjobsperuser": "MaxJobsPU",
    "maxsubmitjobsperuser": "MaxSubmitPU",
    "maxtresperjob": "MaxTRES",
    "grpsubmitjobs": "GrpSubmit",
    "users": "User",
}
_LIMITS = "GrpJobs GrpTRES GrpSubmit GrpWall GrpTRESMins MaxJobs MaxTRES MaxTRESPerNode MaxSubmit MaxWall MaxTRESMins"
_TRES = {"cpus": "cpu", "mem": "mem", "gpus": "gres/gpu"}
_CONDITIONS = {"user": "User", "account": "Account", "cluster": "Cluster", "partition": "Partition", "name": ""}


def _caps(site: Site, user: str, account: str) -> Row:
    """The limits that count just this association's jobs. `hasched limits` shows all."""
    caps: dict[str, float] = {}
    for limit in site.config.limits.values():
        if user:
            own = "user" in limit.per or limit.users == (user,)
            own = own and site.lists(limit.users, user) and takes_in_project(limit.projects, site.config, account)
        else:
            own = (limit.per == ("project",) or (limit.projects == (account,) and not limit.per)) and not limit.users
            own = own and takes_in_project(limit.projects, site.config, account)
        if own and not (limit.queues or limit.hosts) and {"user", "project"} >= set(limit.per):
            caps |= {
                name: min(cap.value, caps.get(name, cap.value)) for name, cap in limit.caps.items() if not cap.percent
            }
    shown = {name: size(cap) if name == "mem" else f"{cap:.15g}" for name, cap in caps.items()}
    tres = ",".join(f"{_TRES[name]}={shown[name]}" for name in _TRES if name in shown)
    return {"GrpTRES": tres, "MaxJobs" if user else "GrpJobs": shown.get("jobs", "")}


def _association(site: Site, account: str, user: str, shares: int) -> Row:
    row: Row = {"Cluster": site.cluster["name"], "Account": account, "User": user, "Share": shares}
    row["Par Name"] = "" if user else site.project(account).parent or "root"
    row["GrpTRESMins"] = site.budget_minutes(Association(account, user, shares))[0]
    return (
        row
        | {"QOS": ",".join(site.qos_of(user)), "Def Acct": user and site.user(user).project}
        | _caps(site, user, account)
    )


def _associations(_: Transport, site: Site, __: bool) -> list[Row]:
    return [_association(site, *each) for each in site.associations()]


def _users(transport: Transport, site: Site, associated: bool) -> list[Row]:
    """Only the caller's own role is known."""
    level = "Administrator" if routes.WHOAMI.call(transport)["role"] == "admin" else "None"
    rows = _associations(transport, site, True) if associated else []
    rows = rows or [{"User": user, "Def Acct": site.user(user).project} for user in site.users]
    rows.sort(key=lambda row: str(row["User"]))
    return [row | {"Name": row["User"], "Admin": level * (row["User"] == site.caller)} for row in rows if row["User"]]


def _accounts(transport: Transport, site: Site, associated: bool) -> list[Row]:
    rows = (row for row in _associations(transport, site, True) if row["Account"] and (associated or not row["User"]))
    return [row | dict.fromkeys(("Name", "Descr", "Org"), row["Account"]) for row in rows]


def _qos(transport: Transport, site: Site, _: bool) -> list[Row]:
    longest = {queue["name"]: queue["max_time"] for queue in routes.QUEUES.call(transport)["queues"]}
    rows: dict[str, Row] = {"normal": {"Priority": 0}}
    for name, qos in site.config.qos.items():
        rows[name] = {"Priority": qos.priority, "MaxWall": span(longest.get(qos.queue), endless="")}
    return [{"Name": name, "UsageFactor": "1.000000"} | row for name, row in rows.items()]


def _clusters(transport: Transport, site: Site, _: bool) -> list[Row]:
    name, leader = site.cluster["name"], routes.STATUS.call(transport)["leader"]
    return [
        {"Cluster": name, "Name": name, "ControlHost": leader, "Share": 1, "QOS": ",".join(site.qos_of(site.caller))}
    ]


def _resources(transport: Transport, _: Site, __: bool) -> list[Row]:
    counted = (each for each in routes.RESOURCES.call(transport)["resources"] if each["kind"] == "counted")
    kinds = [("cpu", ""), ("mem", ""), ("node", ""), ("gres", "gpu")]
    kinds += [("license" if each["scope"] == "shared" else "gres", each["name"]) for each in counted]
    return [{"Type": kind, "Name": name} for kind, name in kinds]


class _Entity(NamedTuple):
    rows: Callable[[Transport, Site, bool], list[Row]]
    usual: str
    associated: str = ""
    """The further columns with `withassoc`."""


ENTITIES = {
    "associations": _Entity(_associations, f"Cluster Account User Partition Share Priority {_LIMITS} QOS DefQOS"),
    "users": _Entity(_users, "User DefAcct Admin", "Cluster Account Partition Share Priority MaxJobs QOS DefQOS"),
    "accounts": _Entity(_accounts, "Account Descr Org", f"Cluster ParName User Share Priority {_LIMITS} QOS DefQOS"),
    "qos": _Entity(_qos, "Name Priority GraceTime Preempt PreemptMode Flags UsageFactor GrpTRES MaxTRES MaxWall"),
    "clusters": _Entity(_clusters, "Cluster ControlHost ControlPort RPC Share QOS DefQOS"),
    "tres": _Entity(_resources, "Type Name ID"),
}
OPTIONS = [
    *reports.OPTIONS,
    Option("-s --associations", "users and accounts with their associations", fixed(associated=True)),
    Option("-i --immediate -r --readonly -Q --quiet -v --verbose", "accepted: nothing is changed"),
]
_LINE = CommandLine(
    f"sacctmgr [OPTIONS] show ({' | '.join(ENTITIES)}) [NAME] [KEY=VALUE...]",
    "sacctmgr -nP show assoc user=$USER format=Account,QOS",
    OPTIONS,
    mixed=True,
)


def sacctmgr(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    if len(given) < 2 or given[0].lower() not in ("list", "show"):
        raise UsageError(f"only 'show' is supported, of {', '.join(ENTITIES)}; 'hasched config' changes them")
    kind = next((name for name in ENTITIES if len(given[1]) > 1 and name.startswith(given[1].lower())), None)
    if kind is None:
        raise UsageError(f"{given[1]!r} cannot be shown; {nearest(given[1], ENTITIES)}")
    fields, wanted, associated = _read(given[2:], "User" if kind == "associations" else "Name")
    entity, associated = ENTITIES[kind], associated or layer.settings.get("associated", False)
    table: reports.Fields[Row] = {title: (width, _cell(title)) for title, width in _WIDTHS.items()}
    columns = reports.columns(fields or f"{entity.usual} {entity.associated * associated}".split(), table)
    with connect() as transport:
        site = Site(transport, filter(_has_login, wanted.get("Name" if kind == "users" else "User", ())))
        rows = entity.rows(transport, site, associated)
    picked = (row for row in rows if all(row.get(key, values[0]) in values for key, values in wanted.items()))
    print_filled(columns, picked, layer.settings)
    return 0


def _has_login(user: str) -> bool:
    from hasched.compat.words import uid

    return uid(user) != uid("")


def _cell(title: str) -> Callable[[Row], object]:
    return lambda row: row.get(title, "")


def _read(words: list[str], bare: str) -> tuple[list[str], dict[str, list[str]], bool]:
    """The fields, the values wanted of each column, and whether with associations. A lone name is of `bare`."""
    fields, wanted, associated = list[str](), dict[str, list[str]](), False
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lower()
        if not equals and key in ("where", "withassoc", "tree", "withdeleted", "withcoord", "wopl", "woplimits"):
            associated |= key == "withassoc"
        elif equals and key == "format":
            fields += (
                re.sub(r"^[^%]*", lambda name: _ALIASES.get(name[0].lower(), name[0]), each)
                for each in word_list(value)
            )
        elif not equals or key.removesuffix("s") in _CONDITIONS:
            column = _CONDITIONS[key.removesuffix("s")] if equals else ""
            wanted.setdefault(column or bare, []).extend(names(value if equals else word) or ["\0"])
        else:
            raise UsageError(f"{key!r} is no condition here; {nearest(key, [*_CONDITIONS, 'format'])}")
    return fields, wanted, associated
