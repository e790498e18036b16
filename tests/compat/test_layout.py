import pytest

from hasched.compat.slurm.layout import lay_out, rooms_of, shape_of
from hasched.compat.slurm.tasks import LineBuffer
from hasched.model.errors import Invalid

SHARES = [
    {"host": "a", "tasks": 3, "cpus": 6, "gpus": [{"index": 1}, {"index": 3}]},
    {"host": "b", "tasks": 1, "cpus": 2, "gpus": []},
    {"host": "c", "tasks": 1, "cpus": 2, "gpus": [{"index": 0}]},
]


def laid_out(**settings):
    rooms = rooms_of(SHARES, settings)
    parts = lay_out(rooms, shape_of(rooms, settings, usual_cpus=2))
    return " ".join(f"{part.host}{part.tasks}{list(part.gpus) or ''}" for part in parts)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "a3 b1 c1"),
        ({"tasks": 1}, "a1"),
        ({"tasks": 3}, "a1 b1 c1"),
        ({"hosts": 2}, "a3 b1"),
        ({"tasks_per_host": 1}, "a1 b1 c1"),
        ({"tasks": 10}, "a6 b2 c2"),
        ({"tasks": 1, "cpus": 5}, "a1"),
        ({"tasks": 1, "hosts": 3}, "a1"),
        ({"include_hosts": ["c"]}, "c1"),
        ({"exclude_hosts": ["a"]}, "b1 c1"),
        ({"relative": 1, "hosts": 1}, "b1"),
        ({"tasks": 12, "overcommit": True}, "a6 b3 c3"),
        ({"tasks": 3, "gpus": 1}, "a2[1, 3] c1[0]"),
        ({"tasks": 2, "gpus_per_host": 1}, "a1[1] c1[0]"),
        ({"tasks": 1, "total_gpus": 2}, "a1[1, 3]"),
    ],
)
def test_where_the_tasks_go(settings, expected):
    assert laid_out(**settings) == expected


@pytest.mark.parametrize(
    "settings",
    [{"tasks": 11}, {"hosts": 4}, {"cpus": 3}, {"tasks": 4, "gpus": 1}, {"relative": 3}, {"include_hosts": ["d"]}],
)
def test_a_step_that_can_never_fit_is_refused(settings):
    with pytest.raises(Invalid):
        laid_out(**settings)


def test_a_label_goes_before_whole_lines_however_they_arrive():
    lines = LineBuffer(b"3: ", whole=True)
    pieces = [lines.take(data, last) for data, last in ((b"a", False), (b"b\n\nc", False), (b"", True))]
    assert pieces == [b"", b"3: ab\n3: \n", b"3: c\n"]
