import pytest

from tests.client.fakes import DeadEndpoint, FakeController


@pytest.fixture
def make():
    """Makes fake controllers, or with `dead` refusing ports, and closes them afterwards."""
    made = []

    def make(dead=False, **options):
        made.append(DeadEndpoint() if dead else FakeController(**options))
        return made[-1]

    yield make
    for each in made:
        each.close()
