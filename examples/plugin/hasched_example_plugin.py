"""A picker and a resource kind. Install this package beside hasched on every controller, then apply cluster.toml."""

from collections.abc import Mapping

from hasched.core.interfaces import ResourceKind
from hasched.core.pickers import KeyedPicker
from hasched.model.cluster import Facts
from hasched.model.errors import Invalid
from hasched.model.events import SlimJob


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
