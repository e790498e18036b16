"""The pure scheduler: events in, decisions out. It touches no socket, file, clock or global random source."""

from hasched.core.engine import Busy, Core
from hasched.core.views import Round, Trace

__all__ = ["Busy", "Core", "Round", "Trace"]
