"""`srun` with each real MPI library, on two workers."""

import ctypes.util
import sys

import pytest

pytestmark = pytest.mark.mpi
PMI2 = """
import ctypes
library, numbers = ctypes.CDLL("libpmi2.so.0"), [ctypes.c_int() for _ in range(4)]
assert library.PMI2_Init(*map(ctypes.byref, numbers)) == 0
size, rank, value = numbers[1].value, numbers[2].value, ctypes.create_string_buffer(1024)
assert library.PMI2_KVS_Put(b"k%d" % rank, b"from;%d" % rank) == library.PMI2_KVS_Fence() == 0
assert library.PMI2_KVS_Get(None, -1, b"k%d" % (size - 1 - rank), value, 1024, ctypes.byref(numbers[0])) == 0
print(rank, size, value.value.decode())
assert library.PMI2_Finalize() == 0
"""


def batch(sh, folder, options, script, code=0):
    (folder / "job.sh").write_text(f"#!/bin/bash\nset -e\n{script}\n")
    return sh(f"sbatch -Q --wait -o out {options} job.sh; code=$?; cat out; exit $code", code=code).stdout.splitlines()


def test_with_no_option_it_is_one_job_with_each_tasks_host_and_gpu(sh):
    done = sh("srun -N2 -n4 --gpus-per-task=1 ./prog SLURM_PROCID NEIGHBOURS CUDA_VISIBLE_DEVICES SLURMD_NODENAME")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[:4] for row in rows] == [[f"{rank}/4", str(rank), "2", str(rank % 2)] for rank in range(4)]
    assert rows[0][4] == rows[1][4] != rows[2][4] == rows[3][4]


def test_steps_of_each_type_and_layout_in_one_job(sh, tmp_path):
    script = f"""
    srun --mpi=pmix -n3 -m cyclic ./prog SLURM_PROCID NEIGHBOURS
    srun --mpi=pmi2 -N2 -n2 ./prog SLURM_PROCID
    srun -N2 -n2 {sys.executable} -c 'import subprocess; [subprocess.run("./prog", check=True) for _ in "ab"]'
    """
    lines = batch(sh, tmp_path, "-N2 --ntasks-per-node=2", script)
    assert lines == ["0/3 0 2", "1/3 1 1", "2/3 2 2", "0/2 0", "1/2 1", "0/2", "1/2", "0/2", "1/2"]


@pytest.mark.parametrize(
    ("how", "code", "said"),
    [("abort", 7, "task 1 called MPI_Abort with code 7"), ("die", 137, "task 1 ended with exit code 137 before MPI_F")],
)
def test_one_ranks_end_ends_the_step(sh, how, code, said):
    assert said in sh(f"srun -N2 -n2 ./prog {how}", code=code).stderr


def test_a_rank_that_leaves_behind_a_wrapper_ends_the_step(shell_with):
    done = shell_with("openmpi")("srun -N2 -n2 sh -c './prog leave; sleep 600'", code=1)
    assert "the program of task 1 ended without MPI_Finalize" in done.stderr


def test_two_libraries_in_one_step_are_refused(shell_with):
    other = shell_with("openmpi")("echo $MPI4PY_LIBMPI").stdout.strip()
    command = f"sh -c '[ $SLURM_PROCID = 0 ] || export MPI4PY_LIBMPI={other}; ./prog'"
    assert "all must use the same MPI library" in shell_with("mpich")(f"srun -N2 -n2 {command}", code=1).stderr


def test_none_starts_separate_processes(shell_with):
    assert shell_with("mpich")("srun --mpi=none -N2 -n2 ./prog").stdout.split() == ["0/1"] * 2


def test_a_task_can_start_an_mpi_job_of_its_own(sh):
    done = sh("srun -N2 -n2 -c2 sh -c 'mpiexec -host localhost,localhost -n 2 ./prog'")
    assert sorted(done.stdout.split()) == ["0/2", "0/2", "1/2", "1/2"]


@pytest.mark.skipif(not ctypes.util.find_library("pmi2"), reason="needs Debian's libpmi2-0")
@pytest.mark.parametrize("option", ["", "--mpi=pmi2"])
def test_slurms_pmi2_library(shell_with, tmp_path, option):
    (tmp_path / "pmi2.py").write_text(PMI2)
    lines = shell_with()(f"srun {option} -N2 -n3 {sys.executable} -S pmi2.py").stdout.splitlines()
    assert sorted(lines) == ["0 3 from;2", "1 3 from;1", "2 3 from;0"]


def test_a_single_task_runs_programs_side_by_side_and_outlives_their_abort(sh):
    abort = f"{sys.executable} -c 'from mpi4py import MPI; MPI.COMM_WORLD.Abort(3)'"
    done = sh(f'srun -n1 -c2 sh -c "./prog & ./prog; wait; {abort} || echo on"')
    assert done.stdout.split() == ["0/1", "0/1", "on"]
