"""Steps in a job that a host still runs under a keeper of level 1 or 2, as during a rolling upgrade.

Such a keeper knows only single commands, so each task is one, and nothing is recorded. The `srun`s of the job's first
host keep off each other's CPUs and GPUs as that release's did: by locks on the bytes of a file in the job's folder, a
byte for each CPU and GPU, which the kernel frees however an `srun` ends.
"""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from hasched.client.answers import Granted, Placement
from hasched.client.requests import PartSpec, StepAsk, StepOptions
from hasched.client.streams import RemoteStep
from hasched.client.transport import Transport
from hasched.console.attach import LOST_STEP
from hasched.model import steps
from hasched.model.errors import Invalid
from hasched.model.frames import Frame, Kind
from hasched.model.jobs import GpuUse, Share
from hasched.model.steplayout import StepRoom, lay_out, why_never

_RETRY_SECONDS = 0.05
_TURN, _COUNT, _FIRST_UNIT = 0, 1, 2
_NO_PMI = {
    "PMI_PORT": "this worker is too old to start MPI with plain srun; add --mpi=pmi2:1",
    "PMIX_NAMESPACE": "none",
    "MPIR_CVAR_PMI_VERSION": "1",
}
"""These lead nowhere, so that an MPI program fails rather than run once for each task. MPICH quotes the host, which is
too long a label to be looked up."""
_USERS_OWN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")


def take_room(place: Placement, asked: StepAsk, inside: bool, on_wait: Callable[[], None]) -> Granted:
    """As under that release, a step takes only its tasks' CPUs and the GPUs that it names."""
    ask = msgspec.convert(asked, steps.StepAsk)
    shares = [
        Share(each["host"], each["tasks"], each["cpus"], gpus=tuple(GpuUse(gpu["index"], 0, 0) for gpu in each["gpus"]))
        for each in place["hosts"]
    ]
    sees_all = not ask.gpus_per_task and ask.gpus_per_host is None
    ask = msgspec.structs.replace(ask, exact=True, gpus_per_host=ask.gpus_per_host or 0)
    if problem := why_never(shares, ask):
        raise Invalid(problem)
    path = f"{os.environ.get('HASCHED_JOB_DIR', '')}/.steps"
    locks = _Locks(path, shares) if inside and "HASCHED_JOB_DIR" in os.environ and os.access(path, os.W_OK) else None
    if locks and not ask.overlap and ask.parent is None:
        taken = locks.take(ask, on_wait)
    else:
        taken = lay_out([StepRoom.beside(share) for share in shares], ask)
    every = {share.host: tuple(range(len(share.gpus))) for share in shares}
    taken = [msgspec.structs.replace(each, gpus=every[each.host]) if sees_all else each for each in taken]
    return {"number": locks.next_number() if locks else 0, "shares": msgspec.json.decode(msgspec.json.encode(taken))}


class OneTask:
    def __init__(self, step: RemoteStep, node: int, command: Sequence[str], options: StepOptions) -> None:
        self.step, self.node = step, node
        self.ranks: Sequence[int] = [options["rank"]]
        self.takes_input = options["input"]
        self._command, self._options = command, options

    def start(self) -> None:
        self.step.start(self._command, **self._options)

    def read(self, wait: float) -> list[Frame]:
        step, rank = self.step, self.ranks[0]
        frames = [
            Frame(kind, rank, data)
            for kind, data in zip((Kind.STDOUT, Kind.STDERR), step.read(wait), strict=True)
            if data
        ]
        if not step.ended:
            return frames
        code = LOST_STEP if step.exit_code is None else step.exit_code
        status = {"exit_code": code, "signal": step.signal or 0, "reason": step.reason}
        return [*frames, Frame(Kind.EXIT, rank, json.dumps(status).encode()), Frame(Kind.END, 0, b"{}")]


def tasks_of(transport: Transport, place: Placement, parts: Sequence[PartSpec]) -> Iterator[OneTask]:
    """With `--mpi` there is one, which starts the ranks by the job's own host file."""
    first, size = parts[0], sum(map(len, parts[0]["ranks"]))
    if first["prolog"] or first["epilog"] or first["stdin"]:
        raise Invalid("this job's hosts run an older release, which has no task prologs, epilogs or input files")
    for node, part in enumerate(parts):
        for local_rank, (rank, task) in enumerate(zip(part["ranks"][node], part["tasks"], strict=True)):
            variables = {name: value for name, value in {**part["variables"], **task["variables"]}.items() if value}
            count = str(len(part["tasks"]))
            variables |= {"GROUP_RANK": str(node), "LOCAL_WORLD_SIZE": count, "HASCHED_LOCAL_NTASKS": count}
            if "SLURM_STEP_ID" not in part["env"]:
                variables |= {name: part["env"][name] for name in _USERS_OWN if name in part["env"]}
            command, through_mpiexec = task["command"] or part["command"], part["mpi"] not in ("", "none")
            variables |= _NO_PMI if size > 1 and not part["mpi"] else {}
            if place["hosts"][0]["gpus"] and not through_mpiexec:
                names = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "HASCHED_TASK_GPUS")
                variables |= dict.fromkeys(names, ",".join(map(str, dict.fromkeys(task["gpus"]))))
            options: StepOptions = {
                "env": part["env"],
                "extra_env": variables,
                "cwd": part["cwd"],
                "input": task["input"],
            }
            options |= {"rank": rank, "local_rank": local_rank, "size": 1 if through_mpiexec else size}
            options |= {"stdout": part["stdout"], "stderr": part["stderr"], "append": part["append"]}
            if part.get("pty") and rank == 0:
                options |= {"pty": True, "input": True, "rows": part["rows"], "columns": part["columns"]}
            step = RemoteStep(transport, place["job"], place["attempt"], part["hosts"][node])
            if through_mpiexec:
                variables.pop("SLURM_CPUS_PER_TASK", None)
                yield OneTask(step, node, ["mpiexec", "-n", str(size), *command], options)
                return
            yield OneTask(step, node, command, options)


class _Locks:
    """What this process has taken stays so until it ends. The file's length counts the steps so far."""

    def __init__(self, path: str, shares: Sequence[Share]) -> None:
        self._file, self._shares = os.open(path, os.O_RDWR), shares
        self._bytes: dict[str, tuple[range, range]] = {}
        at = _FIRST_UNIT
        for share in shares:
            self._bytes[share.host] = range(at, at := at + share.cpus), range(at, at := at + len(share.gpus))

    def next_number(self) -> int:
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _COUNT)
        number = os.fstat(self._file).st_size
        os.ftruncate(self._file, number + 1)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _COUNT)
        return number

    def take(self, ask: steps.StepAsk, on_wait: Callable[[], None]) -> list[steps.StepShare]:
        """Waits until the step fits. Only the process whose turn it is looks, so the others sleep."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _TURN)
        if not (taken := self._try(ask)):
            on_wait()
        while not taken:
            time.sleep(_RETRY_SECONDS)
            taken = self._try(ask)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN)
        return taken

    def _try(self, ask: steps.StepAsk) -> list[steps.StepShare]:
        """Locks all that is free, and gives back what the step does not need."""
        rooms = []
        for share in self._shares:
            cpus, gpus = (
                tuple(at for at, byte in enumerate(each) if self._lock(byte)) for each in self._bytes[share.host]
            )
            rooms.append(StepRoom(share, cpus, 0, gpus))
        taken = lay_out(rooms, ask)
        kept = {self._bytes[each.host][0][at] for each in taken for at in each.cpus}
        kept |= {self._bytes[each.host][1][at] for each in taken for at in each.gpus}
        for byte in {byte for pair in self._bytes.values() for each in pair for byte in each} - kept:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
        return taken

    def _lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
