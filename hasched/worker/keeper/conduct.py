"""What an attempt has used and which bounds it has broken, and how that changes the result of its processes."""

import signal

from hasched.model.launch import Assignment
from hasched.worker.keeper.machine import Result
from hasched.worker.keeper.process import memory
from hasched.worker.keeper.process.cgroups import Cgroup
from hasched.worker.keeper.process.isolation import Isolation
from hasched.worker.keeper.process.tracking import ProcessTree


class Conduct:
    """A kill for memory ends one process, and the script may go on and exit 0. So the kills are counted, by the cgroup
    or by the sampler, and any one of them decides the outcome at the end.
    """

    def __init__(self, job: Assignment, tree: ProcessTree, isolation: Isolation) -> None:
        self.polled_kills = 0
        """How often the sampler has killed for memory."""
        self.offence = ""
        """Why the sampler has killed it, other than for memory."""
        self.allowance = memory.allowance(job)
        self._times_full = isolation.promises.times_full() if self.allowance.borrows else 0
        self._job = job
        self._tree = tree
        self._isolation = isolation

    def memory_kills(self) -> int:
        return self.polled_kills + (self._tree.cgroup.oom_kills() if self._tree.cgroup else 0)

    def memory_verdict(self) -> Result | None:
        """None until a process has been killed for memory."""
        share, cgroup = self.allowance, self._tree.cgroup
        if not self.memory_kills():
            return None
        if self._reached_limit():
            return Result("memory", reason=memory.over_limit(share))
        if cgroup and not self.polled_kills and not (share.borrows and self._has_borrowed(cgroup)):
            return Result("lost", reason=memory.HOST_RAN_OUT)
        return Result("memory", reason=memory.taken_back(share))

    def _has_borrowed(self, cgroup: Cgroup) -> bool:
        """The cgroup's peak has what no sample saw, but the page cache too, so it counts only if jobs took all."""
        assured, most = self.allowance.assured_mb << 20, cgroup.most_memory()
        pool_was_full = self._isolation.promises.times_full() > self._times_full
        return self._tree.peak_memory > assured or (pool_was_full and (most is None or most > assured))

    def _reached_limit(self) -> bool:
        """Whether its own limit is why a process was killed."""
        share, tree = self.allowance, self._tree
        if tree.cgroup and not self.polled_kills:
            return bool(share.limit_mb) and tree.cgroup.reached_memory_limit()
        return not share.borrows or 0 < share.limit_mb << 20 < tree.peak_memory

    def judge(self, result: Result) -> Result:
        """Once the processes are gone, and before their cgroup is."""
        tree, share, isolation = self._tree, self.allowance, self._isolation
        tree.count()
        killed = result.exit_code == 128 + signal.SIGKILL and not self.offence
        if killed and share.borrows and "memory" not in isolation.controllers and isolation.kernel_killed_lately():
            # The kernel came before the sampler, and takes a borrower first.
            self.polled_kills += tree.peak_memory > share.assured_mb << 20
        if verdict := self.memory_verdict():
            result.outcome, result.reason = verdict.outcome, verdict.reason
            if self._reached_limit():
                tree.note_memory(share.limit_mb << 20)
        elif self.offence:
            result.reason = self.offence
        elif result.exit_code and not result.reason and tree.cgroup and tree.cgroup.was_refused_a_process():
            most = isolation.most_processes(self._job)
            result.reason = f"exit code {result.exit_code}, after it had reached its bound of {most} processes"
        result.peak_mem_mb, result.cpu_seconds = mebibytes(tree.peak_memory), round(tree.cpu_seconds, 3)
        result.read_mb, result.written_mb = round(tree.read / 1e6), round(tree.written / 1e6)
        return result


def mebibytes(size: int) -> int:
    return -(-size >> 20)
