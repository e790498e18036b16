"""The replicated state machine: `apply(state, entry)` gives results and changes.

It has no I/O, clock, randomness or plugin code, and nothing in it depends on the order of a set, so replicas that
applied the same entries hold the same rows. `store.py` has the state, `machine.py` the way in, and `txn.py` the undo.
"""

from hasched.state.admission import admit, admitted_alike, updated_spec
from hasched.state.checks import digest, validate_state
from hasched.state.events import events_of, snapshot_events
from hasched.state.machine import PUT_OFF, UnreadableEntry, apply, apply_calls
from hasched.state.rows import Changes
from hasched.state.store import State
from hasched.state.txn import Refused

__all__ = [
    "PUT_OFF",
    "Changes",
    "Refused",
    "State",
    "UnreadableEntry",
    "admit",
    "admitted_alike",
    "apply",
    "apply_calls",
    "digest",
    "events_of",
    "snapshot_events",
    "updated_spec",
    "validate_state",
]
