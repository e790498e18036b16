"""What is likely wrong with a config that is valid."""

from collections.abc import Collection, Iterator

from hasched.model.config import Config
from hasched.model.errors import Invalid
from hasched.model.hostlists import host_lists, hosts_of_heading
from hasched.model.hostnames import shortened, written_out
from hasched.model.hostpools import possible_workers
from hasched.model.lists import covers
from hasched.model.tomlfile import spell


def doubts(config: Config, hosts: Collection[str]) -> Iterator[str]:
    """`hosts` are those that the cluster knows."""
    hosts = [*hosts, *(worker.name for worker in possible_workers(config, ()))]
    headings = [(("hosts", heading), hosts_of_heading(heading)) for heading in config.hosts]
    for key, words in (*host_lists(config), *headings):
        if not any(covers(words, config.groups.hosts, host) for host in hosts):
            yield f"{spell(key)} matches no known host: {', '.join(shortened(words))[:200]}"
    endless = [name for name, queue in config.queues.items() if not queue.max_time]
    for name, budget in config.budgets.items():
        if queue := next((each for each in endless if covers(budget.queues, config.groups.queues, each)), None):
            yield f"a job with no time limit can overrun the budget {name}; give the queue {queue} a max_time"


def outdated_host_lists(config: Config) -> Iterator[str]:
    """For a config that an earlier release stored."""
    for key, words in host_lists(config):
        try:
            if written_out(words, config.groups.hosts) == words:
                continue
        except Invalid:
            pass
        yield (
            f"{spell(key)} was stored before ranges, commas and ALL were read in the config, and is still matched as "
            "patterns; run `hasched config show > FILE` and `hasched config apply FILE`"
        )
