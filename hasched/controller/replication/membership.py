"""The set of controllers: how raft finds it in the log and the state, and the sets that may follow it.

A change is an ordinary entry with its `controllers` field set, so it is applied, saved and replayed like any other.
Raft must act on it as soon as it is appended, and tells it from the rest by that field coming first. Until the first
change, the set is that of the settings. `hasched_raft.membership` has the rules, and the reasons for them.
"""

from collections.abc import Callable

import msgspec
from msgspec.structs import asdict, replace

from hasched.controller.settings import ControllerSettings
from hasched.model.cluster import ControllerRecord, ControllerSet
from hasched.model.commands import Entry
from hasched.state import State
from hasched_raft import Halt, Membership
from hasched_raft.membership import member_id

_PREFIX = b'{"controllers":'


class _Change(msgspec.Struct):
    controllers: ControllerSet


def encode_change(entry: Entry) -> bytes:
    return msgspec.json.encode({"controllers": entry.controllers} | asdict(entry))


def id_of(controller: ControllerRecord) -> str:
    return member_id(controller.name, controller.added)


def membership_of(controllers: ControllerSet) -> Membership:
    voters = sorted(id_of(each) for each in controllers.members if each.voter)
    learners = sorted(id_of(each) for each in controllers.members if not each.voter)
    return Membership(controllers.version, tuple(voters), tuple(learners))


class SetReader:
    """Raft's `MembershipReader`."""

    def __init__(self, state: Callable[[], State]) -> None:
        self._state = state

    def in_entry(self, data: bytes) -> Membership | None:
        if not data.startswith(_PREFIX):
            return None
        try:
            return membership_of(msgspec.json.decode(data, type=_Change).controllers)
        except msgspec.DecodeError as error:
            raise Halt(f"this controller stops, since it cannot read a change of the controllers: {error}") from None

    def in_state(self) -> Membership | None:
        controllers = self._state().header.controllers
        return None if controllers is None else membership_of(controllers)


def listed_set(settings: ControllerSettings) -> ControllerSet:
    members = settings.members.items()
    return ControllerSet(
        0, tuple(ControllerRecord(name, at.url, at.raft, at.link, settings.added.get(name, 0)) for name, at in members)
    )


def controller_set(state: State, settings: ControllerSettings) -> ControllerSet:
    """The present set, with each controller where the leader last saw it."""
    current = state.header.controllers or listed_set(settings)
    members = (
        replace(each, url=seen.url, raft=seen.raft, link=seen.link) if (seen := state.members.get(each.name)) else each
        for each in current.members
    )
    return replace(current, members=tuple(members))


def with_member(current: ControllerSet, member: ControllerRecord) -> ControllerSet:
    """The next set, in which `member` is new or takes the place of its earlier record."""
    members = {each.name: each for each in current.members} | {member.name: member}
    return ControllerSet(current.version + 1, tuple(members.values()))


def without_member(current: ControllerSet, name: str) -> ControllerSet:
    return ControllerSet(current.version + 1, tuple(each for each in current.members if each.name != name))
