"""Each library's own launcher, inside a job on two workers."""

import pytest

from tests.support.guide import follow_recipe

pytestmark = pytest.mark.mpi
ASKED = "HASCHED_HOST LATE NEIGHBOURS"
JOBS = {
    "native": "hasched run -N 2 --tasks-per-host 2 -- sh -c '{}'",
    "slurm": "sbatch -Q --wait -o out -N 2 --ntasks-per-node 2 --wrap '{}'; code=$?; cat out; exit $code",
    "lsf": "bsub -I -n 4 -R 'span[ptile=2]' '{}'",
}


def rows(done):
    return [line.split() for line in done.stdout.splitlines() if "/4 " in line]


@pytest.mark.parametrize(
    ("dialect", "launcher"),
    [("native", "mpiexec -n 4"), ("slurm", "mpirun"), ("slurm", "srun -N1 -n1 mpirun -n 4"), ("lsf", "mpirun -np 4")],
)
def test_ranks_have_their_own_hosts_variables_and_the_scripts(sh, dialect, launcher):
    done = sh(JOBS[dialect].format(f"export LATE=x; {launcher} ./prog {ASKED}"))
    ranks, hosts, late, neighbours = zip(*rows(done), strict=True)
    assert (ranks, late, neighbours) == (("0/4", "1/4", "2/4", "3/4"), ("x",) * 4, ("2",) * 4)
    assert hosts in (("w1", "w1", "w2", "w2"), ("w2", "w2", "w1", "w1"))


def test_launch_mpi_gives_each_rank_its_number(sh):
    done = sh("hasched run -N 2 --tasks-per-host 2 --launch mpi -- ./prog HASCHED_RANK HASCHED_HOST_RANK")
    assert rows(done) == [[f"{rank}/4", str(rank), str(rank // 2)] for rank in range(4)]


def test_launch_mpi_runs_each_hosts_copy_of_a_script(shell_with):
    job = "hasched submit -N 2 --tasks-per-host 2 --launch mpi --hold prog HASCHED_HOST_RANK"
    done = shell_with("mpich")(f"id=$({job}) && rm prog && hasched release $id && hasched wait $id && hasched logs $id")
    assert rows(done) == [[f"{rank}/4", str(rank // 2)] for rank in range(4)]


def test_a_variable_that_intels_mpiexec_is_told_to_set_is_kept(shell_with):
    done = shell_with("impi-rt")(JOBS["native"].format("mpiexec -genv TMPDIR /var/tmp ./prog TMPDIR HASCHED_HOST_RANK"))
    assert rows(done) == [[f"{rank}/4", "/var/tmp", str(rank // 2)] for rank in range(4)]


def test_the_guides_recipe(shell_with):
    env, folder = shell_with("mpich").args
    assert follow_recipe("mpi", folder, env).count("4 ranks make pi 3.141593\n") == 2
