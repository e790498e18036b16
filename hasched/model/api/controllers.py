"""Listing, adding and joining controllers."""

from typing import Annotated

from msgspec import Meta

from hasched.model.api import Answer, Request
from hasched.model.api.cluster import ControllerView

Place = Annotated[str, Meta(max_length=300)]


class Controllers(Answer, frozen=True):
    controllers: tuple[ControllerView, ...]


class AddControllerRequest(Request, frozen=True):
    name: Annotated[str, Meta(max_length=63)]
    url: Place
    """Of its API, as `https://HOST:PORT`."""
    raft: Place
    link: Place
    """Both as `HOST:PORT`."""


class AddedController(Answer, frozen=True):
    name: str
    added: int
    secret: str
    """Of the token that its host joins with. It is shown this once."""
    expires: float


class JoinControllerRequest(Request, frozen=True):
    key_id: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    """The SHA-256 of the host's public key."""


class JoinedController(Answer, frozen=True):
    """All that a new controller's folder holds."""

    name: str
    cluster_id: str
    members: dict[str, dict[str, str]]
    added: dict[str, int]
    election_timeout: float
    aliases: tuple[str, ...]
    """The further names in the leader's certificate, such as a load balancer's."""
    ca_key: str
