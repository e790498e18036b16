"""What an agent and a controller say to each other, one MessagePack message to a WebSocket frame.

An agent keeps a connection to every controller. Each controller sends a `Handshake`, and another whenever its standing
changes, so the agent hears of an election from the winner, with no search and no new handshake. With the leader:

    agent                               leader
    Hello      what it holds       ->
                                   <-   Welcome    what it should hold, read after a barrier
    Results    exits, at any time  ->
                                   <-   Committed
    Ready      disowned are dead   ->
                                   <-   Work       new attempts, and changes to held ones
    Heartbeat                      ->
                                   <-   Echo, and a Renewal where it holds leases

Nothing is repaired in place: on any doubt either side hangs up, and the next `Hello` starts from the facts. A reader
ignores fields that it does not know, so one may be added with a default. Anything else needs a new `LINK_FORMAT`, and
an agent then speaks the lower of its own and the controller's.
"""

from typing import Protocol

from hasched.model.cluster import Facts, Value
from hasched.model.jobs import Exit, Record
from hasched.model.launch import Assignment, AttemptUsage, Key, Reply, Request, Wanted
from hasched.model.revocations import SealedList
from hasched.model.watermarks import Watermark

LINK_FORMAT = 1
LINK_PATH = "/link"
MAX_MESSAGE = 64 << 20
MAX_EXITS = 500
"""In one `Results`, which bounds the work of one log entry."""
USER_HEADER = "X-Hasched-User"
"""On a request that a worker relays: the percent-encoded name of the local user who made it."""
SYSTEM_HEADER = "X-Hasched-System-Account"
"""Beside it, where that user is one of the host's system accounts."""


class _Message(Record, frozen=True, tag_field="type"):
    pass


class Handshake(_Message, frozen=True, tag="greeting"):
    format: int
    name: str
    leading: bool
    epoch: int
    term: int
    controllers: tuple[str, ...] = ()
    """Their link addresses, as far as this one knows."""
    recovered: int = 0
    """A worker that last obeyed a term below this one has missed a recovery, and puts a `Testimony` in its `Hello`."""
    access_stamp: int = 0
    """A worker whose access list has another stamp puts that list in its `Hello`."""


class Rejection(_Message, frozen=True, tag="rejection"):
    """In place of a `Welcome`, or at any time after it. The agent hangs up."""

    reason: str
    retry_after: float
    lasting: bool = True
    """False where waiting is likely to fix it."""


class Welcome(_Message, frozen=True, tag="welcome"):
    epoch: int
    term: int
    expected: tuple[Key, ...]
    """The attempts that the log has as live in this journal."""
    beat: float
    """Seconds between heartbeats."""
    watermark: Watermark | None = None


class Work(_Message, frozen=True, tag="work"):
    assignments: tuple[Assignment, ...]
    blobs: dict[str, str] = {}
    """Environments and scripts by hash. The agent keeps them for the rest of the connection."""
    evict: tuple[str, ...] = ()
    """Blobs that the agent drops once it has passed these assignments on."""
    watermark: Watermark | None = None


class Committed(_Message, frozen=True, tag="committed"):
    """The log has these results and this reason for a drain, or has no use for them."""

    keys: tuple[Key, ...] = ()
    drain: str = ""


class Logins(Record, frozen=True):
    """Who may log in to a worker without a job there, and who not even with one."""

    admins: dict[str, float] = {}
    """Each with the time until which they hold an admin's token."""
    locked: tuple[str, ...] = ()


class Echo(_Message, frozen=True, tag="echo"):
    beat: float
    watermark: Watermark | None = None
    logins: Logins | None = None
    """In a session's first, and after a change."""


class Renewal(_Message, frozen=True, tag="renewal"):
    sent: float
    """That of the heartbeat from which the leases count."""
    leases: tuple[tuple[Key, float], ...]


class Question(_Message, frozen=True, tag="question"):
    id: int
    request: Request


class Keep(_Message, frozen=True, tag="keep"):
    access_list: SealedList


class Kept(_Message, frozen=True, tag="kept"):
    """The list with this stamp is on disk."""

    stamp: int


class Ping(_Message, frozen=True, tag="knock"):
    """Asks for a `Handshake`, to learn that an idle connection still works."""

    watermark: Watermark | None = None


class Recalled(Record, frozen=True):
    job: int
    attempt: int
    assignment: Assignment | None = None
    exit: Exit | None = None


class Testimony(Record, frozen=True):
    """What a worker has run in this epoch, for a leader whose log may lack some of it."""

    attempts: tuple[Recalled, ...] = ()
    forgotten: tuple[Key, ...] = ()
    """Those of which it knows only that they have ended."""
    whole: bool = False
    """False under a keeper of 0.1.0, which does not tell what it has forgotten."""


class Holding(Record, frozen=True):
    job: int
    attempt: int
    wanted: Wanted | None = None
    """As last passed to the keeper. Unknown after the agent's restart."""
    port: int = 0


class Hello(_Message, frozen=True, tag="hello"):
    format: int
    instance: str
    """Random for each agent process, to tell a reconnect from a second agent under the same name."""
    journal: str
    boot: str
    epoch: int
    term: int
    """With `epoch`, the latest leader that the worker has obeyed."""
    holdings: tuple[Holding, ...] = ()
    """Of that epoch, ended or not."""
    watermark: Watermark | None = None
    testimony: Testimony | None = None
    access_stamp: int | None = None
    """None from an agent that keeps no access list, and is never sent a `Keep`."""
    access_list: SealedList | None = None


class Ready(_Message, frozen=True, tag="ready"):
    """Nothing runs here that should not, and every exit so far has been sent."""

    facts: Facts
    note: str = ""
    """What an operator should know, such as that the keeper is of an older release."""


class Results(_Message, frozen=True, tag="results"):
    exits: tuple[Exit, ...] = ()
    drain: str = ""
    """Why the host must be drained, before these exits free it for more work."""


class Port(_Message, frozen=True, tag="port"):
    """From the first host of an attempt, for the others."""

    job: int
    attempt: int
    port: int


class Prepared(_Message, frozen=True, tag="prepared"):
    """This host is ready to start. Sent only where `Wanted.gathering` has asked, and again in each session."""

    job: int
    attempt: int


class Heartbeat(_Message, frozen=True, tag="beat"):
    sent: float
    """By the worker's boot-time clock."""
    wall: float
    paused: str = ""
    """Why the worker can start nothing now."""
    gauges: dict[str, Value] | None = None
    """All of them, where any has changed."""
    usage: tuple[AttemptUsage, ...] = ()
    """Those that have changed."""


class Answer(_Message, frozen=True, tag="answer"):
    id: int
    reply: Reply


Down = Handshake | Keep | Rejection | Welcome | Work | Committed | Echo | Renewal | Question
Up = Ping | Kept | Hello | Ready | Results | Port | Prepared | Heartbeat | Answer


class Closed(ConnectionError):
    """The connection is over. The message says why."""


class AgentEnd(Protocol):
    """Messages arrive in order, or the connection breaks."""

    def send(self, message: Up, /) -> None:
        """Never waits and never fails: a broken connection shows in `receive`."""

    async def receive(self) -> Down:
        """Raises `Closed`."""

    def close(self, reason: str) -> None:
        """Ends a `receive` that is waiting, and all later ones. What has not left yet may be lost."""


class ControllerEnd(Protocol):
    """The mirror image of `AgentEnd`."""

    @property
    def queued(self) -> int:
        """The bytes that were sent and have not left yet."""

    async def drained(self) -> None:
        """Returns once all that was sent before has left, or the connection is over."""

    def send(self, message: Down, /) -> None: ...

    async def receive(self) -> Up: ...

    def close(self, reason: str) -> None: ...
