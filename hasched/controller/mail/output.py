"""The end of a failed job's output, which its worker reads as the job's owner, just as for `hasched logs`."""

import asyncio
import re
from collections.abc import Awaitable, Callable

from hasched.controller.replication.replica import Replica, Unavailable
from hasched.controller.service.base import Refused
from hasched.controller.workers.assignments import naming
from hasched.model.jobs import Job
from hasched.model.launch import Failure, Output, ReadOutput, Reply, Request, Stream
from hasched.model.letters import Letter
from hasched.model.text import printable

MAX_BYTES = 16 * 1024
"""Of each stream."""
PATIENCE = 10.0
"""Seconds for a worker to find a new leader, or for a slow file system."""
_STREAMS: dict[Stream, str] = {"stdout": "output", "stderr": "error output"}
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")


class Outputs:
    def __init__(
        self, replica: Replica, find: Callable[[int], Awaitable[Job]], ask: Callable[[str, Request], Awaitable[Reply]]
    ) -> None:
        self._replica, self._find, self._ask = replica, find, ask

    async def tails(self, letter: Letter, lines: int) -> list[str]:
        """Paragraphs for the letter. It goes out whether or not the output can be had."""
        if letter.output_of is None or not lines or self._replica.state.is_locked(letter.user):
            return []
        found: list[str] = []
        try:
            async with asyncio.timeout(PATIENCE):
                job = await self._find(letter.output_of[0])
                for stream in _STREAMS if job.user == letter.user else ():
                    found += await self._tail(job, letter.output_of[1], stream, lines)
        except (TimeoutError, Refused, Unavailable) as error:
            found.append(f"Its output could not be read: {str(error) or 'its host did not answer in time'}")
        return found

    async def _tail(self, job: Job, number: int, stream: Stream, lines: int) -> list[str]:
        if (attempt := next((each for each in job.attempts if each.number == number), None)) is None:
            return []
        host = attempt.allocation.shares[0].host
        if job.spec.launch == "each":
            host = next((each.host for each in attempt.exits if each.exit_code), host)
        named = naming(self._replica.state, job, host, number)
        request = ReadOutput(job=job.id, attempt=number, stream=stream, offset=-MAX_BYTES, limit=MAX_BYTES, named=named)
        while isinstance(reply := await self._ask(host, request), Failure) and reply.code == "unavailable":
            if (worker := self._replica.state.workers.get(host)) is None or worker.state == "lost":
                raise Refused("not_found", f"{host} is away")
            await asyncio.sleep(0.25)
        whose = f"{_STREAMS[stream]} of job {f'{job.parent}_{job.index}' if job.parent else job.id}"
        if isinstance(reply, Failure):
            return [printable(f"The {whose} could not be read: {reply.message[:500]}")]
        if not (isinstance(reply, Output) and reply.data.strip()):
            return []
        heading = printable(f"The end of the {whose}" + (f", from {reply.path[:500]}:" if reply.path else ":"))
        return [heading, last_lines(reply.data[-MAX_BYTES:], lines)]


def last_lines(data: bytes, count: int) -> str:
    """As a terminal would have left them: a progress bar is one line."""
    lines = _COLOURS.sub("", data.decode(errors="replace")).rstrip().split("\n")[-count:]
    return "\n".join("    " + printable(line.rstrip("\r").rpartition("\r")[2].expandtabs()) for line in lines)
