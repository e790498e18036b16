"""Which steps of an attempt hold what, and how the earlier ones ended. No I/O, and no clock of its own.

What it keeps is bounded however many steps there are. The count, the worst status and the CPU time cover them all.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from hasched.model.errors import Invalid
from hasched.model.hostnames import short_hosts
from hasched.model.jobs import MAX_STEP_RECORDS, Share, StepHistory, StepOutcome, StepRecord
from hasched.model.steplayout import StepRoom, lay_out, why_never
from hasched.model.steps import StepAsk, StepEnding, StepShare, total

SPARE_STEPS = 128
"""A job may have so many more open steps than CPUs. The leader keeps watch on each, so further ones wait."""
MAX_WAITING = 4096
MAX_SPENT = 4096
"""The ids of so many ended steps are kept, so that a request that was long on its way does not start one again."""
FIRST_KEPT = MAX_STEP_RECORDS // 4
LAST_KEPT = MAX_STEP_RECORDS // 4
"""Between the first and the last steps, those that did not end well are kept before others."""
MAX_NAME, MAX_HOSTS_TEXT = 64, 256


@dataclass(frozen=True, slots=True)
class HeldStep:
    id: str
    overlap: bool
    parent: int | None
    shares: tuple[StepShare, ...]
    record: StepRecord


class SpentIds:
    def __init__(self) -> None:
        self._ids: dict[str, None] = {}

    def __contains__(self, id_: str) -> bool:
        return id_ in self._ids

    def add(self, id_: str) -> None:
        self._ids[id_] = None
        if len(self._ids) > MAX_SPENT:
            del self._ids[next(iter(self._ids))]


class StepTable:
    """Times are seconds since the attempt began."""

    def __init__(self) -> None:
        self.open: dict[str, HeldStep] = {}
        self._spent = SpentIds()
        self._summary = StepHistory()
        self._ended: list[StepRecord] = []
        self._waiting: set[int] = set()
        """The hashes of what has not fitted since a step last ended, so that alike steps cost one look in all."""

    @property
    def count(self) -> int:
        return self._summary.count

    def try_to_open(self, id_: str, ask: StepAsk, shares: Sequence[Share], now: float) -> HeldStep | None:
        """None while other steps hold what it needs. Raises `Invalid` if it never can start."""
        if id_ in self.open:
            return self.open[id_]
        if id_ in self._spent:
            raise Invalid("the step has been cancelled")
        if (shape := hash(replace(ask, name=""))) in self._waiting:
            return None
        may_open = len(self.open) < SPARE_STEPS + sum(share.cpus for share in shares)
        taken = lay_out(self._rooms(shares, ask), ask) if may_open else []
        if not taken and ask.overlap and may_open:
            taken = lay_out([StepRoom.beside(share) for share in shares], ask)
        if not taken:
            if problem := why_never(shares, ask):
                raise Invalid(problem)
            if len(self._waiting) < MAX_WAITING:
                self._waiting.add(shape)
            return None
        hosts = short_hosts(each.host for each in taken)
        record = StepRecord(
            number=self._summary.count,
            name=ask.name[:MAX_NAME],
            started=round(now, 3),
            hosts=hosts if len(hosts) <= MAX_HOSTS_TEXT else hosts[: MAX_HOSTS_TEXT - 3] + "...",
            host_count=len(taken),
            tasks=sum(each.tasks for each in taken),
            cpus=sum(len(each.cpus) or 1 for each in taken),
            mem_mb=sum(each.mem_mb for each in taken),
            gpus=sum(len(each.gpus) for each in taken),
            time_limit=ask.time_limit,
        )
        self._summary = replace(self._summary, count=record.number + 1)
        step = self.open[id_] = HeldStep(id_, ask.overlap, ask.parent, tuple(taken), record)
        return step

    def find(self, name: str) -> HeldStep | None:
        """By its id or its number."""
        return self.open.get(name) or next(
            (each for each in self.open.values() if str(each.record.number) == name), None
        )

    def close(self, id_: str, ending: StepEnding, now: float) -> None:
        self._spent.add(id_)
        if (step := self.open.pop(id_, None)) is None:
            return
        self._waiting.clear()
        # As in a wait status, which is what Slurm compares: any exit code outweighs a signal.
        code, signal = (ending.exit_code, 0) if ending.exit_code else (0, ending.signal)
        state: StepOutcome = ending.cause or ("failed" if code else "cancelled" if signal else "done")
        used, summary = total(ending.used), self._summary
        code_so_far, signal_so_far = max((summary.exit_code, summary.signal), (code, signal))
        cpu_seconds = round(summary.cpu_seconds + used.cpu_seconds, 3)
        self._summary = StepHistory(summary.count, code_so_far, signal_so_far, cpu_seconds)
        self._keep(replace(step.record, state=state, ended=round(now, 3), exit_code=code, signal=signal, used=used))

    def history(self) -> StepHistory:
        """With the open steps too."""
        records = [*self._ended, *(each.record for each in self.open.values())]
        return replace(self._summary, records=tuple(sorted(records, key=lambda each: each.number)))

    def _keep(self, record: StepRecord) -> None:
        self._ended.append(record)
        if len(self._ended) > MAX_STEP_RECORDS:
            between = range(FIRST_KEPT, len(self._ended) - LAST_KEPT)
            del self._ended[next((at for at in between if self._ended[at].state == "done"), between[-1])]

    def _rooms(self, shares: Sequence[Share], ask: StepAsk) -> list[StepRoom]:
        by_number = {each.record.number: each for each in self.open.values()}
        parent = ask.parent
        while parent is not None and (lender := by_number.pop(parent, None)):
            parent = lender.parent
        taken = defaultdict[str, list[StepShare]](list)
        for step in by_number.values():
            for each in () if step.overlap else step.shares:
                taken[each.host].append(each)
        return [StepRoom.beside(share, taken[share.host]) for share in shares]
