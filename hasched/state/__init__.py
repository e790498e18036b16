"""The replicated state machine."""

from hasched.state.rows import Changes
from hasched.state.store import State

__all__ = ["Changes", "State"]
