"""The options and input variables of `srun`, beyond those that it shares with `sbatch`."""

import os
import re
from collections.abc import Callable, Sequence

from hasched.compat.line import CommandLine, Finished, UsageError
from hasched.compat.submitting import NOT_IN_BATCH
from hasched.model.errors import Invalid
from hasched.model.text import decode_file
from hasched.options.slurm import SLURM
from hasched.options.table import (
    WARNING,
    Layer,
    Option,
    Settings,
    amount,
    count,
    field,
    fixed,
    host_list,
    ignored,
    job_ref,
    refused,
)

MPI_TYPES = ("none", "pmi2", "pmix")
MAX_FILE = 16 << 20
MAX_LISTED = 1_000_000
_CPU_BINDS = {"no": "none", "none": "none", "sockets": "numa", "socket": "numa", "ldoms": "numa", "ldom": "numa"}
_CPU_BINDS |= dict.fromkeys(("cores", "core", "threads", "thread", "rank"), "cores")


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE + 1)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE:
        raise Invalid(f"{path} is larger than {MAX_FILE >> 20} MiB")
    return decode_file(data, path)


def _repeated(words: Sequence[str]) -> list[str]:
    """`a*2` stands for `a` twice."""
    found: list[str] = []
    for item, _, times in (word.partition("*") for word in words):
        found += [item] * count(times or "1")
        if len(found) > MAX_LISTED:
            raise Invalid(f"the list has more than {MAX_LISTED:,} items")
    return found


def _host_order(text: str) -> list[str]:
    words = re.findall(r"(?:\[[^\]]*\]|[^\s,])+", re.sub("#.*", "", text))
    return [host for word in _repeated(words) for host in host_list(word)]


def _nodelist(text: str, *, is_file: bool = False) -> Settings:
    order = _host_order(read_text(text) if is_file or "/" in text else text)
    return {"include_hosts": list(dict.fromkeys(order)), "host_order": order}


def _without_verbosity(text: str) -> tuple[str, bool]:
    words = text.lower().split(",")
    return ",".join(word for word in words if word not in ("q", "quiet", "v", "verbose")), bool(
        {"v", "verbose"} & {*words}
    )


def _table(kind: str, text: str) -> list[tuple[int, ...]]:
    """What each task of a host gets, from a map of numbers or from masks."""
    is_mask, words = kind.startswith("mask"), _repeated(text.split(","))
    if not all(
        re.fullmatch("(0x)?[0-9a-f]{1,1024}" if is_mask else "0x[0-9a-f]{1,4}|[0-9]{1,5}", each) for each in words
    ):
        raise Invalid(f"{kind} takes a list of {'hexadecimal masks' if is_mask else 'numbers'}, not {text!r}")
    values = {word: int(word, 16 if is_mask or word.startswith("0x") else 10) for word in words}
    sets = {
        word: tuple(bit for bit in range(value.bit_length()) if value >> bit & 1) if is_mask else (value,)
        for word, value in values.items()
    }
    if not all(sets.values()):
        raise Invalid(f"{kind} has a mask of zero, which leaves a task nothing")
    return [sets[word] for word in words]


def _cpu_bind(text: str) -> Settings:
    how, verbose = _without_verbosity(text)
    kind, _, listed = how.partition(":")
    said = {"VERBOSE": "verbose" if verbose else "quiet", "TYPE": kind + ":" * bool(listed), "LIST": listed}
    settings: Settings = {"cpu_bind_said": said}
    if kind in ("map_cpu", "mask_cpu"):
        return settings | {"cpu_table": _table(kind, listed)}
    if how and how not in _CPU_BINDS:
        raise Invalid(
            f"{how!r} is not supported; choose from none, cores, threads, rank, sockets, ldoms, map_cpu and mask_cpu"
        )
    return settings | {"cpu_bind": _CPU_BINDS.get(how, ""), "cpu_table": []}


def _gpu_bind(text: str) -> Settings:
    kind, _, value = _without_verbosity(text)[0].partition(":")
    if kind in ("map_gpu", "mask_gpu"):
        return {"gpu_bind": ("table", _table(kind, value))}
    if kind in ("single", "per_task"):
        return {"gpu_bind": (kind, count(value))}
    if value or kind not in ("", "none", "closest"):
        raise Invalid(f"{text!r} is not known; choose from none, closest, single:N, per_task:N, map_gpu and mask_gpu")
    return {"gpu_bind": (kind, None)} if kind else {}


def _accel_bind(text: str) -> Settings:
    if not re.fullmatch("[gnv,]+", text):
        raise Invalid(f"{text!r} is not known; give g, n or v")
    return {"accel_bind": "g" in text} | ({WARNING: "n is ignored: network cards are not bound"} if "n" in text else {})


def _distribution(text: str) -> Settings:
    found = re.fullmatch(
        r"(\*|block|cyclic|arbitrary|plane(?:=([0-9]+))?|)((?::(?:\*|block|cyclic|fcyclic)){0,2}),?(pack|nopack)?",
        text.lower(),
    )
    if not found:
        raise Invalid(f"{text!r} is not known; choose from block, cyclic, plane=N and arbitrary, with ,Pack or ,NoPack")
    how = found[1].partition("=")[0].strip("*") or "block"
    size = found[2] or os.environ.get("SLURM_DIST_PLANESIZE", "") if how == "plane" else "1"
    if not size:
        raise Invalid("plane needs its size, as in plane=2")
    settings = {"dealing": how, "plane": count(size), "pack": found[4] == "pack", "dealing_said": text}
    return settings | ({WARNING: "within a host, tasks take CPUs in blocks"} if "cyclic" in found[3] else {})


def _mpi(text: str) -> Settings:
    if text == "list":
        print("MPI plugin types are...", *(f"\t{name}" for name in MPI_TYPES), sep="\n")
        raise Finished
    if re.sub("_v[0-9]$", "", text) not in MPI_TYPES:
        raise Invalid(f"{text!r} is not supported; choose from {', '.join(MPI_TYPES)}")
    return {"mpi": text}


def _program(key: str) -> Callable[[str], Settings]:
    return lambda text: {key: "" if text.lower() == "none" else text}


IMMEDIATE = Option(
    "-I --immediate [=SECONDS]",
    "gives up if it cannot start in so long, by default a second",
    field("immediate", lambda text: max(amount(text or "1"), 1)),
)
OPTIONS = [
    Option("-l --label", "puts the task's rank before each line", fixed(label=True)),
    Option("-u --unbuffered", "passes on parts of lines too", fixed(unbuffered=True)),
    Option(
        "-o --output FILE",
        "`none`, a rank, or a file; with `%t`, `%n` or `%N`, one for each task or host",
        field("stdout"),
    ),
    Option("-i --input WHERE", "`all` (the default), `none`, a rank or a file", field("stdin")),
    Option("--pty", "gives the first task a terminal", fixed(pty=True)),
    Option("--jobid ID", "runs in this job", field("job", job_ref)),
    Option("-w --nodelist HOSTS", "hosts that must take part; with a `/`, a file of them", _nodelist),
    Option("-F --nodefile FILE", "the same from a file", lambda text: _nodelist(text, is_file=True)),
    Option("-r --relative N", "leaves out the job's first N hosts", field("relative", amount)),
    Option("--exact", "takes only its tasks' CPUs, as `-c` and `--exclusive` do", fixed(exact=True)),
    Option("--whole", "takes all the job's CPUs on its hosts (the default)", fixed(exact=False)),
    Option("--overlap", "shares CPUs, memory and GPUs with other steps, and waits for none", fixed(overlap=True)),
    Option("-O --overcommit", "more tasks than CPUs", fixed(overcommit=True)),
    Option("-m --distribution HOW", "`block`, `cyclic`, `plane=N` or `arbitrary`, and `,Pack`", _distribution),
    Option(
        "--cpu-bind --cpu_bind HOW",
        "`none`, `cores`, `threads`, `rank`, `sockets`, `ldoms`, `map_cpu`, `mask_cpu`",
        _cpu_bind,
    ),
    Option("--gpu-bind HOW", "`none`, `closest`, `single:N`, `per_task:N`, `map_gpu`, `mask_gpu`", _gpu_bind),
    Option("--accel-bind HOW", "`g` shows a task the GPUs that are nearest to its CPUs", _accel_bind),
    Option("-K --kill-on-bad-exit [=0|1]", "ends all tasks when one fails", field("kill", lambda text: text != "0")),
    Option("-W --wait SECONDS", "kills the other tasks so long after the first has ended", field("linger", amount)),
    IMMEDIATE,
    Option("--mpi TYPE", "`pmi2` and `pmix` are served without it; `none` starts separate processes; `list`", _mpi),
    Option("--multi-prog", "the command is a file that names a program for each rank", fixed(multi_prog=True)),
    Option("--prolog PROGRAM", "runs here before the step, with its command as arguments", _program("prolog")),
    Option("--epilog PROGRAM", "runs here after the step, likewise", _program("epilog")),
    Option(
        "--task-prolog PROGRAM",
        "runs before each task, and may print `export`, `unset` and `print` lines",
        _program("task_prolog"),
    ),
    Option("--task-epilog PROGRAM", "runs after each task", _program("task_epilog")),
    Option("-E --preserve-env", "leaves `SLURM_NTASKS` and `SLURM_NNODES` as they are", fixed(preserve=True)),
    Option("-X --disable-status --quit-on-interrupt", "Ctrl-C goes to the tasks at once (the default)"),
    *ignored("no ports are set aside", "--resv-ports [=N]"),
    *ignored("srun has no such setting", "-T --threads N", "--msg-timeout SECONDS", "--slurmd-debug LEVEL"),
    *NOT_IN_BATCH,
    *refused("a job has one shape; use --multi-prog", "--het-group GROUPS"),
    *refused(
        "use sbcast, or a shared folder",
        "--bcast [=PATH]",
        "--bcast-exclude PATHS",
        "--compress [=TYPE]",
        "--send-libs [=YES]",
    ),
    *refused("tasks run only within a job", "-Z --no-allocate"),
    *refused("use 'ssh -X' to the job's host", "--x11 [=WHERE]"),
]
LINE = CommandLine("srun [OPTIONS] COMMAND [ARG...]", "srun -N 2 -l hostname", [*SLURM.options, *OPTIONS])

OF_THE_STEP = (
    *(
        "label",
        "unbuffered",
        "stdin",
        "stdout",
        "stderr",
        "append",
        "pty",
        "host_order",
        "relative",
        "exact",
        "overlap",
    ),
    *("overcommit", "dealing", "plane", "pack", "dealing_said", "cpu_bind", "cpu_table", "cpu_bind_said", "gpu_bind"),
    *(
        "accel_bind",
        "kill",
        "linger",
        "immediate",
        "mpi",
        "multi_prog",
        "prolog",
        "epilog",
        "task_prolog",
        "task_epilog",
    ),
    "preserve",
)
"""The settings that are no part of a job which `srun` submits."""


def variables_for(text: str, prefix: str = "SLURM_") -> dict[str, str]:
    """`NAME` stands for `SLURM_NAME` and `--name`, and `NAME=other` for `--other`."""
    pairs = (word.partition("=")[::2] for word in text.split())
    return {prefix + name: "--" + (option or name.lower().replace("_", "-")) for name, option in pairs}


_SHAPE = variables_for(
    "NPROCS=ntasks NTASKS NNODES=nodes JOB_NUM_NODES=nodes NTASKS_PER_NODE NTASKS_PER_GPU CPUS_PER_GPU GRES GPUS "
    "GPUS_PER_NODE GPUS_PER_TASK MEM_PER_NODE=mem MEM_PER_CPU MEM_PER_GPU"
)
_ALWAYS = variables_for(
    "LABELIO=label KILL_BAD_EXIT=kill-on-bad-exit MPI_TYPE=mpi OVERLAP EXACT EXCLUSIVE OVERCOMMIT DISTRIBUTION "
    "GPU_BIND CPU_BIND HINT CPU_FREQ_REQ=cpu-freq GPU_FREQ GRES_FLAGS THREADS_PER_CORE OPEN_MODE STDINMODE=input "
    "STDOUTMODE=output STDERRMODE=error UNBUFFEREDIO=unbuffered WAIT TIMELIMIT=time PROLOG EPILOG TASK_PROLOG "
    "TASK_EPILOG REMOTE_CWD=chdir WORKING_DIR=chdir EXPORT_ENV=export DISABLE_STATUS DEBUG=verbose THREADS RESV_PORTS "
    "MEM_BIND BCAST BCAST_EXCLUDE COMPRESS SEND_LIBS NETWORK NO_KILL PROFILE ACCTG_FREQ"
) | {
    "SLURMD_DEBUG": "--slurmd-debug",
    "SRUN_CPUS_PER_TASK": "--cpus-per-task",
    "SRUN_EXPORT_ENV": "--export",
    "SRUN_CONTAINER": "--container",
}
_OF_A_NEW_JOB = variables_for(
    "ACCOUNT PARTITION QOS RESERVATION CONSTRAINT DEPENDENCY JOB_NAME SIGNAL CLUSTERS WCKEY POWER BURST_BUFFER=bb "
    "CORE_SPEC THREAD_SPEC DELAY_BOOT NTASKS_PER_CORE NTASKS_PER_SOCKET REQ_SWITCH=switches SPREAD_JOB USE_MIN_NODES"
)
_OF_A_STEP = variables_for("STEP_GRES=gres")
VARIABLES = _SHAPE | _ALWAYS | _OF_A_NEW_JOB | _OF_A_STEP


def from_environment(*, new_job: bool) -> Layer:
    """Without `new_job`, all but what `inherited` reads."""
    layer = LINE.from_environment(_ALWAYS | (_SHAPE | _OF_A_NEW_JOB if new_job else _OF_A_STEP))
    try:
        if seconds := os.environ.get("SLURM_IMMEDIATE"):
            layer.settings["immediate"] = max(amount(seconds), 1)
        if path := os.environ.get("SLURM_HOSTFILE"):
            layer.settings |= _nodelist(path, is_file=True) | {"dealing": "arbitrary"}
    except Invalid as error:
        raise UsageError(f"$SLURM_IMMEDIATE or $SLURM_HOSTFILE: {error}") from None
    return layer


def inherited() -> Settings:
    """The shape that the job, or the step around this one, hands down in its variables."""
    return LINE.from_environment(_SHAPE | {"SLURM_CPUS_PER_TASK": "--cpus-per-task"}).settings


def exit_code_from(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if re.fullmatch("[0-9]{1,3}", text) and int(text) < 256 else None
