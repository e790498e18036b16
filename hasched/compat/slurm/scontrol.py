"""`scontrol`: shows the cluster and its jobs, and changes jobs. Of operating the cluster, it only drains hosts."""

import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from hasched.client import routes
from hasched.client.jobs import ENDED, LIVE, WAITING, by_id, control, skips
from hasched.client.requests import ControlRequest
from hasched.client.transport import Transport
from hasched.compat.columns import print_lines
from hasched.compat.line import (
    ONE_CLUSTER,
    SLURM_VERSION,
    CommandLine,
    UsageError,
    complain,
    connect,
    job_refs,
    own_name,
    require_cluster,
    warn,
)
from hasched.compat.slurm import records, updates
from hasched.compat.slurm.scancel import resolved
from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import short_hosts
from hasched.model.text import printable, to_bytes
from hasched.options.slurm import hosts_or_file
from hasched.options.table import Option, Settings, fixed, job_ref, refused

OPTIONS = [
    Option("-o --oneliner", "each record on one line", fixed(one_line=True)),
    Option("-d --details", "also what a job has on each host", fixed(details=True)),
    Option("-a --all --hide -F --future --local --federation --sibling -Q --quiet -v --verbose", "accepted"),
    Option("-M --clusters --cluster NAME", "there is one cluster; another name is refused", ONE_CLUSTER.effect),
    *refused("an admin changes any job in their own name", "-u --uid USER"),
]
VARIABLES = {"SLURM_CLUSTERS": "--clusters"}
_LINE = CommandLine(
    "scontrol show (job | step | node | partition | reservation | licenses) [NAME]\n"
    "       scontrol show (config | hostnames [HOSTS] | hostlist HOSTS | hostlistsorted HOSTS)\n"
    "       scontrol (hold | release | requeue | requeuehold | suspend | resume) (ID... | name=NAME)\n"
    "       scontrol update JobId=ID KEY=VALUE...\n"
    "       scontrol update NodeName=HOSTS [State=DRAIN|DOWN|RESUME] [Reason=TEXT]\n"
    "       scontrol write batch_script ID [FILE]\n"
    "       scontrol (ping | version)",
    "scontrol update JobId=42 TimeLimit=2:00:00",
    OPTIONS,
    mixed=True,
)


def scontrol(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    settings = _LINE.from_environment(VARIABLES).settings | layer.settings
    if not given:
        raise UsageError("give a command, like 'scontrol show job 42' (see 'scontrol --help')")
    verb, *rest = given
    verb = _choose(verb, [*COMMANDS, "show", "version"])
    if verb == "version":
        print(f"slurm {SLURM_VERSION}")
        return 0
    if verb == "show":
        return _show(rest, settings)
    with connect() as transport:
        require_cluster(transport, settings)
        return COMMANDS[verb](transport, rest)


def _choose(word: str, known: Sequence[str]) -> str:
    fitting = [name for name in known if word and name.startswith(word.lower())]
    if word.lower() not in fitting and len(fitting) != 1:
        raise UsageError(f"{word!r} is not supported; {nearest(word, known)}")
    return min(fitting, key=len)


def _show(rest: list[str], settings: Settings) -> int:
    entity, _, attached = (rest[0] if rest else "").partition("=")
    entity = re.sub(r"(?i)(s|id|(?<=node)name|(?<=partition)name|(?<=reservation)name)$", "", entity)
    entity = _choose(entity + "s" * (entity.lower() == "re"), [*RECORDS, *HOST_LISTS, "configuration"])
    target = ",".join(filter(None, [attached, *rest[1:]]))
    if entity in HOST_LISTS:
        print_lines(map(printable, HOST_LISTS[entity](_host_names(target))))
        return 0
    if not target and (rest[1:] or "=" in rest[0]):
        raise UsageError(f"the name of the {entity} is empty; leave it out to show all")
    with connect() as transport:
        require_cluster(transport, settings)
        if entity == "configuration":
            print_lines(records.config(transport))
            return 0
        found = RECORDS[entity](transport, target, settings.get("details", False))
    if target and not found:
        missing = f"{entity.capitalize()} {target} not found"
        print(
            "slurm_load_jobs error: Invalid job id specified" if entity == "job" else printable(missing),
            file=sys.stderr,
        )
        return 1
    between, after = (" ", "") if settings.get("one_line") else ("\n   ", "\n")
    print_lines([between.join(map(_pairs, record)) + after for record in found] or [f"No {entity}s in the system"])
    return 0


def _pairs(line: Mapping[str, object]) -> str:
    return " ".join(printable(f"{key}={value}") for key, value in line.items())


def _host_names(target: str) -> list[str]:
    hosts = target or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("HASCHED_HOSTS")
    if not hosts:
        raise Invalid("host list is empty; give one, or run this inside a job")
    if "/" in hosts:
        return hosts_or_file(hosts)
    # Unlike in a request, a name that is repeated counts again.
    return [host for word in re.findall(r"(?:\[[^\]]*\]|[^\s,])+", hosts) for host in hosts_or_file(word)]


def _by_number(hosts: Iterable[str]) -> list[str]:
    return sorted(hosts, key=lambda host: re.sub(r"[0-9]+", lambda number: number[0].zfill(20), host))


def _act(action: str, transport: Transport, given: list[str]) -> int:
    body: ControlRequest = {"hold": True} if action == "requeuehold" else {}
    requeues = action.startswith("requeue")
    if requeues and given and given[0].lower() == "incomplete":
        given, body = given[1:], body | {"states": LIVE}
    name = re.fullmatch(r"(?is)(?:job)?name=(.*)", " ".join(given))
    ids = updates.named(transport, name[1]) if name else job_refs(re.sub(r"(?i)\bjob(id)?[= ]", "", " ".join(given)))
    if not ids:
        raise UsageError(f"give the ids of the jobs to {action}")
    known = resolved(transport, ids)
    failures = ["Invalid job id specified"] * (len(known) < len(set(ids)))
    if requeues:
        # A job that requeues itself is stopped at once, and its caller must still see this succeed.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        barred = _never_to_requeue(transport, known)
        failures += [f"job {id_}: Requested operation is presently disabled: it has --no-requeue" for id_ in barred]
        known = [id_ for id_ in known if id_ not in barred]
    if action == "uhold" and {row["user"] for row in by_id(transport, {}, known)} - {own_name(transport)}:
        warn("scontrol", ["only an admin can release what an admin holds of another user"])
    result = control(transport, {"requeuehold": "requeue", "uhold": "hold"}.get(action, action), known, body)
    # In Slurm it is no error to hold a job that is held or runs, or to release one that is not held.
    harmless = (*WAITING, *LIVE, "no_elements") if action in ("hold", "uhold", "release") else ()
    failures += [f"job {id_}: {why}" for id_, code, why in skips(result) if code not in harmless]
    for failure in failures:
        complain("scontrol", failure)
    return int(bool(failures))


def _never_to_requeue(transport: Transport, ids: Sequence[int | str]) -> list[int]:
    ran = (row["id"] for row in by_id(transport, {}, ids) if row["state"] in (*LIVE, *ENDED))
    specs = ((id_, routes.JOB.at(id_).call(transport)["spec"]) for id_ in ran)
    return [id_ for id_, spec in specs if spec["flavor"] == "slurm" and spec["on_lost"] == "fail"]


def _write(transport: Transport, given: list[str]) -> int:
    if not 2 <= len(given) <= 3 or not "batch_script".startswith(given[0].lower()):
        raise UsageError("only 'write batch_script ID [FILE]' is supported; see also 'hasched config'")
    job, path = job_ref(given[1]), given[2] if given[2:] else f"slurm-{given[1]}.sh"
    if (script := routes.SCRIPT.at(job).call(transport)["script"]) is None:
        raise Invalid(f"job {job} has no script")
    if path == "-":
        sys.stdout.buffer.write(to_bytes(script))
        return 0
    with open(path, "wb") as file:
        file.write(to_bytes(script))
    print(f"batch script for job {job} written to {printable(path)}")
    return 0


def _ping(transport: Transport, _: list[str]) -> int:
    print(f"Slurmctld(primary) at {routes.STATUS.call(transport)['leader']} is UP")
    return 0


RECORDS = {
    "job": records.jobs,
    "step": records.job_steps,
    "node": records.workers,
    "partition": records.queues,
    "reservation": records.reservations,
    "license": records.licenses,
}
HOST_LISTS: dict[str, Callable[[list[str]], list[str]]] = {
    "hostname": list,
    "hostlist": lambda hosts: [short_hosts(hosts)],
    "hostlistsorted": lambda hosts: [short_hosts(_by_number(hosts))],
}
COMMANDS: dict[str, Callable[[Transport, list[str]], int]] = {
    **{
        name: partial(_act, name)
        for name in ("hold", "uhold", "release", "requeue", "requeuehold", "suspend", "resume")
    },
    "update": updates.update,
    "write": _write,
    "ping": _ping,
}
