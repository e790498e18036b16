"""`scancel`: ends or signals jobs. As in Slurm, a job that has ended or does not exist is no error."""

import itertools
from collections.abc import Sequence

from hasched.client import routes
from hasched.client.jobs import LIVE, WAITING, by_id, conditions, control, skips
from hasched.client.transport import Transport
from hasched.compat import words
from hasched.compat.line import ONE_CLUSTER, CommandLine, UsageError, complain, connect, job_refs, listed, own_name
from hasched.compat.listing import picks_nothing
from hasched.model.units import parse_signal
from hasched.options.table import Option, field, fixed, refused

OPTIONS = [
    listed("-u --user NAMES", "jobs of these users", "user", words.users),
    Option("--me", "your own jobs", fixed(me=True)),
    listed("-n --name --jobname NAMES", "jobs of these names", "name"),
    listed("-p --partition NAMES", "jobs in these queues", "queue"),
    listed("-t --state STATES", "jobs in these states", "states", words.parse_states),
    Option("-s --signal SIGNAL", "sends it to the job's steps, and does not cancel", field("signal", parse_signal)),
    Option("-b --batch", "the signal goes to the script alone", fixed(to="main")),
    Option("-f --full", "the signal goes to every process", fixed(to="all")),
    Option("-Q --quiet -v --verbose --ctld", "accepted"),
    ONE_CLUSTER,
    *refused(
        "pick the jobs with squeue", "-A --account NAME", "-w --nodelist HOSTS", "-q --qos NAME", "-i --interactive"
    ),
]
_LINE = CommandLine("scancel [OPTIONS] [ID...]", "scancel 42 43_[1-5]", OPTIONS, mixed=True)
_CONDITIONS = ("user", "name", "queue")


def scancel(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    settings = layer.settings
    if any("." in word for word in given):
        raise UsageError("a step cannot be named; signal the srun that runs it, or the whole job")
    ids = job_refs(" ".join(given)) if given else None
    if not (ids or any(settings.get(key) for key in (*_CONDITIONS, "states", "me"))):
        raise UsageError("No job identification provided")
    signal, to = settings.get("signal", "KILL"), settings.get("to", "steps")
    ends = signal == "KILL" and to != "main"
    states = [state for state in words.our_states(settings.get("states", [])) if state in (*WAITING, *LIVE)]
    if ("states" in settings and not states) or picks_nothing(settings):
        return 0
    failures: dict[str, str] = {}
    with connect() as transport:
        if settings.get("me") or not (ids or "user" in settings or _is_admin(transport)):
            settings["user"] = [own_name(transport)]
        known = None if ids is None else resolved(transport, ids)
        for user, name, queue in itertools.product(*(settings.get(key, [None]) for key in _CONDITIONS)):
            body = conditions(user, name, queue, states)
            if not ends:
                body |= {"signal": signal, "to": to}
            result = control(transport, "cancel" if ends else "signal", known, body)
            failures |= {id_: why for id_, code, why in skips(result) if code in WAITING}
    for id_, why in failures.items():
        complain("scancel", f"Kill job error on job id {id_}: {why}")
    return int(bool(failures))


def _is_admin(transport: Transport) -> bool:
    return routes.WHOAMI.call(transport)["role"] == "admin"


def resolved(transport: Transport, ids: Sequence[int | str]) -> list[int | str]:
    """Without the elements that do not exist, one of which would make the cluster refuse the whole request."""
    elements = by_id(transport, {}, [each for each in ids if isinstance(each, str)])
    return [*(each for each in ids if isinstance(each, int)), *(row["id"] for row in elements)]
