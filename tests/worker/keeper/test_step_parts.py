"""What a numbered step's part may cost its own job and the keeper."""

import os
import struct
import subprocess

import psutil
import pytest

from hasched.model.frames import FrameReader, Kind
from hasched.model.launch import ReadStep, StartTasks, StepState, WriteStep
from hasched.model.steps import PartSpec, TaskSpec
from tests.worker.keeper.harness import PATIENCE


async def start_part(keeper, job, name, script):
    spec = PartSpec(number=0, hosts=("w1",), ranks=((0,),), command=("sh", "-c", script), tasks=(TaskSpec(),))
    assert isinstance(await keeper.ask(StartTasks, job, name, spec=spec), StepState)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
async def test_another_users_call_starts_no_server_in_the_job(keeper):
    def servers():
        return [each for each in psutil.Process(keeper.hello.pid).children() if "pmi.server" in str(each.cmdline())]

    def call(user):
        script = f"exec 3<>/dev/tcp/{address.replace(':', '/')}; echo cmd=initack pmiid=0 >&3; head -n 1 <&3"
        return subprocess.run(["/bin/bash", "-c", script], user=user, cwd="/", capture_output=True, timeout=PATIENCE)

    await start_part(keeper, job := keeper.start("sleep", "600"), "s", "echo $PMI_PORT; exec sleep 600")
    address = FrameReader().take((await keeper.step_output(job, "s", upto=b"\n"))[0])[0].data.decode().strip()
    assert (call(65534).stdout, servers()) == (b"", [])
    assert call(0).stdout.startswith(b"cmd=initack") and len(servers()) == 1
    assert call(65534).stdout == b""


@pytest.mark.slow
async def test_the_step_that_holds_most_ends_when_one_users_steps_hold_too_much(keeper):
    async def leave_unfinished(job, name, mebibytes):
        await start_part(keeper, job, name, "exec sleep 600")
        for place in range(mebibytes):
            data = struct.pack("!BII", Kind.MESSAGE, 0, 1 << 30).ljust(1 << 20)
            await keeper.ask(WriteStep, job, name, offset=place << 20, data=data, peers=True, wait=5)

    own, others = keeper.start("sleep", "600"), keeper.start("sleep", "600", user="bob")
    await leave_unfinished(others, "s", 210)
    for number in range(5):
        await leave_unfinished(own, f"s{number}", 209 - number)
    said = FrameReader().take((await keeper.step_output(own, "s0"))[0])[0]
    assert said.kind == Kind.ABORT and b"nobody has read" in said.data
    for job, name in ((own, "s1"), (others, "s")):
        assert not (await keeper.ask(ReadStep, job, name)).stdout
