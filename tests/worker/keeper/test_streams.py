"""Kept output, steps and terminals."""

import asyncio
import hashlib
import os
import sys

import pytest

from hasched.model.jobs import Stop
from hasched.model.launch import ControlStep, ReadSamples, ReadStep, StartStep, StepSpec, WriteStep
from hasched.worker.keeper.protocol import Disown, Forget
from hasched.worker.keeper.streams.pipes import WINDOW
from hasched.worker.keeper.streams.samples import FEWEST_KEPT
from tests.support.cluster import is_alive
from tests.worker.keeper.harness import PATIENCE, assignment, until

NUMBERS = b"".join(b"%d\n" % number for number in range(1, 500_001))


async def test_the_start_and_the_end_are_kept_at_true_offsets(keeper):
    await keeper.connect(output_mb=1)
    job = keeper.start("seq", "500000")
    await keeper.read(job, offset=2**40, hold=True, wait=5)
    await keeper.exit(job)
    keeper.link.send(Forget((job.key,)))
    head = await keeper.read(job)
    tail = await keeper.read(job, offset=len(head.data))
    assert (head.data, head.size, head.ended) == (NUMBERS[: 1 << 17], len(NUMBERS), False)
    assert 3 << 18 <= tail.size - tail.offset <= 7 << 17
    assert await keeper.output(job) == head.data + NUMBERS[tail.offset :]
    assert await keeper.output(job, offset=-7) == b"500000\n"


async def test_a_reader_that_holds_loses_nothing(keeper):
    await keeper.connect(output_mb=1)
    job = keeper.start("seq", "500000")
    assert await keeper.output(job, hold=True, limit=20_000) == NUMBERS


async def test_a_named_file_is_followed_while_it_grows(keeper, tmp_path):
    os.mkfifo(tmp_path / "gate")
    job = keeper.shell("echo one; cat gate", cwd=str(tmp_path), stdout="out.%j")
    assert await keeper.lines(job) == ["one"]
    reading = asyncio.create_task(keeper.output(job, offset=4))
    await asyncio.to_thread((tmp_path / "gate").write_text, "two\n")
    assert await reading == b"two\n"
    path = tmp_path / f"out.{job.job}"
    path.unlink()
    reply = await keeper.read(job)
    assert reply.code == "not_found" and str(path) in reply.message


async def test_a_step_starts_once_and_has_its_own_place(keeper, tmp_path):
    job = keeper.start("sleep", "600", tasks=4, env={"OF_JOB": "1"}, flavor="slurm")
    say = "echo $OF_JOB$OWN $RANK/$WORLD_SIZE $SLURM_PROCID $SLURM_LOCALID $PWD; echo . >>ran; echo e >&2; exit 3"
    place = {"env": {"OWN": "x"}, "cwd": str(tmp_path), "rank": 2, "local_rank": 1, "size": 3}
    for _ in range(2):
        await keeper.start_step(job, "a", "/bin/sh", "-c", say, **place)
    stdout, stderr, last = await keeper.step_output(job, "a")
    await keeper.start_step(job, "a", "/bin/sh", "-c", say, **place)
    assert (stdout.decode(), stderr, last.exit_code) == (f"x 2/3 2 1 {tmp_path}\n", b"e\n", 3)
    await keeper.start_step(job, "b", "printenv", "OF_JOB", cwd="/no/such", stdout=f"{tmp_path}/%t.%s", rank=3)
    assert (await keeper.step_output(job, "b"))[2].exit_code == 0
    assert ((tmp_path / "3.b").read_text(), (tmp_path / "ran").read_text()) == ("1\n", ".\n")


async def test_refusals(keeper):
    job, spec = keeper.start("sleep", "600"), StepSpec(("true",))
    await keeper.start_step(job, "x", "no-such-command")
    last = (await keeper.step_output(job, "x"))[2]
    assert last.exit_code == 127 and "no-such-command" in last.reason
    assert (await keeper.ask(StartStep, job, "y", spec=spec, user="bob")).code == "forbidden"
    assert (await keeper.ask(StartStep, job, "main", spec=spec)).code == "invalid"
    assert (await keeper.ask(ControlStep, job, "x", signal="NOPE")).code == "invalid"
    assert (await keeper.ask(ReadStep, job, "y")).code == "not_found"
    assert (await keeper.ask(ReadStep, assignment(), "y")).code == "not_found"
    assert await keeper.output(assignment()) == b""
    keeper.steer(job, stop=Stop("cancel"))
    await keeper.exit(job)
    assert (await keeper.ask(StartStep, job, "y", spec=spec)).code == "conflict"


async def test_input_and_output_push_back_and_repeats_add_nothing(keeper):
    job, data = keeper.start("sleep", "600"), hashlib.shake_128().digest(3 << 20)
    await keeper.start_step(job, "cat", "cat", input=True)

    async def write(offset, wait):
        # Each write overlaps the last, as after a lost answer.
        start = max(0, offset - 1000)
        end = start + 200_000
        state = await keeper.ask(
            WriteStep, job, "cat", offset=start, data=data[start:end], close=end >= len(data), wait=wait
        )
        return state.received

    sent = await write(0, 5)
    while (more := await write(sent, 0.2)) > sent:
        sent = more
    assert sent < 4 * WINDOW
    reading = asyncio.create_task(keeper.step_output(job, "cat"))
    while sent < len(data):
        sent = await write(sent, 5)
    stdout, _, last = await reading
    assert (stdout == data, last.exit_code) == (True, 0)


async def test_a_steps_daemon_lives_on_until_the_attempt_ends(keeper):
    job = keeper.start("sleep", "600")
    await keeper.start_step(job, "d", "sh", "-c", "setsid sleep 600 & echo $!")
    await keeper.start_step(job, "long", "sleep", "600")
    daemon = int((await keeper.step_output(job, "d"))[0])
    assert is_alive(daemon)
    keeper.steer(job, stop=Stop("cancel"))
    await keeper.exit(job)
    assert not is_alive(daemon)
    assert (await keeper.step_output(job, "long"))[2].signal == 15


async def test_a_terminal_has_a_size_and_ctrl_c_and_outlives_the_agent(keeper):
    job = keeper.start("sleep", "600")
    script = "trap 'stty size' WINCH; trap 'exit 9' INT; stty size </dev/tty; while :; do sleep 0.02; done"
    await keeper.start_step(job, "t", "bash", "-c", script, pty=True, rows=30, columns=100)
    await keeper.step_output(job, "t", upto=b"30 100\r\n")
    await keeper.connect()
    await keeper.ask(ControlStep, job, "t", rows=50, columns=132)
    await keeper.step_output(job, "t", upto=b"50 132\r\n")
    await keeper.ask(WriteStep, job, "t", offset=0, data=b"\x03")
    assert (await keeper.step_output(job, "t"))[2].exit_code == 9


async def test_an_interactive_job_starts_at_its_clients_size(keeper):
    job = keeper.shell("stty size; echo $HASCHED_PTY_SIZE", interactive="pty", env={"HASCHED_PTY_SIZE": "41x99"})
    assert await keeper.output(job) == b"41 99\r\n\r\n"


async def test_an_interactive_job_is_the_step_main_even_after_its_end(keeper):
    for kind, expected in [("pipe", b"HELLO"), ("pty", b"helloHELLO")]:
        job = keeper.shell("tr a-z A-Z; exit 4", interactive=kind)
        await keeper.ask(WriteStep, job, "main", offset=0, data=b"hello", close=True, wait=5)
        await until(lambda job=job: job.key in keeper.ended)
        keeper.link.send(Forget((job.key,)))
        stdout, _, last = await keeper.step_output(job, "main")
        assert (stdout, last.exit_code, await keeper.output(job)) == (expected, 4, expected)


@pytest.mark.slow
async def test_samples_are_read_while_a_job_runs_and_from_the_disk_afterwards(keeper):
    async def points(job):
        return (await keeper.link.call(ReadSamples(job=job.job, attempt=job.attempt))).points

    short = keeper.start("true")
    job = keeper.start(sys.executable, "-c", "import time; data = b'x' * (60 << 20); time.sleep(60)")
    async with asyncio.timeout(PATIENCE):
        while len(live := await points(job)) < FEWEST_KEPT or live[-1].mem_mb < 60:
            await asyncio.sleep(0.1)
    keeper.link.send(Disown((job.key,)))
    exit_, kept = await keeper.exit(job), await points(job)
    assert kept[: FEWEST_KEPT - 1] == live[: FEWEST_KEPT - 1]
    assert max(each.mem_mb for each in kept) == exit_.peak_mem_mb
    assert kept[-1].cpu_seconds == pytest.approx(exit_.cpu_seconds, abs=0.001)
    (file,) = keeper.folder.glob(f"*/*/*.{job.job}.{job.attempt}.samples.0")
    file.write_bytes(file.read_bytes()[:-1])
    await keeper.exit(short)
    assert await points(job) == await points(short) == ()
