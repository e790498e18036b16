"""The methods of `Client` that look at the cluster. They give the API's JSON, in lists and mappings that print well."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Literal, TypeVar, cast

from hasched.client import answers, periods, routes
from hasched.client.arguments import Past, Words, moment, word, words
from hasched.client.display import Columns, Fields, Table
from hasched.client.events import StreamEvent, follow
from hasched.client.requests import UsageQuery
from hasched.client.transport import Transport
from hasched.model.errors import Invalid, nearest

M = TypeVar("M", bound=Mapping[str, object])


def table(rows: Iterable[M], columns: str) -> Table[M]:
    return Table(map(printing_well, rows), Columns(columns))


def printing_well(answer: M) -> M:
    return cast("M", Fields(answer))


class ClusterReports:
    _transport: Transport

    def usage(
        self,
        *,
        since: Past | None = None,
        until: Past | None = None,
        by: Words = "user",
        per: Literal["hour", "day", "week", "month"] | None = None,
        user: Words | None = None,
        project: Words | None = None,
        queue: Words | None = None,
    ) -> Table[answers.UsageRow]:
        """Allocated CPU-hours and GPU-hours, by default of the last 30 days.

        There is a row for each group of `by`, which is some of `user`, `project` and `queue`, and each period of `per`.
        """
        if per and per not in periods.PERIODS:
            raise Invalid(f"there is no period {per!r}; {nearest(per, periods.PERIODS)}")
        start, end = moment(since), moment(until)
        query: UsageQuery = {
            "from": start,
            "to": end,
            "by": words("by", by or "none") or (),
            "user": words("user", user) or (),
            "project": words("project", project) or (),
            "queue": words("queue", queue) or (),
            "cuts": periods.cuts(start, end, per) if per else (),
        }
        rows = routes.USAGE.call(self._transport, query=query)["rows"]
        return table(rows, "from to user project queue cpu_hours gpu_hours")

    def status(self) -> answers.Status:
        return printing_well(routes.STATUS.call(self._transport))

    def whoami(self) -> answers.WhoAmI:
        return printing_well(routes.WHOAMI.call(self._transport))

    def queues(self) -> Table[answers.QueueView]:
        rows = routes.QUEUES.call(self._transport)["queues"]
        return table(rows, "name default open priority jobs default_time max_time max_tasks hosts users description")

    def workers(self) -> Table[answers.WorkerView]:
        rows = routes.WORKERS.call(self._transport)["workers"]
        return table(rows, "name state jobs used_cpus cpus used_mem_mb mem_mb used_gpus resources tags drain")

    def limits(self) -> Table[answers.LimitUse]:
        return table(routes.LIMITS.call(self._transport)["limits"], "limit instance resource used cap")

    def resources(self) -> Table[answers.ResourceView]:
        return table(routes.RESOURCES.call(self._transport)["resources"], "name kind scope used total description")

    def reservations(self) -> Table[answers.ReservationView]:
        return table(routes.RESERVATIONS.call(self._transport)["reservations"], "name start end hosts users")

    def shares(self, user: str | None = None, *, all_users: bool = False) -> Table[answers.FairShareView]:
        """Your share of the cluster, or that user's, beside the part of its recent usage."""
        return table(self._shares(user, all_users)["shares"], "project user shares share usage_part")

    def budgets(self, user: str | None = None, *, all_users: bool = False) -> Table[answers.BudgetView]:
        """What is left of your budgets, or of that user's."""
        return table(self._shares(user, all_users)["budgets"], "budget instance unit cap used kept left until")

    def _shares(self, user: str | None, all_users: bool) -> answers.Shares:
        whose = None if all_users else word("user", user) or self.whoami()["user"]
        return routes.SHARES.call(self._transport, query={"user": whose})

    def events(self, *, kinds: Words | None = None, user: str | None = None, after: str = "") -> Iterator[StreamEvent]:
        """Changes to jobs, workers and the config from this call on, or `after` an event's position. It never ends."""
        stream = follow(self._transport, {"kinds": words("kinds", kinds), "user": word("user", user)}, after)
        return chain([next(stream)], stream)
