"""What the launcher puts into every controller: a watch on `raft_rules`, and two levers that only work from inside.

A breach goes to the controller's log, where the rig finds it. The harness pulls a lever by making a file, whose name is
that of the controller's clock with one of the endings below.
"""

import logging
import time
from pathlib import Path
from typing import Any

from hasched_soak.evidence import Promise
from hasched_soak.real.bugs import wrap

BREACH = "breach of a rule:"
SLOW = ".slow"
"""While it exists, each write of entries to the log takes `SLOW_SECONDS` longer."""
ARMED, SPRUNG = ".armed", ".sprung"
"""A leader that is about to append a change renames the first to the second, and stands still until that is gone."""
SLOW_SECONDS = 2.0


def install(clock: Path) -> None:
    from hasched.controller.replication.replica import Replica
    from hasched_raft.member import Member
    from hasched_raft.rejoin import Rejoin
    from hasched_soak import raft_rules
    from hasched_storage.log import SqliteLog

    slow, armed, sprung = map(clock.with_suffix, (SLOW, ARMED, SPRUNG))
    reported = set[str]()

    def report(promise: Promise, rule: str, breach: str) -> None:
        if breach and rule not in reported:
            reported.add(rule)
            logging.getLogger("hasched.soak").error("%s %s %s %s", BREACH, promise, rule, breach)

    def propose(original: Any, member: Member, data: bytes, now: float) -> Any:
        if raft_rules.holds_change(data):
            report("P1", "early_change", raft_rules.early_change(member))
            if armed.exists():
                armed.rename(sprung)
            while sprung.exists():
                time.sleep(0.005)
        return original(member, data, now)

    def on_applied(original: Any, replica: Replica, index: int, changes: object) -> None:
        original(replica, index, changes)
        report("P6", "membership_differs", raft_rules.miscount(replica, index))

    def on_status(original: Any, rejoin: Rejoin, *args: Any) -> None:
        knew = rejoin.knows_term
        original(rejoin, *args)
        if rejoin.knows_term and not knew:
            report("P1", "hasty_rejoin", raft_rules.hasty_rejoin(rejoin))

    def write(original: Any, log: SqliteLog, state: object, entries: list[object]) -> None:
        if entries and slow.exists():
            time.sleep(SLOW_SECONDS)
        original(log, state, entries)

    wrap(Member, "propose", propose)
    wrap(Replica, "_on_applied", on_applied)
    wrap(Rejoin, "on_status", on_status)
    wrap(SqliteLog, "write", write)
