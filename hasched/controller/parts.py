"""The parts of a running controller, as request handlers see them."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hasched.controller.hostpools.scaler import Scaler
from hasched.controller.replication.members import Members
from hasched.controller.replication.replica import Replica
from hasched.controller.replication.witness import Witness
from hasched.controller.settings import ControllerSettings
from hasched.controller.supervisor import Supervisor
from hasched.controller.workers.hub import Hub


@dataclass(frozen=True, slots=True)
class Parts:
    folder: Path
    settings: ControllerSettings
    replica: Replica
    members: Members
    supervisor: Supervisor
    hub: Hub
    witness: Witness
    scaler: Scaler
    client_tls: ssl.SSLContext | None = None
    """For calls to another controller's link port. A simulated controller has none."""
    receiver_problems: Mapping[str, str] = field(default_factory=dict)
    """Why each receiver of notifications that is failing did not take its last one."""
