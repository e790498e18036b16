import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from hasched.node.datadir import running_pid
from hasched.worker.keeper.protocol import PID_FILE, Disown
from tests.support.cluster import wait_until
from tests.worker.keeper.harness import Bench


@pytest.fixture(scope="session")
def keeper_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keeper")
    yield folder
    if pid := running_pid(folder, PID_FILE):
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not running_pid(folder, PID_FILE), "the keeper to end")


@pytest.fixture
def public():
    """A folder that other users can reach, unlike pytest's."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o1777)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
async def keeper(keeper_folder):
    """One keeper serves all the tests that do not end it. Each connects afresh, with the default settings."""
    bench = Bench(keeper_folder)
    await bench.connect()
    yield bench
    live = [held for held in (await bench.connect()).held if not held.exit]
    bench.link.send(Disown(tuple(held.key for held in live)))
    for held in live:
        await bench.exit(held)
    bench.disconnect()
