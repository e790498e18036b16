"""System accounts: those that belong to a service and not to a person.

Only the host's own files are read. System accounts are kept there, and asking a directory server could take minutes.
"""

import re
from functools import lru_cache
from pathlib import Path

PASSWD, LOGIN_DEFS = Path("/etc/passwd"), Path("/etc/login.defs")
FIRST_ORDINARY_UID = 1000
"""Unless `UID_MIN` says otherwise."""
_USUAL = re.compile(
    "_.*|systemd-.*|root|hasched|daemon|bin|sys|adm|sync|games|man|lp|mail|news|uucp|proxy|backup|sshd|messagebus|dbus"
    "|polkitd|www-data|apache|nginx|postgres|mysql|redis|munge|slurm|lsfadmin"
)
"""Other hosts may have these though this one does not."""


def is_system_account(name: str) -> bool:
    if _USUAL.fullmatch(name):
        return True
    return PASSWD.exists() and name in _local(PASSWD, PASSWD.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _local(passwd: Path, changed: int) -> frozenset[str]:
    settings = LOGIN_DEFS.read_text(errors="replace") if LOGIN_DEFS.exists() else ""
    given = re.search(r"(?m)^[ \t]*UID_MIN[ \t]+([0-9]+)", settings)
    first = int(given[1]) if given else FIRST_ORDINARY_UID
    entries = re.findall(r"(?m)^([^:\n]+):[^:\n]*:([0-9]+):", passwd.read_text(errors="replace"))
    return frozenset(name for name, uid in entries if int(uid) < first)
