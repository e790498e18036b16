"""The jobs of a real run: one small shell script, and the file to which all its processes append their marks.

The script reads the time from /proc/uptime, which costs no process and which no skewed wall clock can move.
"""

import shlex
import sys
import time
from pathlib import Path
from typing import get_args

from hasched_soak.evidence import SIGNAL, STEP_CODE, Mark, MarkKind, Plan
from hasched_soak.real.processes import running

SCRIPT = """\
name=$1 tenths=$2 code=$3 fails=$4 role=$5
# A keeper whose disk is made to look full hands that limit down.
ulimit -S -f "$(ulimit -H -f)"
gpus=${HASCHED_TASK_GPUS:-$CUDA_VISIBLE_DEVICES}
who="$name $HASCHED_JOB_ID $HASCHED_ATTEMPT $HASCHED_HOST ${HASCHED_RANK:-0} ${HASCHED_ARRAY_INDEX:--} ${gpus:--}"
mark() {
    read -r now _ </proc/uptime
    echo "$1 $now $who ${2:--}" >>"$folder/marks"
}
if [ "$role" = descendant ]; then
    trap '' TERM HUP
    while sleep 0.5; do mark alive; done
    exit
fi
trap 'mark signal' "$signal"
mark start
if [ "$role" = forks ]; then
    (setsid sh "$0" "$name" 0 0 0 descendant </dev/null >/dev/null 2>&1 &)
fi
if [ "$role" = steps ]; then
    # In the background, since a step waits for a leader and the task must go on.
    (
        "$python" -m hasched compat run srun bash "$folder/rank.sh" "$step_code"
        mark step $?
    ) </dev/null >/dev/null 2>&1 &
fi
while [ "$tenths" -gt 0 ] && [ ! -e "$folder/gates/$name" ]; do
    if [ "$tenths" -ge 5 ]; then sleep 0.5; else sleep "0.$tenths"; fi
    tenths=$((tenths - 5))
    mark alive
done
if [ "$HASCHED_ATTEMPT" -le "$fails" ]; then code=1; fi
mark end "$code"
exit "$code"
"""
RANK_SCRIPT = """\
# Older keepers keep no steps.
[ "$SLURM_STEP_LAUNCHER_PORT" ] || exit 1
exec 3<>"/dev/tcp/${PMI_PORT/://}"
for request in "init pmi_version=1 pmi_subversion=1 pmiid=$PMI_ID" barrier_in finalize; do
    echo "cmd=$request" >&3 && read -r <&3 || exit 1
done
exit "$1"
"""
"""A task of a step, which exits with its argument only once it has met the other tasks through their PMI servers."""
LONG = 3600.0
"""A job of this many seconds runs until it is told to finish."""
_KINDS: dict[str, MarkKind] = {kind: kind for kind in get_args(MarkKind)}


class MarkingJobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        (folder / "gates").mkdir(parents=True)
        self._script = folder / "job.sh"
        values = f"folder={shlex.quote(str(folder))} python={shlex.quote(sys.executable)}"
        self._script.write_text(f"{values} signal={SIGNAL} step_code={STEP_CODE}\n{SCRIPT}")
        (folder / "rank.sh").write_text(RANK_SCRIPT)
        (folder / "marks").touch()
        self._offset = 0
        # Some containers have an uptime of their own. The reading is cut to hundredths, so this errs only backwards.
        uptime = float(Path("/proc/uptime").read_text().split()[0])
        self._zero = time.clock_gettime(time.CLOCK_BOOTTIME) - uptime

    def now(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self._zero

    def command(self, plan: Plan) -> list[str]:
        numbers = (round(plan.seconds * 10), plan.code, plan.fails)
        role = "forks" if plan.forks else "steps" if plan.steps else "plain"
        return ["sh", str(self._script), plan.name, *map(str, numbers), role]

    def finish(self, plan: Plan) -> None:
        """Its tasks end at their next mark, those of later attempts too."""
        (self._folder / "gates" / plan.name).touch()

    def alive(self) -> list[str]:
        """The name of the plan, for each process of a job."""
        return [words[words.index(str(self._script)) + 1] for words in running(self._script)]

    def new_marks(self) -> list[Mark]:
        with (self._folder / "marks").open("rb") as file:
            file.seek(self._offset)
            data = file.read()
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [parse_mark(line) for line in whole.decode().splitlines()]


def parse_mark(line: str) -> Mark:
    kind, time_, name, job, attempt, host, rank, index, gpus, code = line.split()
    return Mark(
        _KINDS[kind],
        float(time_),
        name,
        int(job),
        int(attempt),
        host,
        int(rank),
        None if index == "-" else int(index),
        tuple(int(gpu) for gpu in gpus.split(",") if gpu.isdigit()),
        None if code == "-" else int(code),
    )
