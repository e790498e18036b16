"""Keeps a cgroup's processes from opening certain device files.

Version 2 has no device controller. Instead the kernel asks a BPF program, attached to the cgroup, at each open and
mknod. Ours compares the device with each forbidden one in turn, and allows all the rest. It goes by device numbers, so
another path to the same device is no way round.
"""

import contextlib
import ctypes
import os
import stat
import struct
from collections.abc import Iterable
from itertools import starmap
from pathlib import Path

from hasched.worker.keeper.process.syscalls import call

_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _ATTACH_CGROUP_DEVICE = 15, 6
_ALLOW_MULTI = 2
"""The programs of the cgroups above, such as systemd's, must agree too."""
_CHARACTER = 2
_LOAD_WORD, _AND, _MOVE, _SKIP_UNLESS, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95
_RESULT, _CONTEXT, _KIND, _MAJOR, _MINOR = range(5)


class _Instruction(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_uint8),
        ("target", ctypes.c_uint8, 4),
        ("source", ctypes.c_uint8, 4),
        ("offset", ctypes.c_int16),
        ("value", ctypes.c_int32),
    )


def numbers(paths: Iterable[str]) -> set[int]:
    """Of those paths that are character devices."""
    found = set()
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISCHR((status := os.stat(path)).st_mode):
                found.add(status.st_rdev)
    return found


def forbid(cgroup: Path, devices: Iterable[int]) -> None:
    """For as long as the cgroup exists. Raises `OSError`."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, program := _load(devices))
        stack.callback(os.close, folder := os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY))
        _bpf(_PROG_ATTACH, struct.pack("IIII", folder, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))


def refusal() -> str:
    """Why this process cannot filter devices, or nothing."""
    try:
        os.close(_load(()))
    except OSError as error:
        return f"the worker may not load a device filter: {error.strerror}"
    return ""


def _load(devices: Iterable[int]) -> int:
    steps = [
        (_LOAD_WORD, _KIND, _CONTEXT, 0, 0),
        (_AND, _KIND, 0, 0, 0xFFFF),
        (_LOAD_WORD, _MAJOR, _CONTEXT, 4, 0),
        (_LOAD_WORD, _MINOR, _CONTEXT, 8, 0),
    ]
    for device in sorted(devices):
        steps += [
            (_SKIP_UNLESS, _KIND, 0, 4, _CHARACTER),
            (_SKIP_UNLESS, _MAJOR, 0, 3, os.major(device)),
            (_SKIP_UNLESS, _MINOR, 0, 2, os.minor(device)),
            *_answer(0),
        ]
    steps += _answer(1)
    code, licence = (_Instruction * len(steps))(*starmap(_Instruction, steps)), ctypes.create_string_buffer(1)
    places = ctypes.addressof(code), ctypes.addressof(licence)
    return _bpf(_PROG_LOAD, struct.pack("IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(steps), *places))


def _answer(allowed: int) -> list[tuple[int, int, int, int, int]]:
    return [(_MOVE, _RESULT, 0, 0, allowed), (_EXIT, 0, 0, 0, 0)]


def _bpf(command: int, attributes: bytes) -> int:
    return call("bpf", command, attributes, len(attributes))
