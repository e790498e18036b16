"""From a step's spec to the plan of one of its tasks: variables, cores, GPUs and files."""

import os

from hasched.model.errors import Invalid
from hasched.model.launch import Assignment
from hasched.model.steps import PartSpec
from hasched.model.text import to_bytes
from hasched.worker.keeper.launch import environment
from hasched.worker.keeper.launch.flavors import TaskPlace
from hasched.worker.keeper.launch.host import KeeperHost
from hasched.worker.keeper.launch.launcher import JobLauncher, Streams
from hasched.worker.keeper.launch.patterns import expand
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.cores import Cores
from hasched.worker.keeper.process.plan import OutputFile, Plan, on_path
from hasched.worker.keeper.process.tracking import ProcessTree


class TaskPlanner:
    def __init__(
        self, host: KeeperHost, job: Assignment, launcher: JobLauncher, account: Account, tree: ProcessTree
    ) -> None:
        self._host, self._job, self._launcher, self._account, self._tree = host, job, launcher, account, tree

    def plan(self, name: str, spec: PartSpec, local_rank: int, streams: Streams) -> Plan:
        """Raises `Invalid`."""
        job, task = self._job, spec.tasks[local_rank]
        rank = spec.ranks[spec.hosts.index(job.share.host)][local_rank]
        place = TaskPlace(job, self._account, rank, local_rank, spec.size, step=name)
        plan = self._launcher.plan_step(task.command or spec.command, spec.env, place, streams)
        plan.cores = self._cores(spec, local_rank)
        variables = self._rendezvous() | self._gpus(spec, task.gpus, plan.cores)
        variables["HASCHED_LOCAL_NTASKS"] = str(len(spec.tasks))
        variables = variables | spec.variables | task.variables
        plan.env |= environment.encoded({key: value for key, value in variables.items() if value is not None})
        for key in [key for key, value in variables.items() if value is None]:
            plan.env.pop(to_bytes(key), None)
        plan.programs = [*on_path(plan.argv[0], plan.env), *[b"./" + plan.argv[0]] * (b"/" not in plan.argv[0])]
        plan.pid_variable = b"SLURM_TASK_PID"
        plan.umask = plan.umask if spec.umask is None else spec.umask
        if spec.stdin:
            plan.stdin = to_bytes(expand(spec.stdin, job, rank, step=str(spec.number)))
        if spec.stdout:
            plan.stdout = self._file(spec.stdout, spec, rank)
        if spec.stderr:
            plan.stderr = plan.stdout if spec.stderr == spec.stdout else self._file(spec.stderr, spec, rank)
        return plan

    def _rendezvous(self) -> dict[str, str | None]:
        """Scripts have their tasks meet at the address of `srun`. No `srun` listens here, so the port is a free one."""
        address, port = (self._launcher.site.defaults.get(name) for name in ("MASTER_ADDR", "MASTER_PORT"))
        variables = dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), address)
        return variables | dict.fromkeys(("SLURM_SRUN_COMM_PORT", "SLURM_STEP_LAUNCHER_PORT"), port)

    def _file(self, pattern: str, spec: PartSpec, rank: int) -> OutputFile:
        """A host's tasks start in order, so the first of them empties a file that they share."""
        first = spec.ranks[spec.hosts.index(self._job.share.host)][0]
        path, of_first = (expand(pattern, self._job, each, step=str(spec.number)) for each in (rank, first))
        return OutputFile(to_bytes(path), truncate=not spec.append and (rank == first or path != of_first))

    def _cores(self, spec: PartSpec, local_rank: int) -> Cores:
        of_job = self._host.isolation.real_cores(self._job.share.cores) or self._tree.cores
        of_step = tuple(of_job[place % len(of_job)] for place in spec.cpus if of_job) or of_job
        if named := spec.tasks[local_rank].cores:
            # A worker that offers more CPUs than it has binds no job, which may then use any.
            if not {*named} <= (allowed := {*of_step} or os.sched_getaffinity(0)):
                own = ",".join(map(str, sorted(allowed)))
                raise Invalid(f"CPU binding outside of job step allocation, whose CPUs here are {own}")
            return named
        if spec.bind == "none" or not of_step:
            return of_step
        count = min(spec.cpus_per_task, len(of_step))
        cores = tuple(of_step[(local_rank * count + at) % len(of_step)] for at in range(count))
        if spec.bind == "cores":
            return cores
        homes = self._homes(cores)
        return tuple(core for core in of_step if self._homes([core]) <= homes)

    def _homes(self, cores: Cores | list[int]) -> set[int]:
        return {self._host.isolation.node_of(core) for core in cores}

    def _gpus(self, spec: PartSpec, asked: tuple[int, ...], cores: Cores) -> dict[str, str | None]:
        gpus, settings = self._launcher.site.gpus, self._host.settings
        indexes = [index for index in dict.fromkeys(asked) if index in gpus.indexes]
        if spec.nearest_gpus and cores:
            near = {device.index for device in settings.gpu_devices if device.numa in self._homes(cores)}
            indexes = [index for index in indexes if index in near] or indexes
        if not gpus.indexes:
            return {}
        variables: dict[str, str | None] = {**gpus.variables(indexes), "HASCHED_TASK_GPUS": gpus.names(indexes) or None}
        # Slurm unsets them for a step without GPUs, which here would show it every GPU that it can open.
        return variables if indexes or any(map(os.path.exists, settings.gpu_files)) else dict.fromkeys(variables)
