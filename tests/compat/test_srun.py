"""`srun` and `salloc`, as processes on a live cluster."""

import re
import signal
import termios

import pytest

from tests.compat.installed import environment
from tests.support.cluster import wait_until
from tests.worker.terminals import Watched, after

TRAPPING = """
import signal, time
def note(number, _):
    with open("got", "a") as file:
        print(signal.Signals(number).name, file=file)
signal.signal(signal.SIGUSR1, note)
signal.signal(signal.SIGTERM, note)
open("got", "w").close()
time.sleep(99)
"""


@pytest.fixture
def batch(sh, tmp_path):
    """Runs a script to its end, and returns the lines of its output."""

    def run(options, script, code=0):
        try:
            sh(f"sbatch -W -o out {options}", given=f"#!/bin/bash\n{script}\n", code=code)
        except AssertionError as error:
            raise AssertionError((tmp_path / "out").read_text()) from error
        return (tmp_path / "out").read_text().splitlines()

    return run


@pytest.fixture
def watch(cluster, bin_folder, monkeypatch, tmp_path):
    monkeypatch.setattr(cluster, "env", environment(cluster, bin_folder))
    monkeypatch.chdir(tmp_path)
    return lambda name, *words, **options: Watched(cluster, *words, program=[str(bin_folder / name)], **options)


def test_tasks_run_on_the_allocation_with_their_own_variables(batch):
    script = """
    export A=set; mkdir sub; cd sub
    srun -l sh -c 'echo $SLURMD_NODENAME $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $SLURM_NTASKS $A ${PWD##*/}' | sort
    srun -N1 -n1 -r1 sh -c 'echo $SLURMD_NODENAME $SLURM_STEP_ID $SLURM_NODEID $SLURM_NNODES $SLURM_NTASKS'
    scontrol show hostnames
    """
    *lines, first, second = batch("-N2 --ntasks-per-node=2", script)
    assert lines == [
        *(f"0: {first} 0 0 0 4 set sub", f"1: {first} 1 1 0 4 set sub"),
        *(f"2: {second} 2 0 1 4 set sub", f"3: {second} 3 1 1 4 set sub", f"{second} 1 0 1 1"),
    ]


def test_input_and_output_files(batch, tmp_path):
    (tmp_path / "both").write_text("stale\n")
    script = """
    echo to-all | srun -o 'o-%s-%t' -e 'e-%t' sh -c 'cat; echo bad >&2'
    echo to-one | srun -l -i 1 -o both cat
    """
    assert batch("-n2", script) == []
    written = {name: (tmp_path / name).read_text() for name in ("o-0-0", "o-0-1", "e-1", "both")}
    assert written == {"o-0-0": "to-all\n", "o-0-1": "to-all\n", "e-1": "bad\n", "both": "1: to-one\n"}


def test_exit_codes(batch):
    script = """
    srun sh -c 'exit $((SLURM_PROCID * 5))'; echo $?
    srun -n1 sh -c 'kill -9 $$'; echo $?
    srun -K sh -c '[ $SLURM_PROCID = 0 ] && exit 3; exec sleep 999' 2>/dev/null; echo $?
    srun -n1 no-such-program 2>/dev/null; echo $?
    srun -n3 true
    """
    *lines, last = batch("-n2 -N1 -w w1", script, code=1)
    assert lines == [
        *("srun: error: w1: task 1: Exited with exit code 5", "5", "srun: error: w1: task 0: Killed", "137"),
        *("3", "2"),
    ]
    assert "More processors requested than permitted" in last


def test_steps_side_by_side_keep_off_each_others_cpus_and_gpus(batch):
    script = f"""
    for i in 1 2 3 4; do
        srun -n1 --exact --gres=gpu:1 sh -c 'touch on-$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES; {after("go")}' &
    done
    until [ $(ls | grep -c ^on-) = 4 ]; do sleep 0.05; done
    srun -n1 sh -c 'ls go' 2> waits &
    until [ -s waits ]; do sleep 0.05; done
    srun -n1 --overlap touch go
    wait; ls on-*
    """
    assert batch("-N2 -n4 --ntasks-per-node=2 --gres=gpu:2 -t2", script) == [
        *("go", "on-w1-0", "on-w1-1", "on-w2-0", "on-w2-1")
    ]


def test_a_signal_reaches_the_steps_or_the_script_and_a_cancel_reaches_each_once(call, cluster, tmp_path):
    cluster.apply_config('[cluster]\nkill_grace = "2s"\n')
    (tmp_path / "task.py").write_text(TRAPPING)
    (tmp_path / "job.sh").write_text("trap 'echo script >> got' USR1\nsrun python task.py &\nuntil wait; do :; done\n")
    job, got = call.sbatch("job.sh"), tmp_path / "got"
    wait_until(got.exists)
    call(f"scancel {job} --signal SIGUSR1")
    wait_until(lambda: got.read_text() == "SIGUSR1\n")
    call(f"scancel -b -s USR1 {job}")
    wait_until(lambda: got.read_text() == "SIGUSR1\nscript\n")
    call(f"scancel {job}")
    cluster.wait_for(job)
    assert got.read_text() == "SIGUSR1\nscript\nSIGTERM\n"


def test_the_folder_of_a_steps_output_is_made(batch):
    assert batch("", "srun -o logs/of/steps echo hi; cat logs/of/steps") == ["hi"]


def test_more_hosts_than_threads_all_run_at_once(batch):
    few_threads = (
        "import hasched.compat.commands as c, hasched.compat.slurm.tasks as t; t.MAX_THREADS = 1; c.main('srun')"
    )
    meet = "touch here-$SLURM_PROCID; until [ $(ls | grep -c ^here-) = 7 ]; do sleep 0.05; done; cat"
    lines = batch("-N2 -t2", f"""echo hi | python -c "{few_threads}" -O -n7 -l sh -c '{meet}'""")
    assert sorted(lines) == [f"{rank}: hi" for rank in range(7)]


def test_outside_a_job_it_submits_one_and_streams(sh, tmp_path):
    done = sh("srun -N2 -l sh -c 'cat; exit $((SLURM_PROCID * 5))'", given="hello\n", code=5)
    assert sorted(done.stdout.splitlines()) == ["0: hello", "1: hello"]
    assert re.search(r"^srun: error: w\d: task 1: Exited with exit code 5$", done.stderr, re.MULTILINE)
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_cancels_the_job_of_srun_and_a_waiting_salloc(watch, cluster):
    with watch("srun", "sh", "-c", "echo job $SLURM_JOB_ID; exec sleep 99") as srun:
        running = int(srun.expect(r"job (\d+)\n")[1])
        with watch("salloc", "-H", "true") as salloc:
            waiting = int(salloc.expect(r"Pending job allocation (\d+)\n")[1])
            for each in (srun, salloc):
                each.process.send_signal(signal.SIGINT)
                assert each.finish() == 130
    assert [cluster.job(job)["state"] for job in (running, waiting)] == ["cancelled"] * 2


def use_the_terminal(terminal):
    terminal.type("stty size\n")
    terminal.expect(r"31 101")
    terminal.resize(40, 120)
    terminal.type(
        "until [ \"$(stty size)\" = '40 120' ]; do sleep 0.05; done; sh -c 'echo re\"\"sized; exec sleep 999'\n"
    )
    terminal.expect("resized")
    terminal.type("\x03")
    terminal.expect(r"\^C")


def test_srun_gives_a_terminal(watch):
    with watch("srun", "--pty", "bash", "--norc", size=(31, 101)) as terminal:
        use_the_terminal(terminal)
        terminal.type("exit 6\n")
        assert terminal.finish() == 6
        assert termios.tcgetattr(terminal.theirs) == terminal.modes


def test_salloc_gives_a_shell_in_which_srun_uses_the_allocation(watch, cluster):
    with watch("salloc", "-N2", "bash", "--norc", size=(31, 101)) as terminal:
        job = int(terminal.expect(r"salloc: Granted job allocation (\d+)")[1])
        terminal.type("srun printenv SLURMD_NODENAME < /dev/null | sort | xargs\n")
        terminal.expect("w1 w2")
        terminal.type("PS1='in''ner ' srun -N1 -r1 --pty bash --norc\n")
        terminal.expect("inner ")
        use_the_terminal(terminal)
        terminal.type("exit 4\n")
        terminal.expect("task 0: Exited with exit code 4")
        terminal.type("exit 0\n")
        terminal.expect(f"salloc: Relinquishing job allocation {job}")
        assert terminal.finish() == 0
    assert cluster.job(job)["state"] == "done"


def test_an_allocation_without_a_shell_is_entered_by_its_id(sh):
    job = re.search(r"Granted job allocation (\d+)", sh("salloc --no-shell -n2").stderr)[1]
    assert sh(f"srun --jobid {job} -n2 printenv SLURM_JOB_ID").stdout.split() == [job, job]
