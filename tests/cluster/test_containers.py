"""`--container` through the commands, on a cluster where only w1 has a runtime."""

import pytest

from hasched_soak.real.image import MARK
from tests.compat import installed
from tests.support import containers
from tests.support.cluster import Cluster, wait_until
from tests.support.guide import follow_recipe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["apptainer", "podman"])
def cluster(request, tmp_path_factory):
    program = containers.runtime(request.param).program
    with Cluster(tmp_path_factory.mktemp("containers"), "--workers", 2, "--cpus", 2) as running:
        for worker, programs in (("w1", [program]), ("w2", [])):
            with (running.dir / worker / "worker.toml").open("a") as settings:
                settings.write(f"containers = {programs}\n")
            running.kill(worker)
        running.up()
        wanted = [[request.param], []]
        wait_until(lambda: [each["containers"] for each in running.json("workers")["workers"]] == wanted, "the facts")
        yield running


@pytest.fixture
def shell(cluster, tmp_path):
    containers.make_archive(tmp_path / "image.tar")
    env = installed.environment(cluster, installed.install(tmp_path / "commands")) | {"HOME": str(tmp_path)}
    return lambda line, **options: installed.shell(env, tmp_path, line, **options)


def test_a_job_goes_only_where_its_image_can_run(cluster, shell):
    done = shell(f"hasched run --container image.tar -- sh -c 'cat {MARK}; echo $HASCHED_HOST; exit 3'", code=3)
    assert done.stdout == "tiny\nw1\n"
    done = shell("hasched why $(hasched submit --container image.tar --only-hosts w2 -- true)")
    assert "--container (it needs Apptainer or Podman)" in done.stdout
    assert "add --container IMAGE" in shell("hasched submit --container-mounts /a:/b -- true", code=1).stderr


def test_sbatch_and_srun_take_the_options_of_pyxis(shell, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").write_text("mounted\n")
    options = f"--container-image=./image.tar --container-mounts={tmp_path}/data:/in:ro"
    assert shell(f"sbatch -WQ -o out {options} --wrap 'cat {MARK} /in/file'; cat out").stdout == "tiny\nmounted\n"
    assert sorted(shell(f"srun -n2 -l {options} cat /in/file").stdout.splitlines()) == ["0: mounted", "1: mounted"]
    script = f"test -e {MARK} || echo outside; srun {options} cat {MARK}; srun test -e {MARK} || echo outside"
    done = shell(f"sbatch -WQ -w w1 -o out -e /dev/null --wrap '{script}'; cat out")
    assert done.stdout == "outside\ntiny\noutside\n"


def test_the_recipe(cluster, shell, tmp_path):
    assert "3 words.txt" in follow_recipe("container", tmp_path, cluster.env)
