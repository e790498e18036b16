"""`hasched up` and `hasched down`."""

import argparse
import os
import shlex
import subprocess
import time
from pathlib import Path

from hasched.cli.config import blaming, read_config
from hasched.cli.output import print_json, warn
from hasched.cli.parsing import Parser, absolute_path, count
from hasched.client import routes
from hasched.client.config import Endpoint, default_dir, load_config
from hasched.client.errors import ClientError, Unavailable
from hasched.client.transport import Transport
from hasched.deploy import resize
from hasched.deploy.local import CONTROLLERS, MAX_WORKERS, LocalCluster
from hasched.model.cluster import MAX_CONTROLLERS
from hasched.model.errors import Invalid
from hasched.node.datadir import lock_folder
from hasched.version import __version__

READY_SECONDS = 120.0
Started = dict[str, "subprocess.Popen[bytes]"]


def up(argv: list[str]) -> int:
    parser = Parser(
        "up",
        "Starts some controllers and workers on this machine, and returns when they are ready.\n"
        "Run again, it starts just what is not running.",
        "hasched up --workers 2 --cpus 8\nhasched up --controllers 5",
        json=True,
    )
    _add_folder(parser)
    parser.add_argument(
        "--port", type=count, metavar="FIRST", help="use ports from this one up, three for each controller"
    )
    parser.add_argument(
        "--controllers", type=int, metavar="N", help="how many (default: 3); a running cluster grows or shrinks to it"
    )
    parser.add_argument("--workers", type=int, metavar="N", help="how many workers (default: 1)")
    parser.add_argument("--cpus", type=count, metavar="N", help="what each worker offers (default: the real count)")
    parser.add_argument("--gpus", type=int, metavar="N", help="made-up GPUs for each worker, to try policies on")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a cluster config to apply")
    args = parser.parse_args(argv)
    if not (0 <= (args.workers or 0) <= MAX_WORKERS and 0 <= (args.gpus or 0) <= 64):
        raise Invalid(f"a local cluster has 0 to {MAX_WORKERS} workers, with 0 to 64 GPUs each")
    if args.controllers is not None and not 1 <= args.controllers <= MAX_CONTROLLERS:
        raise Invalid(f"a cluster has 1 to {MAX_CONTROLLERS} controllers")
    folder = args.dir
    config = read_config(str(args.config), first=not LocalCluster.open(folder)) if args.config else ""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock_folder(folder, "up.lock")
    found = LocalCluster.open(folder)
    size = args.controllers or len(CONTROLLERS)
    cluster = found or LocalCluster.bootstrap(folder, args.port, config, str(args.config), size)
    if args.port not in (None, first := cluster.layout.ports[cluster.controllers[0]][0]):
        raise Invalid(f"the cluster in {folder} keeps its ports, from {first} up; leave out --port")
    cluster.resize(args.workers, args.cpus, args.gpus)
    started = _start(cluster)
    with Transport(load_config(folder / "client.toml"), patience=1.0) as transport:
        leader = _wait_until_ready(cluster, transport, started)
        _warn_of_other_releases(transport)
        removed = []
        while len(cluster.controllers) != (args.controllers or len(cluster.controllers)):
            if len(cluster.controllers) < args.controllers:
                resize.add_controller(cluster, transport)
                transport.endpoints.add(cluster.endpoints)
                started |= _start(cluster)
            else:
                removed.append(resize.remove_controller(cluster, transport))
            leader = _wait_until_ready(cluster, transport, started)
        if found and args.config:
            with blaming(str(args.config)):
                routes.APPLY_CONFIG.call(transport, {"text": config}, patience=10.0)
    _report(cluster, leader, [name for name in started if name in cluster.nodes], removed, args)
    return 0


def down(argv: list[str]) -> int:
    parser = Parser(
        "down", "Stops a local cluster, and the jobs that it is running. Its data stays.", "hasched down", json=True
    )
    _add_folder(parser)
    args = parser.parse_args(argv)
    folder = args.dir
    cluster = LocalCluster.open(folder)
    if cluster is None:
        raise Invalid(f"there is no local cluster in {folder}; give its folder with --dir")
    stopped = cluster.stop()
    if args.json:
        print_json({"dir": str(folder), "stopped": stopped})
    else:
        print(f"Stopped {', '.join(stopped)}. The data stays in {folder}." if stopped else "Nothing was running.")
    return 0


def _add_folder(parser: Parser) -> None:
    parser.add_argument("--dir", type=absolute_path, default=default_dir(), help="its folder (default: %(default)s)")


def _start(cluster: LocalCluster) -> Started:
    stopped = [name for name in cluster.nodes if cluster.pid(name) is None]
    for name in stopped:
        cluster.wait_for_ports(name)
        cluster.equip(name)
    return {name: cluster.start(name) for name in stopped}


def _wait_until_ready(cluster: LocalCluster, transport: Transport, started: Started) -> str:
    """Returns the leader's name. If a node cannot start, those started with it are stopped again."""
    deadline = time.monotonic() + READY_SECONDS
    while True:
        for name, process in started.items():
            # A controller that finds itself removed ends with this code.
            if name in cluster.nodes and process.poll() not in (None, os.EX_CONFIG):
                cause = cluster.last_words(name)
                for other in started.values():
                    other.terminate()
                for other in started.values():
                    other.wait()
                raise Invalid(f"{name} did not start: {cause}")
        leader, missing = _readiness(cluster, transport)
        if not missing:
            return leader
        if time.monotonic() > deadline:
            raise Unavailable(f"not ready after {READY_SECONDS:.0f} s: {missing}; see {cluster.folder}/*/log")
        time.sleep(0.1)


def _readiness(cluster: LocalCluster, transport: Transport) -> tuple[str, str]:
    """The leader, and what is not ready yet."""
    try:
        status = routes.STATUS.call(transport)
        resize.drop_removed(cluster, status["controllers"])
        for name, url in zip(cluster.controllers, cluster.endpoints, strict=True):
            endpoint = next((each for each in transport.endpoints.all if each.url == url), None) or Endpoint(url)
            code, health = routes.READY.ask(transport, endpoint, timeout=2.0)
            if code != 200:
                return "", f"{name}: {health.get('problem')}"
        connected = {worker["name"] for worker in routes.WORKERS.call(transport)["workers"] if worker["connected"]}
    except ClientError as error:
        return "", str(error)
    voting = {member["name"] for member in status["controllers"] if member["role"] in ("leader", "follower")}
    waiting = [name for name in cluster.controllers if name not in voting]
    waiting += [name for name in cluster.workers if name not in connected]
    return status["leader"], f"waiting for {', '.join(waiting)}" if waiting else ""


def _warn_of_other_releases(transport: Transport) -> None:
    controllers = routes.STATUS.call(transport, patience=10.0)["controllers"]
    workers = routes.WORKERS.call(transport, patience=10.0)["workers"]
    versions = {each["name"]: each["version"] for each in controllers}
    versions |= {each["name"]: each["version"] for each in workers if each["connected"]}
    if others := [name for name, version in versions.items() if version and version != __version__]:
        warn(
            f"{', '.join(others)} were started by another release than {__version__}; "
            "to upgrade them, run `hasched down`, which ends running jobs, and then `hasched up`"
        )


def _report(
    cluster: LocalCluster, leader: str, started: list[str], removed: list[str], args: argparse.Namespace
) -> None:
    client_file = str(cluster.folder / "client.toml")
    if args.json:
        where = {"dir": str(cluster.folder), "config": client_file, "endpoints": cluster.endpoints}
        print_json(where | {"leader": leader, "started": started, "removed": removed})
        return
    news = [f"{verb} {', '.join(names)}." for verb, names in (("Started", started), ("Removed", removed)) if names]
    print(*news or ["Everything was running already."], f"{leader} leads.")
    if (args.cpus or args.gpus) and (busy := [name for name in cluster.workers if name not in started]):
        print(f"{', '.join(busy)} will make the new offer after a restart.")
    try:
        in_use = os.path.samefile(load_config().source, client_file)
    except (ClientError, OSError):
        in_use = False
    if not in_use:
        print(f"To use this cluster:\n  export HASCHED_CONFIG={shlex.quote(client_file)}")
