"""`Txn`: the one way in which an entry changes the state.

Each write is logged with the row that it replaced. That log undoes a call that is refused or raises halfway, and at the
end of the entry it becomes the `Changes`.
"""

import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from hasched.model import levels
from hasched.model.cluster import AuditEntry
from hasched.model.commands import Refusal
from hasched.model.config import Config
from hasched.model.jobs import Job, JobSpec
from hasched.state.blobs import blob_of
from hasched.state.rows import Changes, SchedulerClaim, Span, Work
from hasched.state.sizes import bulk
from hasched.state.store import State

ENTRY_BUDGET = 1000
"""About how many jobs the bulk commands of one entry change. Its upkeep has a budget of its own."""
BYTES_A_JOB = 10_000
"""So much of a large job costs as much to change as a usual one."""
MAX_AUDIT = 10_000
MAX_TEXT = 1000

T = TypeVar("T")


class Refused(Exception):
    """A command cannot apply. Whatever it had changed is undone."""

    def __init__(
        self, code: Literal["invalid", "forbidden", "not_found", "conflict", "too_many", "stale"], message: str
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def clip(text: str, most: int = MAX_TEXT) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


class Admitted(NamedTuple):
    user: str
    config: Config
    asked: JobSpec
    stored: JobSpec
    defaults: tuple[str, ...]


class Txn:
    """The writes of one entry. `atomically` nests, and each level undoes only its own.

    `budget` is what the entry may still spend on bulk work; what does not fit is stored with `add_work`.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.now = state.time
        self.user = ""
        """Whose call is being applied; empty for the cluster's own."""
        self.admin = False
        self.budget: float = ENTRY_BUDGET
        self.effort = 0.0
        """All that has been spent, which no new budget hides."""
        self.efforts: dict[str, float] = {}
        """The part of it that each user's calls have spent."""
        self.spans: list[Span] = []
        self.admitted: Admitted | None = None
        """The last job that went through admission, which spares the alike ones after it."""
        self._claim = state.claim
        self._undo: list[tuple[str, Any, Any]] = []
        self._weighed: set[int] = set()
        self._texts: dict[str, str] = {}
        self._faults: list[str] = []
        self._indexing = False

    @property
    def privileged(self) -> bool:
        return self.admin or not self.user

    def put(self, table: str, key: Any, row: Any) -> None:
        """Sets a row, or with None removes it."""
        self._undo.append((table, key, getattr(self.state, table).get(key)))
        self._indexing = True
        self.state.put(table, key, row)
        self._indexing = False

    def put_blob(self, name: str, text: str) -> None:
        self.put("blobs", name, blob_of(name, text))
        self._texts[name] = text

    def put_job(self, job: Job) -> None:
        self.spend(1 + len(job.waits_for) // 20)
        # A row is stored and passed on once for each entry, however often it is put.
        if (size := bulk(job)) >= BYTES_A_JOB and job.id not in self._weighed:
            self._weighed.add(job.id)
            self.spend_more(size / BYTES_A_JOB)
        self.put("jobs", job.id, job)

    def spend(self, jobs: float) -> None:
        self.budget -= jobs
        self.effort += jobs

    def spend_more(self, jobs: float) -> None:
        """For work that the lower levels take as free."""
        if self.state.level >= levels.SHARED_WORK:
            self.spend(jobs)

    def recorded_size(self, spec_bytes: int) -> int:
        return spec_bytes if self.state.level >= levels.SHARED_ROOM else 0

    def head(self, **fields: object) -> None:
        self.state.set_header(replace(self.state.header, **fields))

    def add_work(self, work: Work) -> int:
        number = self.state.header.next_work
        self.put("work", number, work)
        self.head(next_work=number + 1)
        return number

    def new_claim(self, owner: str, refusal: str = "") -> int:
        self.head(claim=SchedulerClaim(self.state.claim.number + 1, owner, refusal), sequence=0)
        return self.state.claim.number

    def void_decisions(self) -> None:
        """For a change that the recheck of a dispatch cannot see: decisions made before it are refused."""
        if self.state.claim.owner:
            self.new_claim(self.state.claim.owner)

    def audit(self, action: str, detail: str = "") -> None:
        number = self.state.header.next_audit
        self.put("audit", number, AuditEntry(number, self.now, self.user, clip(action, 100), clip(detail)))
        self.head(next_audit=number + 1)
        if number - MAX_AUDIT in self.state.audit:
            self.put("audit", number - MAX_AUDIT, None)

    def atomically(self, step: Callable[..., T], *arguments: object) -> T | Refusal:
        """Runs `step(self, *arguments)`, all or nothing."""
        header, writes, spans = self.state.header, len(self._undo), len(self.spans)
        try:
            return step(self, *arguments)
        except Refused as refused:
            refusal = Refusal(refused.code, refused.message)
        except MemoryError:
            raise  # Other replicas may not meet it, so it cannot be an outcome.
        except Exception as error:
            self._faults.append(traceback.format_exc())
            refusal = Refusal("internal", f"this failed with {type(error).__name__}; see the controller's log")
        self.state.set_header(header)
        del self.spans[spans:]
        self._roll_back(writes)
        return refusal

    def _roll_back(self, writes: int) -> None:
        while len(self._undo) > writes:
            table, key, old = self._undo.pop()
            if not self._indexing:
                self.state.put(table, key, old)
            elif old is None:
                getattr(self.state, table).pop(key, None)
            else:
                getattr(self.state, table)[key] = old
        if self._indexing:
            self.state.rebuild_indexes()
            self._indexing = False

    def changes(self) -> Changes:
        state = self.state
        changes = Changes(state.header, claimed=state.claim != self._claim, spans=self.spans, faults=self._faults)
        # The last write to a job that has left memory was its removal, which logged its final record.
        gone = {key: old for table, key, old in self._undo if table == "jobs" and key not in state.jobs}
        changes.archived = gone
        changes.texts = {name: text for name, text in self._texts.items() if name in state.blobs}
        for table, key, old in self._undo:
            if table != "jobs":
                getattr(changes, table)[key] = getattr(state, table).get(key)
            elif key not in changes.jobs and (job := state.jobs.get(key) or gone[key]) is not old:
                changes.jobs[key] = job
                if old is not None:
                    changes.before[key] = old
        return changes
