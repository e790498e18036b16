"""What the leader tells each worker about logins, so that `hasched pam` needs no leader."""

from hasched.controller.replication.replica import Replica
from hasched.model.link import Logins
from hasched.state import Changes

FOREVER = float(2**40)


class LoginLists:
    """Lasts for one term of leadership. Every heartbeat asks, so an unchanged answer is the same object."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._logins = Logins()
        self._stale = True

    def applied(self, changes: Changes) -> None:
        self._stale |= bool(changes.tokens)

    def current(self) -> Logins:
        state = self._replica.state
        admins, locked = self._logins.admins, state.header.locked
        if self._stale:
            held = ((each.expires or FOREVER, each.user) for each in state.tokens.values() if each.role == "admin")
            admins, self._stale = {user: until for until, user in sorted(held)}, False
        if (admins, locked) != (self._logins.admins, self._logins.locked):
            self._logins = Logins(admins, locked)
        return self._logins
