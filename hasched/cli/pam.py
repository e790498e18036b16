"""`pam`: for pam_exec, lets users log in to a worker only while they have a job on it.

Nothing here asks the cluster. Root and the host's own admins are known from its accounts, the cluster's admins from a
file that the agent keeps, and the owners of jobs from the agent. Root is let in before anything else can go wrong.
"""

import grp
import os
import pwd
import time
from collections.abc import Iterable
from contextlib import suppress

from hasched.cli.parsing import Parser, absolute_path, names
from hasched.client.config import ClientConfig
from hasched.client.errors import ClientError
from hasched.client.transport import Transport
from hasched.model.errors import Invalid
from hasched.model.text import printable
from hasched.node.settings import default_folder
from hasched.worker.logins import OWNERS_PATH, load_logins

HOST_ADMINS = ("@sudo", "@wheel", "@admin")
PATIENCE = 3.0
"""Seconds: enough for an agent to restart."""


def main(argv: list[str]) -> int:
    user = os.environ.get("PAM_USER", "")
    try:
        account = pwd.getpwnam(user)
    except (KeyError, ValueError):
        account = None
    if account and (account.pw_uid == 0 or _is_among(account, HOST_ADMINS)):
        return 0
    parser = Parser(
        "pam",
        "For pam_exec: succeed if PAM_USER has a job on this host, or is root or an admin.",
        "account required pam_exec.so quiet stdout /usr/local/bin/hasched pam",
    )
    parser.add_argument("--dir", type=absolute_path, default=default_folder("worker"), help="the worker's folder")
    parser.add_argument("--allow", type=names, action="extend", default=[], help="also let in these users and @groups")
    args = parser.parse_args(argv)
    if not user:
        raise Invalid("PAM_USER is not set; pam_exec runs this command (see 'hasched pam --help')")
    if account is None:
        return _refuse(user, "this host has no such account")
    kept, user = load_logins(args.dir), account.pw_name
    if _is_among(account, args.allow) or time.time() < kept.logins.admins.get(user, 0.0):
        return 0
    if user in kept.logins.locked:
        return _refuse(user, "you are locked out of the cluster")
    if not kept.socket:
        return _refuse(user, f"no worker with a socket for local users has run from {args.dir}")
    try:
        with Transport(ClientConfig([f"unix:{kept.socket}"]), patience=PATIENCE) as transport:
            owners = transport.json("GET", OWNERS_PATH, timeout=PATIENCE)["users"]
    except ClientError:
        return _refuse(user, "the worker does not say whose jobs run on this host")
    return 0 if user in owners else _refuse(user, "you have no job on this host")


def _is_among(account: pwd.struct_passwd, words: Iterable[str]) -> bool:
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    for word in words:
        with suppress(KeyError):
            if grp.getgrnam(word[1:]).gr_gid in groups if word.startswith("@") else word == account.pw_name:
                return True
    return False


def _refuse(user: str, why: str) -> int:
    print(printable(f"Access denied to {user}: {why}."))
    return 1
