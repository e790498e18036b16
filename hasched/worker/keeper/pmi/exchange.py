"""One host's side of PMI-1 and PMI-2: bytes from ranks in, answers and messages for the keeper out. No I/O.

Ranks put their addresses into a key-value space, meet at a barrier, and then get each other's. Each host has a whole
copy of the space. When its last rank reaches the barrier it gives what its ranks have put to a gather over all hosts,
and the result of that both fills the copy and opens the barrier. A `get` therefore never leaves the host.

A task may run several MPI programs, one after the other, so a rank may join again and a key may be put again. The only
rank of a step needs no gather, and its abort ends only itself: nobody waits for it, and its task may be a user's shell.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from hasched.worker.keeper.pmi import wire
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
from hasched.worker.keeper.pmi.wire import Fields, ProtocolError

MAX_STORED = 256 << 20
"""Bytes that one host's ranks may put over the life of a step."""
_OVERHEAD = 16
_REFUSED_1 = {"publish_name": "publish_result", "unpublish_name": "unpublish_result", "lookup_name": "lookup_result"}
_REFUSAL = {"rc": 1, "msg": "not_served_by_srun"}


@dataclass(eq=False)
class PmiClient:
    """One connection."""

    send: Callable[[bytes], None]
    rank: int | None = None
    version: int = 1
    joined: bool = False
    buffer: bytearray = field(default_factory=bytearray)

    def answer(self, request: Fields, name: str = "", /, **fields: object) -> None:
        head = {"cmd": name or f"{request['cmd']}-response"} | {key: request[key] for key in request.keys() & {"thrid"}}
        self.send(wire.render(head | {"rc": 0} | fields, self.version))


class Exchange:
    def __init__(self, layout: Layout, tell: Callable[[ToKeeper], None]) -> None:
        self._layout, self._tell = layout, tell
        self._local = {rank: local for local, rank in enumerate(layout.here)}
        mapping = wire.process_mapping(layout.ranks)
        self._attributes = {"universeSize": str(layout.size)} | ({"PMI_process_mapping": mapping} if mapping else {})
        self._space: dict[str, str] = {}
        self._fresh: dict[str, str] = {}
        self._fresh_bytes = self._stored_bytes = 0
        self._at_barrier: dict[int, tuple[PmiClient, Fields]] = {}
        self._programs: Counter[int] = Counter()
        self._of_host: dict[tuple[int, str], str] = {}
        """PMI-2's node attributes, by the number of the program, since ranks wait for these with no barrier."""
        self._awaiting: dict[PmiClient, tuple[tuple[int, str], Fields]] = {}

    def feed(self, client: PmiClient, data: bytes) -> bool:
        """False once the connection must close."""
        client.buffer += data
        try:
            while (request := wire.take(client.buffer, client.version)) is not None:
                if abort := self._serve(client, request):
                    if self._layout.size > 1 or request.get("cmd") != "abort":
                        self._tell(abort)
                    return False
        except (ProtocolError, KeyError) as error:
            who = "a task" if client.rank is None else f"task {client.rank}"
            what = f"a message lacks its field {error}" if isinstance(error, KeyError) else error
            self._tell(Abort(f"{who} broke the PMI protocol: {what}"))
            return False
        return True

    def closed(self, client: PmiClient) -> None:
        self._awaiting.pop(client, None)
        if client.joined and client.rank is not None:
            self._tell(Presence(self._local[client.rank], "lost"))

    def gathered(self, data: list[bytes]) -> None:
        for each in data:
            self._space |= msgspec.msgpack.decode(each, type=dict[str, str])
        waiting, self._at_barrier = self._at_barrier, {}
        for client, request in waiting.values():
            client.answer(request, "barrier_out" if client.version == 1 else "")

    def _serve(self, client: PmiClient, request: Fields) -> Abort | None:
        command = request.get("mcmd") or request["cmd"]
        if command in ("preconnected", "initack", "init", "fullinit"):
            self._handshake(client, request)
        elif client.rank is None or not client.joined:
            raise ProtocolError(f"{command[:40]!r} came before init")
        elif command == "abort":
            said = request.get("message") or request.get("msg", "")
            return called_abort(client.rank, _number(request.get("exitcode", "1")), said)
        elif command == "spawn":
            return called_spawn(client.rank)
        elif command == "finalize":
            client.joined = False
            self._tell(Presence(self._local[client.rank], "finalized"))
            client.answer(request, "finalize_ack" if client.version == 1 else "")
            client.version = 1
        elif command in ("barrier_in", "kvs-fence"):
            self._enter_barrier(client, client.rank, request)
        elif client.version == 1:
            self._serve_1(client, request)
        else:
            self._serve_2(client, self._programs[client.rank], request)
        return None

    def _handshake(self, client: PmiClient, request: Fields) -> None:
        """`preconnected` is the keeper's, and names the rank that will inherit the connection as `PMI_FD`."""
        size = self._layout.size
        if client.joined:
            raise ProtocolError(f"{request['cmd']} came after init")
        if named := request.get("pmiid") or request.get("pmirank") or request.get("srcid"):
            if (rank := _number(named)) not in self._local:
                raise ProtocolError(f"rank {rank} is not on this host")
            client.rank = rank
        match request["cmd"]:
            case "initack":
                client.send(f"cmd=initack\ncmd=set size={size}\ncmd=set rank={client.rank}\ncmd=set debug=0\n".encode())
            case "init" if _number(request["pmi_version"]) >= 2:
                client.answer(request, "response_to_init", pmi_version=2, pmi_subversion=0)
                client.version = 2
            case "init":
                self._join(client)
                client.answer(request, "response_to_init", pmi_version=1, pmi_subversion=1)
            case "fullinit":
                self._join(client)
                facts = {"pmi-version": 2, "pmi-subversion": 0, "rank": client.rank, "size": size, "appnum": 0}
                client.answer(request, **facts, debugged="FALSE", pmiverbose="FALSE")

    def _join(self, client: PmiClient) -> None:
        if client.rank is None:
            raise ProtocolError("it did not name its rank")
        client.joined = True
        self._programs[client.rank] += 1
        self._tell(Presence(self._local[client.rank], "joined"))

    def _serve_1(self, client: PmiClient, request: Fields) -> None:
        match request["cmd"]:
            case "get_maxes":
                client.answer(request, "maxes", kvsname_max=256, keylen_max=wire.MAX_KEY, vallen_max=wire.MAX_VALUE)
            case "get_appnum":
                client.answer(request, "appnum", appnum=0)
            case "get_universe_size":
                client.answer(request, "universe_size", size=self._layout.size)
            case "get_my_kvsname":
                client.answer(request, "my_kvsname", kvsname=self._layout.name)
            case "put":
                self._put(request["key"], request["value"])
                client.answer(request, "put_result", msg="success")
            case "get" if (value := self._space.get(request["key"], self._attributes.get(request["key"]))) is not None:
                client.answer(request, "get_result", value=value)
            case "get":
                client.answer(request, "get_result", rc=-1, msg="key_not_found")
            case command if command in _REFUSED_1:
                client.answer(request, _REFUSED_1[command], **_REFUSAL)
            case command:
                raise ProtocolError(f"{command[:40]!r} is no command")

    def _serve_2(self, client: PmiClient, program: int, request: Fields) -> None:
        match request["cmd"]:
            case "job-getid":
                client.answer(request, jobid=self._layout.name)
            case "kvs-put":
                self._put(request["key"], request["value"])
                client.answer(request)
            case "kvs-get":
                client.answer(request, **_found(self._space.get(request["key"])))
            case "info-getjobattr":
                client.answer(request, **_found(self._attributes.get(request["key"])))
            case "info-putnodeattr":
                key, value = (program, request["key"]), request["value"]
                self._count(key[1], value)
                self._of_host[key] = value
                client.answer(request)
                for other in [other for other, (wanted, _) in self._awaiting.items() if wanted == key]:
                    other.answer(self._awaiting.pop(other)[1], **_found(value))
            case "info-getnodeattr":
                key = program, request["key"]
                if key in self._of_host or request.get("wait", "").upper() != "TRUE":
                    client.answer(request, **_found(self._of_host.get(key)))
                else:
                    self._awaiting[client] = key, request
            case _:
                client.answer(request, rc=1, errmsg=_REFUSAL["msg"])

    def _put(self, key: str, value: str) -> None:
        self._fresh_bytes += self._count(key, value)
        if self._fresh_bytes > MAX_DATA:
            raise ProtocolError(f"a host's ranks may put {MAX_DATA >> 20} MiB between two barriers")
        self._space[key] = self._fresh[key] = value

    def _count(self, key: str, value: str) -> int:
        self._stored_bytes += (size := len(f"{key}{value}".encode()) + _OVERHEAD)
        if self._stored_bytes > MAX_STORED:
            raise ProtocolError(f"a host's ranks may put {MAX_STORED >> 20} MiB in all")
        return size

    def _enter_barrier(self, client: PmiClient, rank: int, request: Fields) -> None:
        if rank in self._at_barrier:
            raise ProtocolError("it entered a barrier twice; two MPI programs may have run at once in one task")
        self._at_barrier[rank] = client, request
        if self._layout.size == 1:
            self._fresh_bytes = 0
            self.gathered([])
        elif len(self._at_barrier) == len(self._local):
            self._tell(Gather(msgspec.msgpack.encode(self._fresh)))
            self._fresh, self._fresh_bytes = {}, 0


def _found(value: str | None) -> dict[str, str]:
    return {"found": "FALSE"} if value is None else {"found": "TRUE", "value": value}


def _number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ProtocolError(f"{text[:40]!r} is not a number") from None
