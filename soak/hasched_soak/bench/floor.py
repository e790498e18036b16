"""What this machine can do with no scheduler in the way. Figures compare across machines only as ratios to these."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from hasched_soak.bench.cluster import SLOTS
from hasched_soak.bench.figures import Figure


def median_ms(work: Callable[[], object], repeats: int, pause: float = 0.0) -> float:
    times = []
    for _ in range(repeats):
        time.sleep(pause)
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def floor(count: int) -> list[Figure]:
    with tempfile.TemporaryFile(buffering=0) as file:

        def append() -> None:
            file.write(bytes(512))
            os.fdatasync(file)

        sync_ms = median_ms(append, min(count, 300))
    start_ms = median_ms(lambda: subprocess.run([sys.executable, "-c", "pass"], check=True), min(count, 9))
    return [
        Figure("spawn and reap `true`", _spawn_rate(count), "/s"),
        Figure("append and fdatasync", sync_ms, "ms"),
        Figure("start Python", start_ms, "ms"),
    ]


def _spawn_rate(count: int) -> float:
    program, began = shutil.which("true") or "/bin/true", time.perf_counter()
    for number in range(count + SLOTS):
        if number >= SLOTS:
            os.wait()
        if number < count:
            os.posix_spawn(program, [program], {})
    return count / (time.perf_counter() - began)
