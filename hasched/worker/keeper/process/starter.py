"""A *starter*: a fork of the keeper that starts one process at a time, by `Vfork`, as the keeper's child.

It stays the keeper's user, so no job's owner can signal it. Only its child becomes the user, and whatever then happens
to that child can cost no more than this one starter, which has no other job in hand. It has no part in a process that
has exec'd, and dies with the keeper.

The keeper posts an order on the `Board` that the two share, and sends one byte with the descriptors. The starter
answers with one byte once the child has exec'd, or has written on the board why it could not.
"""

import array
import ctypes
import errno
import gc
import mmap
import os
import socket
from dataclasses import replace
from typing import get_args

import msgspec

from hasched.worker.keeper.process import syscalls
from hasched.worker.keeper.process.accounts import Account
from hasched.worker.keeper.process.become import Confinement, become
from hasched.worker.keeper.process.plan import Plan, SpawnError, Stage
from hasched.worker.keeper.process.vfork import ChildGone, Vfork

MAX_ORDER = 8 << 20
"""Linux gives no process more than 6 MiB of arguments and variables."""
_STAGES = get_args(Stage)
_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(4 * 253)

_decoder = msgspec.msgpack.Decoder(tuple[Plan, Confinement])


class _Head(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("pid", "signal", "size", "stage", "errno"))


_BODY = ctypes.sizeof(_Head)


class Board:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _BODY + MAX_ORDER)
        self.head = _Head.from_buffer(self._memory)

    def keep_from_children(self) -> None:
        self._memory.madvise(mmap.MADV_DONTFORK)

    def post(self, order: bytes, signal: int) -> None:
        self._memory[: _BODY + len(order)] = bytes(_Head(signal=signal, size=len(order))) + order

    def order(self) -> tuple[Plan, Confinement]:
        return _decoder.decode(self._memory[_BODY : _BODY + self.head.size])

    def fail(self, error: SpawnError) -> None:
        self.head.stage, self.head.errno = _STAGES.index(error.stage), error.errno

    def failure(self) -> SpawnError | None:
        return SpawnError(_STAGES[self.head.stage], self.head.errno) if self.head.errno else None


def order(plan: Plan, confinement: Confinement) -> bytes:
    """Raises `SpawnError`."""
    # The account's names need not be UTF-8.
    ids = Account("", plan.account.uid, plan.account.gid, groups=plan.account.groups)
    if len(encoded := msgspec.msgpack.encode((replace(plan, account=ids), confinement))) > MAX_ORDER:
        raise SpawnError("command", errno.E2BIG)
    return encoded


def serve(channel: socket.socket, board: Board, keeper: int) -> None:
    syscalls.end_with(keeper)
    # The keeper's objects must never be collected here: they would close descriptors that are no longer theirs.
    gc.freeze()
    gc.enable()
    vfork, pid_address = Vfork(), ctypes.addressof(board.head)
    # The child takes the message, so that the descriptors are never the starter's.
    while channel.recv(1, socket.MSG_PEEK):
        try:
            vfork.start(pid_address)
        except OSError as error:
            if board.head.pid:
                return
            channel.recv(1)
            board.fail(SpawnError("start", error.errno))
        else:
            _be_the_child(channel, board, keeper, vfork)
        channel.send(b".")


def _be_the_child(channel: socket.socket, board: Board, keeper: int, vfork: Vfork) -> None:
    """Returns in the starter."""
    try:
        _, control, _, _ = channel.recvmsg(1, _ROOM_FOR_DESCRIPTORS, socket.MSG_CMSG_CLOEXEC)
        if board.head.signal:
            os.kill(os.getpid(), board.head.signal)
        plan, confinement = board.order()
        sent, received = plan.descriptors, array.array("i", control[0][2] if control else b"")
        if len(received) < len(sent):
            raise SpawnError("start", errno.EMFILE)
        become(plan, confinement, dict(zip(sent, received, strict=True)), keeper, vfork)
    except ChildGone:
        return
    except SpawnError as error:
        board.fail(error)
    except Exception as error:
        board.fail(SpawnError("start", errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", 0)))
    vfork.exit(126)
