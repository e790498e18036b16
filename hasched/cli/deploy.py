"""`hasched init`, `join` and `cert`: the certificates and settings of a cluster on plain hosts."""

import os
import shlex
import socket
import sys
import time
from pathlib import Path

from hasched.cli.config import read_config
from hasched.cli.output import print_fields, print_json
from hasched.cli.parsing import Parser, run_action
from hasched.deploy import join as joining
from hasched.deploy.local import first_admin
from hasched.model.errors import Invalid, nearest
from hasched.model.text import to_wire
from hasched.model.units import format_moment
from hasched.node import pki
from hasched.node.ca import Authority, check_node_name
from hasched.node.settings import default_folder, read_settings


def init(argv: list[str]) -> int:
    parser = Parser(
        "init",
        "Bootstraps a cluster: writes its CA, and a folder with a certificate, settings and a first store for each\n"
        "controller. With --from it instead equips nodes for a cluster that exists; they start empty and catch up.",
        "hasched init --dir cluster c1=ctl1.example.org c2=ctl2.example.org c3=ctl3.example.org\n"
        "hasched init --dir spare --from /var/lib/hasched/controller c2=ctl4.example.org",
    )
    parser.add_argument(
        "members",
        nargs="*",
        metavar="NAME=HOST[:PORT]",
        help="a controller; it takes PORT (default: 7700) and the next two",
    )
    parser.add_argument(
        "--dir", type=Path, default=Path("hasched-cluster"), help="where to write (default: %(default)s)"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="the first cluster config")
    parser.add_argument("--admin", type=to_wire, metavar="USER", help="whom the first token is for (default: you)")
    parser.add_argument(
        "--alias", action="append", default=[], metavar="HOST", help="another name that clients use for the controllers"
    )
    parser.add_argument(
        "--worker",
        action="append",
        default=[],
        metavar="NAME",
        help="also write a worker's folder, which then needs no join",
    )
    parser.add_argument(
        "--from", dest="source", type=Path, metavar="DIR", help="the folder of one of that cluster's controllers"
    )
    args = parser.parse_intermixed_args(argv)
    if args.source:
        if args.config or args.admin:
            raise Invalid("--config and --admin are for a new cluster; leave them out with --from")
        _equip(args.dir, args.source, args.members, args.worker, args.alias)
    else:
        _bootstrap(args.dir, args.members, args.worker, args.alias, first_admin(args.admin), args.config)
    return 0


def _bootstrap(
    folder: Path, words: list[str], workers: list[str], aliases: list[str], admin: str, config: Path | None
) -> None:
    from hasched.deploy.bootstrap import Deployment, first_state, new_cluster_id, parse_members

    if not words:
        raise Invalid("name the controllers, as in: hasched init c1=HOST1 c2=HOST2 c3=HOST3")
    members = parse_members(words)
    state, token = first_state(admin, read_config(str(config), first=True) if config else "", str(config))
    Deployment(Authority.create(), new_cluster_id(), members, tuple(aliases)).write(folder, state, token, workers)
    print(f"Bootstrapped a cluster of {len(members)} in {folder}. It outlives the loss of {(len(members) - 1) // 2}.")
    print("Move each controller's folder to its host, keeping no copy, and run there:")
    print("  hasched controller --dir FOLDER")
    print(f"{folder / 'client.toml'} holds an admin's token, and needs ca.pem beside it.")


def _equip(folder: Path, source: Path, words: list[str], workers: list[str], aliases: list[str]) -> None:
    from hasched.controller.replication.addresses import AddressBook
    from hasched.controller.settings import ControllerSettings
    from hasched.deploy.bootstrap import Deployment, parse_members

    if not words and not workers:
        raise Invalid("name the controller to replace, as in c2=NEWHOST, or give --worker")
    authority, settings = Authority.load(source), read_settings(ControllerSettings, source / "controller.toml")
    replaced, book = parse_members(words), AddressBook(settings, source)
    members = {each.name: book[each.name] for each in book.controllers.members}
    added = {each.name: each.added for each in book.controllers.members if each.added}
    for name in replaced:
        if name not in members:
            raise Invalid(
                f"the cluster has no controller {name!r} to replace; {nearest(name, members)} "
                "(`hasched controllers add` adds one)"
            )
    for name in (*replaced, *workers):
        check_node_name(name)
        if (folder / name).exists():
            raise Invalid(f"{folder / name} exists already; choose another --dir")
    deployment = Deployment(authority, settings.cluster_id, members | replaced, tuple(aliases), added)
    for name in replaced:
        deployment.equip_controller(folder / name, name)
    for name in workers:
        deployment.equip_worker(folder / name, name)
    for name in (*replaced, *workers):
        print(f"Wrote {folder / name}. Move it to its host and start {name} there.")


def join(argv: list[str]) -> int:
    parser = Parser(
        "join",
        "Enrolls this host with a join token, and writes its worker's folder.\n"
        "With a token from `hasched controllers add`, it writes the folder of that controller instead.\n"
        "On a host that a pool has started, HASCHED_JOIN_URL and HASCHED_JOIN_TOKEN stand for URL, --token and --name.",
        "hasched join https://ctl1.example.org:7700 --token hs_... --run",
    )
    parser.add_argument("urls", nargs="*", metavar="URL", help="a controller's API")
    parser.add_argument(
        "--token",
        default=os.environ.get("HASCHED_JOIN_TOKEN") or os.environ.get("HASCHED_TOKEN"),
        help="or set HASCHED_TOKEN, which ps does not show",
    )
    parser.add_argument("--name", help="of the worker (default: this host's)")
    parser.add_argument(
        "--dir", type=Path, help=f"default: {default_folder('worker')}, or {default_folder('controller')}"
    )
    parser.add_argument("--login-only", action="store_true", help="run no jobs here, only serve this host's users")
    parser.add_argument("--run", action="store_true", help="then run the worker or controller, in the foreground")
    parser.add_argument(
        "--alias", action="append", default=[], metavar="HOST", help="add a name to a controller's certificate"
    )
    args = parser.parse_intermixed_args(argv)
    of_pool = f"{os.environ.get('HASCHED_JOIN_URL', '')} {os.environ.get('HASCHED_JOIN_URLS', '')}".split()
    urls = list(dict.fromkeys([*args.urls, *of_pool])) if set(args.urls) <= set(of_pool) else args.urls
    if not urls:
        raise Invalid("give the URL of a controller, as in: hasched join https://ctl1.example.org:7700 --token hs_...")
    if not args.token:
        raise Invalid("give --token; an admin makes one with `hasched token create --role join`")
    if args.name is not None:
        check_node_name(args.name)
    invited = joining.invitation(urls, args.token)
    role = "controller" if invited.controller else "worker"
    name, folder = (
        invited.controller or args.name or invited.host or socket.gethostname().partition(".")[0],
        args.dir or default_folder(role),
    )
    check_node_name(name)
    if invited.controller:
        if args.login_only or args.name not in (None, name):
            raise Invalid(f"this token is for the controller {name}; leave out --name and --login-only")
        joining.join_controller(folder, invited, args.alias)
    elif args.alias:
        raise Invalid("only a controller's certificate holds host names; leave out --alias")
    else:
        joining.join_worker(folder, invited, name, {"login_only": True} if args.login_only else {})
    hint = "" if args.run else f" Start it with: hasched {role} --dir {shlex.quote(str(folder))}"
    print(f"{name} has joined.{hint}", flush=True)
    if args.run:
        # A fresh process, so that the token is in neither its arguments nor its environment.
        os.environ.pop("HASCHED_TOKEN", None)
        os.environ.pop("HASCHED_JOIN_TOKEN", None)
        os.execv(sys.executable, [sys.executable, "-P", "-m", "hasched", role, "--dir", str(folder)])
    return 0


def cert(argv: list[str]) -> int:
    example = "hasched cert renew --dir /var/lib/hasched/worker"
    return run_action("cert", {"show": _show, "renew": _renew}, argv, example, default="show")


def _cert_parser(action: str, description: str) -> Parser:
    parser = Parser(
        f"cert {action}", description, f"hasched cert {action} --dir /var/lib/hasched/controller", json=True
    )
    parser.add_argument("--dir", type=Path, required=True, help="the node's folder")
    return parser


def _show(argv: list[str]) -> int:
    """say whom a node's certificate names, and when it expires"""
    args = _cert_parser("show", "Says whom a node's certificate names, and when it expires.").parse_args(argv)
    return _describe(args.dir, args.json)


def _renew(argv: list[str]) -> int:
    """get a new certificate for a node's key"""
    parser = _cert_parser("renew", "Gets a new certificate for a node's key. The running node takes it up by itself.")
    parser.add_argument("--alias", action="append", default=[], metavar="HOST", help="add a name to a controller's")
    args = parser.parse_args(argv)
    joining.renew(args.dir, args.alias)
    return _describe(args.dir, args.json)


def _describe(folder: Path, as_json: bool) -> int:
    who, expires = pki.read_certificate(folder / pki.CERT_FILE)
    if who is None:
        raise Invalid(f"{folder / pki.CERT_FILE} names no controller or worker")
    if as_json:
        print_json({"role": who.role, "name": who.name, "expires": expires})
    else:
        left = f"in {(expires - time.time()) / 86400:.0f} days" if expires > time.time() else "expired"
        print_fields([("role", who.role), ("name", who.name), ("expires", f"{format_moment(expires)} ({left})")])
    return 0
