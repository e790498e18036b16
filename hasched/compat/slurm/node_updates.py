"""`scontrol update NodeName=`: Slurm's states of a node, as drains."""

from hasched.client import routes
from hasched.client.jobs import LIVE, control, matching
from hasched.client.submission import wire
from hasched.client.transport import Transport
from hasched.compat.line import UsageError
from hasched.model.errors import Invalid, nearest
from hasched.options.table import host_list

_STATES = {"drain": "drain", "fail": "drain", "down": "down", "resume": "up", "undrain": "up", "idle": "up"}


def update_hosts(transport: Transport, hosts: str, pairs: dict[str, str]) -> int:
    """`pairs` has its keys in lower case."""
    word, reason = pairs.pop("state", "").lower(), wire(pairs.pop("reason", "").strip('"').strip())
    if pairs:
        raise UsageError(f"of a host only State and Reason can be updated, not {min(pairs)!r}; see 'hasched config'")
    names = ["*"] if hosts.upper() == "ALL" else host_list(hosts)
    state = _state(word) if word else ""
    if state == "up":
        routes.UNDRAIN.call(transport, {"names": names, "reason": ""})
        return 0
    if not reason:
        raise UsageError(
            "You must specify a reason when DOWNING or DRAINING a node" if state else "give a State or a Reason"
        )
    if not state:
        names = _drained(transport, names)
    drained = routes.DRAIN.call(transport, {"names": names, "reason": reason})["names"]
    if state == "down":
        _clear(transport, drained)
    return 0


def _state(word: str) -> str:
    """As in Slurm, the first three letters decide, so `DRAINED` and `RES` will do."""
    for name, state in _STATES.items():
        if word[:3] == name[:3]:
            return state
    raise UsageError(f"a host cannot be set to {word.upper()!r}; {nearest(word.upper(), [*map(str.upper, _STATES)])}")


def _drained(transport: Transport, names: list[str]) -> list[str]:
    """A reason alone replaces that of a drain, and must start none."""
    drained = [each["name"] for each in routes.WORKERS.call(transport)["workers"] if each["drain"]]
    if others := [name for name in names if name not in drained and (name != "*" or not drained)]:
        raise Invalid(f"{others[0]} is not drained, so it has no reason to change; add State=DRAIN")
    return drained if names == ["*"] else names


def _clear(transport: Transport, hosts: list[str]) -> None:
    """The jobs on a host that goes down are requeued where they may run again, and end otherwise."""
    rows = (row for host in hosts for row in matching(transport, {"host": host, "state": LIVE, "expand": True}))
    ids = sorted({row["id"] for row in rows})
    once = {id_ for id_ in ids if routes.JOB.at(id_).call(transport)["spec"]["on_lost"] == "fail"}
    control(transport, "cancel", sorted(once), {"states": LIVE})
    control(transport, "requeue", [id_ for id_ in ids if id_ not in once], {"states": LIVE})
