"""What an attempt has used and which bounds it has broken, and how that changes the result of its processes."""

import signal

from hasched.model.launch import Assignment
from hasched.worker.keeper.machine import Result
from hasched.worker.keeper.process import memory
from hasched.worker.keeper.process.isolation import Isolation
from hasched.worker.keeper.process.tracking import ProcessTree


class Conduct:
    """A kill for memory ends one process, and the script may go on and exit 0. So the kills are counted, by the cgroup
    or by the sampler, and any one of them decides the outcome at the end.
    """

    def __init__(self, job: Assignment, tree: ProcessTree, isolation: Isolation) -> None:
        self.polled_kills = 0
        """How often the sampler has killed for memory."""
        self.was_suspended = False
        self.offence = ""
        """Why the sampler has killed it, other than for memory."""
        self._job = job
        self._tree = tree
        self._isolation = isolation

    def memory_kills(self) -> int:
        return self.polled_kills + (self._tree.cgroup.oom_kills() if self._tree.cgroup else 0)

    def memory_verdict(self) -> Result | None:
        """None until a process has been killed for memory."""
        share, cgroup = self._job.share, self._tree.cgroup
        if not self.memory_kills():
            return None
        if cgroup and not self.polled_kills:
            most = cgroup.most_memory()
            borrowed = self.was_suspended or most is None or most > share.assured_mb << 20
            if not (cgroup.reached_memory_limit() if share.mem_mb else borrowed):
                return Result("lost", reason=memory.HOST_RAN_OUT)
        within = self.was_suspended and self._tree.peak_memory <= share.assured_mb << 20
        return Result("memory", reason=memory.out_of_memory(share, suspended=within))

    def judge(self, result: Result) -> Result:
        """Once the processes are gone, and before their cgroup is."""
        tree, share, isolation = self._tree, self._job.share, self._isolation
        tree.count()
        killed = result.exit_code == 128 + signal.SIGKILL and not self.offence
        if killed and not (share.mem_mb or "memory" in isolation.controllers) and isolation.kernel_killed_lately():
            # The kernel came before the sampler, and takes a borrower first.
            self.polled_kills += tree.peak_memory > share.assured_mb << 20
        if verdict := self.memory_verdict():
            result.outcome, result.reason = verdict.outcome, verdict.reason
            if verdict.outcome == "memory":
                tree.note_memory(share.mem_mb << 20)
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
