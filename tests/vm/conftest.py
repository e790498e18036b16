import os
from contextlib import ExitStack, closing

import pytest

from tests.vm.guest import Guest, emulator
from tests.vm.image import missing


@pytest.fixture(scope="session")
def shared_guest(tmp_path_factory):
    if reason := missing():
        pytest.skip(reason)
    with ExitStack() as stack:
        if not (folder := os.environ.get("HASCHED_TEST_VM")):
            stack.enter_context(emulator(folder := tmp_path_factory.mktemp("vm")))
        guest = stack.enter_context(closing(Guest(folder)))
        guest.deploy()
        yield guest


@pytest.fixture
def guest(shared_guest):
    """An idle worker on default settings, in its systemd units, and the users alice and bob.

    A test may leave jobs behind. It must undo anything else, as with `guest.configure_worker()`.
    """
    yield shared_guest
    print(shared_guest.logs())
    shared_guest.cancel_all()
