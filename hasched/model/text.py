"""Users' text on its way in and out.

All that a person saved or sent becomes text here: as UTF-8, unless a byte-order mark says UTF-16.

Arguments, environments and scripts are bytes to the kernel and need not be UTF-8, while JSON carries only Unicode.
A stray byte travels as a code point at the end of the last private-use plane, and becomes that byte again at spawn.
"""

from collections.abc import Iterable, Iterator

from hasched.model.errors import Invalid

_STRAY_BASE = 0x10FE00
_TO_WIRE = {0xDC00 + byte: _STRAY_BASE + byte for byte in range(0x80, 0x100)}
_FROM_WIRE = {wire: escaped for escaped, wire in _TO_WIRE.items()}


def to_wire(text: str) -> str:
    """Makes text from the operating system, with its surrogate escapes, fit for JSON."""
    return text if text.isascii() else text.translate(_TO_WIRE)


def to_bytes(text: str) -> bytes:
    """The exact bytes that `to_wire` started from."""
    return (text if text.isascii() else text.translate(_FROM_WIRE)).encode("utf-8", "surrogateescape")


def decode(data: bytes, name: str, errors: str = "strict") -> str:
    """Without its byte-order mark. `errors` is as in `bytes.decode`."""
    if data.isascii():
        return data.decode()
    import webencodings  # It takes a tenth as long to import as Python takes to start.

    try:
        text: str = webencodings.decode(data, webencodings.UTF8, errors)[0]
    except UnicodeDecodeError as error:
        raise _undecodable(name, error) from None
    return text


def decode_file(data: bytes, name: str) -> str:
    """A file that a person saved, as clean text with LF line ends. Stray bytes are kept."""
    text = to_wire(decode(data, name, "surrogateescape")).replace("\r\n", "\n")
    return text if "\n" in text else text.replace("\r", "\n")


def decode_lines(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """The lines of a stream, each as soon as it has arrived, without their ends. Stray bytes are kept."""
    import webencodings

    rest = ""
    try:
        for text in webencodings.iter_decode(chunks, webencodings.UTF8, "surrogateescape")[0]:
            *lines, rest = (rest + to_wire(text)).replace("\r\n", "\n").replace("\r", "\n").split("\n")
            yield from lines
    except UnicodeDecodeError as error:
        raise _undecodable(name, error) from None
    if rest:
        yield rest


def _undecodable(name: str, error: UnicodeDecodeError) -> Invalid:
    return Invalid(f"{name} is not valid {error.encoding.upper()} near byte {error.start}; save it as UTF-8")


def printable(text: str) -> str:
    """One line that is safe on a terminal: control characters are shown as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def kept_apart(text: str, separator: str) -> str:
    """One field of a line that programs split at `separator`, whose characters are shown as escapes."""
    return text.translate({ord(char): f"\\x{ord(char):02x}" if char.isascii() else _escape(char) for char in separator})


def _escape(char: str) -> str:
    if ord(char) in _FROM_WIRE:
        return f"\\x{ord(char) - _STRAY_BASE:02x}"
    return char.encode("unicode_escape").decode("ascii")
