"""A daemon's log lines on standard error, plain or as JSON."""

import logging
from datetime import UTC, datetime
from typing import Literal

import msgspec

from hasched.model.text import printable

LogFormat = Literal["plain", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]


class _Formatter(logging.Formatter):
    def __init__(self, node: str, style: LogFormat) -> None:
        super().__init__()
        self._node = node
        self._json = style == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), printable(record.getMessage())
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if not self._json:
            return f"{time} {level:<7} {self._node} {message}" + (trace and "\n" + trace)
        line = {"time": time, "level": level, "node": self._node, "logger": record.name, "message": message}
        return msgspec.json.encode(line | ({"trace": printable(trace)} if trace else {})).decode()


def _is_news(record: logging.LogRecord) -> bool:
    """uvloop reports, as a fatal error, a TLS read that was still queued when its connection closed."""
    from_tls = str(record.msg).startswith("Fatal error on SSL protocol")
    return not (from_tls and record.exc_info and str(record.exc_info[1]).endswith("the handler is closed"))


def set_up_logging(node: str, style: LogFormat = "plain", level: LogLevel = "info") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(node, style))
    handler.addFilter(_is_news)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # Libraries stay at warnings: their debug lines can hold headers and parameters.
    for name in ("hasched", "hasched_raft", "hasched_storage"):
        logging.getLogger(name).setLevel(level.upper())
    # A full disk must not turn each log line into a second failure.
    logging.raiseExceptions = False
