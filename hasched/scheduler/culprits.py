"""The jobs on which a scheduler has crashed or hung, which its successors set aside.

This is one controller's own experience, and stays out of the log: the fault may lie with a plugin that only it has.
"""

from hasched.model.events import Culprit
from hasched.model.jobs import Needs
from hasched.model.units import format_duration

KEPT_SECONDS = 600.0
MAX_KINDS = 2
"""With a further kind of job, all of that user's are set aside, or each of a thousand kinds would cost a restart."""


class Culprits:
    def __init__(self) -> None:
        self._until: dict[Culprit, float] = {}

    @property
    def all(self) -> tuple[Culprit, ...]:
        return tuple(self._until)

    @property
    def users(self) -> set[str]:
        return {each.user for each in self._until}

    def add(self, job_id: int, user: str, needs: Needs, fate: str, now: float) -> None:
        """`fate` is what became of the scheduler."""
        everything = sum(each.user == user for each in self._until) >= MAX_KINDS
        what = f"all jobs of {user}" if everything else "jobs that ask for the same"
        reason = (
            f"the scheduler failed on job {job_id} (it {fate}), so {what} are set aside for "
            f"{format_duration(KEPT_SECONDS)}, or until a config is applied"
        )
        self._until[Culprit(user, None if everything else needs, reason)] = now + KEPT_SECONDS

    def expire(self, now: float) -> bool:
        """Returns whether any has gone."""
        before, self._until = self._until, {each: until for each, until in self._until.items() if now < until}
        return len(before) != len(self._until)
