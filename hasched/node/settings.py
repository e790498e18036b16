"""A node's own settings. Each comes from a flag, else the environment, else the file in the node's folder.

A settings class is a `msgspec.Struct`. The field `log_format` of a controller is the flag `--log-format`, the
variable `HASCHED_CONTROLLER_LOG_FORMAT` and the key `log_format` of `controller.toml`. Its help is the field's
`Meta(description=...)`.
"""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import inspect

from hasched.model.errors import Invalid
from hasched.model.tomlfile import naming, read_document, typed_value
from hasched.model.tomlrecords import from_document, read_value

S = TypeVar("S", bound=msgspec.Struct)
Address = tuple[str, int]


def load_settings(cls: type[S], role: str, argv: list[str], description: str = "") -> tuple[Path, S]:
    """The folder and the settings of `hasched ROLE ARGV...`."""
    prefix = f"HASCHED_{role.upper()}_"
    fields = _fields(cls)
    parser = argparse.ArgumentParser(
        prog=f"hasched {role}",
        description=description,
        epilog=f"Each setting is also a key of DIR/{role}.toml and a variable {prefix}NAME. "
        f"Example: hasched {role} --dir /var/lib/hasched/{role}",
        allow_abbrev=False,
    )
    parser.add_argument("--dir", default=os.environ.get(prefix + "DIR"), help="the node's folder")
    for name, (kind, help_text) in fields.items():
        optional = {"nargs": "?", "const": "true"} if isinstance(kind, inspect.BoolType) else {}
        parser.add_argument("--" + name.replace("_", "-"), help=help_text.replace("%", "%%"), **optional)  # type: ignore[arg-type]
    flags = vars(parser.parse_args(argv))
    folder = Path(flags["dir"] or default_folder(role)).absolute()
    if not folder.is_dir():
        raise Invalid(f"there is no folder {folder}; make one with `hasched init` or `hasched join`, or give --dir")
    overrides = {name: os.environ[prefix + name.upper()] for name in fields if prefix + name.upper() in os.environ}
    overrides |= {name: flags[name] for name in fields if flags[name] is not None}
    return folder, read_settings(cls, folder / f"{role}.toml", overrides)


def default_folder(role: str) -> Path:
    return Path("/var/lib/hasched", role)


def read_settings(cls: type[S], path: Path, overrides: Mapping[str, str] | None = None) -> S:
    """The file, where there is one, under `overrides` as they were typed."""
    fields = _fields(cls)
    values = read_document(path) if path.exists() else {}
    for name, text in (overrides or {}).items():
        values[name] = _typed(text, fields[name][0])
        with naming("in the flags or the environment"):
            read_value(values[name], fields[name][0], (name,))
    with naming(f"{path} (with flags and environment)" if overrides else path):
        return from_document(values, cls)


def split_address(text: str) -> Address:
    """`host:port` or `[v6]:port`."""
    host, _, port = text.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535 or (":" in host and not bracketed):
        raise Invalid(f"{text!r} is not an address; write HOST:PORT, or [IPV6]:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _fields(cls: type[msgspec.Struct]) -> dict[str, tuple[inspect.Type, str]]:
    info = inspect.type_info(cls)
    assert isinstance(info, inspect.StructType)
    fields = {}
    for field in info.fields:
        if isinstance(field.type, inspect.Metadata):
            fields[field.name] = field.type.type, (field.type.extra_json_schema or {}).get("description", "")
        else:
            fields[field.name] = field.type, ""
    return fields


def _typed(text: str, kind: inspect.Type) -> object:
    """Lists and tables are written as in TOML, or simply as `a,b` and `a=1,b=2`."""
    if isinstance(kind, inspect.StrType | inspect.LiteralType):
        return text
    words = [word.strip() for word in text.split(",") if word.strip()]
    if not text.lstrip().startswith(("[", "{")) or "]:" in text.partition('"')[0]:
        if isinstance(kind, inspect.VarTupleType):
            return words
        if isinstance(kind, inspect.DictType):
            return {key.strip(): typed_value(value) for key, _, value in (word.partition("=") for word in words)}
    return typed_value(text)
