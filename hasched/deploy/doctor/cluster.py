"""The cluster, as a client on this host sees it. A viewer's rights will do for nearly all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from hasched.client import routes
from hasched.client.answers import Status, WorkerView
from hasched.client.config import Endpoint
from hasched.client.errors import ClientError, ConfigError, Refused
from hasched.client.jobs import matching
from hasched.client.submission import send
from hasched.client.transport import Transport
from hasched.deploy.doctor import network
from hasched.deploy.doctor.findings import Finding
from hasched.model.hostnames import short_hosts

RECENT_JOBS = 1000
_SAID_WITH_A_FIX = ("clock skew:", "the controllers run different versions")


def endpoint(transport: Transport, where: Endpoint) -> Iterator[Finding]:
    if not where.path:
        yield (reached := network.reach("the API", (where.host, where.port)))
        if reached.result != "ok":
            return
    try:
        yield from network.compare(lambda: routes.HEALTH.ask(transport, where, network.CONNECT_SECONDS)[1])
    except ConfigError as error:
        yield Finding(
            "failed", "names", str(error), "`hasched cert renew --alias NAME` adds a name; check the clocks too"
        )
    except (ClientError, LookupError, TypeError):
        if not where.path:
            fix = f"Correct the endpoints in {transport.config.source}; the API has the first of a controller's ports"
            yield Finding("failed", "ports", f"{where.url} does not answer as a controller's API does", fix)


def no_status(error: ClientError) -> Finding:
    if isinstance(error, Refused):
        return Finding("failed", "users", str(error), "Get a token from an admin, or run this as root on a worker")
    return Finding("failed", "cluster", str(error), "Run `hasched doctor` on each controller's host")


def overview(status: Status, workers: Sequence[WorkerView]) -> Iterator[Finding]:
    yield Finding("ok", "cluster", f"{status['leader']} leads; workers: {len(workers)}")
    if (count := len(status["controllers"])) < 3:
        text = f"with {count} controller{'s' * (count > 1)} there is no failover"
        yield Finding("warning", "cluster", text, "`hasched controllers add` adds one; three outlive the loss of one")
    for warning in status["warnings"]:
        if not warning.startswith(_SAID_WITH_A_FIX):
            yield Finding("warning", "cluster", warning, "Run `hasched doctor` on that host, and see the runbook")
    versions = defaultdict[str, list[str]](list)
    for node in (*status["controllers"], *workers):
        if node["version"]:
            versions[node["version"]].append(node["name"])
        if abs(ahead := node["clock_skew"] or 0.0) > network.MAX_SKEW:
            yield network.skew(node["name"], ahead, "the leader")
    text = "; ".join(f"{version} on {short_hosts(names)}" for version, names in sorted(versions.items()))
    yield (
        Finding("warning", "versions", text, network.UPGRADE) if len(versions) > 1 else Finding("ok", "versions", text)
    )
    yield from _hosts(workers)


def _hosts(workers: Sequence[WorkerView]) -> Iterator[Finding]:
    gaps = defaultdict[str, list[str]](list)
    for worker in workers:
        for gap in worker.get("unenforced", ()):
            gaps[gap].append(worker["name"])
        if worker["drain"] and not worker["drained_by"]:
            fix = f"Run `hasched doctor` there, and then `hasched workers resume {worker['name']}`"
            yield Finding("warning", "nodes", f"{worker['name']} takes no jobs: {worker['drain']}", fix)
    for gap, names in gaps.items():
        fix = "Run the worker from the units of `hasched service install worker`, on a host with cgroup v2"
        yield Finding("warning", "cgroups", f"not enforced on {short_hosts(names)}: {gap}", fix)
    addresses = sorted({worker["address"] for worker in workers} - {""})
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(network.addresses_of, addresses if len(addresses) > 1 else ())
    if unknown := [name for name, resolved in zip(addresses, found, strict=False) if not resolved]:
        text = f"{short_hosts(unknown)} cannot be resolved here; jobs on several hosts find each other by these names"
        yield Finding("warning", "names", text, f"{network.ADD_NAME} with `address` in worker.toml")


def trial(transport: Transport) -> Iterator[Finding]:
    """Whether the caller's plainest job would be taken and could start. Nothing is submitted."""
    me = routes.WHOAMI.call(transport)
    if me["role"] not in ("user", "admin"):
        return
    try:
        problems = send(transport, [{"command": ["true"]}], dry_run=True)[1]
    except Refused as error:
        problems = [str(error)]
    if problems:
        fix = "Workers run no job of root's: make a token for an ordinary account" if me["user"] == "root" else ""
        text = f"a plain job of {me['user']} would not run: {problems[0]}"
        yield Finding("warning", "users", text, fix or "Check the queues with `hasched queues`, and `hasched workers`")
    else:
        yield Finding("ok", "users", f"a plain job of {me['user']} can run")


def users(transport: Transport) -> set[str]:
    """Those who hold a user's token or have submitted lately, as far as the caller may know."""
    found = {job["user"] for job in matching(transport, {"order": "desc"}, RECENT_JOBS)}
    with suppress(Refused):
        found |= {token["user"] for token in routes.TOKENS.call(transport)["tokens"] if token["role"] == "user"}
    return found
