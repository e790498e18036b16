"""The routes for bad days: a backup, and giving up log entries that were lost."""

import asyncio
from contextlib import closing

from aiohttp import web

from hasched.controller.api.route import REAUTHORIZE_EVERY, Context, Route
from hasched.model.api import Acknowledged
from hasched.model.commands import AcceptLoss, Audit
from hasched.persistence.disk import FolderDisk
from hasched_storage.errors import StorageError

CHUNK = 1 << 20
MEDIA_TYPE = "application/vnd.sqlite3"


async def backup(ctx: Context) -> web.StreamResponse:
    """A copy of the leader's snapshot that holds every write acknowledged before the request."""
    replica, loop = ctx.parts.replica, asyncio.get_running_loop()
    disk = replica.disk
    assert isinstance(disk, FolderDisk)
    # The entry also dates the backup, which is what a restore reckons the ids from.
    await ctx.commit(Audit("backup"))
    try:
        await replica.save()
        copy = await loop.run_in_executor(None, disk.export if ctx.caller.admin else disk.export_blinded)
    except StorageError as error:
        raise replica.cannot_read("its snapshot into a copy", error) from None
    with closing(copy):
        response = web.StreamResponse(headers={"Content-Type": MEDIA_TYPE, "Cache-Control": "no-store"})
        response.content_length = copy.size
        await response.prepare(ctx.request)
        checked = loop.time()
        for offset in range(0, copy.size, CHUNK):
            await response.write(await loop.run_in_executor(None, copy.read, offset, CHUNK))
            if loop.time() - checked >= REAUTHORIZE_EVERY:
                await ctx.reauthorize()
                checked = loop.time()
        await response.write_eof()
    return response


async def accept_loss(ctx: Context) -> Acknowledged:
    return Acknowledged(names=((await ctx.commit(AcceptLoss())).name,))


ROUTES = [
    Route("GET", "/v1/backup", "backup", backup, "A backup of the whole cluster", answer=MEDIA_TYPE, slow=True),
    Route(
        "POST", "/v1/accept-loss", "admin", accept_loss, "Give up the log entries that were lost", answer=Acknowledged
    ),
]
