"""What a plugin implements: a picker, a policy key or a resource kind. The built-in ones use these same classes.

A plugin must be a pure function of what it is given: no clock, file, socket or global random source, and no reliance
on the order of a set. Otherwise recordings will not replay.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from hasched.core.room import Floats, Indexes, Room
from hasched.model.cluster import Facts, Gpu, Worker
from hasched.model.config import Config, Queue
from hasched.model.errors import Invalid
from hasched.model.events import SlimJob


class PluginFailed(Invalid):
    def __init__(self, noun: str, name: str, error: Exception) -> None:
        super().__init__(f"the {noun} {name!r} failed: {type(error).__name__}: {error}")


class Usage(Protocol):
    """Weighted, decaying usage, with that of running jobs."""

    def of_user(self, project: str, user: str, now: float) -> float: ...

    def of_project(self, project: str, now: float) -> float: ...


class Picker(ABC):
    """Orders the jobs of all the queues of one priority.

    Alike jobs form a group, and the picker is given only the first of each. When that one starts, the next is added,
    in the same round. When it pends, the rest of its group is passed over with it. A picker is not saved: a new one is
    told the config, its queues and then its jobs, and must come to the same order.
    """

    uses_usage: ClassVar[bool] = False
    """`usage` is kept only for a picker that sets this."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage

    def on_config(self, config: Config) -> None:
        """Comes first. `config.scheduler.options` is the picker's own; raise `Invalid` to refuse it."""
        self.config = config

    def on_queue(self, name: str, queue: Queue) -> None:
        """Comes for each of the picker's queues, before any job."""
        return

    @abstractmethod
    def on_job_added(self, job: SlimJob) -> None:
        """May come during a round, which must then offer the job."""

    @abstractmethod
    def on_job_removed(self, job: SlimJob) -> None:
        """May come during a round. A changed job is removed and added again."""

    @abstractmethod
    def begin_round(self, now: float) -> None: ...

    @abstractmethod
    def next_job(self) -> SlimJob | None:
        """The best job not offered since it was added or the round began; None where there is no more."""

    def on_dispatch(self, job: SlimJob) -> None:
        """The job, or an element of this array, starts. Its removal follows."""
        return

    def on_pend(self, job: SlimJob) -> None:
        """The job was offered and does not start."""
        return

    def end_round(self) -> None:
        return

    def rank(self, job: SlimJob, now: float) -> tuple[float, ...]:
        """For telling a user their place: lower goes first, then the lower id. It must change nothing."""
        return ()


class Ask(NamedTuple):
    """What a job would take of one host."""

    cpus: int
    mem_mb: float
    cards: int
    percent: int
    """Of each GPU; 100 for whole GPUs."""
    card_mem_mb: int
    cores: int


class Card(NamedTuple):
    gpu: Gpu
    free_percent: float
    free_mem_mb: float


Mix = Mapping[tuple[int, int, int], int]
"""How many running shares there are of each (CPUs, GPUs, percent of a GPU), among those with GPUs."""


@dataclass(slots=True)
class CardChoice:
    ask: Ask
    cards: list[Card]
    """All of the host's, in index order."""
    free_cpus: float
    mix: Mix
    salt: int
    """Made of the core's seed and the job's id."""


@dataclass(slots=True)
class HostChoice:
    ask: Ask
    index: Indexes
    """The candidates, as columns of the rooms."""
    room: Room
    totals: Floats
    """[row, host]: CPUs, memory and GPUs, in the rows of `Room.free`, and each at least 1 so that it can divide."""
    workers: Sequence[Worker]
    """By column."""
    devices: Callable[[int], tuple[CardChoice, tuple[Card, ...], tuple[int, ...]]]
    """For a column: the GPUs on offer, those that the job would get, and its cores. Slow."""
    mix: Mix
    salt: int
    empty: Room
    """The cluster with no job on it."""
    per_gpu: tuple[float, float]
    """The CPUs and the MiB that the cluster's median GPU has of its host."""


class PolicyKey:
    """One word of a `host_policy` or `gpu_policy` chain. Lower scores win; None has no preference."""

    exclusive: ClassVar[bool] = False
    """The job takes only GPUs that no other job uses, and keeps them so."""
    steady: ClassVar[bool] = True
    """`cards` reads only the ask and the GPUs, so its answer can be remembered."""

    def hosts(self, choice: HostChoice) -> Floats | None:
        """A score for each of `choice.index`."""
        return None

    def scorer(self, choice: HostChoice) -> Callable[[int], float] | None:
        """Optional, for speed, where a host's score depends only on the ask and on what is free there.

        The function gives for one column exactly what `hosts` would, reading `choice.room` as it is when called.
        """
        return None

    def cards(self, choice: CardChoice, chosen: tuple[Card, ...]) -> float | None:
        """The score of giving the job these GPUs."""
        return None


class ResourceKind(ABC):
    """Turns a host's facts into capacities, and a job's request into costs, both as plain named amounts.

    The core charges and releases the amounts in the same step as CPUs and memory, and the state machine checks them
    without the plugin. So a plugin keeps no counts of its own.
    """

    fields: ClassVar[tuple[str, ...]] = ()
    """What a request may set, as `rusage[NAME.FIELD=…]`. Without any, it is `rusage[NAME=…]` and the field is ''."""

    def __init__(self, options: Mapping[str, object]) -> None:
        """Raise `Invalid` to refuse the options."""
        self.options = options

    @abstractmethod
    def capacity(self, host: Facts) -> dict[str, float]:
        """Empty where the host has none of the resource."""

    @abstractmethod
    def cost(self, host: Facts, request: Mapping[str, float]) -> dict[str, float]:
        """What the request takes of each capacity. Sizes with a unit arrive in MiB."""

    def fits(self, host: Facts, request: Mapping[str, float]) -> bool:
        """Whether the host can serve the request at all, whatever is free."""
        return True
