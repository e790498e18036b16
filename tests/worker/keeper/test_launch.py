"""What a job finds when it starts, and what is reported when it cannot."""

import asyncio
import os
import socket
import sys

import pytest

from hasched.model.jobs import GpuUse, Share, Stop
from hasched.model.launch import Element, Peer, Wanted
from hasched.model.text import to_wire
from hasched.worker.keeper.launch.host import likeliest_port
from hasched.worker.keeper.protocol import GpuDevice, Started
from tests.worker.keeper.harness import assignment, until

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
TWO_HOSTS = (Peer("w0", 3, 3), Peer("w1", 2, 2))


async def test_exit_codes_signals_and_both_streams(keeper):
    failed, killed = keeper.shell("echo out; echo err >&2; exit 7"), keeper.shell("kill -USR1 $$")
    report = await keeper.exit(failed)
    assert (report.outcome, report.exit_code, report.signal, report.host) == ("exited", 7, None, "w1")
    assert (await keeper.output(failed), await keeper.output(failed, "stderr")) == (b"out\n", b"err\n")
    report = await keeper.exit(killed)
    assert (report.exit_code, report.signal) == (138, 10)


async def test_a_burst_of_short_jobs_each_get_their_own_exit_code(keeper):
    jobs = [keeper.start("sh", "-c", f"exit {code}") for code in range(200)]
    assert [(await keeper.exit(job)).exit_code for job in jobs] == list(range(200))


async def test_any_text_reaches_the_job_unchanged(keeper):
    words = [b"two words", b"'\"$(x)`y`", b"line\nbreak", "日本語".encode(), b"\xff\xfe", b""]
    wire = [to_wire(os.fsdecode(word)) for word in words]
    assert await keeper.output(keeper.start("printf", "%s|", *wire)) == b"|".join(words) + b"|"
    env = {"odd name%%": "a=b\n", "RAW": wire[4]}
    found = await keeper.variables(keeper.start("env", "-0", env=env))
    assert (found["odd name%%"], os.fsencode(found["RAW"])) == ("a=b\n", words[4])


async def test_a_job_inherits_no_descriptor_signal_state_or_variable(keeper):
    status = await keeper.output(keeper.start("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"))
    assert {line.split()[1] for line in status.splitlines()} == {b"0" * 16}
    assert (await keeper.output(keeper.start("ls", "/proc/self/fd"))).split() == [b"0", b"1", b"2", b"3"]
    found = await keeper.variables(keeper.start("env", "-0"))
    inherited = {name for name in found if not name.startswith(("HASCHED_", "MASTER_"))} - set(GPU_VARIABLES)
    assert inherited == {"HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "PWD", "TMPDIR"}


async def test_folder_and_umask(keeper, tmp_path):
    (tmp_path / "sub").mkdir()
    job = keeper.shell("pwd; umask", cwd=str(tmp_path), chdir="sub", umask=0o027)
    assert await keeper.lines(job, 2) == [str(tmp_path / "sub"), "0027"]


async def test_a_missing_folder_gives_a_scratch_folder_that_keeps_results(keeper):
    idle, busy = keeper.shell("pwd", cwd="/no/such"), keeper.shell("pwd; echo 42 >result", cwd="/no/such", stdout="out")
    scratch = (await keeper.output(idle)).decode().strip()
    note = (await keeper.output(idle, "stderr")).decode()
    assert "/no/such" in note and f"scratch folder {scratch}" in note
    assert not os.path.exists(scratch)
    note, scratch = (await keeper.output(busy)).decode().splitlines()
    assert "scratch folder" in note
    assert sorted(os.listdir(scratch)) == ["out", "result"]


async def test_a_reader_who_comes_before_the_start_follows_the_job_to_its_scratch_folder(keeper, tmp_path):
    await keeper.connect(prolog=("sh", "-c", f"touch {tmp_path}/in; until test -e {tmp_path}/go; do sleep 0.01; done"))
    job = keeper.shell("echo 42", cwd="/no/such", stdout="out")
    await until((tmp_path / "in").exists)
    early = asyncio.create_task(keeper.output(job))
    # Each round trip lets the early read get further; the second is answered only once that waits in the keeper.
    for _ in range(2):
        assert (await keeper.read(job)).data == b""
    (tmp_path / "go").touch()
    assert (await early).endswith(b"\n42\n")


@pytest.mark.parametrize(
    ("command", "fields", "code", "reason"),
    [
        (["no-such-command"], {}, 127, "cannot run no-such-command: command not found"),
        (["/etc/passwd"], {}, 126, "cannot run /etc/passwd: Permission denied"),
        (["s"], {"script": "#!/no/python\n"}, 127, "/no/python: No such file or directory; see the script's #!"),
        (["true"], {"chdir": "/no/such"}, None, "cannot enter the folder /no/such: No such file"),
        (["true"], {"stdout": "/dev/null/a/out"}, None, "cannot write the output file /dev/null/a/out: Not a dir"),
        (["true"], {"stderr": "/dev/null/a/err"}, None, "cannot write the error file /dev/null/a/err"),
        (["true"], {"stdin": "/no/such/in"}, None, "cannot read the input file /no/such/in"),
        (["echo", "x" * 200_000], {}, 126, "cannot run echo: Argument list too long"),
        (["echo", "a\0b"], {}, None, "zero byte"),
        (["true"], {"env": {"A": "\0"}}, None, "zero byte"),
        (["true"], {"cwd": "/\0"}, None, "zero byte"),
        ([""], {}, None, "empty"),
        (["true"], {"launch": "mpi", "env": {"PATH": "/no/such"}}, 127, "cannot run mpiexec"),
    ],
)
async def test_a_launch_that_fails_says_why_and_drains_nothing(keeper, command, fields, code, reason):
    job = keeper.start(*command, **fields)
    report = await keeper.exit(job)
    assert (report.outcome, report.exit_code, keeper.ended[job.key].drain) == ("launch_failed", code, "")
    assert reason in report.reason
    said = (await keeper.output(job, "stdout" if "stdout" in fields else "stderr")).decode()
    assert said.startswith(f"hasched: job {job.job} could not start on w1 at ") and reason in said


@pytest.mark.parametrize(
    "script",
    [
        '[[ $1 ]] && echo "${0##*/} $1"\n',
        '\ufeff#! /bin/sh -e \r\necho "${0##*/} $1"\n',
        f"#!{sys.executable} -IS\nimport sys\nprint(sys.argv[0].split('/')[-1], sys.argv[1])\n",
    ],
)
async def test_scripts(keeper, script):
    job = keeper.start("some/where/my job", "an argument", script=script)
    assert await keeper.output(job) == b"my job an argument\n"
    assert not os.listdir(keeper.folder / "work" / "jobs")


async def test_a_program_without_a_first_line_runs_in_a_shell(keeper, tmp_path):
    (tmp_path / "plain").write_text("echo ran $1\n")
    (tmp_path / "plain").chmod(0o755)
    assert await keeper.output(keeper.start("./plain", "x", cwd=str(tmp_path))) == b"ran x\n"


async def test_output_files_are_emptied_or_appended_to(keeper, tmp_path):
    (tmp_path / "in").write_text("input\n")
    for fields, expected in [({}, 1), ({}, 1), ({"append": True}, 2), ({"attempt": 2}, 3)]:
        job = keeper.shell("cat; echo err >&2", cwd=str(tmp_path), stdin="in", stdout="%x-%u", name="n", **fields)
        await keeper.exit(job)
        assert (tmp_path / "n-ada").read_text() == "input\nerr\n" * expected
        assert await keeper.output(job) == b"input\nerr\n" * expected
        assert await keeper.output(job, "stderr") == b""


async def test_a_file_that_hangs_holds_up_only_its_own_job(keeper, tmp_path):
    os.mkfifo(tmp_path / "never")
    stuck = keeper.start("true", stdout=str(tmp_path / "never"))
    assert (await keeper.exit(keeper.start("true"))).exit_code == 0
    assert stuck.key not in keeper.ended
    keeper.steer(stuck, stop=Stop("cancel"))
    assert (await keeper.exit(stuck)).outcome == "stopped"


async def test_variables_describe_this_job_and_not_its_parent(keeper):
    await keeper.connect(socket="/run/somewhere", gpus=4)
    parent = {"HASCHED_JOB_ID": "1", "HASCHED_ARRAY_INDEX": "5", "SLURM_JOB_ID": "1", "RANK": "3", "MASTER_PORT": "1"}
    kept = {"HASCHED_CONFIG": "/mine", "SLURM_CONF": "/conf", "FOO": "bar"}
    job = keeper.start("env", "-0", env=parent | kept | {"CUDA_VISIBLE_DEVICES": "3"}, attempt=2)
    found = await keeper.variables(job)
    assert not found.keys() & {"HASCHED_ARRAY_INDEX", "SLURM_JOB_ID", "RANK"}
    assert found["MASTER_PORT"] != "1"
    own = {"HASCHED_JOB_ID": str(job.job), "HASCHED_ATTEMPT": "2", "HASCHED_HOST": "w1", "HASCHED_NTASKS": "1"}
    own |= {"HASCHED_RANK": "0", "HASCHED_SOCKET": "/run/somewhere", "CUDA_VISIBLE_DEVICES": ""}
    assert found.items() >= (own | kept).items()


async def test_the_submitters_gpu_variables_never_get_through(keeper):
    found = await keeper.variables(keeper.start("env", "-0", env=dict.fromkeys(GPU_VARIABLES, "0")))
    assert [found[name] for name in GPU_VARIABLES] == [""] * 4


async def test_tasks_and_steps_know_their_gpus_by_uuid(keeper):
    await keeper.connect(gpu_devices=tuple(GpuDevice(index, f"GPU-{index}") for index in range(4)))
    share, say = Share("w1", 2, 2, gpus=(GpuUse(1, 100, 0), GpuUse(3, 100, 0))), "echo $HASCHED_TASK_GPUS $HASCHED_GPUS"
    say += "".join(f" ${name}" for name in GPU_VARIABLES)
    job = keeper.shell(f"{say}; sleep 600", share=share, launch="each")
    assert sorted(await keeper.lines(job, 2)) == [f"GPU-{own} 1,3 GPU-1,GPU-3 1,3 0,1 0,1" for own in (1, 3)]
    of_srun = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "HASCHED_TASK_GPUS"), "3")
    await keeper.start_step(job, "a", "sh", "-c", say, extra_env=of_srun)
    assert (await keeper.step_output(job, "a"))[0] == b"GPU-3 1,3 GPU-3 3 0 0\n"


async def test_a_users_own_master_port_is_kept(keeper):
    assert (await keeper.variables(keeper.start("env", "-0", env={"MASTER_PORT": "1"})))["MASTER_PORT"] == "1"


@pytest.mark.parametrize(
    ("flavor", "expected"),
    [
        ("slurm", "SLURM_ARRAY_JOB_ID=4 SLURM_ARRAY_TASK_ID=0 SLURM_ARRAY_TASK_STEP=2 SLURM_JOB_NODELIST=w[1-3]"),
        ("slurm", "SLURM_TASKS_PER_NODE=3,1(x2) SLURM_NTASKS=5 SLURM_NNODES=3 SLURM_JOB_GPUS=1,3 OMPI_MCA_plm=rsh"),
        ("lsf", "LSB_JOBID=4 LSB_JOBINDEX=0 LSB_DJOB_NUMPROC=5 HASCHED_ARRAY_INDEX=0 CUDA_VISIBLE_DEVICES=1,3"),
    ],
)
async def test_flavors(keeper, flavor, expected):
    share = Share("w1", 3, 3, gpus=(GpuUse(1, 100, 0), GpuUse(3, 100, 0)))
    peers = (Peer("w1", 3, 3), Peer("w2", 1, 1), Peer("w3", 1, 1))
    job = keeper.start("env", "-0", flavor=flavor, share=share, peers=peers, element=Element(4, 0, 5, 0, 8, 2))
    found = await keeper.variables(job)
    assert set(expected.split()) <= {f"{name}={value}" for name, value in found.items()}
    assert any(name.startswith("SLURM") for name in found) == (flavor == "slurm")


async def test_hasched_is_found_whatever_the_path(keeper):
    job = keeper.start("/bin/sh", "-c", "hasched --version", env={"PATH": "/no/such", "PYTHONHOME": "/no/such"})
    assert (await keeper.exit(job)).exit_code == 0


async def test_each_task_has_its_ranks_and_file_and_waits_for_the_port(keeper, tmp_path):
    say = "echo $RANK/$WORLD_SIZE $LOCAL_RANK $HASCHED_HOST_RANK $HASCHED_HOSTS $MASTER_ADDR:$MASTER_PORT; exit $RANK"
    job = keeper.shell(say, launch="each", tasks=2, peers=TWO_HOSTS, address="a", cwd=str(tmp_path), stdout="%2t")
    await keeper.exit(keeper.start("true"))
    assert not os.listdir(tmp_path)
    keeper.steer(job, port=4321)
    assert (await keeper.exit(job)).exit_code == 3
    assert (tmp_path / "03").read_text() == "3/5 0 1 w0,w1 a:4321\n"
    assert await keeper.output(job, rank=4) == b"4/5 1 1 w0,w1 a:4321\n"


async def test_tasks_that_share_a_file_lose_nothing(keeper, tmp_path):
    (tmp_path / "out").write_text("stale\n")
    await keeper.exit(keeper.shell("echo $RANK", launch="each", tasks=4, stdout=str(tmp_path / "out")))
    later = {"peers": TWO_HOSTS, "wanted": Wanted(port=1), "stdout": str(tmp_path / "out")}
    await keeper.exit(keeper.shell("echo w1-$RANK", launch="each", tasks=2, **later))
    assert sorted((tmp_path / "out").read_text().split()) == ["0", "1", "2", "3", "w1-3", "w1-4"]


async def test_the_first_host_announces_a_port_that_is_free(keeper):
    number = assignment().job
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", likeliest_port(assignment(job=number))))
        job = keeper.shell("echo $MASTER_PORT", job=number, peers=TWO_HOSTS[::-1], tasks=2)
        started = await until(lambda: next((news for news in keeper.news if isinstance(news, Started)), None))
        assert started.port == int(await keeper.output(job)) != taken.getsockname()[1]


async def test_tasks_are_bound_to_their_cores_even_beyond_the_real_ones(keeper):
    real = sorted(os.sched_getaffinity(0))
    share = Share("w1", 2, 2, cores=(0, len(real) + 1))
    job = keeper.shell("echo $RANK $(grep Cpus_allowed_list /proc/self/status)", share=share, launch="each")
    bound = sorted((line.split()[0], int(line.split()[-1])) for line in await keeper.lines(job, 2))
    assert bound == [("0", real[0]), ("1", real[1 % len(real)])]


async def test_a_job_cannot_reach_the_keepers_log_through_its_own_descriptors(keeper):
    job = keeper.shell("echo of-the-job >&2", stderr="/dev/stderr")
    assert (await keeper.exit(job)).exit_code == 0
    assert (await keeper.read(job, stream="stderr")).data == b""
    log = (keeper.folder / "keeper.log").read_text()
    assert "started with journal" in log and "of-the-job" not in log
