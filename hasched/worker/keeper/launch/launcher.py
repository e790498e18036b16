"""Turns an assignment into processes: their command, environment, folder and files, or the reason why not."""

import errno
import os
import re
import sysconfig
from dataclasses import dataclass

from hasched.model import rlimits
from hasched.model.errors import Invalid
from hasched.model.launch import Assignment, StepSpec
from hasched.model.text import printable, to_bytes, to_wire
from hasched.worker.keeper.launch import environment, logins, mpi
from hasched.worker.keeper.launch.containers import ANY_SHELL, JobContainers, Wish, wish_of
from hasched.worker.keeper.launch.flavors import TaskPlace
from hasched.worker.keeper.launch.gpus import JobGpus
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.launch.jobfiles import NOT_HERE, JobFiles
from hasched.worker.keeper.launch.patterns import expand
from hasched.worker.keeper.machine import Launch, Result
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.cores import least_used, slice_of
from hasched.worker.keeper.process.plan import SHORTAGES, OutputFile, Plan, SpawnError, on_path
from hasched.worker.keeper.process.procfs import MARKER
from hasched.worker.keeper.process.spawn import Child
from hasched.worker.keeper.process.tracking import ProcessTree
from hasched.worker.keeper.protocol import KeeperSettings
from hasched.worker.waiting import Condition

DEFAULT_SHELL = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
_LIMITS, _LOGIN = rlimits.VARIABLE.encode(), rlimits.LOGIN.encode()
_WHOLE = re.compile("[1-9][0-9]{0,6}")
_SCRIPTS = sysconfig.get_path("scripts")
_INSTALLED_IN = os.fsencode(_SCRIPTS) if os.path.exists(f"{_SCRIPTS}/hasched") else None


class LaunchError(Exception):
    def __init__(self, result: Result) -> None:
        super().__init__(result.reason)
        self.result = result


def host_failure(error: OSError | SpawnError) -> Result:
    said = error.strerror if isinstance(error, OSError) else str(error)
    if lacking := SHORTAGES.get(error.errno or 0):
        return Result("host_failed", reason=f"the worker is out of {lacking}: {said}", passing=True, fault="shortage")
    reason = f"the worker cannot start jobs: {said}"
    return Result("host_failed", reason=reason, drain=reason)


@dataclass(slots=True)
class Streams:
    """The descriptors that a process gets where it names no file."""

    stdin: int
    stdout: int
    stderr: int
    terminal: bool = False


class JobLauncher:
    """Starts the tasks and steps of one attempt, each as the job's user."""

    def __init__(self, host: KeeperHost, launch: Launch, files: JobFiles, account: Account, tree: ProcessTree) -> None:
        """Writes the attempt's files. Raises `Invalid` or `OSError`."""
        self._host = host
        self._job = job = launch.assignment
        self._account = account
        self._tree = tree
        self._base = _base(None if launch.env is None else environment.submitted(launch.env), account)
        size = re.fullmatch(rb"([0-9]{1,4})x([0-9]{1,4})", self._base.get(environment.PTY_SIZE, b""))
        self.terminal_size = (int(size[1]), int(size[2])) if size else (24, 80)
        self._argv = _words(job.command)
        self._files = files
        self._containers = JobContainers(host, job, files, account)
        self._wish = None if job.container_steps_only else wish_of(job)
        self._step_places: dict[str, list[int]] = {}
        """Which of the job's cores each live step has, where it named its number of CPUs."""
        self.site = self._describe()
        self._write_files(launch.script)

    async def start_task(self, local_rank: int, streams: Streams) -> Child:
        job, rank = self._job, self._job.first_rank + local_rank
        task = TaskPlace(job, self._account, rank, local_rank, job.tasks, ranked=job.launch == "each")
        plan = self._plan(self._argv, environment.of_task(self._base, task, self.site), task, streams)
        if job.flavor == "slurm":
            plan.pid_variable, plan.tmpdir = b"SLURM_TASK_PID", environment.chosen_tmpdir(self._base)
        # A login's profile describes the host, and not an image.
        plan.argv = logins.with_profile(plan.argv, plan.env, b"" if self._wish else DEFAULT_SHELL)
        if mpi.wraps(job, self._argv):
            # A Python environment that has its own MPI need not be on PATH.
            beside = [os.path.dirname(self._argv[0]) + b"/mpiexec"] if self._argv[0].startswith(b"/") else []
            plan.argv = mpi.launcher_command(job)
            plan.programs = [*on_path(b"mpiexec", plan.env), *on_path(b"mpirun", plan.env), *beside]
        if job.stdin:
            plan.stdin = to_bytes(expand(job.stdin, job, rank))
        if job.stdout:
            plan.stdout = plan.stderr = self._files.output(job.stdout, rank)
        if job.stderr and job.stderr != job.stdout:
            plan.stderr = self._files.output(job.stderr, rank)
        return await self.spawn(plan, self._tree.condition, wish=self._wish)

    async def start_step(self, name: str, spec: StepSpec, streams: Streams, condition: Condition) -> Child:
        job, ranked = self._job, spec.rank is not None
        rank = job.first_rank if spec.rank is None else spec.rank
        task = TaskPlace(job, self._account, rank, spec.local_rank, spec.size or job.tasks, ranked, name)
        base = self._base if spec.env is None else _base(environment.encoded(spec.env), self._account)
        env = environment.of_task(base, task, self.site)
        env |= environment.encoded(spec.extra_env | self.site.gpus.of_step(spec.extra_env))
        env |= mpi.own_host(base, env)
        plan = self._plan(_words(spec.command), env, task, streams)
        if ranked and (cpus := _WHOLE.fullmatch(spec.extra_env.get("SLURM_CPUS_PER_TASK", ""))):
            self._step_places[name] = least_used(len(self._tree.cores), self._step_places.values(), int(cpus[0]))
            plan.cores = tuple(self._tree.cores[place] for place in self._step_places[name])
        if spec.stdout:
            plan.stdout = plan.stderr = _step_file(spec.stdout, spec, task)
        if spec.stderr and spec.stderr != spec.stdout:
            plan.stderr = _step_file(spec.stderr, spec, task)
        return await self.spawn(plan, condition, spec.cwd, wish_of(job))

    def plan_step(self, command: tuple[str, ...], env: dict[str, str], task: TaskPlace, streams: Streams) -> Plan:
        base = _base(environment.encoded(env), self._account)
        return self._plan(_words(command), environment.of_task(base, task, self.site), task, streams)

    def forget_step(self, name: str) -> None:
        self._step_places.pop(name, None)

    def _describe(self) -> environment.HostVariables:
        job, settings, workspace = self._job, self._host.settings, self._host.workspace
        defaults = {"MASTER_ADDR": job.address or job.peers[0].host}
        gpus = JobGpus(job, settings.gpu_devices, self._tree.gpus_filtered and _gpus_have_files(job, settings))
        site = environment.HostVariables({MARKER: self._tree.marker}, defaults, gpus)
        site.tmpdir = self._files.make_tmpdir(self._account)
        if settings.socket:
            site.fixed["HASCHED_SOCKET"] = settings.socket
        if _INSTALLED_IN not in self._base.get(b"PATH", b"").split(b":"):
            # Were it gone from a shared temporary folder, anybody could put commands in its place.
            workspace.repair()
            site.path = to_wire(str(workspace.commands))
        if not _may_use_srun(job):
            return site
        folder = site.fixed["HASCHED_JOB_DIR"] = to_wire(str(workspace.job_folder(job)))
        if mpi.applies(job):
            site.fixed |= mpi.path_variables(folder, to_wire(str(workspace.agent)))
            site.fixed["HASCHED_HOSTFILE"] = f"{folder}/hosts"
            site.fixed |= {"LSB_DJOB_HOSTFILE": f"{folder}/hosts"} if job.flavor == "lsf" else {}
            site.defaults |= mpi.defaults(job, self._account.uid)
        return site

    def _write_files(self, script: str | None) -> None:
        job, workspace = self._job, self._host.workspace
        files = mpi.host_files(job) if mpi.applies(job) else {}
        if _may_use_srun(job):
            # Its steps take turns by locks on this file, which the job's user could not make here.
            files[".steps"] = b""
        if script is not None:
            name = os.fsdecode(os.path.basename(self._argv[0])[-200:])
            name = "script" if name in ("", ".", "..", "-", "task", *files) else name
            files[name] = text = to_bytes(script.removeprefix("\ufeff"))
            path = os.fsencode(workspace.job_folder(job) / name)
            interpreter = _interpreter(text) or (ANY_SHELL if self._wish else [DEFAULT_SHELL])
            self._argv = [*logins.script_command(interpreter, path, text, self._base), *self._argv[1:]]
            self._base = logins.fallbacks(text, self._base) | self._base
        if mpi.wraps(job, self._argv):
            files["task"] = mpi.task_script(self._argv)
        if files:
            self._files.put(self._account, files)

    def _plan(self, argv: list[bytes], env: environment.Env, task: TaskPlace, streams: Streams) -> Plan:
        share = self._job.share
        cores = self._host.isolation.real_cores(share.cores) or self._tree.cores
        if task.ranked and task.size == self._job.tasks:
            cores = slice_of(cores, task.local_rank, share.tasks)
        limits = env.pop(_LIMITS, self._base.get(_LIMITS, b"")).decode(errors="replace")
        return Plan(
            argv,
            env,
            b"",
            streams.stdin,
            streams.stdout,
            streams.stderr,
            self._account,
            umask=self._job.umask,
            cores=cores,
            limits=rlimits.changes(rlimits.parse(limits)),
            terminal=streams.terminal,
        )

    async def spawn(self, plan: Plan, condition: Condition, first_choice: str = "", wish: Wish | None = None) -> Child:
        """Tries the folder asked for, then the job's, then a scratch folder if the job may move."""
        job, files = self._job, self._files
        if any(b"\0" in path for path in _paths(plan)) or "\0" in first_choice + job.cwd + job.chdir:
            raise Invalid("a file or folder name holds a zero byte")
        may_move, with_home = files.may_move, True
        self._tree.has_containers |= bool(wish)
        while True:
            folder = first_choice or files.folder(self._account)
            plan.folder = plan.env[b"PWD"] = to_bytes(folder)
            if job.launch == "mpi":
                plan.env[b"HASCHED_WORK_DIR"] = plan.folder
            final = self._containers.wrap(plan, wish, self.site.tmpdir, with_home) if wish else plan
            try:
                child = await self._host.spawner.spawn(final, self._tree, condition.notify)
            except SpawnError as error:
                if error.stage == "home":
                    with_home = False
                    continue
                if not (error.stage == "folder" and error.errno in NOT_HERE and (first_choice or may_move)):
                    raise LaunchError(
                        _explain(error, final, job, bool(job.script) and final.argv is self._argv)
                    ) from None
                if not first_choice:
                    scratch, may_move = files.move_to_scratch(self._account), False
                    note = f"cannot enter {folder} on {job.share.host} ({error}); running in scratch folder {scratch}"
                    plan.note = to_bytes(f"hasched: {printable(note)}\n") if job.cwd else b""
                first_choice = ""
            else:
                files.note_opened(plan.stdout, plan.stderr)
                if wish:
                    child.mark_as_runtime()
                return child


def _base(sent: environment.Env | None, account: Account) -> environment.Env:
    if sent is None:
        return environment.login(account)
    if sent.get(_LOGIN) == rlimits.LOGIN_BENEATH.encode():
        return environment.login(account) | {name: value for name, value in sent.items() if name != _LOGIN}
    return environment.login(account) | {_LIMITS: sent.get(_LIMITS, b"")} if _LOGIN in sent else sent


def _gpus_have_files(job: Assignment, settings: KeeperSettings) -> bool:
    """Otherwise the files that are hidden are those of another maker's GPUs, and change no number."""
    own = {use.index for use in job.share.gpus}
    return all(any(map(os.path.exists, device.files)) for device in settings.gpu_devices if device.index in own)


def _may_use_srun(job: Assignment) -> bool:
    return job.flavor == "slurm" or mpi.applies(job)


def _words(command: tuple[str, ...]) -> list[bytes]:
    if any("\0" in word for word in command):
        raise Invalid("the command holds a zero byte, which no process can be given")
    if not command[0]:
        raise Invalid("the command's first word is empty")
    return [to_bytes(word) for word in command]


def _interpreter(script: bytes) -> list[bytes]:
    """As the kernel reads the first line. Doing it here works on a file system that is mounted `noexec`."""
    words = script.partition(b"\n")[0][2:].strip().split(None, 1) if script.startswith(b"#!") else []
    if any(b"\0" in word for word in words):
        raise Invalid("the script's first line holds a zero byte")
    return words


def _step_file(pattern: str, spec: StepSpec, task: TaskPlace) -> OutputFile:
    """A step's tasks start in no order, so a file that they share is never emptied."""
    path = expand(pattern, task.job, task.rank, step=task.step)
    alone = not task.ranked or task.size == 1 or path != expand(pattern, task.job, task.rank + 1, step=task.step)
    return OutputFile(to_bytes(path), truncate=alone and not spec.append)


def _paths(plan: Plan) -> list[bytes]:
    files = [each.path for each in (plan.stdout, plan.stderr) if isinstance(each, OutputFile)]
    return [*files, plan.stdin] if isinstance(plan.stdin, bytes) else files


def _explain(error: SpawnError, plan: Plan, job: Assignment, is_script: bool) -> Result:
    def shown(path: object) -> str:
        return to_wire(os.fsdecode(path if isinstance(path, bytes) else getattr(path, "path", b"")))[:1000]

    if error.host_at_fault:
        return host_failure(error)
    if error.stage == "interpreter":
        said = "the interpreter that it names, in its #! line or its header, is missing"
        return Result("launch_failed", 127, reason=f"cannot run {shown(plan.argv[0])}: {said}")
    if error.stage == "command":
        missing = error.errno == errno.ENOENT
        said = "command not found" if missing and b"/" not in plan.argv[0] else str(error)
        said += "; see the script's #! line" if is_script and error.errno != errno.E2BIG else ""
        return Result("launch_failed", 127 if missing else 126, reason=f"cannot run {shown(plan.argv[0])}: {said}")
    needed = " or ".join(shown(path) for stage, path in plan.needed if stage == error.stage)[:2000]
    what = {
        "image": f"read the image {needed}",
        "mount": f"mount {needed}",
        "folder": f"enter the folder {shown(plan.folder)}",
        "stdin": f"read the input file {shown(plan.stdin)}",
        "stdout": f"write the output file {shown(plan.stdout)}",
        "stderr": f"write the error file {shown(plan.stderr)}",
    }
    reason = f"cannot {what[error.stage]}: {error}"
    if error.stage == "folder" and error.errno in NOT_HERE and job.flavor and not job.chdir:
        reason += f"; submit from a shared folder, or name one with {'-cwd' if job.flavor == 'lsf' else '--chdir'}"
    return Result("launch_failed", reason=reason)
