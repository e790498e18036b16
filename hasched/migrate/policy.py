"""The settings of the whole cluster: timeouts, licences, mail, and the order of jobs."""

import re

from hasched.migrate import values
from hasched.migrate.draft import Draft
from hasched.migrate.notes import Fate, Ledger, Record, Setting
from hasched.model.config import Cluster
from hasched.model.errors import Invalid
from hasched.model.mailtypes import DOMAIN
from hasched.model.tomlrecords import write_duration

KILL_WAIT = 30
"""Slurm's default."""
_RIVALS_OF_FAIR_SHARE = ("priorityweightage", "priorityweightjobsize", "priorityweightassoc")
_UNSAID = {
    "SelectType": "jobs share hosts, where Slurm before 23.11 gave each job whole ones; for those, ask --exclusive",
    "SelectTypeParameters": "a job gets threads, not cores, and is ended beyond the memory that it asks for",
    "PriorityType": "Slurm then went by submission alone; for that, scheduler.picker must be 'priority'",
    "MailProg MailDomain": "no mail is sent; name an SMTP server in [mail] (docs/operators/notifications.md)",
}
"""Where Slurm's default is not ours, though no line is there to say it."""


def weight(settings: Record, key: str) -> int:
    """Of a priority factor. It settles nothing, since no weight is carried over as such."""
    return int(settings[key].value) if key in settings and re.fullmatch("[0-9]{1,10}", settings[key].value) else 0


def flags(settings: Record, key: str) -> set[str]:
    return set(values.words(settings[key].value.lower())) if key in settings else set()


def carry_policy(settings: Record, draft: Draft, ledger: Ledger) -> None:
    cluster = draft.table("cluster")
    if name := ledger.take(settings.get("clustername"), values.name):
        cluster["name"] = name.lower()
    grace = ledger.take(settings.get("killwait"), values.number)
    cluster["kill_grace"] = write_duration(KILL_WAIT if grace is None else grace)
    if (timeout := ledger.take(settings.get("slurmdtimeout"), values.number)) is not None:
        if timeout >= Cluster().silent_after:
            cluster["lost_after"] = write_duration(timeout)
        else:
            text = "a silent host is lost after 5 minutes; set cluster.lost_after to change that"
            ledger.note(Fate.LEFT_OUT, text, settings["slurmdtimeout"])
    _arrays(settings, draft, ledger)
    _order(settings, draft, ledger)
    _selection(settings, draft, ledger)
    _mail(settings, draft, ledger)
    licences = settings.get("licenses")
    for licence, count in ledger.take(licences, _licences) or ():
        assert licences
        table = draft.table("resources", draft.resource("license", licence, licences), origin=licences)
        table.update(scope="shared", total=table.get("total", 0) + count)


def remark_on_defaults(settings: Record, file: str, ledger: Ledger) -> None:
    for keys, text in _UNSAID.items():
        if settings.keys().isdisjoint(keys.lower().split()):
            ledger.remark(Fate.CHANGED, file, f"there is no {keys.replace(' ', ' or ')}: {text}")


def _mail(settings: Record, draft: Draft, ledger: Ledger) -> None:
    """Slurm's mail program hands its mail to the mail server of the controller's host."""
    program, domain = settings.get("mailprog"), settings.get("maildomain")
    if program and program.value.rpartition("/")[2] in ("true", "false"):
        ledger.note(Fate.NOT_NEEDED, "no mail is sent, here too; to send some, add [mail]", program, domain)
    elif given := [each for each in (program, domain) if each and each.value]:
        table = draft.table("mail", origin=given[0])
        table["server"] = "localhost"
        if domain in given and (name := ledger.take(domain, _domain)):
            table["domain"] = name
        text = "mail goes by SMTP to localhost, and no program is run; set mail.server if a controller has no server"
        ledger.note(Fate.CHANGED, text, given[0])


def _domain(text: str) -> str:
    if len(text) > 253 or not re.fullmatch(DOMAIN, name := text.removeprefix("@")):
        raise Invalid("write it like example.org")
    return name


def _licences(text: str) -> list[tuple[str, int]]:
    found = [re.fullmatch(r"([^:*@]+)(?:@[^:*]+)?(?:[:*]([0-9]{1,9}))?", word) for word in values.words(text)]
    if not all(found):
        raise Invalid("write NAME[:COUNT], apart by commas")
    return [(each[1], int(each[2] or 1)) for each in found if each]


def _arrays(settings: Record, draft: Draft, ledger: Ledger) -> None:
    bounds, setting = [], settings.get("maxarraysize")
    if (size := ledger.take(setting, values.number)) is not None:
        bounds.append(max(size, 1))
        text = f"cluster.max_array bounds the elements, not their indexes, and is at least 1; it is {bounds[0]}"
        ledger.note(Fate.CHANGED, text, setting)
    parameters = settings.get("schedulerparameters")
    if parameters and (found := re.search(r"max_array_tasks=([1-9][0-9]{0,8})", parameters.value.lower())):
        bounds.append(int(found[1]))
        ledger.note(Fate.CHANGED, "max_array_tasks is in cluster.max_array; the others have no counterpart", parameters)
    if bounds:
        draft.table("cluster")["max_array"] = min(bounds)


def _order(settings: Record, draft: Draft, ledger: Ledger) -> None:
    scheduler, kind = draft.table("scheduler"), settings.get("prioritytype")
    compare = "compare pickers on your history with 'hasched sim --compare scheduler.picker=NAME'"
    fair = weight(settings, "priorityweightfairshare")
    if kind and kind.value.lower().endswith("basic"):
        scheduler["picker"] = "priority"
        ledger.carried(kind)
    elif fair and fair >= max(weight(settings, key) for key in _RIVALS_OF_FAIR_SHARE):
        scheduler["picker"] = "fairshare"
        text = f"no factors are added up: the fairshare picker goes by usage and shares, which start at zero; {compare}"
        ledger.note(Fate.CHANGED, text, kind, settings["priorityweightfairshare"])
    else:
        text = f"jobs go by age, guessed run time, width and shares, which is the adaptive picker; {compare}"
        ledger.note(Fate.CHANGED, text, kind)
    if (setting := settings.get("schedulertype")) and setting.value.lower().endswith("builtin"):
        scheduler.update(picker=scheduler.get("picker", "priority" if kind is None else "adaptive"), backfill="none")
        ledger.carried(setting)
    elif setting and setting.value.lower().endswith("backfill"):
        ledger.note(Fate.NOT_NEEDED, "backfill is on by default, and protects the first job that is blocked", setting)
    elif setting:
        ledger.note(Fate.LEFT_OUT, "there is no such scheduler; see scheduler.picker", setting)
    if (life := ledger.take(setting := settings.get("prioritydecayhalflife"), values.duration)) is not None:
        scheduler["half_life"] = write_duration(life or values.LONGEST_TIME)
        if not life:
            ledger.note(Fate.CHANGED, "usage always decays, so scheduler.half_life is ten years", setting)


def _selection(settings: Record, draft: Draft, ledger: Ledger) -> None:
    setting, given = settings.get("selecttypeparameters"), flags(settings, "selecttypeparameters")
    if "cr_lln" in given:
        draft.table("scheduler").update(host_policy="spread", gpu_policy="numa,binpack")
    if not any("memory" in word for word in given):
        text = (
            "memory always counts: a job is ended beyond what it asks for; tell users, and check the queues' defaults"
        )
        ledger.note(Fate.CHANGED, text, setting)
    if any(word.startswith(("cr_core", "cr_socket", "cr_one")) for word in given):
        text = "a job gets threads, and not whole cores or sockets; to count cores, set cpus in worker.toml"
        ledger.note(Fate.CHANGED, text, setting)
    if others := sorted(word for word in given if not word.startswith(("cr_core", "cr_socket", "cr_one", "cr_lln"))):
        text = f"CPUs and memory are always given out one by one, whatever {', '.join(others)} says"
        ledger.note(Fate.NOT_NEEDED, text, setting)
    elif "cr_lln" in given:
        ledger.carried(setting)


def carry_weights(settings: list[Setting], draft: Draft, ledger: Ledger) -> None:
    """`TRESBillingWeights`, of which the first counts."""
    for setting in settings:
        if setting.value.lower() != settings[0].value.lower():
            text = f"one set of weights holds for all queues, and that of {settings[0].place} is in scheduler.weights"
            ledger.note(Fate.LEFT_OUT, text, setting)
        elif weights := ledger.take(setting, _weights):
            known = {ours: weights.pop(key) for key, ours in _WEIGHED.items() if key in weights}
            draft.table("scheduler")["weights"] = known or {"cpus": 1}
            rest = f", and {', '.join(weights)} counts for nothing" * bool(weights)
            ledger.note(Fate.CHANGED, f"scheduler.weights holds for all queues and is always summed{rest}", setting)


_WEIGHED = {"cpu": "cpus", "mem": "mem", "gres/gpu": "gpus"}


def _weights(text: str) -> dict[str, float]:
    """That of memory is for a GiB."""
    weights = {}
    for word in values.words(text.lower()):
        if not (found := re.fullmatch(r"([^=]+)=([0-9]{1,9}\.?[0-9]*|\.[0-9]+)([kmgtp]?)", word)):
            raise Invalid("write it like CPU=1.0,Mem=0.25G,GRES/gpu=2.0")
        scale = 1024.0 ** (2 - "kmgtp".index(found[3] or "m")) if found[1] == "mem" else 1
        weights[found[1]] = float(found[2]) * scale
    return weights
