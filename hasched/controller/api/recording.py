"""`GET /v1/recording`: the recording of the controller that is asked, which needs no leader and no quorum."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from aiohttp import web

from hasched.controller.api.route import REAUTHORIZE_EVERY, Context, Route
from hasched.controller.replication.replica import Unavailable
from hasched.controller.service.base import Refused
from hasched.scheduler.recording import FOLDER, segments

CHUNK = 1 << 20


async def export(ctx: Context) -> web.StreamResponse:
    # The recording of a scheduler that has stopped answering is the one most wanted.
    with contextlib.suppress(Unavailable):
        await ctx.parts.supervisor.flush_recording()
    name, loop = ctx.parts.settings.name, asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        files = await asyncio.to_thread(_open_segments, ctx.parts.folder / FOLDER, stack)
        status = ctx.parts.supervisor.status().recording
        if not files:
            cause = status if ctx.parts.settings.recording_mb else "off; set recording_mb above 0 and restart it"
            raise Refused("not_found", f"{name} has no recording yet; its recorder is {cause}")
        response = web.StreamResponse(headers={"X-Hasched-Controller": name, "X-Hasched-Recording": status})
        response.content_type = "application/octet-stream"
        response.content_length = sum(size for _, size in files)
        await response.prepare(ctx.request)
        checked = loop.time()
        for file, size in files:
            for offset in range(0, size, CHUNK):
                await response.write(await asyncio.to_thread(file.read, min(CHUNK, size - offset)))
                if loop.time() - checked >= REAUTHORIZE_EVERY:
                    await ctx.reauthorize()
                    checked = loop.time()
        await response.write_eof()
        return response


def _open_segments(folder: Path, stack: contextlib.ExitStack) -> list[tuple[BinaryIO, int]]:
    """All are opened first, so that the recorder may drop the oldest meanwhile."""
    files: list[tuple[BinaryIO, int]] = []
    for path in segments(folder):
        with contextlib.suppress(FileNotFoundError):
            file = stack.enter_context(path.open("rb"))
            if size := os.fstat(file.fileno()).st_size:
                files.append((file, size))
    return files


ROUTES = [
    Route(
        "GET", "/v1/recording", "admin", export, "This controller's recording of its scheduler", slow=True, local=True
    )
]
