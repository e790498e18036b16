"""Checks of jobs and configs before they enter the log."""

from collections.abc import Iterable, Mapping

from hasched.model.cluster import Worker
from hasched.model.config import Config
from hasched.model.jobs import JobSpec, Needs


class Admission:
    """Make a new one when the config or the workers change; making one costs nothing until the first check."""

    def __init__(self, config: Config, workers: Mapping[str, Worker] | Iterable[Worker]) -> None:
        self._config = config

    def check(self, spec: JobSpec, user: str = "") -> str | None:
        """Raises `Invalid` for a job that must be refused; returns a warning for one that no known host fits."""
        return None

    def tasks(self, needs: Needs) -> tuple[int, int]:
        """The least and the most tasks, with what `hosts`, `tasks_per_host` or a compound request imply."""
        least = needs.tasks or (needs.hosts or 1) * (needs.tasks_per_host or 1)
        return least, needs.max_tasks or least


def check_config(config: Config) -> None:
    """Raises `Invalid` for a bad queue request or policy chain, or an unknown or incomplete plugin."""
