"""A vfork whose child runs Python, and is its parent's sibling. For a process with one thread and no signal handler.

A fork copies the page tables, and then each page that either side writes to. That costs more than the exec. This child
shares its parent's memory instead, while the parent sleeps. It has its own descriptors, folder, ids and limits.

There is one interpreter, then, and the two take turns at it. Whoever makes a call that may not come back to it
(`clone`, `execve`, `_exit`) *parks* the interpreter first: `swapcontext` saves its registers and runs a chain of three
calls of the C library, each on a small stack of its own.

    sem_post(parked)  ->  the call  ->  sem_wait(parked)  ->  back into the interpreter

The new child starts at the `sem_wait`. So does a child whose exec has failed, and so does the parent once it wakes. To
the interpreter each of these is a C function that returns once, though perhaps in the other process.

A child that is killed while it has the interpreter may leave it half changed. The semaphore is then down, so the parent
never enters it again. It sleeps until somebody kills it.
"""

import ctypes
import mmap
import os
import signal
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import NoReturn, TypeAlias

from hasched.model.errors import Invalid

Strings: TypeAlias = "ctypes.Array[c_char_p]"

_CLONE_VM, _CLONE_VFORK, _CLONE_PARENT, _CLONE_PARENT_SETTID = 0x100, 0x4000, 0x8000, 0x100000
_FLAGS = c_long(_CLONE_VM | _CLONE_VFORK | _CLONE_PARENT | _CLONE_PARENT_SETTID | signal.SIGCHLD)
_CONTEXT_BYTES = 1 << 14
"""More than a `ucontext_t` has on any architecture."""
_STACK_BYTES = 1 << 16

_libc = ctypes.PyDLL(None, use_errno=True)


class ChildGone(BaseException):
    """The child has exec'd or exited, and this is the parent again, in the child's frames."""


class _ContextHead(ctypes.Structure):
    """How a `ucontext_t` begins."""

    _fields_ = (("flags", c_long), ("link", c_void_p), ("stack", c_void_p), ("mode", c_int), ("size", c_size_t))


class _Context:
    def __init__(self, then: "_Context | None" = None) -> None:
        memory = mmap.mmap(-1, _CONTEXT_BYTES + _STACK_BYTES, mmap.MAP_PRIVATE)
        self._head = head = _ContextHead.from_buffer(memory)
        start = ctypes.addressof(head)
        self.address, self.stack_top = c_void_p(start), c_void_p(start + len(memory))
        _libc.getcontext(self.address)
        head.link, head.stack, head.size = then and then.address, start + _CONTEXT_BYTES, _STACK_BYTES

    def will_call(self, function: object, *arguments: object) -> None:
        """Good for one run. Each argument is a machine word."""
        _libc.makecontext(self.address, function, len(arguments), *arguments)


class Vfork:
    def __init__(self) -> None:
        self._parent = os.getpid()
        self._parked = (c_long * 8)()
        _libc.sem_init(self._parked, 0, 0)
        self._interpreter = _Context()
        self._resume = _Context(then=self._interpreter)
        # The parent sleeps on the stack of its call, so the child's calls need another.
        self._of_parent, self._of_child = (self._chain(), self._chain())

    def start(self, pid_address: int) -> None:
        """Returns in the child. The kernel writes its id to the address before it runs. Raises `OSError`."""
        # The child leaves this stack at once, so it can be one that is not in use yet.
        stack, resume = self._of_child[1].stack_top, self._resume.address
        self._park(self._of_parent, _libc.clone, _libc.setcontext, stack, _FLAGS, resume, c_void_p(pid_address))
        if os.getpid() == self._parent:
            raise OSError(ctypes.get_errno(), "no child has started")

    def execve(self, program: bytes, argv: Strings, env: Strings) -> NoReturn:
        """Raises `OSError` in the child, or `ChildGone` in the parent."""
        self._park(self._of_child, _libc.execve, program, argv, env)
        if os.getpid() == self._parent:
            raise ChildGone
        raise OSError(ctypes.get_errno(), "")

    def exit(self, code: int) -> None:
        """Returns in the parent."""
        self._park(self._of_child, _libc._exit, c_long(code))

    def _chain(self) -> tuple[_Context, _Context]:
        call = _Context(then=self._resume)
        return _Context(then=call), call

    def _park(self, chain: tuple[_Context, _Context], function: object, *arguments: object) -> None:
        post, call = chain
        post.will_call(_libc.sem_post, self._parked)
        call.will_call(function, *arguments)
        # Always the same words, so a child that is killed while it writes them leaves the parent a sound way there.
        self._resume.will_call(_libc.sem_wait, self._parked)
        _libc.swapcontext(self._interpreter.address, post.address)


def strings(words: list[bytes]) -> Strings:
    """As `execve` takes them."""
    if b"\0" in b"".join(words):
        raise ValueError("embedded null byte")
    return (c_char_p * (len(words) + 1))(*words)


def check_c_library() -> None:
    if not hasattr(_libc, "swapcontext"):
        raise Invalid("a worker needs the GNU C library, and this Python was built for another, such as musl")
