"""Schedules, and the step from one due time to the next.

A due time gives one job because the submit and the step to the next due time are one call, which names the revision
of the schedule that the leader saw. A call that is repeated, or that a change has overtaken, finds another revision and
is refused. One that is lost with its leader leaves the schedule due for the next leader.
"""

from typing import Any

from msgspec.structs import replace

from hasched.model import commands
from hasched.model.commands import Done
from hasched.model.schedules import MAX_OWN_SCHEDULES, MAX_SCHEDULES, Schedule, schedule_key
from hasched.state import room, submit, uploads
from hasched.state.handlers import handler
from hasched.state.store import State
from hasched.state.txn import BYTES_A_JOB, Refused, Txn, clip

RESTORED = "it is from the backup that this cluster was restored from, and may have been changed since; resume it"


def schedules_of(state: State, user: str) -> list[Schedule]:
    # "0" is the character after the slash.
    keys = state.schedule_keys.irange(schedule_key(user, ""), f"{user}0", inclusive=(True, False))
    return [state.schedules[key] for key in keys]


def find(state: State, user: str, name: str) -> Schedule:
    if (schedule := state.schedules.get(schedule_key(user, name))) is None:
        raise Refused("not_found", f"{user} has no schedule {clip(name, 80)!r}; see `hasched schedule list`")
    return schedule


@handler(for_anybody=True)
def create(txn: Txn, command: commands.CreateSchedule) -> Done:
    new = command.schedule
    _authorize(txn, new.user, "create_schedule", new.name)
    if new.key in txn.state.schedules and not command.replace:
        raise Refused("conflict", f"{new.user} has a schedule {new.name!r} already; replace it, or choose another name")
    with room.kept(txn, new.user):
        _add(txn, new, command.text)
    _check_count(txn.state, new.user)
    return Done(name=new.name)


@handler(for_anybody=True)
def set_crontab(txn: Txn, command: commands.SetCrontab) -> Done:
    user, names = command.user, {each.name for each in command.schedules}
    _authorize(txn, user, "set_crontab", f"{len(names)} entries")
    with room.kept(txn, user):
        for old in schedules_of(txn.state, user):
            if old.in_crontab and old.name not in names:
                _remove(txn, old)
        for new in command.schedules:
            _add(txn, replace(new, user=user, in_crontab=True), command.blobs[new.job])
    _check_count(txn.state, user)
    if command.text or user in txn.state.crontabs:
        txn.put("crontabs", user, command.text or None)
    return Done(count=len(names))


@handler(for_anybody=True)
def change(txn: Txn, command: commands.ChangeSchedule) -> Done:
    _authorize(txn, command.user, f"{command.action}_schedule", command.name)
    old = find(txn.state, command.user, command.name)
    by_other = old.paused_by not in ("", old.user)
    if command.action == "delete":
        if old.in_crontab:
            raise Refused("conflict", f"{old.name} is an entry of a crontab; take it out with `scrontab -e`")
        _remove(txn, old)
    elif by_other and not txn.privileged:
        if command.action == "resume":
            raise Refused("forbidden", f"{old.paused_by} has paused {old.name}, so only an admin may resume it")
    elif command.action == "pause":
        _save(txn, old, paused_by=txn.user or old.user, due=_kept_due(txn, old))
    elif old.paused_by:
        due, problem = max(command.due, _kept_due(txn, old)), "" if old.problem == RESTORED else old.problem
        _save(txn, old, paused_by="", due=due, tries=0, doubted=False, problem=problem)
    return Done(name=old.name)


@handler(for_anybody=True)
def run(txn: Txn, command: commands.RunSchedule) -> Done:
    """The call is its owner's, so every rule of a submit holds, the lock among them."""
    old = _unchanged(txn.state, txn.user, command.name, command.revision)
    step = {"due": command.next, "tries": 0, "last_due": old.due, "problem": ""}
    last = txn.state.jobs.get(old.last_job)
    if last and last.ended is None and not old.overlap:
        _save(txn, old, outcome="skipped", **step)
        return Done()
    result = submit.submit(txn, command.submit)
    _save(txn, old, outcome="submitted", last_job=result.ids[0], **step)
    return result


@handler()
def pass_over(txn: Txn, command: commands.PassSchedule) -> Done:
    old = _unchanged(txn.state, command.user, command.name, command.revision)
    if command.problem:
        old = replace(old, last_due=old.due, outcome="failed", problem=clip(command.problem))
    if command.next is None:
        _save(txn, old, tries=old.tries + 1)
    else:
        _save(txn, old, due=command.next, tries=0, doubted=False)
    return Done()


def pause_all(txn: Txn) -> None:
    """After a restore. A copy of a cluster must not begin to run everybody's jobs, nor a deleted schedule return."""
    for _, old in sorted(txn.state.schedules.items()):
        if not old.paused_by:
            _save(txn, old, paused_by=old.user, problem=RESTORED)


def doubt_those_due(txn: Txn) -> None:
    """After a recovery."""
    for _, old in sorted(txn.state.schedules.items()):
        if old.due <= txn.now and not old.paused_by:
            _save(txn, old, doubted=True)


def _authorize(txn: Txn, user: str, action: str, detail: str) -> None:
    if user != txn.user:
        if not txn.privileged:
            raise Refused("forbidden", f"only an admin may change the schedules of {user}")
        txn.audit(action, f"{detail} of {user}")


def _unchanged(state: State, user: str, name: str, revision: int) -> Schedule:
    schedule = state.schedules.get(schedule_key(user, name))
    if schedule is None or schedule.revision != revision or schedule.paused_by:
        raise Refused("conflict", f"the schedule {name} has changed meanwhile")
    return schedule


def _check_count(state: State, user: str) -> None:
    if len(schedules_of(state, user)) > MAX_OWN_SCHEDULES:
        raise Refused("too_many", f"a user may have {MAX_OWN_SCHEDULES} schedules; delete some")
    if len(state.schedules) > MAX_SCHEDULES:
        raise Refused("too_many", f"the cluster holds {MAX_SCHEDULES:,} schedules, the most that it can; delete some")


def _kept_due(txn: Txn, old: Schedule) -> float:
    return txn.now if old.is_from_wrong_clock(txn.now) else old.due


def _add(txn: Txn, new: Schedule, text: str) -> None:
    """One that takes another's place keeps its pause and its last job, and with the same times its due time too."""
    txn.spend(len(text) // BYTES_A_JOB)
    if new.job not in txn.state.blobs:
        txn.put_blob(new.job, text)
    if (old := txn.state.schedules.get(new.key)) is None:
        return _save(txn, new)
    if old.in_crontab != new.in_crontab:
        raise Refused("conflict", f"a crontab's entry and another schedule cannot both be called {new.name!r}")
    keeps_due = (old.cron, old.zone) == (new.cron, new.zone) and not old.is_from_wrong_clock(txn.now)
    times = {} if keeps_due else {"cron": new.cron, "zone": new.zone, "due": new.due, "doubted": False}
    _save(txn, old, job=new.job, command=new.command, overlap=new.overlap, tries=0, **times)
    return uploads.drop_unused(txn, [old.job])


def _save(txn: Txn, schedule: Schedule, **changes: Any) -> None:
    txn.spend(1)
    txn.put("schedules", schedule.key, replace(schedule, revision=txn.state.header.entries, changed=txn.now, **changes))


def _remove(txn: Txn, schedule: Schedule) -> None:
    txn.spend(1)
    txn.put("schedules", schedule.key, None)
    uploads.drop_unused(txn, [schedule.job])
