"""What events have said of the hosts, and what the log has yet to be told of their capacities."""

from collections.abc import Iterable, Mapping, Set
from typing import Final

from hasched.model.cluster import Value, Worker
from hasched.model.errors import Invalid

MAX_GAUGES = 256
"""Distinct names that workers may report. Each costs a row of the room."""

Amounts = dict[str, float]


class Hosts:
    """The workers' records, and their soft state. `gauges` covers every name in `values`, and never shrinks.

    Soft state may come before a worker's record, and goes with it.
    """

    def __init__(self) -> None:
        self._workers: dict[str, Worker] = {}
        self._silent: set[str] = set()
        self._paused: dict[str, str] = {}
        self._refused: dict[str, dict[str, str]] = {}
        self._values: dict[str, dict[str, Value]] = {}
        self._gauges: set[str] = set()
        self.workers: Final[Mapping[str, Worker]] = self._workers
        self.silent: Final[Set[str]] = self._silent
        self.paused: Final[Mapping[str, str]] = self._paused
        """The silent hosts that gave a reason of their own."""
        self.refused: Final[Mapping[str, dict[str, str]]] = self._refused
        """By host, the users whose jobs it does not start for now, and why."""
        self.values: Final[Mapping[str, dict[str, Value]]] = self._values
        self.gauges: Final[Set[str]] = self._gauges

    def state_of(self, host: str) -> str:
        worker = self._workers[host]
        if worker.state != "up":
            return worker.state
        return "silent" if host in self._silent else "drained" if worker.drain else "up"

    def put(self, worker: Worker) -> bool:
        """Returns whether its facts are new."""
        old, self._workers[worker.name] = self._workers.get(worker.name), worker
        return old is None or old.facts != worker.facts

    def remove(self, host: str) -> bool:
        """Returns whether it had a record."""
        self.set_silent(host, False, "", {})
        self._values.pop(host, None)
        return self._workers.pop(host, None) is not None

    def set_silent(self, host: str, silent: bool, paused: str, refused: dict[str, str]) -> bool:
        """Returns whether that is news of a known worker."""
        before = host in self._silent, self._paused.pop(host, ""), self._refused.pop(host, {})
        self._silent.add(host) if silent else self._silent.discard(host)
        if paused:
            self._paused[host] = paused
        if refused:
            self._refused[host] = refused
        changed = before != (silent, paused, refused)
        return changed and host in self._workers

    def add_gauges(self, names: Set[str], reporter: str) -> bool:
        """Returns whether any is new. Raises `Invalid`, and adds none, where they would be too many."""
        unseen = names - self._gauges
        if len(self._gauges) + len(unseen) > MAX_GAUGES:
            raise Invalid(f"{reporter} reports gauges beyond the {MAX_GAUGES} names that a cluster can have")
        self._gauges.update(unseen)
        return bool(unseen)

    def set_values(self, host: str, values: dict[str, Value]) -> bool:
        """Returns whether any name is new to the cluster."""
        unseen = self.add_gauges(values.keys(), host)
        self._values[host] = values
        return unseen


class Capacities:
    """Keeps the log's copy of what resource plugins say each host has in step with what they say now.

    A host is due exactly while the plugins' answer differs from the last one sent, or else from the logged one.
    """

    def __init__(self) -> None:
        self._wanted: dict[str, Amounts] = {}
        self._logged: dict[str, Amounts] = {}
        self._sent: dict[str, Amounts] = {}
        self._due: set[str] = set()
        self.sent: Final[Mapping[str, Amounts]] = self._sent
        """Decided, and not yet seen in the log."""
        self.due: Final[Set[str]] = self._due

    def want(self, derived: Iterable[Worker]) -> None:
        """Takes every worker, with the capacities that the plugins give it now."""
        self._wanted = {worker.name: worker.derived for worker in derived}
        self._review(self._wanted)

    def want_also(self, derived: Worker) -> None:
        self._wanted[derived.name] = derived.derived
        self._review([derived.name])

    def logged(self, worker: Worker) -> None:
        self._logged[worker.name] = worker.derived
        if self._sent.get(worker.name) == worker.derived:
            del self._sent[worker.name]
        self._review([worker.name])

    def remove(self, host: str) -> None:
        for table in (self._wanted, self._logged, self._sent):
            table.pop(host, None)
        self._due.discard(host)

    def send(self, most: int) -> dict[str, Amounts]:
        sending = {host: self._wanted[host] for host in sorted(self._due)[:most]}
        self.mark_sent(sending)
        return sending

    def mark_sent(self, sent: Mapping[str, Amounts]) -> None:
        self._sent.update(sent)
        self._review(sent)

    def void(self) -> None:
        """What was sent will never reach the log."""
        hosts = list(self._sent)
        self._sent.clear()
        self._review(hosts)

    def _review(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            if host in self._wanted and self._wanted[host] != self._sent.get(host, self._logged[host]):
                self._due.add(host)
            else:
                self._due.discard(host)
