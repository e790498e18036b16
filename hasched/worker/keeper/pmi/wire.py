"""The syntax of PMI-1 (Flux's RFC 13) and PMI-2. No I/O.

A message is a set of fields, of which `cmd` names it. PMI-1 writes one line, `cmd=get key=a`. PMI-2 writes the length
in six characters and then `cmd=kvs-get;key=a;`, with a semicolon doubled inside a value. Every connection begins in
PMI-1. Text is Latin-1, so that any bytes come back as they were put.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

MAX_MESSAGE = 64 << 10
MAX_KEY = 64
MAX_VALUE = 1024
"""These two are announced, and clients cut longer data into pieces. Some have buffers of just this size."""
_LENGTH = 6
_FIELD_1 = re.compile(r"(value|message|msg)=(.*)|([^\s=]+)=(\S*)", re.ASCII)
_FIELD_2 = re.compile(r"([^=;]+)=((?:[^;]|;;)*+);")

Fields = dict[str, str]


class ProtocolError(Exception):
    pass


def take(buffer: bytearray, version: int) -> Fields | None:
    """Removes the first message, if it is whole. Raises `ProtocolError`."""
    if version == 1:
        start, end = 0, buffer.find(b"\n") + 1 or len(buffer) + 1
    elif len(buffer) < _LENGTH:
        return None
    elif (length := buffer[:_LENGTH].strip()).isdigit():
        start, end = _LENGTH, _LENGTH + int(length)
    else:
        raise ProtocolError(f"{bytes(buffer[:_LENGTH])!r} is not a length")
    if end > MAX_MESSAGE:
        raise ProtocolError(f"a message is longer than {MAX_MESSAGE} bytes")
    if end > len(buffer):
        return None
    text = buffer[start:end].decode("latin-1")
    del buffer[:end]
    if version == 1:
        return {last or name: rest or word for last, rest, name, word in _FIELD_1.findall(text)}
    return {name: value.replace(";;", ";") for name, value in _FIELD_2.findall(text)}


def render(fields: Mapping[str, object], version: int) -> bytes:
    if version == 1:
        return " ".join(f"{name}={value}" for name, value in fields.items()).encode("latin-1") + b"\n"
    body = "".join(f"{name}={str(value).replace(';', ';;')};" for name, value in fields.items())
    return f"{len(body):<{_LENGTH}}{body}".encode("latin-1")


def process_mapping(ranks: Sequence[Sequence[int]]) -> str:
    """Which ranks share a host, as blocks of (first host, hosts, ranks on each). Empty where that is too long to say.

    A reader starts the blocks over until it has placed all ranks, so a long cyclic layout needs only its first round.
    """
    hosts = [host for _, host in sorted((rank, host) for host, own in enumerate(ranks) for rank in own)]
    blocks: list[tuple[int, int, int]] = []
    for host, run in itertools.groupby(hosts):
        count = len(list(run))
        if blocks and (blocks[-1][0] + blocks[-1][1], blocks[-1][2]) == (host, count):
            blocks[-1] = blocks[-1][0], blocks[-1][1] + 1, count
        else:
            blocks.append((host, 1, count))
    for said in (blocks, blocks[:1]) if len(set(blocks)) == 1 else (blocks,):
        text = "(vector," + ",".join(f"({first},{number},{each})" for first, number, each in said) + ")"
        if len(text) < MAX_VALUE - MAX_KEY:
            return text
    return ""
