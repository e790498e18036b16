"""A log of any level replays to the state that the code of that level reached, so no rule changes without a level."""

import json
import lzma

import pytest

from hasched.model.levels import LEVEL
from hasched.state import State, apply
from tests.formats.make_log import FOLDER, outcome
from tests.state.walk import small_bounds


@pytest.fixture
def bounds(request):
    for patch in small_bounds():
        patch.start()
        request.addfinalizer(patch.stop)


@pytest.mark.usefixtures("bounds")
@pytest.mark.parametrize("level", range(1, LEVEL + 1))
def test_a_recorded_log_replays_to_the_same_state(level):
    for line in lzma.decompress((FOLDER / f"{level}.jsonl.xz").read_bytes()).splitlines():
        state = State()
        for entry, expected in json.loads(line):
            results, _ = apply(state, entry.encode())
            assert outcome(state, results) == expected, (
                f"this entry applies differently; give the rule a level: {entry}"
            )
            assert state.checksum == expected[0]
        assert (state.level, state.next_id > 100) == (level, True)
