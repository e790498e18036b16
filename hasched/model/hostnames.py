"""Slurm's short forms for lists of hosts and of numbers. Standard library only.

Every list of hosts that a person writes is read here, so it means the same in a file, an option and a request.
"""

import itertools
import re
from collections.abc import Container, Iterable

from hasched.model.errors import Invalid

MAX_HOSTS = 10_000
_WORD = r"(?:[^\s,\[\]]|\[[^\[\]]*\])+"
_CHARACTERS = r"![\w.-]+|[\w.-]*[A-Za-z_.][\w.-]*"
"""Brackets that hold no range, and are left to be matched as a shell would."""


def host_list(text: str, most: int = MAX_HOSTS, *, patterns: bool = False) -> list[str]:
    """Names apart by commas or spaces, where `n[01-03,7]` stands for n01, n02, n03 and n7."""
    if re.sub(_WORD, "", text).replace(",", "").strip():
        raise Invalid(f"the brackets in {text!r} do not pair up")
    hosts: list[str] = []
    for word in re.findall(_WORD, text):
        names = [""]
        for position, part in enumerate(re.split(r"[\[\]]", word)):
            if position % 2 and patterns and re.fullmatch(_CHARACTERS, part):
                endings = [f"[{part}]"]
            else:
                endings = _numbers(part, most) if position % 2 else [part]
            if len(hosts) + len(names) * len(endings) > most:
                raise Invalid(f"{word!r} makes a list of more than {most} hosts")
            names = [name + ending for name in names for ending in endings]
        hosts += names
    return list(dict.fromkeys(hosts))


def host_words(text: str) -> list[str]:
    """For a list that the cluster resolves, which may hold patterns too."""
    return host_list(text, patterns=True)


def host_count(text: str) -> int:
    """At most how many names a list stands for, without the cost of writing them out."""
    total = 0
    for word in re.findall(_WORD, text):
        names = 1
        for ranges in re.findall(r"\[([^\[\]]*)\]", word):
            spans = re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", ranges)
            names = min(names * (sum(abs(int(last or first) - int(first)) + 1 for first, last in spans) or 1), 10**9)
        total += names
    return total


def is_among(host: str, listed: Container[str]) -> bool:
    """For a filter that a command applies itself, to a list from `host_list`."""
    return host in listed or "ALL" in listed


def _numbers(ranges: str, most: int) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        if not found or not 0 <= int(found[2] or found[1]) - int(found[1]) < most - len(numbers):
            raise Invalid(f"[{ranges}] is not a range of up to {most} hosts; write it like n[01-16,20]")
        numbers += (str(n).zfill(len(found[1])) for n in range(int(found[1]), int(found[2] or found[1]) + 1))
    return numbers


def written_out(words: tuple[str, ...], groups: Container[str] = (), most: int = MAX_HOSTS) -> tuple[str, ...]:
    """A list with nothing but names, groups and patterns. `ALL` is every host, unless it is a group."""
    if all(words) and not re.search(r"[\[\],\s]|ALL", "".join(words)):
        return words
    names: list[str] = []
    for word in words:
        if not (listed := host_list(word, most, patterns=True)):
            raise Invalid(f"{word!r} names no host; for every host, write ALL")
        if len(names) + len(listed) > most:
            raise Invalid(f"{word!r} makes a list of more than {most} hosts")
        names += listed
    everything = {} if "ALL" in groups else {"ALL": "*", "~ALL": "~*"}
    return tuple(dict.fromkeys(everything.get(name, name) for name in names))


def shortened(words: Iterable[str]) -> list[str]:
    """A list that `written_out` gives back as it is, with ranges for its long runs."""
    short: list[str] = []
    for stem, group in itertools.groupby(words, lambda word: re.sub(r"(?<![0-9])[0-9]{1,9}$", "[", word)):
        run = list(group)
        short += [short_hosts(run)] if len(run) > 3 and stem.endswith("[") else run
    return short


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
