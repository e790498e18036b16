import signal

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.support.cluster import Cluster

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws constants from our loaded modules, so a seed's examples would depend on the tests before it.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", providers.Constants)

# A shell starts a background command with Ctrl-C ignored, and every process that a test starts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_user_folders(tmp_path_factory):
    """Restores and clients keep notes, which must not end up among those of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("XDG_STATE_HOME", "XDG_CACHE_HOME"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("xdg")))
        yield


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("shared"), "--workers", 2, "--cpus", 4, "--gpus", 2) as running:
        yield running


@pytest.fixture
def cluster(shared_cluster):
    """Two idle workers of 4 CPUs and 2 made-up GPUs, under the default config. Ended jobs of other tests remain.

    A test may apply a config and leave jobs behind. It must undo anything else, such as a drain or a killed node.
    """
    version = shared_cluster.status()["config_version"]
    yield shared_cluster
    shared_cluster.cancel_all()
    if shared_cluster.status()["config_version"] != version:
        shared_cluster.apply_config("")
