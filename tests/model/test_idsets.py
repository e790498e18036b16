import random

import pytest

from hasched.model import arrays, idsets
from hasched.model.jobs import Bitmap


def some_ids(rng):
    """Around the edges of pages, as ranges or as a bitmap."""
    runs = [(rng.randrange(1, 4) * idsets.PAGE + rng.randint(-9, 9), rng.choice((1, 1, 3, 5000))) for _ in range(5)]
    plain = {id_ for first, size in runs[: rng.randrange(6)] for id_ in range(first, first + size)}
    return plain, rng.choice((idsets.packed, tuple))(arrays.from_ids(plain))


@pytest.mark.parametrize("seed", range(40))
def test_either_form_is_a_set(seed, monkeypatch):
    monkeypatch.setattr(idsets, "MAX_RANGES", 0)
    rng = random.Random(seed)
    (ours, left), (theirs, right) = some_ids(rng), some_ids(rng)
    one, by = idsets.PAGE + rng.randint(-9, 9), rng.randint(-4000, 9000)
    for result, expected in (
        (idsets.union(left, right), ours | theirs),
        (idsets.subtract(left, right), ours - theirs),
        (idsets.intersect(left, right), ours & theirs),
        (idsets.without(left, one), ours - {one}),
        (idsets.shift(left, by), {id_ + by for id_ in ours}),
    ):
        assert (idsets.ranges(result), idsets.count(result)) == (arrays.from_ids(expected), len(expected))
        assert idsets.lowest(result) == min(expected) if expected else result == ()
        if isinstance(result, Bitmap):
            assert list(result.pages.items()) == list(idsets.packed(arrays.from_ids(expected)).pages.items())
    assert idsets.contains(left, one) == (one in ours)
    down = [id_ for low, high in idsets.spans(left, one, 3 * one, reverse=True) for id_ in range(high, low - 1, -1)]
    assert down == sorted((id_ for id_ in ours if one <= id_ <= 3 * one), reverse=True)
