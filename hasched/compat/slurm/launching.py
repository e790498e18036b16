"""One step of `srun`, from asking the job's first host for room to telling it how the step ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hasched.client import routes
from hasched.client.errors import ClientError, Refused
from hasched.client.streams import POLL, RemoteStep
from hasched.client.submission import wire
from hasched.client.transport import LONG_PATIENCE, Transport
from hasched.compat.line import say, warn
from hasched.compat.slurm.allocation import NotAtOnce, interruptible
from hasched.compat.slurm.parts import parts_of
from hasched.compat.slurm.programs import Programs
from hasched.compat.slurm.stepfiles import StepFiles
from hasched.compat.slurm.streams import PartStream, TaskStream
from hasched.compat.slurm.tasks import LineBuffer, SrunTasks, StepResult
from hasched.console.attach import LAST_WORD_SECONDS, QUIET_START
from hasched.console.terminal import in_background
from hasched.model.errors import Invalid
from hasched.options.table import Settings

if TYPE_CHECKING:
    from hasched.client.answers import Granted, Placement
    from hasched.client.requests import PartSpec, StepAsk, StepEnding

_TIMEOUT = 2 * POLL
_LONGEST_PAUSE = 5.0
_NO_INDEX = 4294967294


def new_step_id() -> str:
    """With a letter first, so that it never reads as a step's number."""
    return "s" + os.urandom(10).hex()


@dataclass
class StepLaunch:
    transport: Transport
    place: Placement
    ask: StepAsk
    settings: Settings
    programs: Programs
    around: PartSpec
    inside: bool = False
    """This process runs in the job."""
    id: str = field(default_factory=new_step_id)

    def open(self) -> Granted:
        """Waits until the job has room."""
        try:
            if self.place.get("numbers_steps"):
                with self._killed_on_failure():
                    return interruptible(self._wait_for_room)
            from hasched.compat.slurm import older

            return older.take_room(self.place, self.ask, self.inside, self._say_that_it_waits)
        except (Invalid, Refused) as error:
            if isinstance(error, NotAtOnce) or (isinstance(error, Refused) and error.code != "invalid"):
                raise
            raise Invalid(f"Unable to create step for job {self.place['job']}: {error}") from None

    def run(self, grant: Granted, end_otherwise: Callable[[signal.Signals], None] | None = None) -> StepResult:
        """See `SrunTasks.run`."""
        streams: Sequence[TaskStream] = ()
        with self._killed_on_failure(lambda: streams):
            files = StepFiles(self.settings, self.place["job"], grant["number"], self.around["cwd"], self._about_job)
            source, takers = files.source(self.ask["tasks"])
            parts = parts_of(self.place, self.ask, grant, self.settings, self.programs, self.around, files, takers)
            streams = self._streams(parts)
            outputs = {
                rank: [self._output(sink, rank) for sink in files.sinks(stream.step.host, stream.node, rank)]
                for stream in streams
                for rank in stream.ranks
            }
            self._run_here("prolog")
            result = SrunTasks(streams, outputs, source, self.settings).run(end_otherwise)
        # A job that has ended meanwhile has closed its steps itself.
        with contextlib.suppress(Refused):
            interruptible(lambda: self.end(result.ending()))
        self._run_here("epilog")
        return result

    def end(self, ending: StepEnding | None = None, patience: float = LONG_PATIENCE) -> None:
        """Without an ending, its tasks are killed."""
        if self.place.get("numbers_steps"):
            route, where = routes.END_STEP.at(self.place["job"], self.id), self.place["attempt"]
            route.call(
                self.transport,
                {"ending": ending},
                query={"attempt": where, "host": ""},
                timeout=_TIMEOUT,
                patience=patience,
            )

    @contextlib.contextmanager
    def _killed_on_failure(self, streams: Callable[[], Sequence[TaskStream]] = tuple) -> Iterator[None]:
        def kill() -> None:
            self.end()
            for stream in () if self.place.get("numbers_steps") else streams():
                with contextlib.suppress(ClientError):
                    stream.step.send_signal("KILL")

        try:
            yield
        except BaseException:
            in_background(kill).join(LAST_WORD_SECONDS)
            raise

    def _wait_for_room(self) -> Granted:
        route, began = routes.OPEN_STEP.at(self.place["job"], self.id), time.monotonic()
        most = self.settings.get("immediate", float("inf"))
        wait, told = QUIET_START, False
        while True:
            asked = time.monotonic()
            grant = route.call(
                self.transport,
                wire(self.ask),
                query={"attempt": self.place["attempt"], "host": "", "wait": wait},
                timeout=_TIMEOUT,
                patience=LONG_PATIENCE,
            )
            if grant["shares"]:
                if told and not self.settings.get("quiet"):
                    say("srun", f"Step created for job {self.place['job']}")
                return grant
            if not told:
                self._say_that_it_waits()
            # A host lets only so many requests of one job wait, and answers the others at once.
            time.sleep(max(0.0, asked + min(wait, _LONGEST_PAUSE) * (1 + os.urandom(1)[0]) / 256 - time.monotonic()))
            wait, told = min(POLL, began + most - time.monotonic()), True
            if wait <= 0:
                raise NotAtOnce(f"Unable to create step for job {self.place['job']}: Requested nodes are busy")

    def _say_that_it_waits(self) -> None:
        if not self.settings.get("quiet"):
            say(
                "srun",
                f"Job {self.place['job']} step creation temporarily disabled, retrying (Requested nodes are busy)",
            )

    def _streams(self, parts: Sequence[PartSpec]) -> Sequence[TaskStream]:
        place = self.place
        if not place.get("numbers_steps"):
            from hasched.compat.slurm import older

            return list(older.tasks_of(self.transport, place, parts))
        steps = [
            RemoteStep(self.transport, place["job"], place["attempt"], host, self.id) for host in parts[0]["hosts"]
        ]
        first = place["hosts"][0]["host"]
        return [PartStream(step, parts[at], at, is_first_host=step.host == first) for at, step in enumerate(steps)]

    def _output(self, sink: int | None, rank: int) -> LineBuffer:
        size, settings = self.ask["tasks"], self.settings
        if settings.get("pty"):
            return LineBuffer(sink if rank == 0 else None, b"", whole=False)
        label = b"%*d: " % (len(str(size - 1)), rank) if settings.get("label") else b""
        return LineBuffer(sink, label, whole=size > 1 and not settings.get("unbuffered"))

    def _about_job(self) -> dict[str, object]:
        job, env = self.place["job"], os.environ
        if self.inside:
            name, user = (
                env.get("SLURM_JOB_NAME") or env.get("HASCHED_JOB_NAME", ""),
                env.get("SLURM_JOB_USER") or env.get("USER"),
            )
            array, index = int(env.get("HASCHED_ARRAY_ID", job)), int(env.get("HASCHED_ARRAY_INDEX", _NO_INDEX))
        else:
            row = routes.JOB.at(job).call(self.transport)
            name, user, array = row["name"], row["user"], row["parent"] or job
            index = _NO_INDEX if row["index"] is None else row["index"]
        return {"x": name.replace("/", "_"), "u": user, "A": array, "a": index}

    def _run_here(self, which: str) -> None:
        """As in Slurm, how it ends changes nothing."""
        if program := self.settings.get(which):
            import subprocess

            try:
                subprocess.run([program, *self.programs.command], stdin=subprocess.DEVNULL, check=False)
            except OSError as error:
                warn("srun", [f"cannot run the {which} {program}: {error.strerror}"])
