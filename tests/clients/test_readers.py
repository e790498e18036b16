"""Tools that mostly read what the Slurm commands print."""

import fcntl
import os
import re
import select
import shutil
import struct
import subprocess
import termios

import pytest

from tests.compat.installed import shell
from tests.support.cluster import wait_until

pytestmark = pytest.mark.clients


def sbatch(tool, options):
    return int(shell(tool.env, tool.folder, f"sbatch --parsable {options}").stdout)


def program(tool, name):
    return shutil.which(name, path=tool.env["PATH"]) or pytest.skip(f"{name} is not installed; run 'make test-clients'")


def test_toil_finds_a_partition_with_gpus(tool):
    assert tool.start("toil", "with_toil.py").finish() == [0, 2]
    assert set(tool.ended_jobs()) == {("done", 1)}


def test_qtoolkit_submits_reads_and_cancels(tool):
    job = ["a-fit", 2, 600]
    result = tool.start("qtoolkit", "with_qtoolkit.py").finish()
    assert result == {"shown": job, "listed": job, "cancelled": ["SUCCESSFUL", True]}
    assert tool.ended_jobs() == [("cancelled", 1)]


def test_reportseff_gives_the_efficiency_of_a_job(tool):
    reportseff = program(tool, "reportseff")
    work = "import time\nheld = b'x' * (100 << 20)\nwhile time.process_time() < 2: pass"
    (tool.folder / "work.py").write_text(work)
    job = sbatch(tool, "-W -t 1 --mem 200M --wrap 'python work.py'")
    for choice in (job, "--since d=1", ""):
        line = f"{reportseff} --parsable --format JobID,State,CPUEff,MemEff,TimeEff {choice}"
        rows = (row.split("|") for row in shell(tool.env, tool.folder, line).stdout.splitlines())
        # With no job named, it goes by the output files in the folder.
        _, state, cpu, memory, time = next(row for row in rows if row[0] in (str(job), f"slurm-{job}.out"))
        assert state == "COMPLETED" and float(cpu) > 0 and 50 <= float(memory) <= 70 and float(time) > 0


def test_turm_shows_a_job_and_its_output(tool):
    turm = program(tool, "turm")
    job = sbatch(tool, "-J a-long-fit --wrap 'expr 123000 + 456; exec sleep 999'")
    tool.cluster.wait_for(job, "running")
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 240, 0, 0))
    tool.process = subprocess.Popen(
        [turm], env=tool.env | {"TERM": "xterm"}, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True
    )
    drawn = bytearray()

    def shows_all():
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 1 << 16))
        text = re.sub(rb"\x1b\[[0-9;?]*[A-Za-z]", b"", drawn).decode(errors="replace")
        assert tool.process.poll() is None, text
        return all(each in text for each in ("a-long-fit", "RUNNING", f"slurm-{job}.out", "123456"))

    try:
        wait_until(shows_all, "turm to draw the job")
    finally:
        os.close(ours)
        os.close(theirs)
