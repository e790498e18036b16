"""`srun`: inside a job it runs tasks on the allocation.

Outside one it submits a job that runs `srun` on its first host, and shows that job's output, so both ways behave
alike. With `--pty` the job runs the command itself, on a terminal.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence

from hasched.client.answers import Placement, ShareView
from hasched.client.requests import StepOptions
from hasched.client.streams import RemoteStep
from hasched.client.submission import complete, surroundings
from hasched.client.transport import Transport
from hasched.compat.line import CommandLine, UsageError, connect, say, warn
from hasched.compat.slurm.layout import StepLocks, StepPart, StepShape, lay_out, rooms_of, shape_of
from hasched.compat.slurm.tasks import LineBuffer, SrunTask, SrunTasks
from hasched.compat.submitting import NOT_IN_BATCH, interactive, submit, understand
from hasched.console.attach import attach, job_transport, live_placement
from hasched.console.terminal import may_read_input, terminal_size
from hasched.model.errors import Invalid
from hasched.model.hostnames import short_counts, short_hosts
from hasched.options.slurm import SLURM
from hasched.options.table import WARNING, Layer, Option, Settings, amount, field, fixed, ignored, job_ref, refused
from hasched.options.translate import merge


def _cpu_bind(text: str) -> Settings:
    harmless = set(text.lower().split(",")) <= {"q", "quiet", "no", "none"}
    return {} if harmless else {WARNING: f"{text} is ignored: tasks are not bound to threads, sockets or memory"}


def _mpi(text: str) -> Settings:
    if not re.fullmatch(r"none|pmi2|pmix(_v[0-9])?", text):
        raise Invalid(f"{text!r} is not supported; choose from none, pmi2 and pmix")
    return {"mpi": "" if text == "none" else text}


OPTIONS = [
    Option("-l --label", "puts the task's rank before each line", fixed(label=True)),
    Option("-u --unbuffered", "passes on parts of lines too", fixed(unbuffered=True)),
    Option("-o --output FILE", "a file; with `%t`, `%n` or `%N`, one for each task or host", field("stdout")),
    Option("-i --input WHERE", "`all` (the default), `none`, a rank or a file", field("stdin")),
    Option("--pty", "gives the first task a terminal", fixed(pty=True)),
    Option("--jobid ID", "runs in this job", field("job", job_ref)),
    Option("-r --relative N", "leaves out the job's first N hosts", field("relative", amount)),
    Option("--overlap", "shares CPUs and GPUs with other steps, and does not wait for them", fixed(overlap=True)),
    Option("-O --overcommit", "inside a job, more tasks than CPUs", fixed(overcommit=True)),
    Option("--exact", "takes only the CPUs asked for (the default)"),
    Option("-K --kill-on-bad-exit [=0|1]", "ends all tasks when one fails", field("kill", lambda text: text != "0")),
    Option("--mpi TYPE", "`pmi2` and `pmix` start the tasks through `mpiexec`", _mpi),
    Option("--cpu-bind --cpu_bind HOW", "`none` and `quiet`; any other is ignored with a warning", _cpu_bind),
    *ignored("srun waits for all its tasks", "-W --wait SECONDS"),
    *ignored("a step is told nothing else", "-E --preserve-env", "-X --disable-status", "--whole", "--resv-ports [=N]"),
    *NOT_IN_BATCH,
    *refused("choose by $SLURM_PROCID in a script", "--multi-prog", "--het-group GROUPS"),
    *refused("do this in the script", "--prolog FILE", "--epilog FILE", "--task-prolog FILE", "--task-epilog FILE"),
    *refused("use a shared folder", "--bcast [=PATH]"),
    *refused("a job waits until it can start", "-I --immediate [=SECONDS]"),
    *refused("use 'ssh -X' to the job's host", "--x11 [=WHERE]"),
]
_LINE = CommandLine("srun [OPTIONS] COMMAND [ARG...]", "srun -N 2 -l hostname", [*SLURM.options, *OPTIONS])
_VARIABLES = {
    "SRUN_CPUS_PER_TASK": "--cpus-per-task",
    "SLURM_LABELIO": "--label",
    "SLURM_KILL_BAD_EXIT": "--kill-on-bad-exit",
    "SLURM_MPI_TYPE": "--mpi",
    "SLURM_OVERLAP": "--overlap",
}
_OF_THE_STEP = {
    "label": "--label",
    "unbuffered": "--unbuffered",
    "kill": "--kill-on-bad-exit",
    "append": "--open-mode=append",
    "stdin": "--input={}",
    "stdout": "--output={}",
    "stderr": "--error={}",
    "mpi": "--mpi={}",
}
"""The settings that a new job hands on to its own `srun`."""


def srun(argv: list[str]) -> int:
    given, command = _LINE.read(argv)
    if not command:
        raise UsageError("No command given to execute")
    layer = merge([_LINE.from_environment(_VARIABLES), given])
    own = os.environ.get("HASCHED_JOB_ID", "")
    job = layer.settings.pop("job", None) or os.environ.get("SLURM_JOB_ID") or own
    if not job:
        return _as_job(layer, command)
    warn("srun", layer.warnings)
    inside = str(job) == own
    with job_transport() if inside else connect() as transport:
        return _as_step(transport, job, inside, layer.settings, command)


def _as_job(layer: Layer, command: list[str]) -> int:
    settings = layer.settings
    if any(settings.pop(key, None) for key in ("relative", "overcommit")):
        raise UsageError("--relative and --overcommit work only inside a job")
    settings.pop("overlap", None)
    handed = [option.format(value) for key, option in _OF_THE_STEP.items() if (value := settings.pop(key, None))]
    handed += [f"--gpus-per-task={settings['gpus']}"] if settings.get("gpus") else []
    name, pty = os.path.basename(command[0]), settings.get("pty")
    whole = command if pty else ["hasched", "compat", "run", "srun", *handed, "--", *command]
    spec, switches = understand("srun", [interactive(whole, name, "pty" if pty else "pipe", "slurm"), layer])
    with connect() as transport:
        job = submit("srun", transport, spec, switches)
        return attach(transport, job) if job else 0


def _as_step(transport: Transport, job: int | str, inside: bool, settings: Settings, command: list[str]) -> int:
    place = live_placement(transport, job, inside)
    rooms = rooms_of(place["hosts"], settings)
    usual = os.environ.get("SLURM_CPUS_PER_TASK", "") if inside else ""
    try:
        shape = shape_of(rooms, settings, max(int(usual), 1) if usual.isdecimal() else 1)
    except Invalid as error:
        raise Invalid(f"Unable to create step for job {job}: {error}") from None
    if settings.get("dry_run"):
        return 0
    folder = os.environ.get("HASCHED_JOB_DIR", "") if inside else ""
    locks = StepLocks(f"{folder}/.steps", place["hosts"]) if folder and os.access(f"{folder}/.steps", os.W_OK) else None
    # A step that starts another has the CPUs that this one would wait for.
    if locks and not (settings.get("overlap") or "SLURM_STEP_ID" in os.environ):
        waiting = f"Job {job} step creation temporarily disabled, retrying (Requested nodes are busy)"
        parts = locks.take(rooms, shape, lambda: None if settings.get("quiet") else say("srun", waiting))
    else:
        parts = lay_out(rooms, shape)
    if settings.get("mpi"):
        _check_mpi_layout(parts, place["hosts"], settings)
        command, parts, shape = _through_mpiexec(command, parts, shape, settings)
    return _run(transport, place, parts, shape, locks.next_number() if locks else 0, settings, command)


def _check_mpi_layout(parts: Sequence[StepPart], shares: Sequence[ShareView], settings: Settings) -> None:
    placed = settings.keys() & {"hosts", "tasks_per_host", "include_hosts", "exclude_hosts", "relative"}
    if placed and [part[:2] for part in parts] != [(share["host"], share["tasks"]) for share in shares]:
        raise Invalid("with --mpi, ranks lie as the job's tasks do; to place them otherwise, use mpiexec's own options")


def _through_mpiexec(
    command: list[str], parts: Sequence[StepPart], shape: StepShape, settings: Settings
) -> tuple[list[str], list[StepPart], StepShape]:
    """One task, which starts the ranks by the job's own host file."""
    if settings.pop("label", False):
        warn("srun", ["--label is ignored with --mpi"])
    return ["mpiexec", "-n", str(shape.tasks), *command], [StepPart(parts[0].host, 1, 0, ())], StepShape(1)


def _run(
    transport: Transport,
    place: Placement,
    parts: Sequence[StepPart],
    shape: StepShape,
    number: int,
    settings: Settings,
    command: list[str],
) -> int:
    given = {key: value for key, value in settings.items() if key in ("inherit_env", "variables", "propagate", "chdir")}
    around = complete(given, surroundings())
    common: StepOptions = {"env": around["env"] or {}, "cwd": around.get("chdir") or around["cwd"], "size": shape.tasks}
    if "chdir" in around and not os.path.isdir(around["chdir"]):
        raise Invalid(f"--chdir: there is no folder {around['chdir']}")
    files, sinks = _outputs(settings, place["job"], number, common["cwd"])
    source, takers = _input(settings, shape.tasks)
    tasks = []
    for rank, (host, local_rank, variables) in enumerate(_variables(place["job"], parts, shape, number, settings)):
        fields = common | files | {"rank": rank, "local_rank": local_rank, "extra_env": variables}
        fields["input"] = rank in takers
        if settings.get("pty") and rank == 0:
            rows, columns = terminal_size() or (24, 80)
            fields |= {"pty": True, "input": True, "rows": rows, "columns": columns}
        label = b"%*d: " % (len(str(shape.tasks - 1)), rank) if settings.get("label") else b""
        whole = shape.tasks > 1 and not settings.get("unbuffered")
        step = RemoteStep(transport, place["job"], place["attempt"], host)
        tasks.append(SrunTask(step, command, fields, (LineBuffer(label, whole), LineBuffer(label, whole))))
    return SrunTasks(tasks, source, sinks, kill_on_failure=settings.get("kill", False)).run(settings.get("time_limit"))


def _variables(
    job: int, parts: Sequence[StepPart], shape: StepShape, number: int, settings: Settings
) -> Iterator[tuple[str, int, dict[str, str]]]:
    """For each task in order of rank: its host, its rank there, and the variables that describe the step."""
    layout = short_counts(part.tasks for part in parts)
    step: dict[str, object] = {"SLURM_JOB_ID": job, "SLURM_JOBID": job, "SLURM_STEP_ID": number, "SLURM_STEPID": number}
    step |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), shape.tasks)
    step |= dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), len(parts))
    step |= {"SLURM_TASKS_PER_NODE": layout, "SLURM_STEP_TASKS_PER_NODE": layout}
    step |= {"SLURM_STEP_NODELIST": short_hosts(part.host for part in parts)}
    step |= {"SLURM_CPUS_PER_TASK": settings["cpus"]} if "cpus" in settings else {}
    first = 0
    for order, part in enumerate(parts):
        ranks = range(first, first := first + part.tasks)
        here = step | {"SLURMD_NODENAME": part.host, "SLURM_NODEID": order, "SLURM_GTIDS": ",".join(map(str, ranks))}
        here |= {"GROUP_RANK": order, "LOCAL_WORLD_SIZE": part.tasks, "HASCHED_LOCAL_NTASKS": part.tasks}
        for local_rank, rank in enumerate(ranks):
            own = here | {"SLURM_PROCID": rank, "SLURM_LOCALID": local_rank}
            if gpus := part.gpus[local_rank * shape.gpus_per_task :][: shape.gpus_per_task or None]:
                names = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "HASCHED_TASK_GPUS")
                own |= dict.fromkeys(names, ",".join(map(str, gpus)))
            yield part.host, local_rank, {name: str(value) for name, value in own.items()}


def _outputs(settings: Settings, job: int, number: int, folder: str) -> tuple[StepOptions, tuple[int, int]]:
    """The files that the hosts write, and the descriptors for what comes here.

    A file with a plain name is written here, so that it is emptied once, has labels, and needs no shared folder.
    """
    append = settings.get("append", False)
    files: StepOptions = {"append": append}
    opened: dict[str, int] = {}
    sinks = []
    for stream, descriptor in (("stdout", 1), ("stderr", 2)):
        pattern = settings.get(stream) or settings.get("stdout") or "all"
        path = re.sub(r"%([0-9]?)(.)", lambda found: _filled(found, job, number), pattern)
        path = os.devnull if path == "none" else path
        if "%" in path or (stream == "stderr" and "stdout" in files and path != "all"):
            files |= {"stdout": path} if stream == "stdout" else {"stderr": path}
        elif path != "all" and path not in opened:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC)
            os.makedirs(os.path.dirname(whole := os.path.join(folder, path)) or ".", exist_ok=True)
            opened[path] = os.open(whole, flags, 0o666)
        sinks.append(opened.get(path, descriptor))
    return files, (sinks[0], sinks[1])


def _filled(found: re.Match[str], job: int, number: int) -> str:
    """The hosts fill in all other fields."""
    value = {"j": str(job), "J": f"{job}.{number}", "s": str(number)}.get(found[2])
    return found[0] if value is None else value.zfill(int(found[1] or 0))


def _input(settings: Settings, tasks: int) -> tuple[int, Sequence[int]]:
    """The descriptor to read, and the ranks that get it."""
    where = settings.get("stdin") or "all"
    if where == "none" or settings.get("pty"):
        return 0, ()
    if where != "all" and not where.isdecimal():
        return os.open(where, os.O_RDONLY), range(tasks)
    if not may_read_input() or (stat.S_ISCHR(os.fstat(0).st_mode) and not os.isatty(0)):
        return 0, ()
    return 0, range(tasks) if where == "all" else [int(where)]
