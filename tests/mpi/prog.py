"""An MPI program. Rank 0 prints a line for each rank: its number, and the variables that the arguments name.

With `abort`, `die` or `leave` as the argument, the second of two ranks goes in that way while the first waits.
"""

import os
import signal
import sys
import time
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
assert MPI.Get_library_version().startswith(os.environ["EXPECTED_MPI"])
assert world.allreduce(world.rank) == sum(range(world.size))
if sys.argv[1:] in (["abort"], ["die"], ["leave"]):
    # Rank 0 sleeps outside MPI, so that only srun can end it. It must not before the other has had all its messages.
    first, second = Path(f"{os.environ['SLURM_STEP_ID']}.summed"), Path(f"{os.environ['SLURM_STEP_ID']}.asleep")
    if world.rank:
        first.touch()
    while not (second if world.rank else first).exists():
        world.Iprobe()
        time.sleep(0.02)
    match world.rank, sys.argv[1]:
        case 0, _:
            second.touch()
            signal.pause()
        case _, "abort":
            world.Abort(7)
        case _, "die":
            os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)
os.environ["NEIGHBOURS"] = str(world.Split_type(MPI.COMM_TYPE_SHARED).size)
for row in world.gather([f"{world.rank}/{world.size}", *(os.environ.get(name, "-") for name in sys.argv[1:])]) or ():
    os.write(1, f"{' '.join(row)}\n".encode())
