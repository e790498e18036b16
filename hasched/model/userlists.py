"""The lists of users in a config, and the Unix groups that they name."""

from collections.abc import Iterable
from itertools import chain

from hasched.model.cluster import Reservation
from hasched.model.config import Config


def unix_groups_named(config: Config, reservations: Iterable[Reservation]) -> tuple[str, ...]:
    """Sorted, and without their `@`. A group of the config that is so named is no Unix group."""
    tables = config.queues, config.qos, config.projects, config.limits, config.budgets
    lists = chain((each.users for table in tables for each in table.values()), (each.users for each in reservations))
    words = {word.removeprefix("~") for names in chain(lists, config.groups.users.values()) for word in names}
    return tuple(sorted(word[1:] for word in words if word.startswith("@") and word not in config.groups.users))
