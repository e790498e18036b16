"""The methods of `Client` that change jobs."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, Unpack, cast

from hasched.client import jobs, routes
from hasched.client.arguments import OneJob, SomeJobs, Words, id_of, ids_of, word, words
from hasched.client.records import Changed, Job, JobId, JobOptions, changed_of, job_of, spec_fields
from hasched.client.requests import ControlRequest
from hasched.client.requeue import requeue
from hasched.client.submission import settled, wire
from hasched.client.transport import Transport
from hasched.model.errors import Invalid, nearest
from hasched.model.units import parse_signal

_FIXED = {"env": "environment", "each_line": "lines"}
_RENAMED = {"new_name": "name", "new_queue": "queue"}


class Selection(TypedDict, total=False):
    """A job must meet every condition. Without ids they select your own jobs, unless `user` or `all_users` is given."""

    name: str | None
    queue: str | None
    state: Words | None
    user: str | None
    mine: bool
    all_users: bool


class JobChanges:
    _transport: Transport

    def cancel(self, ids: SomeJobs | None = None, **which: Unpack[Selection]) -> Changed:
        """Ends jobs, and returns how many had not ended yet. Running ones take a moment to stop."""
        return self._act("cancel", ids, which)

    def hold(self, ids: SomeJobs | None = None, **which: Unpack[Selection]) -> Changed:
        """Keeps waiting jobs from starting."""
        return self._act("hold", ids, which)

    def release(self, ids: SomeJobs | None = None, **which: Unpack[Selection]) -> Changed:
        """Lets held jobs start."""
        return self._act("release", ids, which)

    def requeue(
        self,
        ids: SomeJobs | None = None,
        *,
        with_dependents: bool = False,
        hold: bool = False,
        **which_and_changes: Any,
    ) -> Changed:
        """Gives running or ended jobs a new attempt, also those in the history.

        It takes the conditions of `cancel` and the options of `update`. `name` and `queue` are conditions, so those
        two changes are `new_name` and `new_queue`. `with_dependents` also brings back the jobs that their end
        cancelled; without it, the result's `dependents` names those.
        """
        options = dict(which_and_changes)
        which = cast("Selection", {key: options.pop(key) for key in Selection.__annotations__ if key in options})
        changes = _changes({_RENAMED.get(key, key): value for key, value in options.items()})
        named, conditions = self._select(ids, which)
        dependents = "requeue" if with_dependents else "list"
        answer = requeue(self._transport, named, conditions | {"hold": hold}, changes=changes, dependents=dependents)
        for remark in dict.fromkeys(answer["warnings"]):
            warnings.warn(remark, stacklevel=2)
        changed = changed_of(answer)
        changed.dependents = tuple(answer["dependents"])
        return changed

    def suspend(self, ids: SomeJobs | None = None, **which: Unpack[Selection]) -> Changed:
        """Pauses running jobs. They free their CPUs, and keep their memory and GPUs."""
        return self._act("suspend", ids, which)

    def resume(self, ids: SomeJobs | None = None, **which: Unpack[Selection]) -> Changed:
        """Continues suspended jobs, once their CPUs are free."""
        return self._act("resume", ids, which)

    def signal(
        self,
        ids: SomeJobs | None,
        signal: str | int,
        *,
        to: Literal["all", "main", "steps"] = "all",
        **which: Unpack[Selection],
    ) -> Changed:
        """Sends a signal, like `"USR1"` or `signal.SIGUSR1`, to running jobs."""
        return self._act("signal", ids, which, {"signal": parse_signal(str(signal)), "to": to})

    def update(self, job: OneJob, **options: Unpack[JobOptions]) -> Job:
        """Changes what a waiting job asks for; of a running one, the time limit and the labels.

        `throttle` is how many elements of an array run at once, and `after=[]` stops waiting for other jobs.
        """
        if not (changes := _changes(options)):
            raise Invalid("name the options to change, like update(42, time_limit='4h')")
        answer = routes.UPDATE.at(id_of(job)).call(self._transport, {"changes": changes})
        for remark in answer["warnings"]:
            warnings.warn(remark, stacklevel=2)
        return job_of(answer)

    def _act(self, action: str, ids: SomeJobs | None, which: Selection, extra: ControlRequest | None = None) -> Changed:
        named, conditions = self._select(ids, which)
        return changed_of(jobs.control(self._transport, action, named, conditions | (extra or {})))

    def _select(self, ids: SomeJobs | None, which: Selection) -> tuple[list[JobId] | None, ControlRequest]:
        for key in which.keys() - Selection.__annotations__:
            raise Invalid(f"jobs cannot be selected by {key!r}; {nearest(key, Selection.__annotations__)}")
        user, name, queue = word("user", which.get("user")), which.get("name"), which.get("queue")
        states, mine, all_users = words("state", which.get("state")), which.get("mine"), which.get("all_users")
        chosen = word("name", name), word("queue", queue), states or ()
        if ids is None and not any((*chosen, user, mine, all_users)):
            raise Invalid("say which jobs: give ids, name, queue, state, user or mine")
        if sum(map(bool, (user, mine, all_users))) > 1:
            raise Invalid("give one of user, mine and all_users")
        if mine or not (ids is not None or user or all_users):
            user = routes.WHOAMI.call(self._transport)["user"]
        return None if ids is None else ids_of(ids), {**jobs.conditions(user, *chosen), "all": bool(all_users)}


def _changes(options: Mapping[str, Any]) -> dict[str, Any]:
    if fixed := next((what for name, what in _FIXED.items() if name in options), ""):
        raise Invalid(f"a job's {fixed} cannot change; submit it again")
    return wire(settled(spec_fields(options)))
