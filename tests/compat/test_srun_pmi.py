"""The PMI server behind `srun`, with bash as its client. tests/mpi has the real libraries."""

import os
import re
import socket
import subprocess

import pytest

from hasched.worker.keeper.pmi import callers
from tests.support.cluster import wait_until

CLIENT = r"""
ask() { echo "$1" >&3; read -r answer <&3; }
if [ -z "$PMI_FD" ]; then
    exec 3<>"/dev/tcp/${PMI_PORT/://}"
    ask "cmd=initack pmiid=$PMI_ID"
    for _ in size rank debug; do read -r <&3; done
fi
ask "cmd=init pmi_version=1 pmi_subversion=1"
[ "$1" != garbage ] || [ "$PMI_RANK" = 0 ] || ask "cmd=dance"
ask "cmd=put kvsname=$PMI_JOBID key=k$PMI_RANK value=$SLURM_PROCID@$SLURM_NODEID"
ask cmd=barrier_in
ask "cmd=get kvsname=$PMI_JOBID key=k$(((PMI_RANK + 1) % PMI_SIZE))"
echo "$PMI_RANK got ${answer#*value=}"
ask cmd=finalize
"""
SCRIPT = """#!/bin/bash
srun -n2 bash client garbage; echo "rc $?"
srun -n2 sh -c '[ $PMI_RANK = 1 ] || bash client'; echo "rc $?"
srun -n3 bash client | sort
srun -n2 --mpi=pmi2 bash client | sort
srun -N1 -n1 srun --mpi=none sh -c 'echo "inner ${PMI_PORT-none} ${PMIX_RANK-none}"'
"""


def test_tasks_exchange_values_and_a_broken_step_ends_alone(sh, tmp_path):
    (tmp_path / "client").write_text(CLIENT)
    (tmp_path / "job").write_text(SCRIPT)
    sh("sbatch --wait -N2 --ntasks-per-node=2 -o out -e err job")
    assert (tmp_path / "out").read_text().splitlines() == [
        *("rc 1", "rc 1"),
        *("0 got 1@0", "1 got 2@1", "2 got 0@0"),
        *("0 got 1@1", "1 got 0@0"),
        "inner none none",
    ]
    said = (tmp_path / "err").read_text()
    assert "task 1 broke the PMI protocol: 'dance' is no command" in said
    assert "for others that cannot come" in said


def test_a_program_that_cannot_be_served_fails_and_says_why(sh):
    done = sh("srun -n2 bash -c 'exec 3<>/dev/tcp/${PMI_PORT/://}; yes | head -c 999 >&3; sleep 600'", code=1)
    assert re.search("found no OpenPMIx library.*own mpiexec|the PMIx library refused a task", done.stderr)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_users_connection_is_not_taken_for_a_tasks():
    with socket.create_server(("127.0.0.1", 0)) as port:
        known = []
        for user in (0, 65534):
            call = f"exec 3<>/dev/tcp/127.0.0.1/{port.getsockname()[1]}; read -r <&3"
            with subprocess.Popen(["/bin/bash", "-c", call], user=user, cwd="/"), port.accept()[0] as connection:
                known.append(callers.socket_of(connection, 0) is not None)
    assert known == [True, False]


def test_a_rank_keeps_its_grace_when_the_job_is_cancelled(sh, tmp_path, cluster):
    joined = CLIENT.partition('[ "$1"')[0]
    save = "[ $PMI_RANK = 1 ] || trap 'sleep 1; touch saved; exit' TERM; touch ready.$PMI_RANK; sleep 600 & wait"
    (tmp_path / "client").write_text(joined + save)
    job = int(sh("sbatch --parsable -N1 -n2 --wrap 'trap : TERM; srun bash client'").stdout)
    wait_until(lambda: len([*tmp_path.glob("ready.*")]) == 2, "both ranks")
    sh(f"scancel {job}")
    assert cluster.wait_for(job)["state"] == "cancelled" and (tmp_path / "saved").exists()
