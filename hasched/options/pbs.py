"""`#PBS` lines, which Slurm's sbatch reads too. Each becomes Slurm's own options, or draws a warning."""

import re
from collections.abc import Iterator, Sequence

_PLAIN = {
    "-N": "--job-name",
    "-A": "--account",
    "-q": "--partition",
    "-t": "--array",
    "-J": "--array",
    "-M": "--mail-user",
    "-o": "--output",
    "-e": "--error",
    "-i": "--input",
}
_RESOURCES = {"walltime": "--time", "mem": "--mem", "pmem": "--mem-per-cpu", "file": "--tmp", "nice": "--nice"}
_CHUNKS = {"ppn": "--ntasks-per-node", "mpiprocs": "--ntasks-per-node", "gpus": "--gpus-per-node", "mem": "--mem"}
_MAIL = {"a": "FAIL", "b": "BEGIN", "e": "END", "n": "NONE"}


def as_slurm(words: Sequence[str], unread: list[str]) -> Iterator[str]:
    """What has no counterpart is added to `unread`."""
    left = list(reversed(words))
    while left:
        word = left.pop()
        name = word[:2]
        if name in ("-h", "-V"):
            yield from ["--hold"] * (name == "-h")
            continue
        value = word[2:] or (left.pop() if left and not left[-1].startswith("-") else "")
        if name in _PLAIN:
            yield f"{_PLAIN[name]}={value}"
        elif name == "-l":
            yield from _resources(value, unread)
        elif name == "-v":
            yield f"--export=ALL,{value}"
        elif name == "-m":
            yield f"--mail-type={','.join(_MAIL[letter] for letter in value if letter in _MAIL)}"
        elif name == "-W" and value.startswith("depend="):
            yield f"--dependency={value.removeprefix('depend=')}"
        elif (name, value) != ("-j", "oe"):
            unread.append(f"{name} {value}".strip())


def _resources(text: str, unread: list[str]) -> Iterator[str]:
    for item in text.split(","):
        name, _, value = item.partition("=")
        if name in _RESOURCES:
            yield f"{_RESOURCES[name]}={value}"
        elif name in ("nodes", "select") and re.fullmatch(r"[0-9]+(:\w+=\w+)*", value):
            number, *parts = value.split(":")
            yield f"--nodes={number}"
            yield from _of_each_host(dict(part.split("=") for part in parts), unread)
        elif name == "ncpus":
            yield f"--mincpus={value}"
        else:
            unread.append(f"-l {item}")


def _of_each_host(amounts: dict[str, str], unread: list[str]) -> Iterator[str]:
    for name, value in amounts.items():
        if option := _CHUNKS.get(name, "--mincpus" * (name == "ncpus")):
            yield f"{option}={value}"
        else:
            unread.append(f"-l {name}={value}")
