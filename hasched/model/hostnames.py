"""Slurm's short forms for lists of hosts and of numbers. Standard library only."""

import itertools
import re
from collections.abc import Iterable


def short_hosts(hosts: Iterable[str]) -> str:
    """Slurm's short form, `n[1-3,7]`, in the order given."""
    parts = []
    split = [(match[1], match[2]) if (match := re.fullmatch(r"(.*?)([0-9]+)", host)) else (host, "") for host in hosts]
    for (stem, numbered), group in itertools.groupby(split, lambda pair: (pair[0], bool(pair[1]))):
        numbers = [number for _, number in group]
        if not numbered or len(numbers) == 1:
            parts += [stem + number for number in numbers]
            continue
        runs: list[list[str]] = []
        for number in numbers:
            if runs and str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])) == number:
                runs[-1].append(number)
            else:
                runs.append([number])
        parts.append(f"{stem}[{','.join(run[0] if len(run) == 1 else f'{run[0]}-{run[-1]}' for run in runs)}]")
    return ",".join(parts)


def short_counts(numbers: Iterable[int]) -> str:
    """As in `3,1(x2)`."""
    runs = [(number, len(list(same))) for number, same in itertools.groupby(numbers)]
    return ",".join(str(number) if count == 1 else f"{number}(x{count})" for number, count in runs)


def is_loopback(host: str) -> bool:
    parts = host.split(".")
    return host in ("localhost", "::1") or (len(parts) == 4 and parts[0] == "127" and "".join(parts).isdigit())
