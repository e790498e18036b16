from hasched.compat.slurm.tasks import LineBuffer


def test_a_label_goes_before_whole_lines_however_they_arrive():
    lines = LineBuffer(None, b"3: ", whole=True)
    pieces = [lines.take(data, last) for data, last in ((b"a", False), (b"b\n\nc", False), (b"", True))]
    assert pieces == [b"", b"3: ab\n3: \n", b"3: c\n"]
