"""Whether a name that a user gave means a GPU's model.

People write `a100`, drivers say `NVIDIA A100-SXM4-80GB`, and gres.conf has `nvidia_a100-sxm4-80gb`. So both names are
cut into words, without case, and each word that was asked for must be one of the model's. Words may also be run
together on either side, as in `2080ti`. Part of a word never matches: an L40S is no `l4`.
"""

import re
from functools import lru_cache

from hasched.model.levels import WHOLE_WORD_MODELS

MAX_RUN = 4
"""How many of a model's words may be run together."""

_WORD = re.compile(r"[^\W_]+(?:\.[^\W_]+)*")
_MIG_PROFILE = re.compile(r"(\d+c\.)?\d+g\.\d+gb")


def _words(name: str) -> list[str]:
    return _WORD.findall(name.casefold())


def _is_slice(words: list[str]) -> bool:
    return any(word == "mig" or _MIG_PROFILE.fullmatch(word) for word in words)


@lru_cache(maxsize=4096)
def means(wanted: str, model: str) -> bool:
    """A MIG instance is only a slice of its GPU, so it answers only to a name that has its profile or `mig`."""
    asked, words = _words(wanted), _words(model)
    if not asked or (_is_slice(words) and not _is_slice(asked)):
        return False
    runs = {"".join(words[first : first + count]) for first in range(len(words)) for count in range(1, MAX_RUN + 1)}
    return runs.issuperset(asked) or "".join(asked) in runs


def matches(wanted: str, model: str, level: int) -> bool:
    """By the rule for a host of that level."""
    return means(wanted, model) if level >= WHOLE_WORD_MODELS else wanted.casefold() in model.casefold()
