"""What a config gets for the scheduler's keys that its file does not name.

A stored default never changes, since records leave it out and recordings must replay. So a newer default is written
into the config as if the file had named it: when the file is parsed, and, for a config from level 1, when the cluster
reaches level 2. Only the file's text can tell `picker = "fcfs"` from no picker at all.
"""

from collections.abc import Container

from msgspec.structs import replace

from hasched.model.config import Config, Scheduler
from hasched.model.errors import Invalid
from hasched.model.tomlfile import load_document

ADAPTIVE = "adaptive"

NEW_DEFAULTS: dict[str, tuple[str, tuple[str, ...]]] = {
    "picker": (ADAPTIVE, ("picker", "backfill")),
    "host_policy": ("balance", ("host_policy", "gpu_policy")),
    "gpu_policy": ("numa,binpack", ("host_policy", "gpu_policy")),
}
"""For each key: its default from level 2 on, and the keys that keep the stored default when a file names any."""

_STORED = Scheduler()


def with_defaults(config: Config, named: Container[str], *, new: bool = True) -> Config:
    """Gives the keys that were left to their defaults the new ones, or else those of level 1."""
    chosen = {
        key: value if new else getattr(_STORED, key)
        for key, (value, keys) in NEW_DEFAULTS.items()
        if getattr(config.scheduler, key) in (value, getattr(_STORED, key)) and not any(each in named for each in keys)
    }
    return replace(config, scheduler=replace(config.scheduler, **chosen))


def named_keys(text: str) -> Container[str]:
    """Those of `[scheduler]` in a config's text. One that cannot be read counts as naming all, so nothing changes."""
    try:
        named = load_document(text, "the config").get("scheduler", ())
    except Invalid:
        return Scheduler.__struct_fields__
    return named if isinstance(named, dict) else ()
