"""What a check says, and running checks."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

PATIENCE = 30.0


class Finding(NamedTuple):
    result: Literal["ok", "warning", "failed"]
    topic: str
    text: str
    fix: str = ""


Check = Callable[[], Iterable[Finding]]


def run_checks(checks: Mapping[str, Check]) -> list[Finding]:
    """By what each looks at. A finding that several make comes once."""
    found: dict[str, list[Finding]] = {name: [] for name in checks}

    def run(name: str) -> None:
        try:
            for finding in checks[name]():
                found[name].append(finding)
        except PermissionError as error:
            found[name].append(Finding("warning", "doctor", f"cannot read {error.filename}", "Run this as root"))
        except Exception as error:
            found[name].append(Finding("failed", "doctor", f"cannot check {name}: {error}", "Fix that, and try again"))

    # Daemons, and so no pool: one that hangs must not keep the command from ending.
    threads = {name: threading.Thread(target=run, args=(name,), daemon=True) for name in checks}
    deadline = time.monotonic() + PATIENCE
    for thread in threads.values():
        thread.start()
    for name, thread in threads.items():
        thread.join(deadline - time.monotonic())
        if thread.is_alive():
            fix = "Look for a mount, a name server or a driver that hangs"
            found[name].append(Finding("failed", "doctor", f"checking {name} took over {PATIENCE:g} s", fix))
    return list(dict.fromkeys(finding for findings in found.values() for finding in findings))
