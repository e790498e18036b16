"""`bpeek`: what a job has written so far. Without an id it takes the last that fits and has started."""

import sys

from hasched.client.jobs import LIVE
from hasched.client.streams import STREAMS, placement, readers
from hasched.compat.line import CommandLine, UsageError, connect
from hasched.compat.lsf import selecting
from hasched.compat.lsf.selecting import NOT_SELECTING, SELECTING, report
from hasched.console.attach import follow, printers_of
from hasched.options.table import Option, fixed

OPTIONS = [*SELECTING, Option("-f", "goes on until the job ends", fixed(follow=True)), *NOT_SELECTING]
_LINE = CommandLine("bpeek [OPTIONS] [ID]", "bpeek -f '42[7]'", OPTIONS, flavor="lsf", mixed=True)


def bpeek(argv: list[str]) -> int:
    layer, given = _LINE.read(argv)
    settings, ids = layer.settings, selecting.ids_in(given)
    if len(ids) != bool(given):
        raise UsageError("name one job, like 42 or '42[7]'")
    with connect() as transport:
        jobs = selecting.to_list(transport, settings, ids, {} if ids else {"state": LIVE})
        if not jobs:
            return report([f"Job <{each}> is not found" for each in selecting.missing(ids, [])] or ["No job found"])
        row = next((job.row for job in reversed(jobs) if job.row["started"]), None)
        if row is None:
            return report([f"Job <{selecting.reference(str(ids[0]))}> : Not yet started."])
        found = readers(transport, placement(transport, row["id"]))
        if settings.get("follow"):
            print("<< output from stdout >>", flush=True)
            follow(printers_of(found, merged=True))
            return 0
        for stream in STREAMS:
            if own := [reader for reader in found if reader.stream == stream]:
                print(f"{'' if stream == 'stdout' else chr(10)}<< output from {stream} >>", flush=True)
            for chunk in (chunk for reader in own for chunk in reader.chunks()):
                sys.stdout.buffer.write(chunk.data)
    return 0
