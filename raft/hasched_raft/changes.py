"""Whether a leader may make a change of membership now. `membership.py` says why these are the rules."""

from hasched_raft.errors import ChangeRefused
from hasched_raft.leading import Leadership
from hasched_raft.member import Member
from hasched_raft.membership import Membership, names


class Change:
    """One try at a change, under one leadership. It judges the others by a heartbeat round that begins with it."""

    def __init__(self, member: Member, leadership: Leadership, new: Membership) -> None:
        self._member, self._leadership, self._new = member, leadership, new
        self._round = leadership.want_round()
        self._commit = member.journal.commit

    def must_wait(self) -> bool:
        """Whether answers that are on their way may yet make it possible."""
        return self._objection() is None and self._hindrance() is not None

    def refusal(self) -> ChangeRefused | None:
        return self._objection() or self._hindrance()

    def _objection(self) -> ChangeRefused | None:
        current = self._member.journal.membership
        if self._new.version != current.version + 1:
            return ChangeRefused("another change of the members came first", transient=True)
        reason = current.objection_to(self._new)
        return None if reason is None else ChangeRefused(reason)

    def _hindrance(self) -> ChangeRefused | None:
        member, new = self._member, self._new
        if not self._leadership.may_change_membership():
            return ChangeRefused("the leader has yet to commit its first entry, or the last change", transient=True)
        working = [voter for voter in new.voters if self._is_working(voter, self._round)]
        for promoted in set(new.voters).difference(member.journal.membership.voters):
            if promoted not in working or member.library.match_index(promoted) < self._commit:
                return ChangeRefused(f"{names([promoted])} has not caught up", transient=True)
        if not new.is_majority(working):
            if new.is_majority([voter for voter in new.voters if self._is_working(voter, since_round=0)]):
                return ChangeRefused("the other members are slow to answer", transient=True)
            return ChangeRefused(
                f"that would leave no working majority: {new.majority} of {names(new.voters)} would be needed, "
                f"and not enough can vote without {names(voter for voter in new.voters if voter not in working)}"
            )
        return None

    def _is_working(self, voter: str, since_round: int) -> bool:
        member = self._member
        if voter == member.context.name:
            return True
        answered = self._leadership.is_responsive(voter) and self._leadership.progress[voter].round >= since_round
        return answered and voter not in member.rejoin.others
