"""What makes MPI start its ranks through the workers instead of ssh: host files, variables, and two small scripts.

MPI calls the agent like rsh, and the agent runs the words as a step on that host. Under `--launch mpi` each rank then
goes through a script that its own host wrote, because the command's script and folder differ from host to host.
"""

import re
import shlex
from collections.abc import Mapping, Sequence

from hasched.model.launch import Assignment
from hasched.worker.keeper.pmi import variables

LAUNCHERS = (b"mpiexec", b"mpirun", b"mpiexec.hydra", b"orterun", b"prterun")

AGENT_SCRIPT = r"""#!/bin/sh
# Called like rsh: HOST WORDS...
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
words=$*
# Intel MPI's ranks on that host get its own variables back, through a tool of as many words as the one it replaces.
idle=' /usr/bin/nice -n 0 -- ' tool='eval "$HASCHED_OWN_HOST"; unset HASCHED_OWN_HOST; exec "$@"'
case $words in *--gtool-tool*"$idle"*)
    words="${words%%"$idle"*} /bin/sh -c '$tool' sh ${words#*"$idle"}"
esac
# Open MPI 5 confuses two of its daemons that have one host name. Started as if by Slurm, each takes its worker's.
case $HASCHED_ONE_MACHINE$words in 1*'--prtemca ess "env"'*)
    words='export SLURM_JOBID=$HASCHED_JOB_ID SLURM_NODEID=$HASCHED_HOST_RANK SLURMD_NODENAME=$HASCHED_HOST;'$(
        printf %s "$words" | sed -E 's/ ess "env"/ ess slurm/
            s/ess_base_vpid ([0-9]+)/ess_base_vpid $((\1 - SLURM_NODEID \& 0xffffffff))/')
esac
exec "${0%/*}/hasched" exec --host "$host" -- /bin/sh -c "$words"
"""

_TASK_SCRIPT = """HASCHED_RANK=${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-${PMIX_RANK:-0}}}
HASCHED_LOCAL_RANK=${MPI_LOCALRANKID:-${OMPI_COMM_WORLD_LOCAL_RANK:-0}}
export HASCHED_RANK HASCHED_LOCAL_RANK
unset HASCHED_STEP
cd "$HASCHED_WORK_DIR" || exit
"""

_PATHS = {
    "HYDRA_LAUNCHER_EXEC": "{agent}",
    "HYDRA_HOST_FILE": "{folder}/hosts.hydra",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC": "{agent}",
    "I_MPI_HYDRA_HOST_FILE": "{folder}/hosts.hydra",
    "OMPI_MCA_plm_rsh_agent": "{agent}",
    "OMPI_MCA_orte_default_hostfile": "{folder}/hosts.slots",
    "PRTE_MCA_plm_ssh_agent": "{agent}",
    "PRTE_MCA_prte_default_hostfile": "{folder}/hosts.slots",
}

_DEFAULTS = {
    "HYDRA_LAUNCHER": "rsh",
    # The next three, and `ras` below, keep MPI from looking for the Slurm or LSF that the variables suggest.
    "HYDRA_RMK": "user",
    "OMPI_MCA_plm": "rsh",
    "PRTE_MCA_plm": "ssh",
    # Hydra would otherwise give every rank the first host's variables, its GPUs among them.
    "HYDRA_ENV": "none",
    # Intel's has no such variable, but can start each rank through a tool. This one does nothing: see the agent.
    "I_MPI_GTOOL": "/usr/bin/nice -n 0 --:all",
    "I_MPI_HYDRA_BOOTSTRAP": "rsh",
    "OMPI_MCA_ras": "^slurm,lsf",
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
    # Open MPI binds from the first core up, whichever jobs share the host.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_ras": "^slurm,lsf",
    "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}

_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# Open MPI names shared memory after the machine, so the ranks of two workers on one machine would overwrite each other.
_ON_ONE_MACHINE = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo", "HASCHED_ONE_MACHINE": "1"}

_BRANCHES = "I_MPI_HYDRA_BRANCH_COUNT"
"""Beyond so many hosts, Intel's daemons start each other, with the agent's path on the first host."""
_OWN_HOST = "HASCHED_OWN_HOST"
_SHELL_NAME = re.compile(rb"[A-Za-z_]\w*")

LAUNCHER_VARIABLES = (*_PATHS, *_DEFAULTS, _BRANCHES, _OWN_HOST, "HASCHED_ONE_MACHINE", *variables.NAMES)


def applies(job: Assignment) -> bool:
    return job.launch == "mpi" or job.tasks > 1


def defaults(job: Assignment, uid: int) -> dict[str, str]:
    one_machine = len(job.peers) > 1 and (job.address in ("localhost", "::1") or job.address.startswith("127."))
    values = _DEFAULTS | {_BRANCHES: str(max(len(job.peers), 16))}
    return values | (_AS_ROOT if uid == 0 else {}) | (_ON_ONE_MACHINE if one_machine else {})


def own_host(sent: Mapping[bytes, bytes], here: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """A variable with commands that turn the variables that `mpiexec` has, and gives every rank, into this host's.

    One that has another value by then was set with an option of `mpiexec`, and stays.
    """

    def quoted(value: bytes) -> str:
        return shlex.quote(value.decode("latin-1"))

    if b"I_MPI_GTOOL" not in sent:
        return {}
    commands = []
    for key in sorted((sent.keys() | here.keys()) - {_OWN_HOST.encode()}):
        if sent.get(key) != here.get(key) and _SHELL_NAME.fullmatch(key):
            name = key.decode()
            change = f"export {name}={quoted(here[key])}" if key in here else f"unset {name}"
            commands.append(f'[ "${name}" != {quoted(sent.get(key, b""))} ] || {change}')
    return {_OWN_HOST.encode(): ";".join(commands).encode("latin-1")}


def host_files(job: Assignment) -> dict[str, bytes]:
    return {
        "hosts": "".join(f"{peer.host}\n" * peer.tasks for peer in job.peers).encode(),
        "hosts.hydra": "".join(f"{peer.host}:{peer.tasks}\n" for peer in job.peers).encode(),
        "hosts.slots": "".join(f"{peer.host} slots={peer.tasks}\n" for peer in job.peers).encode(),
    }


def path_variables(folder: str, agent: str) -> dict[str, str]:
    return {name: value.format(folder=folder, agent=agent) for name, value in _PATHS.items()}


def wraps(job: Assignment, argv: Sequence[bytes]) -> bool:
    """A command that is itself a launcher runs as it is."""
    return job.launch == "mpi" and argv[0].rpartition(b"/")[2] not in LAUNCHERS


def task_script(argv: Sequence[bytes]) -> bytes:
    words = shlex.join(word.decode("latin-1") for word in argv)
    return f"{_TASK_SCRIPT}exec {words}\n".encode("latin-1")


def launcher_command(job: Assignment) -> list[bytes]:
    task = b'exec /bin/sh "$HASCHED_JOB_DIR/task"'
    return [b"mpiexec", b"-n", b"%d" % job.tasks, b"-wdir", b"/", b"/bin/sh", b"-c", task]
