"""The host's memory: what each attempt was promised, and how much is held by no attempt that runs.

This module measures, and `memory.Budget` does the sums. Memory in files is counted for the whole host, or for the
container that bounds the worker, so it does not matter who left them or when. What running attempts hold of it comes
from their cgroups, or else from the sampler.
"""

from hasched.worker.keeper.process import memory, procfs
from hasched.worker.keeper.process.cgroups import Cgroup
from hasched.worker.keeper.process.memory import Allowance
from hasched.worker.keeper.process.tracking import ProcessTree
from hasched.worker.keeper.protocol import KeeperSettings


class Promises:
    def __init__(self, settings: KeeperSettings, pool: Cgroup | None) -> None:
        """`pool` is the cgroup of all the attempts, where it has the memory controller."""
        self.settings = settings
        self._pool = pool
        self._shares: dict[ProcessTree, Allowance] = {}
        self._suspended: list[ProcessTree] = []
        self.removable_mb = 0
        """Of what is stranded: the keeper removes it when a job needs the memory."""
        self._stranded_mb = self._stranded_in_pool_mb = 0

    def add(self, tree: ProcessTree, share: Allowance) -> None:
        self._shares[tree] = share

    def remove(self, tree: ProcessTree) -> None:
        self._shares.pop(tree, None)
        self.resume(tree)

    def suspend(self, tree: ProcessTree) -> None:
        if tree in self._shares and tree not in self._suspended:
            self._suspended.append(tree)
        if self._pool and tree.cgroup:
            tree.note_memory(tree.cgroup.memory())

    def resume(self, tree: ProcessTree) -> None:
        if tree in self._suspended:
            self._suspended.remove(tree)

    def budget(self, newcomer: Allowance | None = None) -> memory.Budget:
        parked = self._parked()
        firm = sum(share.assured_mb for tree, share in self._shares.items() if tree not in parked)
        firm += newcomer.assured_mb if newcomer else 0
        settings = self.settings
        return memory.Budget(
            settings.mem_mb, settings.spare_mb, self._stranded_mb, firm, sum(map(min, parked.values()))
        )

    def parked_in_offer(self) -> dict[ProcessTree, int]:
        """For each attempt that names no memory: the MiB that no other job may be promised while it is suspended."""
        if not self.settings.mem_mb:
            return {}
        budget, parked = self.budget()._replace(stranded=max(0, self._stranded_mb - self.removable_mb)), self._parked()
        found = {
            tree: budget.parked_if_suspended(-(-tree.memory >> 20), share.assured_mb)
            for tree, share in self._shares.items()
            if not share.named
        }
        withheld = min(budget.unavailable_mb, self.most_to_withhold_mb)
        return found | dict(zip(parked, budget.parked_in_offer(list(parked.values()), withheld), strict=True))

    @property
    def pool_mb(self) -> int:
        """Stranded files stay charged to the pool, and must not come out of what the attempts may use."""
        return self.settings.mem_mb and self.budget().usable_mb + self._stranded_in_pool_mb

    def lacking(self, newcomer: Allowance | None = None) -> int:
        """Bytes that must come back, for the promises to be kept, with that to an attempt which is about to start."""
        at_most = max(self._pool.shared_memory() if self._pool else 0, self.in_files())
        if not self.budget(newcomer)._replace(stranded=at_most >> 20).lacking_mb:
            return 0
        self.count_stranded()
        return self.budget(newcomer).lacking_mb << 20

    @property
    def most_to_withhold_mb(self) -> int:
        """The offer must stay high enough for the suspended attempts to be resumed."""
        waiting = sum(share.assured_mb for share in map(self._shares.__getitem__, self._suspended))
        return max(0, self.settings.mem_mb - waiting)

    def count_stranded(self) -> None:
        in_pool = self._pool.shared_memory() if self._pool else 0
        whole = max(in_pool, self.in_files())
        if in_pool or whole >> 20 > memory.tolerated_mb(self.settings.mem_mb, self.settings.spare_mb):
            held = sum(map(self._held_by, self._shares))
            # What an attempt has freed since the first look must not pass for stranded.
            in_pool = min(in_pool, self._pool.shared_memory() if self._pool else 0)
            in_pool, whole = in_pool - held, min(whole, max(in_pool, self.in_files())) - held
        self._stranded_in_pool_mb, self._stranded_mb = max(0, in_pool >> 20), max(0, whole >> 20)

    def in_files(self) -> int:
        """Bytes in every tmpfs and in shared memory, whoever holds them."""
        return procfs.memory_in_use(self.settings.memory_stat)[1] if self.settings.memory_stat else 0

    def in_use(self) -> int:
        """A number of bytes that grows when any attempt does."""
        if self._pool:
            return self._pool.memory()
        return sum(procfs.memory_in_use(self.settings.memory_stat)) if self.settings.memory_stat else 0

    def times_full(self) -> int:
        """How often the kernel has had to kill because the attempts together had used up the pool."""
        return self._pool.times_full() if self._pool else 0

    def _parked(self) -> dict[ProcessTree, tuple[int, int]]:
        """The use and the share of each suspended attempt that names no memory."""
        shares = {tree: self._shares[tree] for tree in self._suspended}
        return {tree: (-(-tree.memory >> 20), share.assured_mb) for tree, share in shares.items() if not share.named}

    def _held_by(self, tree: ProcessTree) -> int:
        """What a borrower has in files beyond its share is stranded already."""
        share = self._shares[tree]
        if self._pool and tree.cgroup:
            shared, unmapped = tree.cgroup.shared_memory(), share.borrows and tree.cgroup.memory_in_files()
        else:
            shared, unmapped = tree.mapped + tree.in_files, share.borrows and tree.in_files
        return shared - max(0, unmapped - (share.assured_mb << 20))
