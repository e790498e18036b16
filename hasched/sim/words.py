"""Times, events and decisions in words, for the log, the REPL and `--verify`."""

import re
from collections.abc import Iterator, Mapping
from typing import assert_never

import msgspec

from hasched.model import arrays, decisions, events
from hasched.model.errors import Invalid
from hasched.model.jobs import Allocation, Share
from hasched.model.units import format_duration, format_moment, format_size, parse_duration, parse_moment
from hasched.sim.runs import RunDifference, Step

FIRST_DATE = 10**9
"""A scenario or a trace counts from 0. Times from here on are dates."""
MAX_LISTED = 8
MAX_EVENTS_LOGGED = 20
"""Of a snapshot. A longer one gets a single line."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(words: list[str]) -> str:
    return ", ".join(words[:MAX_LISTED]) + (f" and {len(words) - MAX_LISTED:,} more" if len(words) > MAX_LISTED else "")


def amount(resource: str, value: float) -> str:
    return format_size(value) if resource == "mem" else f"{value:.10g}"


class Words:
    def __init__(self, start: float, names: Mapping[int, str]) -> None:
        self.start = start
        self.names = names

    def time(self, moment: float) -> str:
        if moment >= FIRST_DATE:
            return f"{format_moment(moment)}.{int(moment % 1 * 1000):03}"
        minutes, milliseconds = divmod(round(moment * 1000), 60_000)
        days, minutes = divmod(minutes, 1440)
        fraction = f".{milliseconds % 1000:03}" if milliseconds % 1000 else ""
        return f"{f'{days}-' if days else ''}{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{fraction}"

    def parse_time(self, text: str, now: float) -> float:
        """`+10m` and `-10m` count from now and `2h` from the start. In a recording `18:00:05` is a time of day."""
        if text.startswith(("+", "-")):
            return now + parse_duration(text[1:]) * (1 if text[0] == "+" else -1)
        if self.start < FIRST_DATE:
            return parse_duration(text)
        if re.search(r"[-:@]|^[0-9]{10}", text):
            clock = re.fullmatch(r"([0-9:]+)(\.[0-9]+)?", text)
            moment = parse_moment(clock[1], int(self.start)) + float(clock[2] or 0) if clock else parse_moment(text)
            # Times are shown cut to the millisecond, and one that is typed back must take in its step.
            return moment + 0.001
        return self.start + parse_duration(text)

    def job(self, job_id: int) -> str:
        return f"job {job_id} ({self.names[job_id]})" if job_id in self.names else f"job {job_id}"

    def log(self, step: Step) -> Iterator[str]:
        lines = [self.event(event) for event in step.events[: MAX_EVENTS_LOGGED + 1 if step.fresh else None]]
        if step.fresh and len(step.events) > MAX_EVENTS_LOGGED:
            lines = [f"the scheduler starts from {count(len(step.events), 'event')}"]
        lines += [self.decision(decision) for decision in step.decisions or ()]
        if step.difference:
            lines += self.difference(step.difference)
        for line in [*lines, *(f"problem: {problem}" for problem in step.problems)]:
            yield f"[{self.time(step.time)}] {line}"

    def difference(self, difference: RunDifference) -> list[str]:
        lines = [f"decision {difference.position} of the round differs from the recording"]
        both = {"recorded": difference.recorded, "replayed": difference.replayed}
        said = {label: self.decision(each) if each else "no further decision" for label, each in both.items()}
        if said["recorded"] == said["replayed"]:
            said = {label: msgspec.json.encode(each).decode() for label, each in both.items()}
        return lines + [f"  {label}: {text}" for label, text in said.items()]

    def decision(self, decision: decisions.Decision) -> str:
        match decision:
            case decisions.Dispatch():
                again = f", attempt {decision.attempt}," if decision.attempt > 1 else ""
                return f"dispatch {self.job(decision.job)}{again} to {allocation(decision.allocation)}"
            case decisions.Pend():
                alike = f" and {decision.count - 1:,} alike" if decision.count > 1 else ""
                return f"pend {self.job(decision.job)}{alike}: {decision.reason.text}"
            case decisions.Reserve():
                start = "an unknown time" if decision.start is None else self.time(decision.start)
                return f"reserve {listed(list(decision.hosts))} for {self.job(decision.job)} from {start}"
            case decisions.Preempt(mode="warn"):
                when = f"to be suspended in {format_duration(decision.grace)}"
                return f"warn {self.job(decision.job)} with {decision.signal}, {when} for {self.job(decision.by)}"
            case decisions.Preempt():
                return f"preempt {self.job(decision.job)} by {decision.mode}, for {self.job(decision.by)}"
            case decisions.Resume():
                return f"resume {self.job(decision.job)}"
            case decisions.Capacity():
                return f"capacity of {decision.host}: {_values(decision.amounts)}"
        assert_never(decision)

    def event(self, event: events.Event) -> str:
        match event:
            case events.JobChanged():
                return self._job_changed(event.job)
            case events.JobEnded():
                return f"{self.job(event.id)} ended: {event.state}"
            case events.ConfigChanged():
                scheduler = event.config.scheduler
                return f"config version {event.version}: picker {scheduler.picker}, backfill {scheduler.backfill}"
            case events.WorkerChanged(worker=worker):
                state = "drained" if worker.drain and worker.state == "up" else worker.state
                return f"worker {worker.name} is {state}, with {count(worker.facts.cpus, 'CPU')}"
            case events.WorkerRemoved():
                return f"worker {event.name} is removed"
            case events.WorkerSilence():
                standing = f"paused: {event.paused}" if event.paused else "silent" if event.silent else "reachable"
                closed = f", and closed to {listed(list(event.refused))}" if event.refused else ""
                return f"worker {event.name} is {standing}{closed}"
            case events.ReservationChanged(reservation=reserved):
                span = f"from {self.time(reserved.start)} to {self.time(reserved.end)}"
                return f"reservation {reserved.name} covers {listed(list(reserved.hosts))} {span}"
            case events.ReservationRemoved():
                return f"reservation {event.name} is removed"
            case events.FairUsageChanged(usage=usage):
                return f"usage of {usage.user}{usage.project and ' in ' + usage.project} is {usage.value:,.0f}"
            case events.Claimed():
                return f"claim {event.claim} goes to {event.owner}" + (event.refusal and f" after: {event.refusal}")
            case events.Declined():
                return f"decisions about {listed([self.job(each.job) for each in event.decisions])} are declined"
            case events.JobsSetAside():
                return "; ".join(each.reason for each in event.culprits) or "no job is set aside"
            case events.ResourceValues():
                return f"values of {event.host}: {_values(event.values)}"
            case events.JobUsage():
                return f"{self.job(event.job)} uses on {event.host}: {_values(event.values)}"
        assert_never(event)

    def _job_changed(self, job: events.SlimJob) -> str:
        state = "stopping" if job.stopping else job.state
        elements = "" if job.elements is None else f", with {count(arrays.count(job.elements), 'element')} to start"
        limit = f", limit {format_duration(job.time_limit)}" if job.time_limit else ""
        return f"{self.job(job.id)} of {job.user} is {state} in {job.queue}{elements}{limit}"


def _values(values: Mapping[str, object]) -> str:
    return listed(
        [f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items()]
    )


def allocation(given: Allocation) -> str:
    return listed([_share(share) for share in given.shares]) + (
        f", with {_values(given.shared)}" if given.shared else ""
    )


def _share(share: Share) -> str:
    parts = [count(share.tasks, "task")] * (share.tasks > 1) + [count(share.cpus, "CPU")]
    if share.mem_mb:
        parts.append(format_size(share.mem_mb))
    if share.gpus:
        parts.append("GPU " + "+".join(str(use.index) for use in share.gpus))
    return f"{share.host} ({', '.join(parts)})"


def parse_job(text: str, names: Mapping[int, str]) -> int:
    """An id, or the name of a scenario's job, which stands for the first job of that name."""
    if text.isascii() and text.isdigit() and len(text) < 18:
        return int(text)
    for job_id, name in names.items():
        if name == text:
            return job_id
    raise Invalid(f"{text!r} is not a job's id" + (", or the name of one" if names else ""))
