"""Learns from the runs that end, and gives each new job its guess. `hasched.model.guesses` has the arithmetic."""

from functools import lru_cache

import msgspec
from msgspec.structs import replace

from hasched.model import defaults, guesses, levels
from hasched.model.cluster import FairUsage
from hasched.model.jobs import Exit, Job, JobSpec
from hasched.state.store import State
from hasched.state.txn import Txn

_OWN_ENDS = ("exited", "timeout", "memory")
"""A run that was stopped or lost says nothing of how long the job takes."""

_recall = lru_cache(maxsize=256)(guesses.recall)


@lru_cache(maxsize=1024)
def user_key(user: str) -> str:
    return msgspec.json.encode(("", user)).decode()


def own_row(txn: Txn, user: str) -> FairUsage:
    return txn.state.fair_usage.get(user_key(user)) or FairUsage("", user, 0.0, txn.now)


def kind_of(spec: JobSpec) -> int:
    """The first words of its command stand for the name of a job that has none."""
    return guesses.kind_of(spec.name or " ".join(spec.command[:2])[:256], spec)


def guess_for(state: State, user: str, spec: JobSpec) -> tuple[int, int]:
    """A guess and a soft limit. Before the level that learns there are no runs, and both are 0."""
    row = state.fair_usage.get(user_key(user))
    return _recall(row.runs, kind_of(spec)) if row else (0, 0)


def learn(txn: Txn, job: Job, decisive: Exit) -> None:
    """From a job whose last attempt has just ended."""
    attempt = job.attempts[-1]
    if txn.state.level < levels.RUN_TIMES or decisive.outcome not in _OWN_ENDS or attempt.ended is None:
        return
    row = own_row(txn, job.user)
    runs = guesses.remember(row.runs, kind_of(job.spec), attempt.ended - attempt.started - attempt.suspended_for)
    txn.put("fair_usage", user_key(job.user), replace(row, runs=runs))


def adopt_defaults(txn: Txn, level_before: int) -> None:
    """As the cluster reaches the level of the new defaults, its config gets those that its text leaves open."""
    state = txn.state
    if level_before < levels.NEW_DEFAULTS <= state.level and (row := state.configs.get(state.config_version)):
        config = defaults.with_defaults(row.config, defaults.named_keys(row.text))
        if config != row.config:
            txn.put("configs", row.version, replace(row, config=config))
