"""The event loop of controllers and agents."""

import asyncio
import logging
import traceback
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

log = logging.getLogger(__name__)

T = TypeVar("T")


def run(work: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.get_loop().set_exception_handler(_report)
        return runner.run(work)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if _is_hang_up(context.get("exception")):
        log.debug("%s: %r", context["message"], context["exception"])
    else:
        loop.default_exception_handler(context)


def _is_hang_up(error: BaseException | None) -> bool:
    """uvloop reports a handshake that fails once its dial was given up, and TLS that answers on a closed socket.

    Whoever had the connection has heard of its end already. An error that passed through other code is never one.
    """
    if not (isinstance(error, OSError) or (isinstance(error, RuntimeError) and "the handler is closed" in str(error))):
        return False
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    return "uvloop/sslproto.pyx" in files and all(file.startswith("uvloop/") for file in files)
