"""Steers a job away from hosts where it would take back memory that other jobs have borrowed.

A borrower may use more memory than it was allocated, and its worker ends it when that memory is needed. So no job
waits for borrowed memory. But ending a job is a loss, which is avoided wherever another place is as good.
"""

from collections.abc import Mapping
from dataclasses import replace

from hasched.core.placement.place import place_option
from hasched.core.placement.search import Search
from hasched.core.room import MEM
from hasched.core.shapes.shape import ShapeOption
from hasched.model.jobs import Allocation


def spared(
    borrowed: Mapping[str, int], search: Search, allocation: Allocation, option: ShapeOption
) -> tuple[Search, Allocation]:
    """An allocation of as many tasks that leaves borrowed memory alone, with its search; else those that were given."""
    free, columns = search.room.free[MEM], search.room.layout.column
    if all(
        share.mem_mb + share.assured_mb + borrowed[share.host] <= free[columns[share.host]]
        for share in allocation.shares
        if share.host in borrowed
    ):
        return search, allocation
    gentle = replace(search, room=search.room.copy(search.room.live))
    for host in borrowed.keys() & columns.keys():
        gentle.room.free[MEM, columns[host]] -= borrowed[host]
    other = place_option(option, gentle)
    return (gentle, other) if other and _tasks(other) >= _tasks(allocation) else (search, allocation)


def _tasks(allocation: Allocation) -> int:
    return sum(share.tasks for share in allocation.shares)
