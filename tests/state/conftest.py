import pytest

from tests.state.harness import Machine


@pytest.fixture
def m():
    return Machine()
