"""What one worker is told at its start: whom to dial, what to offer, and how to run jobs."""

import math
import os
import shlex
import socket
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from hasched.model.cluster import Facts, Gpu, Value
from hasched.model.containers import RUNTIMES
from hasched.model.errors import Invalid
from hasched.model.units import parse_duration, parse_size
from hasched.node.logs import LogFormat, LogLevel
from hasched.node.settings import split_address
from hasched.node.systemd import jobs_cgroup
from hasched.worker import facts, runtimes
from hasched.worker.gpus import inventory
from hasched.worker.gpus.inventory import Inventory
from hasched.worker.keeper.protocol import KeeperSettings

SYSTEM_SOCKET = "/run/hasched/socket"
MAX_GPUS = 1024
MAX_TMP_DIR = 40
"""Bytes. With a job's folder and the 32 that Python's multiprocessing adds, a socket's path stays within 107."""

Command = str | tuple[str, ...]
"""A list of words, or one string that is split as a shell would split it. No shell runs it."""
Duration = str | float
"""Seconds, or text such as `5m`."""
Size = str | int
"""MiB, or text such as `64G`."""


class DeclaredGpu(Struct, frozen=True, forbid_unknown_fields=True):
    index: Annotated[int, Meta(ge=0, lt=MAX_GPUS)] | None = None
    model: str = "made-up"
    mem_mb: Annotated[int, Meta(ge=0)] = 16_384
    numa: Annotated[int, Meta(ge=0)] | None = None
    links: tuple[int, ...] = ()
    files: tuple[str, ...] = ()


class WorkerSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: Annotated[str, Meta(description="this worker's name; it must be that of its certificate")] = ""
    controllers: Annotated[tuple[str, ...], Meta(min_length=1, description="HOST:PORT of controllers' link ports")]
    pin_addresses: Annotated[bool, Meta(description="dial only the listed controllers, never learned ones")] = False
    address: Annotated[str, Meta(description="where tasks on other hosts reach this one; the host's name")] = ""
    login_only: Annotated[bool, Meta(description="run no jobs; only serve the socket for local users")] = False
    socket: Annotated[str, Meta(description="the path of the socket for local users, or `off`")] = ""

    cpus: Annotated[int, Meta(ge=0, le=1_000_000, description="CPUs to offer; 0 detects them")] = 0
    mem: Annotated[Size, Meta(description="memory to offer, as in 64G; 0 detects it")] = 0
    gpus: Annotated[
        int | tuple[DeclaredGpu, ...] | None, Meta(description="a number or a list of GPUs, instead of those detected")
    ] = None
    numa: Annotated[int, Meta(ge=0, description="a number of equal NUMA nodes; 0 detects them")] = 0
    tags: Annotated[tuple[str, ...], Meta(description="words that a request can select")] = ()
    attributes: Annotated[dict[str, Value], Meta(description="static values, as in rack=r1,ssd=true")] = {}
    resources: Annotated[dict[str, float], Meta(description="capacities of counted resources, as in scratch=500")] = {}
    sensors: Annotated[tuple[Command, ...], Meta(description="commands that print NAME=VALUE lines")] = ()
    sensor_interval: Annotated[Duration, Meta(description="between runs of each sensor")] = 30.0

    run_as: Annotated[Literal["submitter", "self"], Meta(description="`self` runs every job as this user")] = (
        "submitter"
    )
    allow_root: Annotated[bool, Meta(description="run the jobs that root submits")] = False
    cgroup: Annotated[str, Meta(description="auto, off, or the path of a delegated cgroup")] = "auto"
    max_processes: Annotated[
        int, Meta(ge=0, le=1 << 22, description="processes and threads that a job may have; 0 goes by its CPUs")
    ] = 0
    scratch_dir: Annotated[str, Meta(description="for jobs' scripts and scratch folders")] = ""
    tmp_dir: Annotated[str, Meta(description="where each job gets its TMPDIR")] = "/tmp"
    containers: Annotated[tuple[str, ...], Meta(description="the container runtimes to use, the preferred first")] = (
        RUNTIMES
    )
    prolog: Annotated[Command, Meta(description="a command to run before each attempt")] = ""
    epilog: Annotated[Command, Meta(description="a command to run after each attempt")] = ""
    health_check: Annotated[Command, Meta(description="a command whose failure drains the host")] = ""
    health_interval: Annotated[Duration, Meta(description="between health checks")] = 300.0
    script_timeout: Annotated[Duration, Meta(description="for a prolog, epilog, health check or sensor")] = 60.0
    min_free_disk: Annotated[Size, Meta(description="with less, the worker takes no work")] = 100
    output_limit: Annotated[Size, Meta(description="output kept of each stream of an attempt")] = 64
    total_output_limit: Annotated[Size, Meta(description="output kept of all attempts")] = 4096
    output_retention: Annotated[Duration, Meta(description="how long output is kept")] = 7 * 86400.0

    log_format: Annotated[LogFormat, Meta(description="plain or json")] = "plain"
    log_level: Annotated[LogLevel, Meta(description="debug, info, warning or error")] = "info"

    def __post_init__(self) -> None:
        for address in self.controllers:
            split_address(address)
        for name in ("sensor_interval", "health_interval", "script_timeout", "output_retention"):
            self.seconds(name)
        for name in ("mem", "min_free_disk", "output_limit", "total_output_limit"):
            self.mebibytes(name)
        for command in (self.prolog, self.epilog, self.health_check):
            words(command)
        if not all(map(words, self.sensors)):
            raise Invalid("a sensor is empty; give its command")
        for name, value in (*self.attributes.items(), *self.resources.items()):
            if isinstance(value, float) and not math.isfinite(value):
                raise Invalid(f"{name} must be a finite number")
        if negative := [name for name, amount in self.resources.items() if amount < 0]:
            raise Invalid(f"the resource {negative[0]} cannot have a negative capacity")
        if not self.tmp_dir.startswith("/") or len(os.fsencode(self.tmp_dir)) > MAX_TMP_DIR:
            raise Invalid(f"tmp_dir must be an absolute path of at most {MAX_TMP_DIR} bytes, to leave room for sockets")
        runtimes.check_names(self.containers)
        self._declared_gpus()

    def seconds(self, name: str) -> float:
        value = getattr(self, name)
        try:
            seconds = parse_duration(value) if isinstance(value, str) else float(value)
        except Invalid as error:
            raise Invalid(f"{name}: {error}") from None
        if not 0 < seconds < math.inf:
            raise Invalid(f"{name} must be above zero")
        return seconds

    def mebibytes(self, name: str) -> int:
        value = getattr(self, name)
        try:
            size = parse_size(value) if isinstance(value, str) else int(value)
        except Invalid as error:
            raise Invalid(f"{name}: {error}") from None
        if size < 0:
            raise Invalid(f"{name} cannot be negative")
        return size

    def socket_path(self, folder: Path) -> Path | None:
        """The well-known path is the default only for a host's own worker: root's, and not a local cluster's."""
        if self.socket:
            return None if self.socket == "off" else folder / self.socket
        return Path(SYSTEM_SOCKET) if os.geteuid() == 0 and self.run_as == "submitter" else folder / "socket"

    def gpu_inventory(self) -> Inventory:
        """Blocks."""
        if self.gpus is None:
            return inventory.detected()
        return inventory.declared(*self._declared_gpus(), counted=isinstance(self.gpus, int))

    def offer(self, gpus: Inventory) -> Facts:
        """What is declared, with the rest detected. Blocks."""
        limited = self._named_cgroup()
        found = facts.detect(self.cpus or None, self.mebibytes("mem") or None, gpus.gpus, self.numa or None, limited)
        address = self.address or socket.gethostname()
        attributes = ({} if "type" in (*self.tags, *self.resources) else {"type": facts.host_type()}) | self.attributes
        return replace(found, tags=self.tags, attributes=attributes, resources=self.resources, address=address)

    def for_keeper(self, name: str, folder: Path, offer: Facts, gpus: Inventory) -> KeeperSettings:
        offerable_mb, memory_stat = facts.offerable_memory(self._named_cgroup())
        return KeeperSettings(
            name=name,
            cores=facts.core_order(),
            gpus=len(offer.gpus),
            gpu_devices=gpus.devices,
            gpu_files=gpus.files,
            cpus=offer.cpus,
            mem_mb=offer.mem_mb,
            spare_mb=max(0, offerable_mb - offer.mem_mb),
            memory_stat=memory_stat,
            max_processes=self.max_processes,
            run_as=self.run_as,
            allow_root=self.allow_root,
            socket=str(self.socket_path(folder) or ""),
            cgroup=self._jobs_cgroup(),
            scratch_dir=self.scratch_dir and str(folder / self.scratch_dir),
            tmp_dir=self.tmp_dir,
            prolog=words(self.prolog),
            epilog=words(self.epilog),
            health_check=words(self.health_check),
            script_timeout=self.seconds("script_timeout"),
            health_interval=self.seconds("health_interval"),
            output_mb=max(self.mebibytes("output_limit"), 1),
            total_output_mb=max(self.mebibytes("total_output_limit"), 1),
            min_free_mb=self.mebibytes("min_free_disk"),
            output_retention=self.seconds("output_retention"),
            log_format=self.log_format,
        )

    def _named_cgroup(self) -> Path | None:
        return Path(cgroup) if (cgroup := self._jobs_cgroup()) not in ("auto", "off") else None

    def _jobs_cgroup(self) -> str:
        return str(jobs_cgroup() or "auto") if self.cgroup == "auto" else self.cgroup

    def _declared_gpus(self) -> tuple[tuple[Gpu, ...], dict[int, tuple[str, ...]]]:
        """And the device files of those that name any, by index."""
        if self.gpus is None:
            return (), {}
        count = self.gpus if isinstance(self.gpus, int) else len(self.gpus)
        if not 0 <= count <= MAX_GPUS:
            raise Invalid(f"gpus must be from 0 to {MAX_GPUS}")
        spread = facts.made_up_gpus(count, numa_nodes=self.numa)
        if isinstance(self.gpus, int):
            return spread, {}
        gpus: dict[int, Gpu] = {}
        files: dict[int, tuple[str, ...]] = {}
        for given, default in zip(self.gpus, spread, strict=True):
            index = default.index if given.index is None else given.index
            numa = default.numa if given.numa is None else given.numa
            gpus[index] = Gpu(index, given.model, given.mem_mb, numa, links=given.links)
            files |= {index: given.files} if given.files else {}
        if not all(path.startswith("/") and "\0" not in path for paths in files.values() for path in paths):
            raise Invalid("the files of a gpu must be absolute paths, such as /dev/dri/renderD128")
        if len(gpus) < count:
            raise Invalid("two gpus have the same index")
        if any(len(gpu.links) not in (0, count) for gpu in gpus.values()):
            raise Invalid(f"the links of a gpu must have one number for each of the {count} GPUs")
        return tuple(gpus[index] for index in sorted(gpus)), files


def words(command: Command) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(command)) if isinstance(command, str) else command
    except ValueError as error:
        raise Invalid(f"cannot split the command {command!r}: {str(error).lower()}") from None
