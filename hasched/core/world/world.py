"""The core's one state, as parts that each own their data, and the changes that span several of them."""

import math
from typing import Final

from msgspec.structs import replace

from hasched.core.fleet import Fleet
from hasched.core.plugins import Plugins
from hasched.core.room import Mask
from hasched.core.shapes.catalog import Catalog, Problems, derive, resource_kinds
from hasched.core.world.attention import Attention
from hasched.core.world.backlog import HOSTS, Backlog, Group
from hasched.core.world.budgets import KEY, next_period
from hasched.core.world.fairshare import FairLedger
from hasched.core.world.hosts import Capacities, Hosts
from hasched.core.world.ledger import Ledger
from hasched.core.world.lineup import Lineup
from hasched.core.world.outlook import Outlook
from hasched.core.world.pace import Pace
from hasched.core.world.reservations import Calendar
from hasched.core.world.runs import Run, Runs
from hasched.model.cluster import FairUsage, Reservation, Value, Worker
from hasched.model.config import Config
from hasched.model.events import SlimJob

MAX_JOINS = 64
"""Hosts that are added to the ledger one by one between two rounds. For more, building it once is cheaper."""
MAX_COMPILED = 300_000
"""The weight of the shapes that are kept: about 150 MB."""


class World:
    """Facts, and the ledger that is derived from them.

    Others read the parts freely, and assign to none. Hosts, runs and reservations change only through the methods
    here, each of which brings the ledger along, wakes the groups that the change could help, and calls for a round.

    A change of config or of a host's facts drops the ledger instead. The next read of `ledger` builds one and charges
    every run to it, so a stale one cannot be read, and no decision depends on when that happens.
    A host that joins only adds a column, which gives the same ledger for far less.

    A dispatch is charged at once as a tentative run, with the waiting job's record kept beside it. The job's next
    record either confirms the run or leaves it standing, and a new claim (the scheduler's fencing token) puts back
    every run that is still tentative.
    """

    def __init__(self, seed: int, plugins: Plugins, caching: bool) -> None:
        self.seed: Final = seed
        self.caching: Final = caching
        self.attention = Attention()
        self.pace: Final = Pace()
        self.problems: Final = Problems()
        self.hosts: Final = Hosts()
        self.capacities: Final = Capacities()
        self.calendar: Final = Calendar()
        self.usage: Final = FairLedger()
        self.lineup: Final = Lineup(plugins, self.usage, self.problems)
        self.backlog: Final = Backlog(self.lineup)
        self.runs: Final = Runs()
        self.outlook: Final = Outlook(self.lineup, self.usage, self.runs)
        self._plugins = plugins
        self._config, self._config_version = Config(), 0
        self._ledger: Ledger | None = None
        self._epoch = self._joins = 0

    @property
    def config(self) -> Config:
        return self._config

    @property
    def config_version(self) -> int:
        return self._config_version

    @property
    def ledger(self) -> Ledger:
        return self._ledger or self.build()

    def build(self) -> Ledger:
        """Builds the ledger now, if there is none."""
        if self._ledger is None:
            config, hosts, problems = self._config, self.hosts, self.problems
            kinds = resource_kinds(config, self._plugins, problems)
            workers = [derive(worker, config, kinds, problems) for worker in hosts.workers.values()]
            fleet = Fleet(config, workers, hosts.values, hosts.gauges)
            self._epoch += 1
            catalog = Catalog(fleet, self._plugins, kinds, problems, self.caching)
            self._ledger = Ledger(catalog, self.usage, self.lineup, self._epoch)
            self._ledger.set_open({name: hosts.state_of(name) == "up" for name in fleet.names})
            self.capacities.want(workers)
            for run in self.runs.by_id.values():
                self._ledger.charge(run, 1)
        return self._ledger

    def _drop_ledger(self) -> None:
        self._ledger = None
        self.pace.prompt()
        self.backlog.recompile()

    def configure(self, config: Config, version: int, picker_broken: bool = False) -> None:
        self._config, self._config_version = config, version
        self._drop_ledger()
        self.lineup.configure(config, picker_broken)
        self.backlog.intake.reorder()
        for group in self.backlog.groups.values():
            self.lineup.crowd.wait(group.lead, self.backlog.waiting(group))
        for run in self.runs.by_id.values():
            self.lineup.crowd.hold(run.job, run.allocation, 1)

    def _resize(self, host: str, worker: Worker | None) -> None:
        crowd, scale = self.lineup.crowd, self.lineup.crowd.scale
        if old := self.hosts.workers.get(host):
            crowd.resize(old.facts, -1)
        if worker:
            crowd.resize(worker.facts, 1)
        if crowd.scale != scale:
            self.lineup.rescale()

    def put_worker(self, worker: Worker) -> None:
        self._resize(worker.name, worker)
        self.capacities.logged(worker)
        joins = worker.name not in self.hosts.workers
        if not self.hosts.put(worker) or (joins and self._widen_ledger(worker)):
            self._state_changed(worker.name)
        else:
            self._drop_ledger()

    def _widen_ledger(self, worker: Worker) -> bool:
        """Returns whether the ledger now is what building one with this new host would give."""
        self._joins += 1
        if self._ledger is None or not self.caching or self._joins > MAX_JOINS:
            return False
        if (catalog := self._ledger.catalog.with_host(worker)) is None:
            return False
        column = catalog.fleet.layout.column[worker.name]
        self._epoch += 1
        self._ledger = Ledger(catalog, self.usage, self.lineup, self._epoch, (self._ledger, column))
        self.capacities.want_also(catalog.fleet.workers[column])
        self.backlog.recompile()
        return True

    def begin_round(self, now: float) -> bool:
        """Returns whether anything calls for one."""
        self._joins = 0
        if self._config.budgets and next_period(self._config, self.pace.stirred) <= now:
            self.backlog.wake([key for key in self.backlog.parked if key[0] == KEY])
        return self.pace.begin_round(now)

    def budgets_due(self, now: float) -> float:
        """When a new period could next let a job start."""
        return next_period(self._config, now) if any(key[0] == KEY for key in self.backlog.parked) else math.inf

    def record_usage(self, row: FairUsage) -> None:
        old = self.usage.ended.get(row.project, {}).get(row.user)
        self.usage.record(row)
        self.lineup.crowd.usage_changed()
        self.pace.prompt()
        regrouped = row.unix_groups != (old.unix_groups if old else None)
        if regrouped and (self._config.limits or self._config.budgets):
            self._drop_ledger()
            return
        if regrouped:
            self._hosts_changed()
        if self._ledger and self._config.budgets:
            if old:
                self._ledger.budgets.record(old, -1)
            self._ledger.budgets.record(row, 1)

    def shed_shapes(self) -> None:
        """Between rounds. A shape that is needed again is compiled again, to the same effect."""
        if self._ledger and self._ledger.catalog.compiled > MAX_COMPILED:
            self._ledger.catalog.forget_shapes()
            self._ledger.verdicts.room_changed(True)
            self._ledger.verdicts.fits_idle.clear()
            for group in self.backlog.groups.values():
                group.unbind()

    def remove_worker(self, host: str) -> None:
        self._resize(host, None)
        self.capacities.remove(host)
        if self.hosts.remove(host):
            self._drop_ledger()

    def set_silent(self, host: str, silent: bool, paused: str, refused: dict[str, str]) -> None:
        if self.hosts.set_silent(host, silent, paused, refused):
            self._state_changed(host)

    def allowed(self, job: SlimJob, start: float) -> Mask:
        """The hosts on which the job may start then. Equal answers are as a rule the same object."""
        return self._without_refusing(self.calendar.allowed(job, start, self.ledger.fleet), job.user)

    def open_to(self, user: str) -> Mask:
        """What `allowed` gives where no reservation is in the way."""
        return self._without_refusing(self.ledger.fleet.open, user)

    def _without_refusing(self, hosts: Mask, user: str) -> Mask:
        if not self.hosts.refused:
            return hosts
        fleet = self.ledger.fleet
        refusing = [host for host, users in self.hosts.refused.items() if user in users and host in self.hosts.workers]
        if not refusing:
            return hosts
        hosts = hosts.copy()
        hosts[[fleet.layout.column[host] for host in refusing]] = False
        return fleet.shared_copy(hosts)

    def _state_changed(self, host: str) -> None:
        if self._ledger:
            self._ledger.set_open({host: self.hosts.state_of(host) == "up"})
        self._hosts_changed()

    def _hosts_changed(self) -> None:
        self.pace.prompt()
        self.backlog.wake([HOSTS])

    def set_values(self, host: str, values: dict[str, Value]) -> None:
        old = self.hosts.values.get(host, {})
        if self.hosts.set_values(host, values):
            self._drop_ledger()
        elif values != old:
            self.pace.gauges_moved()
        if self._ledger and host in self.hosts.workers:
            self._ledger.read_gauges(host, old.keys() | values.keys())

    def put_reservation(self, reservation: Reservation) -> None:
        self.calendar.put(reservation)
        self._hosts_changed()

    def remove_reservation(self, name: str) -> None:
        self.calendar.remove(name)
        self._hosts_changed()

    def add_run(self, run: Run, group: Group | None = None) -> None:
        self.runs.add(run)
        self.lineup.crowd.hold(run.job, run.allocation, 1)
        self.pace.prompt()
        if self._ledger:
            self._ledger.charge(run, 1, group)

    def drop_run(self, run: Run, wake: bool = True) -> None:
        """Without `wake` it is about to be added again, and counts the same against limits and its array."""
        self.runs.remove(run)
        self.lineup.crowd.hold(run.job, run.allocation, -1)
        self.pace.prompt()
        if self._ledger:
            self._ledger.charge(run, -1)
        if wake and self.backlog.parked:
            counters = self.ledger.limits.counters(run.job)
            self.backlog.wake([("array", str(run.parent)), *(counter.key for counter in counters)])
            if self._config.budgets:
                self.backlog.wake(counter.key for counter in self.ledger.budgets.counters(run.job))

    def confirm_run(self, tentative: Run, run: Run) -> None:
        """For the usual record, which changes no charge but the time from which usage counts."""
        self.runs.confirm(tentative, run)
        self.pace.prompt()
        if self._ledger:
            self._ledger.confirm(tentative, run)

    def amend_run(self, run: Run, **changes: object) -> None:
        self.drop_run(run, wake=False)
        self.add_run(replace(run, **changes))
