"""The set of controllers, and what the leader last saw of each."""

from hasched.model import commands
from hasched.model.cluster import ControllerSet
from hasched.model.commands import Done
from hasched.state.handlers import handler
from hasched.state.txn import Txn


def set_controllers(txn: Txn, new: ControllerSet) -> None:
    """Raft has checked the change. What was known of a controller goes with it, and so does a spent join token."""
    state, old = txn.state, txn.state.header.controllers
    txn.head(controllers=new)
    for name in sorted(name for name in state.members if new.get(name) is None):
        txn.put("members", name, None)
    wanted = {each.token for each in new.members}
    for each in old.members if old else ():
        if each.token not in wanted and each.token in state.tokens:
            txn.put("tokens", each.token, None)


@handler()
def see_member(txn: Txn, command: commands.SeeMember) -> Done:
    member, current = command.member, txn.state.header.controllers
    if txn.state.members.get(member.name) != member and (current is None or current.get(member.name)):
        txn.put("members", member.name, member)
    return Done()
