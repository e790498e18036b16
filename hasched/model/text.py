"""Users' text on its way in and out. Standard library only.

Arguments, environments and scripts are bytes to the kernel and need not be UTF-8, while JSON carries only Unicode.
A stray byte travels as a code point at the end of the last private-use plane, and becomes that byte again at spawn.
"""

import codecs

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


def decode_file(data: bytes, name: str) -> str:
    """A file that a person saved, as clean text: no byte-order mark, and LF line ends. Stray bytes are kept."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            text = data.decode("utf-16")
        except UnicodeDecodeError as error:
            raise Invalid(f"{name} starts as UTF-16 but is damaged at byte {error.start}; save it as UTF-8") from None
    else:
        text = to_wire(data.decode("utf-8-sig", "surrogateescape"))
    text = text.replace("\r\n", "\n")
    return text if "\n" in text else text.replace("\r", "\n")


def printable(text: str) -> str:
    """One line that is safe on a terminal: control characters are shown as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if ord(char) in _FROM_WIRE:
        return f"\\x{ord(char) - _STRAY_BASE:02x}"
    return char.encode("unicode_escape").decode("ascii")
