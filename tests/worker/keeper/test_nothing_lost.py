"""Results go where their owner finds them, and a job's error output says why it ended."""

import os
import pwd
import re
import time

import pytest

from hasched.model.jobs import Share, Stop
from hasched.model.launch import Peer, Wanted
from hasched.worker.keeper.launch.notices import notice
from hasched.worker.keeper.machine import Result
from tests.worker.keeper.harness import Bench, assignment

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.mark.parametrize(("flavor", "hint"), [("slurm", "--chdir"), ("lsf", "-cwd")])
async def test_a_job_of_sbatch_or_bsub_fails_in_a_folder_that_the_host_lacks(keeper, tmp_path, flavor, hint):
    job = keeper.shell(f"touch {tmp_path}/ran", flavor=flavor, cwd=str(tmp_path / "gone"), stdout="out")
    report = await keeper.exit(job)
    assert report.outcome == "launch_failed" and f"cannot enter the folder {tmp_path}/gone" in report.reason
    assert hint in (await keeper.output(job)).decode()
    assert not os.listdir(tmp_path)


async def test_srun_needs_no_shared_folder(keeper):
    job = keeper.shell("pwd", flavor="slurm", interactive="pipe", cwd="/no/such")
    assert b"/scratch/" in await keeper.output(job)


async def test_no_job_or_step_leaves_a_folder_that_errs(keeper, tmp_path):
    (broken := tmp_path / "loop").symlink_to("loop")
    report = await keeper.exit(keeper.start("true", cwd=str(broken)))
    assert report.outcome == "launch_failed" and "Too many levels of symbolic links" in report.reason
    job = keeper.start("sleep", "600")
    await keeper.start_step(job, "a", "true", cwd=str(broken))
    assert "Too many levels" in (await keeper.step_output(job, "a"))[2].reason


async def test_results_in_a_scratch_folder_outlast_the_workers_folder(tmp_path, public):
    async with Bench(tmp_path / "w", scratch_dir=str(public), output_retention=0.001) as keeper:
        await keeper.exit(keeper.shell("echo 42 >result", cwd="/no/such"))
        (tmp_path / "w" / "keeper.pid").unlink()
    assert [path.read_text() for path in public.glob("*/scratch/*/result")] == ["42\n"]


async def test_missing_folders_of_output_files_are_made(keeper, tmp_path):
    fields = {"cwd": str(tmp_path), "stdout": "logs/%x/out", "stderr": f"{tmp_path}/a/b/err", "umask": 0o027}
    job = keeper.shell("echo out; echo err >&2; sleep 600", name="n", **fields)
    await keeper.start_step(job, "s", "echo", "step", stdout="steps/%s")
    await keeper.step_output(job, "s")
    assert await keeper.lines(job) == ["out"]
    assert (await keeper.read(job, stream="stderr", wait=30)).data == b"err\n"
    assert ((tmp_path / "steps/s").read_text(), (tmp_path / "logs/n").stat().st_mode & 0o777) == ("step\n", 0o750)


@pytest.mark.parametrize("files", [{}, {"stdout": "out"}, {"stdout": "out", "stderr": "err"}], ids=len)
@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        ({"stop": Stop("cancel", "cancelled by ada")}, "was cancelled on w1 at \\S+: cancelled by ada"),
        ({"stop": Stop("preempt", "preempted by job 9")}, "was preempted on w1 at \\S+: preempted by job 9"),
        ({"time_limit": 0.01}, "ran out of time on w1 at \\S+: it reached its time limit of 0.01 s"),
    ],
)
async def test_the_error_output_says_why_a_job_was_ended(keeper, tmp_path, files, wanted, words):
    job = keeper.shell("printf half >&2; echo; exec sleep 600", cwd=str(tmp_path), **files)
    await keeper.lines(job)
    keeper.steer(job, **wanted)
    await keeper.exit(job)
    said = await keeper.output(job, "stdout" if len(files) == 1 else "stderr")
    assert re.fullmatch(f"half\nhasched: job {job.job} {words}\n", said.decode())
    assert not files or (tmp_path / [*files.values()][-1]).read_bytes() == said


@pytest.mark.parametrize("files", [{}, {"stderr": "err"}], ids=len)
@pytest.mark.parametrize("first", ["whole\n", "half"])
async def test_a_suspension_by_preemption_is_told_without_cutting_a_line(keeper, tmp_path, files, first):
    os.mkfifo(tmp_path / "go")
    job = keeper.shell(f"printf '{first}' >&2; read < go; echo ' rest' >&2", cwd=str(tmp_path), **files)
    assert (await keeper.read(job, stream="stderr", wait=30)).data == first.encode()
    keeper.steer(job, suspended=True, preempted=True)
    if first != "half":
        assert b"was preempted" in (await keeper.read(job, stream="stderr", offset=len(first), wait=30)).data
    else:
        await keeper.exit(keeper.start("sleep", "0.2"))
    keeper.steer(job)
    (tmp_path / "go").write_text("\n")
    line = f"hasched: job {job.job} was preempted on w1 at \\S+: suspended until its CPUs are free\n"
    expected = f"half rest\n{line}" if first == "half" else f"whole\n{line} rest\n"
    assert re.fullmatch(expected, (await keeper.output(job, "stderr")).decode())


async def test_the_error_output_says_that_a_job_ran_out_of_memory(keeper):
    # Bash would exec a last command, and so free the memory before a poll had seen it.
    hog = "x=$(head -c 40M /dev/zero | tr '\\0' x); sleep 600; exit"
    job = keeper.shell(hog, share=Share("w1", 1, 1, mem_mb=10))
    assert (await keeper.exit(job)).outcome == "memory"
    assert b"ran out of memory on w1" in (await keeper.output(job, "stderr")).splitlines()[-1]


async def test_a_job_that_cannot_start_says_so_in_place_of_an_earlier_jobs_output(keeper, tmp_path):
    (tmp_path / "run").write_text("#!/no/python\n")
    (tmp_path / "run").chmod(0o755)
    for command, fields in [("./run", {}), ("./run", {"stdin": "missing"}), ("a\0", {})]:
        (tmp_path / "out").write_text("of an earlier job\n")
        report = await keeper.exit(keeper.start(command, cwd=str(tmp_path), stdout="out", **fields))
        [line] = (tmp_path / "out").read_text().splitlines()
        assert line.endswith(report.reason)
        assert ("#! line" in line) == (command == "./run" and not fields)


def said(outcome, then=None, **fields):
    stop = then and Stop(then)
    return notice(assignment(job=7, **fields), Result(outcome, reason="a\nreason"), stop, time.gmtime(0))


def test_jobs_of_sbatch_get_slurms_banner():
    banner = "hasched: a reason: *** JOB 7 ON w1 CANCELLED AT 1970-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
    assert said("timeout", flavor="slurm") == banner


def test_an_ordinary_end_gets_no_line_and_a_shared_file_gets_one():
    assert [said("exited"), said("stopped", "finish"), said("stopped"), said("host_failed")] == [""] * 4
    second = {"peers": (Peer("w0", 1, 1), Peer("w1", 1, 1)), "launch": "each", "wanted": Wanted(port=1)}
    assert not said("stopped", "cancel", stdout="out", **second)
    assert said("stopped", "cancel", stdout="out-%N", **second) and said("memory", stdout="out", **second)


@needs_root
async def test_folders_and_lines_are_written_as_the_user(tmp_path, public):
    (secret := public / "secret").write_text("of root\n")
    (public / "closed").mkdir(mode=0o755)
    async with Bench(tmp_path, run_as="submitter", scratch_dir=str(public)) as keeper:
        await keeper.exit(keeper.start("no-such-command", user="nobody", cwd=str(public), stdout="logs/out"))
        assert "command not found" in (public / "logs/out").read_text()
        assert {(public / name).stat().st_uid for name in ("logs", "logs/out")} == {pwd.getpwnam("nobody").pw_uid}

        report = await keeper.exit(keeper.start("true", user="nobody", cwd=str(public), stdout="closed/logs/out"))
        assert "Permission denied" in report.reason and not os.listdir(public / "closed")

        swap = f"ln -sf {secret} err; echo; exec sleep 600"
        job = keeper.shell(swap, user="nobody", cwd=str(public), stderr="err")
        await keeper.lines(job)
        keeper.steer(job, stop=Stop("cancel"))
        await keeper.exit(job)
        assert secret.read_text() == "of root\n"
