"""A controller's or a worker's folder, and whether that node can reach the controllers from here."""

import http.client
import json
import pwd
import re
import socket
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from hasched.client import routes
from hasched.client.answers import Health
from hasched.client.config import ClientConfig
from hasched.client.errors import ClientError
from hasched.client.transport import Transport
from hasched.controller.listening import listen_address
from hasched.controller.settings import Addresses, ControllerSettings, url_address
from hasched.deploy.doctor import host, network
from hasched.deploy.doctor.findings import Check, Finding
from hasched.model.hostnames import is_loopback
from hasched.node import pki
from hasched.node.datadir import running_pid
from hasched.node.settings import Address, join_address, read_settings, split_address
from hasched.node.systemd import CONTROLLER_UNIT
from hasched.worker.dial import recall_addresses
from hasched.worker.settings import WorkerSettings

UNITS = Path("/etc/systemd/system")


def controller_checks(folder: Path, members: Mapping[str, Addresses]) -> dict[str, Check]:
    """`members` is the set as the cluster has it now, where that is known."""
    settings = read_settings(ControllerSettings, folder / "controller.toml")
    running = running_pid(folder) is not None
    checks: dict[str, Check] = {str(folder): lambda: (*_folder(folder, "controller"), *_unit_user(folder))}
    if not running:
        checks[f"the ports of {folder}"] = lambda: (
            network.listen(f"{settings.name}'s {port} port", listen_address(settings, port))
            for port in ("api", "raft", "link")
        )
    for name, member in ((not settings.pin_addresses and members) or settings.members).items():
        if running or name != settings.name:
            checks[f"the way from {folder} to {name}"] = partial(_member, folder, name, member)
    return checks


def worker_checks(folder: Path, settings: WorkerSettings) -> dict[str, Check]:
    checks: dict[str, Check] = {str(folder): lambda: (*_folder(folder, "worker"), *_agent(folder, settings))}
    for link in (not settings.pin_addresses and recall_addresses(folder)) or settings.controllers:
        checks[f"the way from {folder} to {link}"] = partial(_link, folder, split_address(link))
    if not settings.login_only:
        checks["cgroups"] = host.cgroups
        checks[f"the GPUs of {folder}"] = lambda: host.gpus(settings.gpu_inventory())
        checks[f"the address of {folder}"] = partial(_own_address, settings)
    if settings.run_as == "submitter":
        checks["the installation"] = host.installation
    return checks


def _folder(folder: Path, role: str) -> Iterator[Finding]:
    yield from host.storage(folder)
    owner = folder.stat().st_uid
    if owner and (foreign := [each.name for each in folder.iterdir() if each.lstat().st_uid != owner]):
        text = f"{folder / min(foreign)} does not belong to the folder's owner, so the {role} may not be able to use it"
        yield Finding("failed", "users", text, f"Run `chown -R --reference={folder} {folder}`")
    for key in (folder / pki.KEY_FILE, folder / pki.CA_KEY_FILE):
        if key.exists() and host.is_public(key):
            yield Finding("failed", "users", f"every user can read the key {key}", f"Run `chmod -R o= {folder}`")
    if pki.read_certificate(folder / pki.CERT_FILE)[1] < time.time():
        fix = "Check this host's clock. If it is right, " + (
            "revoke this worker and join again" if role == "worker" else f"run `hasched cert renew --dir {folder}`"
        )
        yield Finding("failed", "clocks", f"the certificate in {folder} has expired", fix)
    if running_pid(folder) is None:
        fix = f"Run `systemctl enable --now hasched-{role}`; if it stops again, `journalctl -u hasched-{role}` says why"
        yield Finding("failed", "nodes", f"the {role} of {folder} is not running", fix)
    else:
        yield Finding("ok", "nodes", f"the {role} of {folder} is running")


def _unit_user(folder: Path) -> Iterator[Finding]:
    unit = (UNITS / CONTROLLER_UNIT).read_text() if (UNITS / CONTROLLER_UNIT).exists() else ""
    if str(folder) not in unit or not (named := re.search(r"(?m)^User=(\S+)", unit)):
        return
    user, chown = named[1], f"`chown -R {named[1]}: {folder}`"
    try:
        if pwd.getpwnam(user).pw_uid not in (0, folder.stat().st_uid):
            yield Finding(
                "failed", "users", f"the controller runs as {user}, who does not own {folder}", f"Run {chown}"
            )
    except KeyError:
        fix = f"Run `useradd --system {user}` and {chown}"
        yield Finding("failed", "users", f"the controller is to run as {user}, who has no account", fix)


def _member(folder: Path, name: str, member: Addresses) -> Iterator[Finding]:
    yield network.reach(f"{name}'s API port", url_address(member.url))
    yield network.reach(f"{name}'s raft port", split_address(member.raft))
    yield from _link(folder, split_address(member.link))


def _link(folder: Path, address: Address) -> Iterator[Finding]:
    reached = network.reach("a controller's link port", address)
    if reached.result != "ok":
        yield reached
        return
    # Its error names the file, which that of TLS does not.
    (folder / pki.KEY_FILE).open().close()
    context, where = pki.client_context(folder), join_address(*address)
    connection = http.client.HTTPSConnection(*address, timeout=network.CONNECT_SECONDS, context=context)

    def ask() -> Health:
        connection.request(routes.HEALTH.method, routes.HEALTH.path)
        health: Health = json.load(connection.getresponse())
        return health

    try:
        with closing(connection):
            yield from (reached, *network.compare(ask))
    except ssl.SSLCertVerificationError as error:
        fix = "Check both clocks. If they are right, that is not this cluster: correct the address, or join again"
        yield Finding("failed", "ports", f"the certificate at {where} is refused: {error.verify_message}", fix)
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        fix = "The link port is the API's plus 2. If that is it, check both clocks and `hasched cert show`"
        yield Finding("failed", "ports", f"{where} does not answer this node as a controller's link port does", fix)


def _agent(folder: Path, settings: WorkerSettings) -> Iterator[Finding]:
    if settings.run_as == "submitter" and not settings.login_only and folder.stat().st_uid:
        fix = "Join and run the worker as root"
        yield Finding("warning", "users", f"{folder} is not root's, and only root can run every user's jobs", fix)
    if (path := settings.socket_path(folder)) is None:
        fix = "Remove `socket` from worker.toml"
        yield Finding("warning", "users", f"the worker of {folder} has no socket, so its jobs need tokens", fix)
    elif running_pid(folder) is not None:
        try:
            with Transport(ClientConfig([f"unix:{path}"])) as transport:
                answer = transport.ask(transport.config.endpoints[0], routes.READY.path)
            problem = "" if answer.status == 200 else json.loads(answer.body)["error"]["message"]
        except ClientError as error:
            problem = f"the socket {path} does not answer: {error}"
        if problem:
            yield Finding("failed", "nodes", problem, "The worker's log tells more: `journalctl -u hasched-worker`")


def _own_address(settings: WorkerSettings) -> Iterator[Finding]:
    """Only a cluster of several hosts needs one."""
    name = settings.address or socket.gethostname()
    if all(is_loopback(split_address(each)[0]) for each in settings.controllers):
        return
    fix = "Correct it in DNS or /etc/hosts, or set `address` in worker.toml"
    if not (found := network.addresses_of(name)):
        yield Finding(
            "warning", "names", f"this host's name {name} does not resolve; jobs on several hosts need it", fix
        )
    elif network.is_only_loopback(found):
        text = f"{name} is {found[0]} here, so a program that listens on that name cannot be reached from other hosts"
        yield Finding("warning", "names", text, fix)
    else:
        yield Finding("ok", "names", f"this host is {name}, at {found[0]}")
