"""What a task and a set of GPUs have used, added up from samples."""

import resource
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hasched.model.jobs import GpuUse, StepUsage
from hasched.model.steps import GpuReading
from hasched.worker.keeper.process import procfs


@dataclass(slots=True)
class TaskMeter:
    """The counts only grow, since a process that ends between two samples takes its own with it."""

    cpu_seconds: float = 0.0
    peak: int = 0
    read: int = 0
    written: int = 0

    def sample(self, members: Sequence[procfs.Stat]) -> None:
        traffic = [procfs.disk_bytes(each.pid) for each in members]
        self._note(
            sum(each.cpu_seconds for each in members),
            sum(each.resident for each in members),
            sum(read for read, _ in traffic),
            sum(written for _, written in traffic),
        )

    def reaped(self, usage: resource.struct_rusage) -> None:
        # A child's peak starts at the size of the keeper that it was forked from.
        own = usage.ru_maxrss > 1.25 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._note(
            usage.ru_utime + usage.ru_stime, own * usage.ru_maxrss << 10, usage.ru_inblock << 9, usage.ru_oublock << 9
        )

    def _note(self, cpu_seconds: float, resident: int, read: int, written: int) -> None:
        self.cpu_seconds, self.peak = max(self.cpu_seconds, cpu_seconds), max(self.peak, resident)
        self.read, self.written = max(self.read, read), max(self.written, written)

    def usage(self, rank: int, host: str) -> StepUsage:
        seconds = round(self.cpu_seconds, 3)
        return StepUsage(
            cpu_seconds=seconds,
            least_cpu_seconds=seconds,
            least_cpu_rank=rank,
            least_cpu_host=host,
            peak_kb=self.peak >> 10,
            peak_rank=rank,
            peak_host=host,
            summed_peaks_kb=self.peak >> 10,
            read_bytes=self.read,
            written_bytes=self.written,
            most_read_bytes=self.read,
            most_written_bytes=self.written,
        )


class GpuMeter:
    """The driver tells how busy a whole GPU is, so of a shared one only the memory is the job's own."""

    def __init__(self, uses: Sequence[GpuUse], since: float) -> None:
        self.peak_mb = 0
        """On any one GPU."""
        self._whole = {use.index: use.exclusive for use in uses}
        self._since = since
        self._summed = self._readings = 0

    @property
    def percent(self) -> float | None:
        return round(self._summed / self._readings, 1) if self._readings else None

    def take(self, readings: Sequence[GpuReading], pids: Collection[int]) -> None:
        for each in (fresh := [each for each in readings if each.index in self._whole and each.at > self._since]):
            own = sum(size for pid, size in each.processes.items() if pid in pids)
            self.peak_mb = max(self.peak_mb, each.mem_mb if self._whole[each.index] else own)
            if each.percent is not None:
                self._summed, self._readings = self._summed + each.percent, self._readings + 1
        self._since = max((each.at for each in fresh), default=self._since)
