"""Who is in which Unix group. The leader looks that up and writes it to the log, so `apply` asks no directory.

A user's answers are in their `FairUsage` for no project, with the rest that is kept of each user.
"""

from msgspec.structs import replace

from hasched.model.commands import Done, NoteGroups
from hasched.model.lists import UnixGroups
from hasched.state.handlers import handler
from hasched.state.learning import own_row, user_key
from hasched.state.store import State
from hasched.state.txn import Txn


def unix_groups(state: State, user: str) -> UnixGroups:
    row = state.fair_usage.get(user_key(user))
    return row.unix_groups if row else None


@handler()
def note_groups(txn: Txn, command: NoteGroups) -> Done:
    for user, answers in sorted(command.users.items()):
        known = ((row := own_row(txn, user)).unix_groups or {}) | answers
        kept = {name: known[name] for name in command.groups if name in known}
        txn.put("fair_usage", user_key(user), replace(row, unix_groups=kept))
    txn.admitted = None
    return Done(count=len(command.users))
