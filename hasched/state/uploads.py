"""Blobs that arrive ahead of the jobs that will use them, since together they would not fit one entry of the log.

A user's row holds them, and they count as that user's scripts, until a job takes them over or an hour has passed.
"""

from collections.abc import Iterable

from hasched.model import lines
from hasched.model.commands import Done, Upload
from hasched.state import room
from hasched.state.handlers import handler
from hasched.state.rows import Uploaded
from hasched.state.txn import BYTES_A_JOB, Txn

LIFETIME = 3600.0
MAX_OF_A_USER = 2 * lines.MAX_PAGES
"""Beyond this, the oldest go."""


@handler(for_anybody=True)
def upload(txn: Txn, command: Upload) -> Done:
    held = _held(txn, txn.user) | dict.fromkeys(command.blobs, txn.state.header.clock)
    with room.kept(txn, txn.user):
        for name, text in sorted(command.blobs.items()):
            txn.spend(len(text) / BYTES_A_JOB)
            if name not in txn.state.blobs:
                txn.put_blob(name, text)
        _hold(txn, txn.user, dict(sorted(held.items(), key=lambda pair: pair[::-1])[-MAX_OF_A_USER:]))
    return Done()


def hand_over(txn: Txn, names: Iterable[str]) -> None:
    """Jobs of the caller have these now."""
    if held := _held(txn, txn.user):
        taken = set(names)
        _hold(txn, txn.user, {name: since for name, since in held.items() if name not in taken})


def expire(txn: Txn) -> None:
    oldest = txn.state.header.clock - LIFETIME
    for user in sorted(txn.state.uploads):
        _hold(txn, user, {name: since for name, since in _held(txn, user).items() if since > oldest})


def drop_unused(txn: Txn, names: Iterable[str]) -> None:
    for name in names:
        if name in txn.state.blobs and name not in txn.state.blob_users:
            txn.put("blobs", name, None)


def _held(txn: Txn, user: str) -> dict[str, float]:
    return row.since if (row := txn.state.uploads.get(user)) else {}


def _hold(txn: Txn, user: str, since: dict[str, float]) -> None:
    if since != (before := _held(txn, user)):
        txn.spend(len(before) / 100)
        txn.put("uploads", user, Uploaded(since) if since else None)
        drop_unused(txn, sorted(before.keys() - since.keys()))
