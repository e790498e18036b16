"""Raft's rules for changing the controllers, as one member can be held to them. Each gives the breach, or nothing.

A broken rule loses an entry only after several more faults in just the right order. So the suites look for the breach
itself, inside the member and at the moment that it matters.
"""

from hasched.controller.replication.membership import SetReader, membership_of
from hasched.controller.replication.replica import Replica
from hasched.state import State
from hasched_raft.member import Member
from hasched_raft.rejoin import Rejoin

holds_change = SetReader(State).in_entry


def early_change(member: Member) -> str:
    """For a leader that is about to append a change."""
    journal, name = member.journal, member.context.name
    if journal.term_at(journal.commit) != journal.term:
        return f"{name} made a change before it had committed in its own term"
    if any(holds_change(entry[0]) for entry in journal.entries if entry[1] > journal.commit):
        return f"{name} made a change before the last one was committed"
    return ""


def miscount(replica: Replica, applied: int) -> str:
    """With its whole log applied, a member must count by the set that is in its state."""
    node, stored = replica.node, replica.state.header.controllers
    if not (node and node._driver and applied == node._driver.member.journal.last_index):
        return ""
    is_right = node.membership == membership_of(stored) if stored else node.membership.version == 0
    return "" if is_right else f"{replica.name} counts by {node.membership}, and its log says {stored}"


def hasty_rejoin(rejoin: Rejoin) -> str:
    """For a member that has just taken its term from the others' answers."""
    name, heard = rejoin._context.name, rejoin._intact()
    sets = [status.memberships[0] for status in heard.values() if status.memberships]
    newest = max(sets, key=lambda each: each.version, default=None)
    if newest is None or newest.is_majority(heard) or set(newest.voters) <= {name, *heard}:
        return ""
    return f"{name} rejoined on the word of {', '.join(sorted(heard))}, who are no majority of {newest.voters}"
