"""OpenPMIx's server library, through ctypes. The layouts and numbers are those of the PMIx standard's ABI.

The library serves this host's ranks on a port of its own, and calls back, on its own thread, for what only a resource
manager can do. Of that, srun does fences over the whole step, and aborts.
"""

import ctypes
import itertools
import os
import re
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p

from hasched.worker.keeper.pmi.callers import pmix_candidates, pmix_plugin_folder
from hasched.worker.keeper.pmi.messages import (
    MAX_DATA,
    Abort,
    Gather,
    Layout,
    Presence,
    ToKeeper,
    called_abort,
    called_spawn,
)

_SUCCESS, _NOT_SUPPORTED, _DONE = 0, -47, -157
_STRING, _UINT16, _UINT32, _INFO, _DATA_ARRAY, _RANK = 3, 13, 14, 24, 39, 40
_WILDCARD = 2**32 - 2
_CALLBACKS = 64
"""More than any release has. Those that are not set are refused by the library."""
_PREFIXES = ("", "OPAL_MCA_PMIX3X_")
"""Open MPI 4.0 renames the functions of its copy."""


class PmixError(Exception):
    pass


class _Proc(ctypes.Structure):
    _fields_ = [("namespace", c_char * 256), ("rank", c_uint32)]


class _Data(ctypes.Union):
    _fields_ = [
        ("string", c_char_p),
        ("uint16", c_uint16),
        ("uint32", c_uint32),
        ("pointer", c_void_p),
        ("widest", c_uint64 * 3),
    ]


class _Value(ctypes.Structure):
    _fields_ = [("type", c_uint16), ("data", _Data)]


class _Info(ctypes.Structure):
    _fields_ = [("key", c_char * 512), ("flags", c_uint32), ("value", _Value)]


class _DataArray(ctypes.Structure):
    _fields_ = [("type", c_uint16), ("size", c_size_t), ("array", c_void_p)]


_Release = CFUNCTYPE(None, c_void_p)
_FenceDone = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, _Release, c_void_p)
_OnClient = CFUNCTYPE(c_int, POINTER(_Proc))
_OnAbort = CFUNCTYPE(c_int, POINTER(_Proc), c_void_p, c_int, c_char_p)
_OnFence = CFUNCTYPE(c_int, POINTER(_Proc), c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, _FenceDone, c_void_p)

Fact = tuple[str, "str | tuple[int, int] | Sequence[Fact]"]
"""A key, with a string, a number behind its type, or further facts."""


class PmixServer:
    """Raises `PmixError` if it cannot start. `tell` and `on_join` are called from the library's thread."""

    def __init__(
        self,
        layout: Layout,
        libraries: list[str],
        folder: str,
        tell: Callable[[ToKeeper], None],
        on_join: Callable[[int], None],
    ) -> None:
        self._layout, self._tell, self._on_join = layout, tell, on_join
        self._local = {rank: local for local, rank in enumerate(layout.here)}
        self._fences: deque[tuple[Callable[..., None], int]] = deque()
        self._kept: list[object] = []
        """Memory that the library has pointers into."""
        self._lent: dict[int, bytes] = {}
        self._keys = itertools.count(1)
        self._release = _Release(self._lent.pop)
        self.finalized: set[int] = set()
        os.environ.update(PMIX_MCA_gds="hash", PMIX_MCA_psec="native")
        if plugins := pmix_plugin_folder(libraries):
            os.environ.update(PMIX_MCA_mca_base_component_path=plugins)
        self._library, self._prefix = _load(libraries)
        self._call("PMIx_server_init", self._callbacks(), *self._infos(_server_facts(layout, folder)))
        name = layout.name.encode()
        facts = self._infos(_step_facts(layout, folder))
        self._call("PMIx_server_register_nspace", name, len(layout.here), *facts, None, None)
        for rank in layout.here:
            self._call(
                "PMIx_server_register_client",
                ctypes.byref(_Proc(name, rank)),
                os.getuid(),
                os.getgid(),
                None,
                None,
                None,
            )
        self.address = self._address(_Proc(name, layout.here[0]))

    def gathered(self, data: list[bytes]) -> None:
        done, context = self._fences.popleft()
        whole = b"".join(data)
        self._lent[key := next(self._keys)] = whole
        done(_SUCCESS, whole or None, len(whole), context, self._release, key)

    def _call(self, name: str, *arguments: object) -> None:
        if (status := self._library[self._prefix + name](*arguments)) not in (_SUCCESS, _DONE):
            describe = self._library[f"{self._prefix}PMIx_Error_string"]
            describe.restype = c_char_p
            raise PmixError(f"{name} of {self._library._name} failed: {describe(status).decode()}")

    def _address(self, client: _Proc) -> tuple[str, int]:
        env = POINTER(c_char_p)()
        self._call("PMIx_server_setup_fork", ctypes.byref(client), ctypes.byref(env))
        index = 0
        while variable := env[index]:
            if found := re.fullmatch(rb"PMIX_SERVER_URI\d*=.*;tcp4://([\d.]+):(\d+).*", variable):
                return found[1].decode(), int(found[2])
            index += 1
        raise PmixError(f"{self._library._name} listens on no IPv4 port")

    def _callbacks(self) -> object:
        """By their place in `pmix_server_module_t`. Each declares only the first arguments, which it reads."""
        functions: Mapping[int, object] = {
            0: _OnClient(lambda client: self._joined(client[0].rank)),
            1: _OnClient(lambda client: self._finalized(client[0].rank)),
            2: _OnAbort(lambda client, _, code, said: self._aborted(client[0].rank, code, said)),
            3: _OnFence(self._fence),
            8: _OnClient(lambda client: self._abort(called_spawn(client[0].rank))),
        }
        table = (c_void_p * _CALLBACKS)()
        for place, function in functions.items():
            table[place] = ctypes.cast(function, c_void_p)  # type: ignore[arg-type]
        self._kept += [functions, table]
        return table

    def _joined(self, rank: int) -> int:
        self._tell(Presence(self._local[rank], "joined"))
        self._on_join(self._local[rank])
        return _DONE

    def _finalized(self, rank: int) -> int:
        self._tell(Presence(self._local[rank], "finalized"))
        self.finalized.add(self._local[rank])
        return _DONE

    def _aborted(self, rank: int, code: int, said: bytes | None) -> int:
        """The only rank of a step just exits, as under PMI."""
        if self._layout.size == 1:
            return _DONE
        return self._abort(called_abort(rank, code, (said or b"").decode(errors="replace")))

    def _abort(self, abort: Abort) -> int:
        """The caller gets no answer, and so waits to be killed with the rest."""
        self._tell(abort)
        return _SUCCESS

    def _fence(
        self,
        clients: Sequence[_Proc],
        count: int,
        _info: int,
        _infos: int,
        data: int | None,
        size: int,
        done: Callable[..., None],
        context: int,
    ) -> int:
        ranks = {clients[index].rank for index in range(count)}
        if _WILDCARD not in ranks and len(ranks) < self._layout.size:
            return _NOT_SUPPORTED
        if size > MAX_DATA:
            return self._abort(Abort(f"a host's ranks may put {MAX_DATA >> 20} MiB between two barriers"))
        self._fences.append((done, context))
        self._tell(Gather(ctypes.string_at(data, size) if data else b""))
        return _SUCCESS

    def _infos(self, facts: Sequence[Fact]) -> tuple["ctypes.Array[_Info]", c_size_t]:
        infos = (_Info * len(facts))()
        for info, (key, value) in zip(infos, facts, strict=True):
            info.key = key.encode()
            match value:
                case str():
                    info.value.type, info.value.data.string = _STRING, os.fsencode(value)
                case (int(kind), int(number)):
                    info.value.type = kind
                    setattr(info.value.data, "uint16" if kind == _UINT16 else "uint32", number)
                case list():
                    inner, count = self._infos(value)
                    self._kept.append(array := _DataArray(_INFO, count, ctypes.addressof(inner)))
                    info.value.type, info.value.data.pointer = _DATA_ARRAY, ctypes.addressof(array)
        self._kept.append(infos)
        return infos, c_size_t(len(facts))


def _host_names(layout: Layout) -> list[str]:
    """Ranks know this host by the machine's name, which other workers may share. The library cuts a name at a dot."""
    others = [f"{host.replace('.', '-')}-{node}" for node, host in enumerate(layout.hosts)]
    return [*others[: layout.node], socket.gethostname(), *others[layout.node + 1 :]]


def _server_facts(layout: Layout, folder: str) -> list[Fact]:
    return [
        ("pmix.srvr.tmpdir", folder),
        ("pmix.sys.tmpdir", folder),
        ("pmix.srv.nspace", f"{layout.name}-server"),
        ("pmix.srv.rank", (_RANK, 0)),
        ("pmix.hname", socket.gethostname()),
    ]


def _step_facts(layout: Layout, folder: str) -> list[Fact]:
    hosts, size, here = _host_names(layout), (_UINT32, layout.size), (_UINT32, len(layout.here))
    facts: list[Fact] = [
        ("pmix.jobid", layout.name),
        ("pmix.univ.size", size),
        ("pmix.job.size", size),
        ("pmix.max.size", size),
        ("pmix.job.napps", (_UINT32, 1)),
        ("pmix.tmpdir", folder),
        ("pmix.nsdir", folder),
        ("pmix.nmap", ",".join(hosts)),
        ("pmix.pmap", ";".join(",".join(map(str, ranks)) for ranks in layout.ranks)),
        ("pmix.local.size", here),
        ("pmix.node.size", here),
        ("pmix.lpeers", ",".join(map(str, layout.here))),
        ("pmix.lldr", (_RANK, min(layout.here))),
    ]
    for node, ranks in enumerate(layout.ranks):
        for local, rank in enumerate(ranks):
            own: list[Fact] = [(key, (_RANK, rank)) for key in ("pmix.rank", "pmix.grank", "pmix.apprank")]
            own += [("pmix.lrank", (_UINT16, local)), ("pmix.nrank", (_UINT16, local)), ("pmix.appnum", (_UINT32, 0))]
            facts.append(("pmix.pdata", [*own, ("pmix.nodeid", (_UINT32, node)), ("pmix.hname", hosts[node])]))
    return facts


def _load(libraries: list[str]) -> tuple[ctypes.CDLL, str]:
    failures = []
    for path in pmix_candidates(libraries):
        try:
            library = _open(path, libraries)
        except OSError as error:
            failures.append(str(error))
            continue
        for prefix in _PREFIXES:
            if hasattr(library, f"{prefix}PMIx_server_init"):
                return library, prefix
    raise PmixError(
        f"found no OpenPMIx library, in the program or on this host ({'; '.join(failures)}); "
        "install one (libpmix2 or pmix), or start the program with its own mpiexec"
    )


def _open(path: str, libraries: list[str]) -> ctypes.CDLL:
    """What the caller found through its own `LD_LIBRARY_PATH` is loaded first, from where the caller has it."""
    try:
        return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        missing = str(error).partition(":")[0]
        found = [each for each in libraries if each != path and os.path.basename(each).startswith(missing)]
        if not found:
            raise
        rest = [each for each in libraries if each != found[0]]
        _open(found[0], rest)
        return _open(path, rest)
