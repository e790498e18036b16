"""The pure scheduler: events in, decisions out. It touches no socket, file, clock or global random source.

A driver pushes events into a `Core`, and asks it for a round. The layers, each of which uses only those below it:

- `rounds` takes the waiting jobs in order, and starts, parks or passes over each.
- `world` keeps what the events have said, and a ledger of what is in use.
- `placement` finds where one job fits in a `Room`, which may be the present or a copy with some jobs ended.
- `shapes` compiles what a job asks for into a few numbers for each host.

`why`, `inspection` and `admission` ask the same code as a round does, so their answers agree with its decisions.
"""

from hasched.core.engine import Busy, Core
from hasched.core.views import Round, Trace

__all__ = ["Busy", "Core", "Round", "Trace"]
