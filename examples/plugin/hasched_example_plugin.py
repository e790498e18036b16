"""A picker, a resource kind and a submit rule. Install this beside hasched on every controller."""

from collections.abc import Mapping

from hasched.core.interfaces import ResourceKind
from hasched.core.pickers import KeyedPicker
from hasched.model.cluster import Facts
from hasched.model.errors import Invalid
from hasched.model.events import SlimJob
from hasched.model.submitrules import Review, SubmitRule


class ShortestFirst(KeyedPicker):
    """Jobs with the shortest time limit go first. One without a limit counts as `unlimited` seconds."""

    def key(self, job: SlimJob) -> tuple[float, ...]:
        return (job.time_limit or float(self.config.scheduler.options.get("unlimited", 86400)),)


class Power(ResourceKind):
    """Keeps each host within a power budget. A job states its draw as `rusage[power.watts=300]`.

    A worker's `watts` attribute overrides the budget, and its `psu_efficiency` makes each job's draw cost more.
    """

    fields = ("watts",)

    def __init__(self, options: Mapping[str, object]) -> None:
        budget = options.get("budget")
        if not isinstance(budget, int | float) or budget <= 0:
            raise Invalid("set options.budget to the watts that a host may draw")
        self._budget = budget

    def capacity(self, host: Facts) -> dict[str, float]:
        return {"watts": float(host.attributes.get("watts", self._budget))}

    def cost(self, host: Facts, request: Mapping[str, float]) -> dict[str, float]:
        return {"watts": request["watts"] / float(host.attributes.get("psu_efficiency", 1))}


class LongJobs(SubmitRule):
    """A job of more than `hours` must say in its comment what it is for, and is run again if its host is lost."""

    def review(self, review: Review) -> None:
        hours = float(self.options.get("hours", 48))
        if (review.job.time_limit or 0) <= hours * 3600:
            return
        if not review.job.comment:
            raise Invalid(f"a job of more than {hours:g} hours needs a --comment that says what it is for")
        if review.job.on_lost == "fail":
            review.amend(on_lost="requeue")
            review.tell("long jobs are requeued if their host is lost")
