"""Who is to blame when a host cannot start a job, and what follows. No I/O and no clock.

An unknown user, a failed prolog or a lack of descriptors may be the host's fault or the job's, and one failure does not
say which. If it drained the host, one user's bad jobs would drain them all. If it did nothing, a broken host would take
the whole queue, since it is always free. So there are two steps.

At once, the host gets no more jobs *of that user* for a while, which doubles while they keep failing there. Their jobs
go elsewhere or wait, and nobody else is affected.

The host is drained only on proof: a job that failed there alone has run elsewhere, and the host has run nothing since.
A job that fails wherever it goes proves nothing, and the state machine holds it.
"""

from dataclasses import dataclass, field

from hasched.model.jobs import Exit

FIRST_PAUSE = 2.0
MAX_PAUSE = 60.0
FORGET_AFTER = 600.0
"""Seconds from the end of a user's pause until the next one is the shortest again."""
MAX_USERS = 64
MAX_JOBS = 1024
"""Remembered for each host. The oldest make way."""
FAILURES_TO_DRAIN = {"prolog": 1, "account": 3}
"""Of different jobs in a row. A shortage passes by itself, and never drains."""


@dataclass(slots=True)
class _Refusal:
    reason: str
    pause: float
    until: float


@dataclass(slots=True)
class _Record:
    users: dict[str, _Refusal] = field(default_factory=dict)
    failed: dict[int, tuple[str, Exit]] = field(default_factory=dict)
    """The jobs that it has failed since it last ran one, each with its user."""


class StartFailures:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def refused(self, host: str, now: float) -> dict[str, str]:
        """The users whose jobs the host must not get now, and why."""
        users = self._records[host].users if host in self._records else {}
        return {user: each.reason for user, each in users.items() if now < each.until}

    def failed(self, exit_: Exit, user: str, now: float) -> None:
        record = self._records.setdefault(exit_.host, _Record())
        last = record.users.get(user)
        # Jobs that were sent together fail together, and count once.
        if last is None or now >= last.until:
            pause = min(2 * last.pause, MAX_PAUSE) if last and now < last.until + FORGET_AFTER else FIRST_PAUSE
            record.users.pop(user, None)
            record.users[user] = _Refusal(exit_.reason, pause, self._reopening(user, now, pause))
        if len(record.users) > MAX_USERS:
            del record.users[next(iter(record.users))]
        if exit_.fault in FAILURES_TO_DRAIN:
            record.failed[exit_.job] = user, exit_
        if len(record.failed) > MAX_JOBS:
            del record.failed[next(iter(record.failed))]

    def _reopening(self, user: str, now: float, pause: float) -> float:
        """Hosts that opened together would each be given the same jobs again, and no job would try a second one."""
        others = (record.users[user].until for record in self._records.values() if user in record.users)
        in_step = any(abs(until - (now + pause)) < pause / 2 for until in others)
        return now + pause * (1.5 if in_step else 1)

    def ran(self, exit_: Exit, user: str) -> tuple[str, str] | None:
        """Returns a host that this shows to be at fault, and the reason to drain it for."""
        if own := self._records.get(exit_.host):
            if any(whose == user for whose, _ in own.failed.values()):
                self._excuse(user)
            own.failed.clear()
            own.users.pop(user, None)
            if not own.users:
                del self._records[exit_.host]
        accused = [record for record in self._records.values() if exit_.job in record.failed]
        if len(accused) != 1:
            return None
        _, failure = accused[0].failed[exit_.job]
        if len(accused[0].failed) < FAILURES_TO_DRAIN[failure.fault]:
            return None
        self.forget(failure.host)
        return failure.host, f"it could not start job {failure.job}, which then ran on {exit_.host}: {failure.reason}"

    def forget(self, host: str) -> None:
        self._records.pop(host, None)

    def _excuse(self, user: str) -> None:
        """Trouble that has passed on one host may have been the cluster's, such as a directory server's outage."""
        for record in self._records.values():
            record.failed = {job: each for job, each in record.failed.items() if each[0] != user}
