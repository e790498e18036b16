import pytest
from hypothesis import given
from hypothesis import strategies as st

from hasched.model import arrays
from hasched.model.errors import Invalid


@pytest.mark.parametrize(
    ("text", "indexes", "throttle"),
    [
        ("7", [7], 0),
        ("1-7:2,200%10", [1, 3, 5, 7, 200], 10),
        ("[0-4]", [0, 1, 2, 3, 4], 0),
        ("[1-2]%3", [1, 2], 3),
        ("[1-2%3]", [1, 2], 3),
        (" 9 , 1 - 3 % 2 ", [1, 2, 3, 9], 2),
        ("1-3,2-4,3", [1, 2, 3, 4], 0),
        ("1-6:2,2-6:2", [1, 2, 3, 4, 5, 6], 0),
        ("500-2600:1000", [500, 1500, 2500], 0),
    ],
)
def test_indexes_and_their_positions(text, indexes, throttle):
    parsed = arrays.parse_array(text)
    assert (list(parsed.values()), parsed.size, parsed.throttle) == (indexes, len(indexes), throttle)
    assert [parsed.index_at(at) for at in range(parsed.size)] == indexes
    assert {index: at for index in range(3000) if (at := parsed.position_of(index)) is not None} == {
        index: at for at, index in enumerate(indexes)
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not an array index"),
        ("1,,2", "not an array index"),
        ("1 2", "not an array index"),
        ("-3", "not an array index"),
        ("\u0663", "not an array index"),
        ("5-1", "write 1-5"),
        ("1-5:0", "step of 0"),
        ("1-5%", "throttle"),
        ("0-1000000", "1,000,001 elements"),
        ("3000000000", "too large"),
        ("1-900000:2,2-900000:2", "keep them apart"),
    ],
)
def test_bad_indexes_are_explained(text, words):
    with pytest.raises(Invalid, match=words):
        arrays.parse_array(text)


def test_a_million_elements_are_one_run():
    assert arrays.parse_array("1-1000000").runs() == [range(1, 1_000_001)]


@given(st.sets(st.integers(0, 30)), st.sets(st.integers(0, 30)), st.integers(0, 30))
def test_range_arithmetic_is_set_arithmetic(ours, theirs, one):
    left, right = arrays.from_ids(ours), arrays.from_ids(theirs)
    assert (list(arrays.ids_in(left)), arrays.count(left)) == (sorted(ours), len(ours))
    assert arrays.union(left, right) == arrays.from_ids(ours | theirs)
    assert arrays.subtract(left, right) == arrays.from_ids(ours - theirs)
    assert arrays.intersect(left, right) == arrays.from_ids(ours & theirs)
    assert arrays.without(left, one) == arrays.from_ids(ours - {one})
    assert arrays.contains(left, one) == (one in ours)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40), st.integers(1, 6)), min_size=1, max_size=4))
def test_ranges_that_reach_into_each_other_are_their_union(parts):
    parsed = arrays.parse_array(",".join(f"{first}-{first + span}:{step}" for first, span, step in parts))
    indexes = sorted({index for first, span, step in parts for index in range(first, first + span + 1, step)})
    assert list(parsed.values()) == [parsed.index_at(at) for at in range(parsed.size)] == indexes
    assert [index for run in parsed.runs() for index in run] == indexes
    assert [parsed.position_of(index) for index in range(90)] == [
        indexes.index(index) if index in indexes else None for index in range(90)
    ]
