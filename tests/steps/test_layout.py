"""What `srun` makes of its options, with no cluster."""

import shlex

import pytest

from hasched.compat.slurm import layout
from hasched.compat.slurm.programs import programs_of
from hasched.compat.slurm.srun_options import LINE
from hasched.model.errors import Invalid
from hasched.model.frames import FrameReader, Kind, frame

SHARES = [{"host": host, "tasks": 2, "cpus": 8, "mem_mb": 800, "gpus": [{}] * 4} for host in "ab"]


def settings(line):
    return LINE.read(shlex.split(line))[0].settings


@pytest.mark.parametrize(
    ("given", "inherited", "expected"),
    [
        ("", "", {"tasks": 2, "cpus": 1, "exact": False}),
        ("", "-n4 -c4 --gpus-per-task=2 --mem=800", {"tasks": 4, "cpus": 4, "gpus_per_task": 2, "mem_mb": 800}),
        ("-n16", "-n4 -c4", {"tasks": 16, "cpus": 1}),
        (
            "-c2 --gres=none --mem-per-cpu=5",
            "--gpus-per-task=2",
            {"exact": True, "gpus_per_host": 0, "mem_per_cpu_mb": 5},
        ),
        ("-N1-3 --spread-job", "", {"tasks": 2, "hosts": 2}),
        ("-N1", "-n16", {"tasks": 2, "hosts": 1}),
        ("--gpus=4 --ntasks-per-gpu=2", "", {"tasks": 8, "gpus_per_host": 2}),
        ("--gpus-per-task=2 --cpus-per-gpu=3", "", {"cpus": 6, "exact": True}),
        ("-w b,a,b -m arbitrary", "", {"tasks": 3, "only_hosts": ["b", "a"], "counts": [2, 1]}),
    ],
)
def test_what_a_step_asks_for(given, inherited, expected):
    ask = layout.ask_of(SHARES, settings(given), settings(inherited), as_the_job=False)
    assert {key: ask.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("how", "ranks"),
    [("block", [[0, 1, 2], [3, 4]]), ("cyclic", [[0, 2, 4], [1, 3]]), ("plane=2", [[0, 1, 4], [2, 3]])],
)
def test_ranks(how, ranks):
    assert layout.ranks_of([{"host": "a", "tasks": 3}, {"host": "b", "tasks": 2}], settings(f"-m {how}")) == ranks


@pytest.mark.parametrize(
    ("how", "seen"),
    [
        ("none", [[4, 5, 6, 7]] * 3),
        ("single:2", [[4], [4], [5]]),
        ("verbose,per_task:2", [[4, 5], [6, 7], [4, 5]]),
        ("map_gpu:3*2,0", [[7], [7], [4]]),
        ("mask_gpu:0x3,c", [[4, 5], [6, 7], [4, 5]]),
    ],
)
def test_gpus_of_tasks(how, seen):
    ask, given = {"tasks": 3, "gpus_per_task": 1}, settings(f"--gpu-bind={how}")
    assert [layout.gpus_of_task([4, 5, 6, 7], rank, ask, given) for rank in range(3)] == seen


@pytest.mark.parametrize("line", ["--gpu-bind=far", "--cpu-bind=map_ldom:0", "--cpu-bind=mask_cpu:0", "-m plane", "-Z"])
def test_what_cannot_be_obeyed_is_refused_by_name(line):
    with pytest.raises(Invalid, match=line.split()[0].partition("=")[0]):
        settings(line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_of_programs_and_hosts_as_people_save_them(tmp_path, encoding):
    (tmp_path / "programs").write_text("# ranks\r\n0 boss 'a b'\r\n* worker %t %o", encoding, newline="")
    (tmp_path / "hosts").write_text("n[1-2]\r\nm*2 # twice", encoding, newline="")
    programs = programs_of([str(tmp_path / "programs"), "x"], {"multi_prog": True})
    assert programs.of_ranks(3) == [["boss", "a b", "x"], ["worker", "1", "0", "x"], ["worker", "2", "1", "x"]]
    assert settings(f"-F {tmp_path}/hosts")["host_order"] == ["n1", "n2", "m", "m"]


def test_frames_may_be_cut_anywhere():
    frames = [(Kind.STDOUT, 3, b"abc"), (Kind.END, 0, b"")]
    reader, data = FrameReader(), b"".join(frame(*each) for each in frames)
    assert [each for at in range(len(data)) for each in reader.take(data[at : at + 1])] == frames
