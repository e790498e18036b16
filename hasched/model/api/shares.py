"""Shares and budgets."""

from typing import Literal

from hasched.model.api import Answer, Request
from hasched.model.jobs import Name


class SharesQuery(Request, frozen=True):
    user: Name = ""
    """Only what bears on this user."""


class FairShareView(Answer, frozen=True):
    """A project, or a user within one. The project "" holds the jobs that name none."""

    project: str
    user: str
    """Empty in the row of the project itself, which counts all below it."""
    depth: int
    shares: int
    share: float
    """Its part of the cluster, from 0 to 1, if all that are listed had jobs waiting."""
    usage: float
    """Weighted and decayed seconds, with those of running jobs."""
    usage_part: float


class BudgetView(Answer, frozen=True):
    """One counter of a budget in its present period."""

    budget: str
    instance: dict[str, str]
    unit: Literal["cpu_hours", "gpu_hours"]
    cap: float
    used: float
    """With what running jobs have used so far."""
    kept: float
    """For the rest of their time limits."""
    left: float
    since: float
    until: float | None


class Shares(Answer, frozen=True):
    shares: tuple[FairShareView, ...]
    """Each project before what is below it."""
    budgets: tuple[BudgetView, ...]
    unix_groups: dict[str, dict[str, bool]]
    """For each user who has been looked up, whether they are in each Unix group that is named."""
