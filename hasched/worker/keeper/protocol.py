"""What an agent and its keeper say to each other, in MessagePack frames with a four-byte length.

A keeper outlives upgrades of its agent, so fields may be added with defaults, and nothing else may change within one
`LAUNCH_FORMAT`. Orders are idempotent and are not acknowledged: after any break the agent reads a new `KeeperHello` and
sends again what is missing.
"""

import asyncio
import time
from typing import Literal

import msgspec

from hasched.model.jobs import Exit, Record
from hasched.model.launch import Assignment, AttemptUsage, Key, Reply, Request
from hasched.model.steps import GpuReading

SOCKET_FILE = "keeper.sock"
PID_FILE = "keeper.pid"
LOG_FILE = "keeper.log"
MAX_FRAME = 1 << 30
READ_ONCE = ("run_as", "cgroup", "scratch_dir")
"""The settings that a keeper reads only when it starts."""


def boot_time() -> float:
    """The clock of leases and time limits. Unlike the monotonic one, it runs on while the host sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class GpuDevice(Record, frozen=True):
    """How a process reaches one offered GPU, or MIG instance."""

    index: int
    """As in `GpuUse.index`."""
    name: str = ""
    """What the GPU runtimes call it: a UUID. Without one they know it by its position."""
    files: tuple[str, ...] = ()
    """The device files that a job needs for it. MIG instances of one GPU have that GPU's file in common."""
    numa: int = 0
    """As in `Gpu.numa`. Its job gets cores of that node where they are free."""


class Runtime(Record, frozen=True):
    """A container runtime, and the programs that it is run with."""

    name: str
    program: str
    unpacks: bool = False
    """Apptainer must unpack an image, since users cannot mount one with FUSE here."""
    engine: str = ""
    """With the next two, for Podman: the paths of crun or runc, of catatonit, and of unshare."""
    init: str = ""
    unshare: str = ""


class KeeperSettings(Record, frozen=True, kw_only=True):
    """Sent on every connect."""

    name: str
    cores: tuple[int, ...] = ()
    """The kernel's number for each offered core; further ones wrap around. Empty means the allowed ones in order."""
    gpus: int = 0
    """How many GPUs the host offers, for a keeper that knows no `gpu_devices`."""
    gpu_devices: tuple[GpuDevice, ...] = ()
    gpu_files: tuple[str, ...] = ()
    """The device files of all the host's GPUs, offered or not. A job may open only those of its own."""
    cpus: int = 0
    mem_mb: int = 0
    """What the worker offers. Zero where the agent does not say."""
    spare_mb: int = 0
    """What the host has beyond that and its reserve."""
    memory_stat: str = ""
    """The file that says what is in use of the memory from which the offer is made."""
    max_processes: int = 0
    """Of one attempt, with its threads. Zero follows from its CPUs."""
    run_as: Literal["submitter", "self"] = "submitter"
    allow_root: bool = False
    socket: str = ""
    """The agent's socket for local users: `HASCHED_SOCKET`."""
    cgroup: str = "auto"
    """`auto` uses the keeper's own cgroup where it is delegated; `off`; or the path of a delegated cgroup."""
    scratch_dir: str = ""
    """For scripts, host files and scratch folders. By default in the node's folder, or /var/tmp if users switch."""
    tmp_dir: str = "/tmp"
    """Where each attempt gets its `TMPDIR`."""
    runtimes: tuple[Runtime, ...] = ()
    """The first that can run an image does."""
    prolog: tuple[str, ...] = ()
    epilog: tuple[str, ...] = ()
    health_check: tuple[str, ...] = ()
    script_timeout: float = 60.0
    health_interval: float = 300.0
    output_mb: int = 64
    """Kept of each stream of an attempt."""
    total_output_mb: int = 4096
    min_free_mb: int = 0
    """Kept output gives way so that the disk has this much free."""
    output_retention: float = 7 * 86400.0
    log_format: Literal["plain", "json"] = "plain"


class _Message(Record, frozen=True, tag_field="type"):
    pass


class Configure(_Message, frozen=True, tag="configure"):
    """The first order on a connection, answered by `KeeperHello`. An earlier connection is closed."""

    settings: KeeperSettings


class Obey(_Message, frozen=True, tag="obey"):
    """Records the leader's epoch and term. A later epoch kills every attempt of an earlier one."""

    epoch: int
    term: int


class Assign(_Message, frozen=True, tag="assign"):
    """Starts each attempt that is new, and applies `wanted` to each that is held.

    One that names another journal, or has been forgotten, is answered by a `lost` exit and never starts. One of
    another epoch than the one obeyed is ignored.
    """

    assignments: tuple[Assignment, ...]
    blobs: dict[str, str] = {}
    """The environments and scripts of the new ones, by hash."""
    unfit: str = ""
    """Why the new ones must not start, such as a drain that the leader did not know of. They end as `host_failed`."""


class Renew(_Message, frozen=True, tag="renew"):
    """Extends the leases of attempts already assigned, each to a `boot_time()`."""

    leases: tuple[tuple[Key, float], ...]


class Disown(_Message, frozen=True, tag="disown"):
    """Kills these attempts now. `Ended` follows for each that was live."""

    keys: tuple[Key, ...]


class Forget(_Message, frozen=True, tag="forget"):
    """The log has these results, or has no use for them."""

    keys: tuple[Key, ...]


class Abort(_Message, frozen=True, tag="abort"):
    """The host is unfit: attempts whose command has not started end as `host_failed`."""

    reason: str


class Ask(_Message, frozen=True, tag="ask"):
    id: int
    request: Request | None = None
    """Without one, it asks for usage."""
    gpus: tuple[GpuReading, ...] = ()
    """For that: the driver's latest word. The keeper adds it up, so that an agent's restart loses none."""


Order = Obey | Assign | Renew | Disown | Forget | Abort


class Held(Record, frozen=True):
    """An attempt that the journal has and that has not been forgotten."""

    job: int
    attempt: int
    epoch: int
    """One of an earlier epoch is to be forgotten once it has an exit, and never reported."""
    exit: Exit | None = None
    port: int = 0
    drain: str = ""
    """The host must be drained for this reason no later than the exit is reported, or it would eat the queue."""
    prepared: bool = False
    """`Prepared` has been sent for it."""

    @property
    def key(self) -> Key:
        return self.job, self.attempt


class KeeperHello(_Message, frozen=True, tag="hello"):
    journal: str
    boot: str
    held: tuple[Held, ...] = ()
    epoch: int = 0
    term: int = 0
    isolation: str = ""
    unenforced: tuple[str, ...] = ()
    only_user: str = ""
    refuses_root: bool = False
    sick: str = ""
    """Why the host is unfit now, if it is."""
    pid: int = 0
    version: str = ""
    format: int = 1
    shortage: str = ""
    withheld_mb: int = 0
    note: str = ""
    """These three are as in `Shortage`."""
    prolog: bool = False
    stale: tuple[str, ...] = ()
    """The settings that have changed, and that only a new keeper can take up."""
    level: int = 1
    """The highest level of job that it obeys in full: see `hasched.model.levels`."""
    assignments: tuple[Assignment, ...] = ()
    """Of the live attempts, each with what is wanted of it now."""
    forgotten: tuple[Key, ...] | None = None
    """The latest attempts of this epoch that have ended and are no longer held, oldest first."""


class Ended(_Message, frozen=True, tag="ended"):
    """These attempts' processes are gone and their exits are on disk."""

    held: tuple[Held, ...]


class Started(_Message, frozen=True, tag="started"):
    """From the first host of an attempt on several: the port that the others need in `Wanted.port`."""

    job: int
    attempt: int
    port: int


class Prepared(_Message, frozen=True, tag="prepared"):
    """This host is ready to start the command, and `Wanted.gathering` says that other hosts may be waiting for that."""

    job: int
    attempt: int


class Unhealthy(_Message, frozen=True, tag="sick"):
    """The host is to be drained. Repeated for as long as the cause lasts."""

    reason: str


class Shortage(_Message, frozen=True, tag="shortage"):
    """What the host is short of now. It comes before any exit that it causes."""

    reason: str
    """Why the worker must take no work; empty once that has passed."""
    withheld_mb: int = 0
    """How much of its memory must not be offered."""
    note: str = ""
    """For `hasched workers`."""


class KeeperAnswer(_Message, frozen=True, tag="answer"):
    id: int
    reply: Reply | None = None
    usage: tuple[AttemptUsage, ...] = ()


News = Ended | Started | Prepared | Unhealthy | Shortage

_encoder = msgspec.msgpack.Encoder()


def frame(message: _Message) -> bytes:
    body = _encoder.encode(message)
    return len(body).to_bytes(4, "big") + body


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """Raises `ConnectionError` at the end of the stream."""
    try:
        size = int.from_bytes(await reader.readexactly(4), "big")
        if size > MAX_FRAME:
            raise ConnectionError(f"a frame of {size} bytes is too large")
        return await reader.readexactly(size)
    except asyncio.IncompleteReadError:
        raise ConnectionError("the connection was closed") from None
