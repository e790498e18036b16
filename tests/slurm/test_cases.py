"""hasched prints what Slurm printed. To run some cases: pytest -m slurm -k 'sbatch_time or array_sacct'"""

import pytest

from tests.compat import installed
from tests.slurm import corpus
from tests.slurm.corpus import CASES

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def runner(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    chosen = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    with corpus.site(folder) as cluster:
        env = installed.environment(cluster, installed.install(folder / "bin"))
        running = corpus.Runner(cluster, env, folder, chosen)
        yield running
        running.close()


def _param(name):
    why = CASES[name].get("differs")
    return pytest.param(name, marks=[pytest.mark.xfail(reason=why, strict=True, raises=AssertionError)] if why else [])


# In the order in which they end, so that progress shows.
@pytest.mark.parametrize(
    "name", [_param(name) for name in sorted(CASES, key=lambda name: ("alone" in CASES[name], "slow" in CASES[name]))]
)
def test_case(runner, name):
    printed = runner.result(name)
    assert printed.out == CASES[name]["expect"], printed.err
