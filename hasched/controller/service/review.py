"""What the site's rules are shown of a submit or an update, and how their rulings change it.

A rule sees an update as it would a submit of the job that results, so it need not know of updates to hold for them.
"""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from hasched.controller.service.base import Caller, Refused
from hasched.controller.service.rules import SubmitRules
from hasched.model.jobs import Job, JobSpec
from hasched.model.submitrules import Question, Ruling, amended
from hasched.state import State
from hasched.state.admission import RUNNING_FIELDS, defaults_after, for_review, updated_spec
from hasched.state.memberships import unix_groups
from hasched.state.sizes import spec_bytes
from hasched.state.submit import check_size

JOBS_A_DOCKET = 100


async def review_submit(
    rules: SubmitRules,
    state: State,
    caller: Caller,
    user: str,
    specs: tuple[JobSpec, ...],
    settled: Callable[[JobSpec], Awaitable[tuple[JobSpec, str]]],
) -> tuple[tuple[JobSpec, ...], dict[str, str]]:
    """The amended jobs, and each message with the words that show it. Raises `Refused`."""
    config, unix = state.config, unix_groups(state, user)
    reviewed, told, size = list[JobSpec](), dict[str, str](), 0
    for first in range(0, len(specs), JOBS_A_DOCKET):
        some, questions = specs[first : first + JOBS_A_DOCKET], []
        for given in some:
            await asyncio.sleep(0)
            spec = for_review((await settled(given))[0], user, config, state.level, unix)
            check_size(size := size + spec_bytes(spec))
            questions.append(Question(spec, user, caller.admin))
        rulings = await rules.review(config.submit_rules, caller.user, questions)
        for given, question, ruling in zip(some, questions, rulings, strict=True):
            where = f"jobs[{len(reviewed)}]: " if len(specs) > 1 else ""
            if ruling.refusal:
                raise Refused("forbidden", where + ruling.refusal)
            told |= {message: where + message for message in ruling.messages if message not in told}
            # Of a list of queues, the job may get only the one that the rules were shown.
            job = replace(given, queue=question.job.queue, env=None, script=None)
            reviewed.append(replace(amended(job, ruling.changes), env=given.env, script=given.script))
    return tuple(reviewed), told


async def review_update(
    rules: SubmitRules, state: State, caller: Caller, job: Job, changes: dict[str, object]
) -> Ruling:
    """For changes that are valid in themselves. Raises `Refused`."""
    spec = updated_spec(job, changes, state.config, state.level, admin=caller.admin, unix=unix_groups(state, job.user))
    asked = replace(spec, **dict.fromkeys(defaults_after(job, changes, spec)))
    if job.array:
        throttle = changes.get("throttle", job.array.throttle)
        asked = replace(asked, array=spec.array.partition("%")[0] + (f"%{throttle}" if throttle else ""))
    (ruling,) = await rules.review(
        state.config.submit_rules, caller.user, [Question(asked, job.user, caller.admin, job.spec)]
    )
    if ruling.refusal:
        raise Refused("forbidden", ruling.refusal)
    if job.live_attempt:
        return replace(
            ruling, changes={name: value for name, value in ruling.changes.items() if name in RUNNING_FIELDS}
        )
    return replace(ruling, changes=({"queue": spec.queue} if "queue" in changes else {}) | ruling.changes)
