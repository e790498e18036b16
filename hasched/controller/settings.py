"""What one controller is told at its start. All that the cluster must agree on is in the replicated config instead."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from hasched.model.cluster import MAX_CONTROLLERS
from hasched.model.errors import Invalid
from hasched.model.hostnames import is_loopback
from hasched.node.logs import LogFormat, LogLevel
from hasched.node.settings import Address, split_address
from hasched_raft import Timing
from hasched_raft.membership import member_id

REMOVED_FILE = "removed"
"""In the folder of a controller that has been told of its removal."""
APPLY_LINGER = 0.05


class Addresses(Struct, frozen=True, forbid_unknown_fields=True):
    """Where others reach a controller."""

    url: str
    raft: str
    link: str


class ControllerSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: Annotated[str, Meta(description="this controller's name, as in its certificate")]
    cluster_id: Annotated[str, Meta(description="written when the cluster is bootstrapped")]
    members: Annotated[dict[str, Addresses], Meta(description="the controllers' url, raft and link addresses")]
    added: Annotated[dict[str, int], Meta(description="written at a join: which members were added, and when")] = {}
    bind: Annotated[str, Meta(description="the host to listen on, instead of the advertised one")] = ""
    bind_api: Annotated[str, Meta(description="HOST:PORT to listen on for clients")] = ""
    bind_raft: Annotated[str, Meta(description="HOST:PORT to listen on for the other controllers")] = ""
    bind_link: Annotated[str, Meta(description="HOST:PORT to listen on for workers and forwarded requests")] = ""
    api_cert: Annotated[str, Meta(description="a certificate for the API other than the node's own")] = ""
    api_key: Annotated[str, Meta(description="the key of api_cert")] = ""
    pin_addresses: Annotated[bool, Meta(description="reach members only as listed here, not as they advertise")] = False
    election_timeout: Annotated[float, Meta(ge=0.1, le=60, description="seconds of silence before an election")] = (
        Timing().election_min
    )
    snapshot_interval: Annotated[float, Meta(gt=0, description="seconds between updates of the snapshot")] = 2.0
    log_tail: Annotated[int, Meta(ge=0, description="log entries kept from before the snapshot")] = 5000
    recording_mb: Annotated[int, Meta(ge=0, description="disk for the scheduler's recording; 0 turns it off")] = 512
    backup_interval: Annotated[float, Meta(ge=1, description="seconds between its own backups")] = 3600.0
    backup_keep: Annotated[int, Meta(ge=0, le=1000, description="how many of those it keeps; 0 takes none")] = 4
    backup_dir: Annotated[str, Meta(description="where it keeps them, relative to its folder")] = "backups"
    log_format: Annotated[LogFormat, Meta(description="plain or json")] = "plain"
    log_level: Annotated[LogLevel, Meta(description="debug, info, warning or error")] = "info"

    def __post_init__(self) -> None:
        if self.name not in self.members:
            raise Invalid(f"the members ({', '.join(self.members)}) do not include this controller, {self.name}")
        if len(self.members) > MAX_CONTROLLERS:
            raise Invalid(f"a cluster has at most {MAX_CONTROLLERS} controllers")
        if any("#" in name for name in self.members) or any(version < 0 for version in self.added.values()):
            raise Invalid("a member's name has no '#', and the numbers in `added` are not negative")
        for member in self.members.values():
            for check, address in (
                (url_address, member.url),
                (split_address, member.raft),
                (split_address, member.link),
            ):
                check(address)
        if not self.api_uses_tls and not is_loopback(self.listen_on("api")[0]):
            raise Invalid("plain HTTP is for loopback only; give this controller an https:// url")

    @property
    def member_id(self) -> str:
        """What raft knows this controller as."""
        return member_id(self.name, self.added.get(self.name, 0))

    @property
    def member_ids(self) -> list[str]:
        return [member_id(name, self.added.get(name, 0)) for name in self.members]

    @property
    def advertised(self) -> Addresses:
        return self.members[self.name]

    @property
    def timing(self) -> Timing:
        """The default timeouts, all stretched alike, which keeps their relations."""
        usual = Timing()
        factor = self.election_timeout / usual.election_min
        stretched = {
            name: getattr(usual, name) * factor for name in ("heartbeat", "election_min", "election_max", "quorum")
        }
        return Timing(**stretched, linger=APPLY_LINGER)

    @property
    def api_uses_tls(self) -> bool:
        return self.advertised.url.startswith("https://")

    def listen_on(self, listener: Literal["api", "raft", "link"]) -> Address:
        if explicit := getattr(self, f"bind_{listener}"):
            return split_address(explicit)
        own = self.advertised
        host, port = url_address(own.url) if listener == "api" else split_address(getattr(own, listener))
        return self.bind.strip("[]") or host, port


def url_address(url: str) -> Address:
    if not (found := re.fullmatch(r"(?i)https?://(\[[^][/\s]+\]:\w+|[^][/\r\n]+)/*", url)):
        raise Invalid(f"{url!r} is not a controller's url; write https://HOST:PORT")
    return split_address(found[1])
