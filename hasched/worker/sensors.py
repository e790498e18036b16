"""Values that change while a worker runs: the built-in gauges, and whatever its sensor scripts print."""

import asyncio
import contextlib
import math
import os
import re
import signal
from collections.abc import Sequence

import psutil

from hasched.model.cluster import Value
from hasched.model.errors import Invalid
from hasched.model.text import decode_file

MAX_OUTPUT = 64 << 10
MAX_VALUES = 256
MAX_TEXT = 256

_LINE = re.compile(r"([A-Za-z_][A-Za-z0-9_]{0,63})(?:\s*[=:]\s*|\s+)(\S.*)")


class Gauges:
    def __init__(self) -> None:
        self._busy, self._total = _cpu_seconds()
        self._utilisation = 0.0

    def read(self) -> dict[str, Value]:
        """`mem` is the MiB available; `ut` is the CPU utilisation, from 0 to 1, since the last reading."""
        busy, total = _cpu_seconds()
        if total > self._total:
            self._utilisation = min(1.0, max(0.0, (busy - self._busy) / (total - self._total)))
            self._busy, self._total = busy, total
        return {"mem": float(psutil.virtual_memory().available >> 20), "ut": round(self._utilisation, 2)}


def _cpu_seconds() -> tuple[float, float]:
    times = psutil.cpu_times()
    busy = times.user + times.nice + times.system + times.irq + times.softirq + times.steal
    return busy, busy + times.idle + times.iowait


async def run_sensor(argv: Sequence[str], timeout: float) -> dict[str, Value]:
    """Raises `Invalid` where the script fails, takes too long or prints something else than values."""
    name = f"the sensor {argv[0]}"
    try:
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        raise Invalid(f"cannot run {name}: {error.strerror}") from None
    assert process.stdout
    try:
        async with asyncio.timeout(timeout):
            output = b""
            while chunk := await process.stdout.read(MAX_OUTPUT):
                if len(output := output + chunk) > MAX_OUTPUT:
                    raise Invalid(f"{name} printed more than {MAX_OUTPUT} bytes")
            code = await process.wait()
    except TimeoutError:
        raise Invalid(f"{name} took more than {timeout:g} s") from None
    finally:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the kernel must not hold up the other sensors.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.communicate(), 1.0)
    if code:
        raise Invalid(f"{name} exited with code {code}")
    return parse_values(decode_file(output, name), name)


def parse_values(text: str, name: str) -> dict[str, Value]:
    """Lines of `NAME=VALUE` or `NAME VALUE`. Blank lines and those that start with `#` are skipped."""
    values: dict[str, Value] = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        if not (match := _LINE.fullmatch(line)) or len(match[2]) > MAX_TEXT:
            raise Invalid(f"{name}, line {number}: expected NAME=VALUE, not {line[:80]!r}")
        value = values[match[1]] = _value(match[2])
        if isinstance(value, float) and not math.isfinite(value):
            raise Invalid(f"{name}, line {number}: {match[1]} is not a finite number")
    if len(values) > MAX_VALUES:
        raise Invalid(f"{name} printed more than {MAX_VALUES} values")
    return values


def _value(text: str) -> Value:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return float(text)
    except ValueError:
        return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
