"""Looks up who is in which Unix group. Standard library only, since the leader runs this file as a program.

A directory can hang, and Python holds its lock across `getgrouplist`, so no thread of a controller may call this. A
directory that is down mostly answers "no such name", so a name that is not found gives no answer, and never a "no".
"""

import grp
import json
import os
import pwd
import sys
from collections.abc import Iterable
from contextlib import suppress


def find_groups(names: Iterable[str]) -> dict[str, grp.struct_group]:
    found = {}
    for name in names:
        with suppress(KeyError, OSError, ValueError):
            found[name] = grp.getgrnam(name)
    return found


def memberships(user: str, groups: dict[str, grp.struct_group]) -> dict[str, bool]:
    """A group's own list lacks those whose primary group it is, and many directories leave it empty."""
    try:
        own = os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    except (KeyError, OSError, ValueError):
        return {name: True for name, group in groups.items() if user in group.gr_mem}
    return {name: group.gr_gid in own or user in group.gr_mem for name, group in groups.items()}


if __name__ == "__main__":
    wanted, users = json.load(sys.stdin)
    known = find_groups(wanted)
    print(json.dumps(list(known)), flush=True)
    for each in users:
        print(json.dumps(memberships(each, known)), flush=True)
