"""Requeues ended jobs wherever they are, a batch at a time. `hasched.state.recall` is the other half."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from hasched.controller.replication.proposals import BATCH_BYTES
from hasched.controller.replication.replica import Replica
from hasched.controller.service.base import Caller, Refused
from hasched.controller.service.jobs import JobService
from hasched.controller.service.submit import Submitter
from hasched.model import idsets
from hasched.model.commands import Control, Done, Recall, Refusal, Submission, Submit
from hasched.model.jobs import Dependency, Job, JobSpec
from hasched.node.sharing import Turns
from hasched.persistence.abridging import may_be_abridged, whole_name
from hasched.persistence.history import History, HistoryFilter, Unfinished, whole
from hasched.state import codes
from hasched.state.blobs import blobs_of

JOBS_A_BATCH = 100
_ROWS_A_PAGE = 500
_STALE_TRIES = 5

Twins = Mapping[int, tuple[Dependency, ...]]

_encode = msgspec.json.Encoder().encode


def batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    batch: list[Job] = []
    size = 0
    for job in jobs:
        more = max(len(_encode(job)), job.spec_bytes)
        if batch and (len(batch) == JOBS_A_BATCH or size + more > BATCH_BYTES // 2):
            yield batch
            batch, size = [], 0
        batch.append(job)
        size += more
    if batch:
        yield batch


class Recaller:
    """One batch is read and committed at a time, in turns by user, so that none makes another's records stale."""

    def __init__(self, replica: Replica, jobs: JobService, submitter: Submitter) -> None:
        self._replica, self._jobs, self._submitter = replica, jobs, submitter
        self._turns = Turns(1)

    async def archived(self, wanted: HistoryFilter, after: int = 0) -> AsyncIterator[list[Job]]:
        """Pages of the matches that are not in memory, in order of id. A page may be empty."""
        reach: int | None = after
        while reach is not None and self._replica.state.header.archived:
            rows, reach = await self._jobs.from_history(partial(_page, wanted, reach))
            yield [job for job in rows if job.id not in self._replica.state.jobs]

    async def requeue(self, caller: Caller, control: Control, jobs: Sequence[Job], twins: Twins) -> Done:
        """For one of the `batches`."""
        for _ in range(_STALE_TRIES):
            lacking = await self._upload_texts(caller, jobs)
            commit = partial(self._commit, caller, control, [job for job in jobs if job.id not in lacking], twins)
            result = await (self._turns.run(commit) if self._gone(jobs) else commit())
            if isinstance(result, Done):
                return replace(result, skipped=result.skipped | dict.fromkeys(lacking, codes.TEXTS_DROPPED))
            if (refusal := result).code != "stale":
                break
        raise Refused.of(refusal)

    def _gone(self, jobs: Sequence[Job]) -> list[int]:
        """Those of the jobs and their arrays that are not in memory."""
        ids = {id_ for job in jobs for id_ in (job.id, job.parent) if id_}
        return sorted(id_ for id_ in ids if self._replica.state.job(id_) is None)

    async def _upload_texts(self, caller: Caller, jobs: Sequence[Job]) -> set[int]:
        """Puts the blobs that they need back into the state. Returns the jobs for which the history lacks something."""
        gone, known = self._gone(jobs), {job.id: job for job in jobs}
        arrays = [id_ for id_ in gone if id_ not in known]
        known |= {job.id: job for job in await self._jobs.look_up(arrays, whole) if job}
        needed = {id_: blobs_of(known[id_]) for id_ in gone if id_ in known}
        dropped, texts, size = set[str](), dict[str, str](), 0
        for name in dict.fromkeys(name for names in needed.values() for name in names):
            if name in self._replica.state.blobs:
                continue
            if (text := (await self._replica.texts([name])).get(name)) is None:
                dropped.add(name)
                continue
            if texts and size + len(text) > BATCH_BYTES:
                await self._submitter.upload(caller, texts)
                texts, size = {}, 0
            texts[name], size = text, size + len(text)
        if texts:
            await self._submitter.upload(caller, texts)
        broken = {id_ for id_ in gone if id_ not in needed or not dropped.isdisjoint(needed[id_])}
        return {job.id for job in jobs if job.id in broken or job.parent in broken}

    async def _commit(self, caller: Caller, control: Control, jobs: Sequence[Job], twins: Twins) -> Done | Refusal:
        replica, recalls, gone = self._replica, self._replica.state.header.recalls, self._gone(jobs)
        rows = await self._jobs.from_history(lambda history: history.jobs(gone, whole)) if gone else {}
        records = {id_: record for id_, row in sorted(rows.items()) if (record := await self._unabridged(row))}
        lacking = {job.id for job in jobs if any(id_ in gone and id_ not in records for id_ in (job.id, job.parent))}
        waits = [each for job in jobs for each in (*records.get(job.id, job).waits_for, *twins.get(job.id, ()))]
        command = Recall(
            control,
            tuple(job.id for job in jobs if job.id not in lacking),
            tuple(job for job in records.values() if not _is_made_up(job, records.get(job.parent))),
            recalls,
            await self._outcomes(waits) if waits else None,
            {job.id: twins[job.id] for job in jobs if job.id in twins},
        )
        result = await replica.commit(command, caller.user, caller.admin) if command.ids else Done()
        if isinstance(result, Refusal):
            return result
        return replace(result, skipped=result.skipped | dict.fromkeys(lacking, codes.TEXTS_DROPPED))

    async def _unabridged(self, job: Job) -> Job | None:
        """A shortened command must never run."""
        if not may_be_abridged(job):
            return job
        text = (await self._replica.texts([name := whole_name(job.id)])).get(name)
        record = msgspec.json.decode(text, type=Job) if text else None
        return record if record and (record.ended, record.requeued) == (job.ended, job.requeued) else None

    async def _outcomes(self, waits: list[Dependency]) -> Submit:
        asking = Submit((Submission(JobSpec(command=("-",), after=tuple(waits))),))
        return replace(await self._submitter.stamped(asking), jobs=())


def _is_made_up(job: Job, array: Job | None) -> bool:
    """Whether it is an element without a record, for which its array stands."""
    return bool(array and array.array and idsets.contains(array.array.cancelled, job.id))


def _page(wanted: HistoryFilter, after: int, history: History) -> tuple[list[Job], int | None]:
    try:
        rows = history.page(wanted, after, _ROWS_A_PAGE, False)
    except Unfinished as part:
        return part.jobs, part.reach
    return rows, rows[-1].id if len(rows) == _ROWS_A_PAGE else None
