"""The submitter's soft resource limits, which travel in a variable of the job's environment, as Slurm's do.

A controller stores that like any other variable. The keeper takes it out, and sets the limits before the command runs.
"""

import functools
import resource

VARIABLE = "HASCHED_RLIMITS"
"""As in `NOFILE=1024,STACK=8388608,AS=-1`, where -1 is unlimited."""
LOGIN = "HASCHED_LOGIN_ENV"
"""The job wants the minimal login environment of its host. It has one of its own only to carry the limits."""
LOGIN_BENEATH = "beneath"
"""As the value of `LOGIN`: the job's own variables go on top of that environment."""
NAMES = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")

_KINDS: dict[str, int] = {name: getattr(resource, f"RLIMIT_{name}") for name in NAMES}


def of_this_process(names: tuple[str, ...] = NAMES) -> str:
    return ",".join(f"{name}={resource.getrlimit(_KINDS[name])[0]}" for name in names)


@functools.lru_cache(maxsize=32)
def parse(text: str) -> dict[int, int]:
    """By the number of each kind. What is not understood is left out, since a later client may send more."""
    pairs = (item.partition("=")[::2] for item in text.split(",", 2 * len(NAMES)))
    return {
        _KINDS[name]: int(value)
        for name, value in pairs
        if name in _KINDS and (value == "-1" or (value.isascii() and value.isdigit() and len(value) < 19))
    }


def changes(wanted: dict[int, int]) -> dict[int, tuple[int, int]]:
    """The soft and hard limits that a child of this process must set to come as near as the hard ones allow."""
    found = {}
    for kind, soft in wanted.items():
        now, hard = resource.getrlimit(kind)
        if hard != resource.RLIM_INFINITY and not 0 <= soft <= hard:
            soft = hard
        if soft != now:
            found[kind] = soft, hard
    return found
