"""Jobs in real Apptainer and Podman, under a keeper that runs them as another user where it can."""

import asyncio
import contextlib
import os
import pwd
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from hasched.model.jobs import GpuUse, Share, Signal, Stop
from hasched.model.launch import MAIN_STEP, ControlStep, WriteStep
from hasched_soak.real.image import MARK
from tests.support import containers
from tests.worker.keeper.harness import Bench, until

pytestmark = pytest.mark.slow

USER = pwd.getpwuid(os.geteuid() or 65_534)
WAIT = "while :; do sleep 0.1; done"
SLOW_ENGINE = """#!/bin/sh
pause() {{ touch {go}.wanted; for _ in $(seq 600); do test -e {go} && break; sleep 0.1; done; }}
case "{when}: $* " in
    started:*" start "*) {engine} "$@" && pause ;;
    {when}:*" {when} "*) pause; exec {engine} "$@" ;;
    *) exec {engine} "$@" ;;
esac
"""
"""As on a busy host, it lingers before `create` or `delete`, or once the command has `started`."""


@pytest.fixture(scope="module")
def images():
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(params=["apptainer", "podman"])
async def site(request, images, public, tmp_path):
    """Ends by checking that nothing of a container is left."""
    name, _, when = request.param.partition(" slow at ")
    runtime, image = containers.runtime(name), images / ("a.sif" if name == "apptainer" else "p.tar")
    if not image.exists():
        (containers.make_sif if name == "apptainer" else containers.make_archive)(image)
    if when:
        engine = public / Path(runtime.engine).name
        engine.write_text(SLOW_ENGINE.format(engine=runtime.engine, go=public / "home/go", when=when))
        engine.chmod(0o755)
        runtime = msgspec.structs.replace(runtime, engine=str(engine))
    home, work, temporary = (public / name for name in ("home", 'w, "o":rk', "temporary-folder"))
    for folder in (home, work, temporary):
        folder.mkdir()
        os.chown(folder, USER.pw_uid, -1)
    mounts = Path("/proc/self/mountinfo")
    settings = {"run_as": "submitter", "runtimes": (runtime,), "scratch_dir": str(public), "tmp_dir": str(temporary)}
    async with Bench(tmp_path, **settings) as keeper:

        def start(*command, env=(), **fields):
            fields = {"user": USER.pw_name, "container": str(image), "cwd": str(work)} | fields
            return keeper.start(*command, env={"HOME": str(home), "PATH": "/usr/bin:/bin", **dict(env)}, **fields)

        async def run(script, **fields):
            job = start("sh", "-c", script, **fields)
            ended = await keeper.exit(job)
            assert (ended.exit_code, await keeper.output(job, "stderr")) == (0, b""), ended
            return (await keeper.output(job)).decode().splitlines()

        yield SimpleNamespace(name=name, keeper=keeper, start=start, run=run, work=work, home=home, image=image)
        await until(lambda: not any(temporary.iterdir()))
    assert not processes_of(public)
    assert str(public) not in mounts.read_text()


def processes_of(folder):
    """The live processes that have the folder among their variables or their words, as all of a runtime do."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * any(str(folder) in each for each in (*process.environ().values(), *process.cmdline()))
    return found


async def test_a_job_is_its_user_in_the_image_with_its_folder_variables_gpus_and_limits(site, public):
    (public / "data").mkdir()
    (public / "data").chmod(0o777)
    (public / "data/file").write_text("mounted\n")
    (public / "secret").touch(mode=0)
    script = f"""
        cat {MARK} /in/file; pwd; touch made ~/made $TMPDIR/made
        echo "${{PATH:0:18}}|$IN_BOTH|$CHOSEN|$ODD|$CUDA_VISIBLE_DEVICES|$LD_LIBRARY_PATH|$XDG_RUNTIME_DIR"
        echo "$HASCHED_CONTAINER"
        ulimit -s; umask; awk '/^(CapEff|NoNewPrivs|Cpus_allowed_list)/ {{print $2}}' /proc/self/status
        touch /in/new 2>/dev/null || echo read-only; cat {public}/secret 2>/dev/null || echo refused
    """
    env = {"IN_BOTH": "mine", "CHOSEN": "$(mine)", "ODD": "a 'b' `c`", "LD_LIBRARY_PATH": "/host"}
    share, core = Share("w1", 1, 1, gpus=(GpuUse(1, 100, 0),), cores=(0,)), min(os.sched_getaffinity(0))
    asked = {"container_mounts": ("../data:/in:ro",), "container_env": ("CHOSEN",), "umask": 0o027, "share": share}
    said = await site.run(script, env=env | {"HASCHED_RLIMITS": "STACK=7963648"}, **asked)
    libraries = "/.singularity.d/libs" if site.name == "apptainer" else ""
    assert said == [
        *("tiny", "mounted", str(site.work)),
        f"/bin:/of-the-image|image|$(mine)|a 'b' `c`|1|{libraries}|",
        str(site.image),
        *("7777", "0027", "0" * 16, "1", str(core), "read-only", "refused"),
    ]
    assert [(folder / "made").stat().st_uid for folder in (site.work, site.home)] == [USER.pw_uid] * 2


async def test_tasks_of_a_script_start_together_without_a_home_and_give_their_exit_code(site):
    fields = {"launch": "each", "tasks": 3, "env": {"HOME": "/nonexistent"}, "container_workdir": "/etc"}
    job = site.start("job.sh", "word", script='echo "$RANK $1 $(cat image)"; exit 7', stdout="out.%t", **fields)
    assert (await site.keeper.exit(job)).exit_code == 7
    assert (site.work / "out.0").read_text().startswith("0 word tiny\n")
    job = site.start("job.sh", script='echo "$RANK $(cat image)"', **fields)
    assert sorted((await site.keeper.output(job)).decode().splitlines()) == ["0 tiny", "1 tiny", "2 tiny"]


async def test_a_job_ends_with_its_command(site):
    """Podman falls back on a wait of 20 s where its own clean-up fails."""
    ended = await site.keeper.exit(site.start("true"))
    assert (ended.exit_code, ended.ran_for < 20) == (0, True)


async def test_what_is_missing_fails_the_job_with_its_path(site):
    for fields, reason in (
        ({"container": "none.tar"}, f"cannot read the image {site.work}/none.tar: No such file or directory"),
        ({"container_mounts": ("~/none:/in",)}, f"cannot mount {site.home}/none: No such file or directory"),
    ):
        ended = await site.keeper.exit(site.start("true", **fields))
        assert (ended.outcome, ended.reason) == ("launch_failed", reason)


async def test_each_signal_comes_once_and_a_scripts_program_keeps_its_grace(site):
    program = f"trap 'echo USR1' USR1; trap 'sleep 0.5; cat {MARK}; exit' TERM; echo up; {WAIT}"
    script = "trap 'echo main' USR2; trap : USR1; sh -c \"$0\" & while :; do wait; done"
    job = site.start("sh", "-c", script, program)
    await site.keeper.lines(job)
    signals = Signal(1, "USR1"), Signal(2, "USR2", "main")
    for count in (1, 2):
        site.keeper.steer(job, signals=signals[:count])
        await site.keeper.lines(job, 1 + count)
    site.keeper.steer(job, signals=signals, stop=Stop("cancel", grace=600))
    assert (await site.keeper.exit(job)).exit_code == 128 + 15
    assert await site.keeper.output(job) == b"up\nUSR1\nmain\ntiny\n"


@pytest.mark.parametrize("site", ["podman slow at started"], indirect=True)
@pytest.mark.parametrize("to", ["all", "main", "step"])
async def test_a_signal_spares_the_programs_that_the_runtime_has_started(site, to):
    keeper, command = site.keeper, ("sh", "-c", "trap 'echo got; exit 5' USR1; sleep 600 & echo up; wait")
    if to == "step":
        job = site.start("sleep", "600", container_steps_only=True)
        await keeper.start_step(job, "step", *command)
        await keeper.step_output(job, "step", upto=b"up")
        await keeper.ask(ControlStep, job, "step", signal="USR1")
        (site.home / "go").touch()
        ended = (await keeper.step_output(job, "step"))[2]
        keeper.steer(job, stop=Stop("cancel"))
    else:
        job = site.start(*command)
        await keeper.lines(job)
        keeper.steer(job, signals=(Signal(1, "USR1", to),))
        await keeper.lines(job, 2)
        (site.home / "go").touch()
        ended = await keeper.exit(job)
    assert ended.exit_code == 5


@pytest.mark.parametrize(
    ("site", "command", "code"),
    [("podman slow at create", ("sleep", "30"), 128 + 15), ("podman slow at delete", ("sh", "-c", "exit 5"), 5)],
    indirect=["site"],
)
@pytest.mark.parametrize("to", ["all", "main"])
async def test_a_signal_before_or_after_the_command_leaves_its_exit_code_true(site, command, code, to):
    """Podman itself would end on TERM with 0."""
    job = site.start(*command)
    await until((site.home / "go.wanted").exists)
    site.keeper.steer(job, signals=(Signal(1, "TERM", to),))
    await site.keeper.read(job)
    (site.home / "go").touch()
    assert (await site.keeper.exit(job)).exit_code == code


@pytest.mark.parametrize("end", ["exit", "kill", "keeper"])
async def test_no_process_outlives_its_job(site, public, end):
    job = site.start("sh", "-c", f"(setsid sh -c '{WAIT}' &); echo up; until test -e end; do sleep 0.1; done")
    await site.keeper.lines(job)
    assert len(processes := processes_of(public / "temporary-folder")) >= 3
    assert {each.uids() for each in processes if each.is_running()} == {(USER.pw_uid,) * 3}
    if end == "exit":
        (site.work / "end").touch()
    elif end == "kill":
        site.keeper.steer(job, stop=Stop("cancel", signal="KILL"))
    else:
        await site.keeper.kill_keeper()
        await site.keeper.connect()
    await site.keeper.exit(job)
    assert not processes_of(public / "temporary-folder")


async def test_steps_are_in_the_jobs_image_with_input_signals_and_a_terminal(site):
    keeper = site.keeper
    script = f"test -e {MARK} || echo outside; sleep 600"
    job = site.start("sh", "-c", script, container_steps_only=True)
    assert await keeper.lines(job) == ["outside"]
    await keeper.start_step(job, "piped", "cat", MARK, "-", input=True)
    await keeper.ask(WriteStep, job, "piped", offset=0, data=b"typed", close=True, wait=30)
    assert (await keeper.step_output(job, "piped"))[:2] == (b"tiny\ntyped", b"")
    await keeper.start_step(job, "ended", "sh", "-c", "trap 'exit 5' TERM; sh -c 'echo up; exec sleep 600'")
    await keeper.step_output(job, "ended", upto=b"up")
    await keeper.ask(ControlStep, job, "ended", signal="TERM")
    assert (await keeper.step_output(job, "ended"))[2].exit_code == 5
    keeper.steer(job, stop=Stop("cancel"))
    job = site.start("sh", "-c", 'echo up; read -r word; stty size; echo "got $word"', interactive="pty")
    await keeper.step_output(job, MAIN_STEP, upto=b"up")
    await keeper.ask(WriteStep, job, MAIN_STEP, offset=0, data=b"it\n", wait=30)
    assert (await keeper.step_output(job, MAIN_STEP))[0].split()[-4:] == [b"24", b"80", b"got", b"it"]


@pytest.mark.parametrize("site", ["podman"], indirect=True)
async def test_podman_runs_what_the_user_has_in_their_own_store(site):
    ids = {"user": USER.pw_uid, "group": USER.pw_gid} if os.geteuid() == 0 else {}
    env = {"PATH": "/usr/bin:/bin", "HOME": str(site.home), "XDG_RUNTIME_DIR": str(site.home)}
    options = "--storage-driver=overlay", "--storage-opt=ignore_chown_errors=true", "--cgroup-manager=cgroupfs"
    load = await asyncio.create_subprocess_exec("podman", *options, "load", "-i", site.image, env=env, cwd="/", **ids)
    try:
        assert await load.wait() == 0
    finally:
        psutil.Process(int((site.home / "libpod/tmp/pause.pid").read_text())).kill()
    assert await site.run(f"cat {MARK}", container="localhost/tiny") == ["tiny"]
