"""The provider of a pool's hosts on a rig: a script that keeps books, and runs a real worker for each host."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path

from hasched.node.datadir import write_file
from hasched_soak.evidence import HostEvent, Plan
from hasched_soak.real.rig import Broken, until
from hasched_soak.real.trial import Trial
from hasched_soak.workload import POOL

# An agent and its keeper end by themselves once their folder is gone.
_SCRIPT = """\
#!/bin/sh
cd "$(dirname "$0")" || exit 1
touch "$1.begun"
while [ -e "$1.blocked" ]; do sleep 0.1; done
echo "$1 $HASCHED_HOST" >> books
rm -rf "$HASCHED_HOST"
if [ "$1" = start ]; then
    export HASCHED_WORKER_RUN_AS=self HASCHED_WORKER_CGROUP=off HASCHED_WORKER_GPUS=0 HASCHED_WORKER_ADDRESS=127.0.0.1
    setsid PYTHON -P -m hasched join --dir "$PWD/$HASCHED_HOST" --run >> "../logs/$HASCHED_HOST.log" 2>&1 &
fi
"""


def sleeper(plan: Plan) -> list[str]:
    return ["sleep", str(plan.seconds)]


class Provider:
    def __init__(self, rig_folder: Path) -> None:
        self.folder = rig_folder / "pool"

    def install(self) -> str:
        """Returns the script's path."""
        self.folder.mkdir(parents=True)
        (self.folder / "books").touch()
        write_file(self.folder / "host", _SCRIPT.replace("PYTHON", shlex.quote(sys.executable)), 0o700)
        return str(self.folder / "host")

    def events(self) -> list[HostEvent]:
        lines = map(str.split, (self.folder / "books").read_text().splitlines())
        return [HostEvent("start" if verb == "start" else "stop", host) for verb, host in lines]

    async def close_books(self, trial: Trial) -> None:
        """For when no job needs the pool any more. A host that is left after a wait is for the checker to name."""

        async def is_empty() -> bool:
            workers = (await trial.rig.ask("GET", "/v1/workers", search=POOL))["workers"]
            return not workers and "start" not in {each.host: each.kind for each in self.events()}.values()

        with suppress(Broken):
            await until("the pool's hosts to be stopped", is_empty)
        trial.evidence.host_events += self.events()
