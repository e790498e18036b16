"""The parts of a running controller, as request handlers see them."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from hasched.controller.hub import Hub
from hasched.controller.members import Members
from hasched.controller.replica import Replica
from hasched.controller.settings import ControllerSettings
from hasched.controller.supervisor import Supervisor


@dataclass(frozen=True, slots=True)
class Parts:
    folder: Path
    settings: ControllerSettings
    replica: Replica
    members: Members
    supervisor: Supervisor
    hub: Hub
    client_tls: ssl.SSLContext | None = None
    """For calls to another controller's link port. A simulated controller has none."""
