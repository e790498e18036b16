"""The cluster config as a TOML file: reading, writing, comparing, and overriding single keys.

The file mirrors `Config`, except that a limit's caps are plain keys of its table. Every way in ends in
`config_from_document`, which refuses a bad config whole.
"""

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import tomli_w
from msgspec.structs import replace

from hasched.model.config import Cap, Config, Limit, Queue, Scheduler
from hasched.model.configcheck import BUILT_IN_CAPS, LIMIT_KEYS, cappable, check_references
from hasched.model.defaults import ADAPTIVE, with_defaults
from hasched.model.errors import Invalid, nearest
from hasched.model.hostlists import host_lists, with_hosts_written_out
from hasched.model.hostnames import host_words, shortened
from hasched.model.tomlfile import Document, Key, key_path, load_document, naming, refuse, spell, table, typed_value
from hasched.model.tomlrecords import MAX_NUMBER, from_document, tidy, to_document, unquoted, write_size
from hasched.model.units import parse_size

MAX_CONFIG_BYTES = 1 << 20
_PERCENT = re.compile(r"\s*(\d+(?:\.\d*)?(?:e-?\d+)?)\s*%\s*")
_LIST_KEYS = frozenset({"per", "users", "queues", "projects", "hosts", "preempts", "events", "tags"})


def parse_config(text: str | bytes, name: str = "the config") -> Config:
    """Raises `Invalid`, naming the file, the key and the nearest valid one."""
    if len(text) > MAX_CONFIG_BYTES:
        raise Invalid(f"{name} is larger than {MAX_CONFIG_BYTES >> 20} MiB; is it a config file?")
    document = load_document(text, name)
    with naming(name):
        return config_from_document(document)


def config_from_document(document: Document) -> Config:
    given = {key: value for key, value in document.items() if key != "limits"}
    if "budgets" in given:
        given["budgets"] = {name: _dated(each) for name, each in table(given["budgets"], ("budgets",)).items()}
    config = from_document(given, Config)
    limits = table(document.get("limits", {}), ("limits",))
    config = replace(
        config,
        queues=_with_default_queue(config.queues),
        limits={name: _read_limit(limit, ("limits", name), config) for name, limit in limits.items()},
    )
    config = with_hosts_written_out(config)
    check_references(config)
    return with_defaults(config, table(document.get("scheduler", {}), ("scheduler",)))


def _dated(budget: object) -> object:
    """TOML has dates of its own, without quotes."""
    if isinstance(budget, dict) and isinstance(budget.get("start"), datetime.date):
        return budget | {"start": budget["start"].isoformat()}
    return budget


def _with_default_queue(queues: dict[str, Queue]) -> dict[str, Queue]:
    if len(queues) == 1:
        return {name: replace(queue, default=True) for name, queue in queues.items()}
    return queues or Config().queues


def _read_limit(value: object, key: Key, config: Config) -> Limit:
    given = table(value, key)
    known = cappable(config)
    caps = {}
    for name, cap in given.items():
        if name in known:
            caps[name] = _read_cap(cap, (*key, name))
        elif name in config.resources:
            raise refuse((*key, name), "a static resource is never used up, so it cannot be capped")
        elif name not in LIMIT_KEYS:
            raise refuse((*key, name), f"unknown key or resource; {nearest(name.lower(), [*LIMIT_KEYS, *known])}")
    if not caps:
        raise refuse(key, f"caps nothing; add one of {', '.join(BUILT_IN_CAPS)}, or a resource")
    scope = {name: item for name, item in given.items() if name not in caps}
    return replace(from_document({**scope, "caps": {}}, Limit, key), caps=caps)


def _read_cap(value: object, key: Key) -> Cap:
    if isinstance(value, str) and (share := _PERCENT.fullmatch(value)):
        if key[-1] == "jobs":
            raise refuse(key, "there is no total of jobs to take a percentage of; give a number")
        if float(share[1]) > 100:
            raise refuse(key, f"{value!r} is more than 100%")
        return Cap(float(share[1]), percent=True)
    if isinstance(value, str) and key[-1] == "mem":
        try:
            return Cap(float(parse_size(value)))
        except Invalid as error:
            raise refuse(key, str(error)) from None
    value = unquoted(value, float)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_NUMBER:
        raise refuse(key, f'expected a number from 0 up, or a percentage such as "50%", not {value!r:.80}')
    return Cap(float(value))


def _document(config: Config, *, defaults: bool = False) -> Document:
    document = to_document(config, defaults=defaults)
    for name, limit in config.limits.items():
        written = document["limits"][name]
        del written["caps"]
        written.update({resource: _write_cap(resource, cap) for resource, cap in limit.caps.items()})
    for path, words in host_lists(config):
        document[str(path[0])][path[1]][path[2]] = shortened(words)
    return document


def _own_keys(config: Config, section: str) -> Document:
    """The tables of a section, even where they are the default ones."""
    written: Document | None = _document(config).get(section)
    return written or {name: to_document(each) for name, each in getattr(config, section).items()}


def _write_cap(resource: str, cap: Cap) -> str | float:
    if cap.percent:
        return f"{tidy(cap.value)}%"
    return write_size(cap.value) if resource == "mem" else tidy(cap.value)


def render_config(config: Config) -> str:
    """TOML that parses back to `config`. `[cluster]` and `[scheduler]` show their defaults too."""
    document = {
        "cluster": to_document(config.cluster, defaults=True),
        "scheduler": {key: value for key, value in to_document(config.scheduler, defaults=True).items() if value != {}},
        "queues": _own_keys(config, "queues"),
    }
    return tomli_w.dumps(document | {key: value for key, value in _document(config).items() if key not in document})


def diff_configs(old: Config, new: Config) -> list[str]:
    """One line for each change: `+ KEY = VALUE`, `- KEY = VALUE` or `~ KEY: OLD -> NEW`."""
    before, after = _document(old, defaults=True), _document(new, defaults=True)
    lines: list[str] = []
    for section in after:
        if section in ("cluster", "scheduler", "groups", "mail"):
            lines += _differences(before[section], after[section], (section,))
            continue
        for name in {**before[section], **after[section]}:
            if name in before[section] and name in after[section]:
                lines += _differences(before[section][name], after[section][name], (section, name))
            else:
                sign, config = ("+", new) if name in after[section] else ("-", old)
                lines += _whole_table(sign, config, section, name)
    return lines


def _whole_table(sign: str, config: Config, section: str, name: str) -> list[str]:
    keys = _own_keys(replace(Config(), **{section: {name: getattr(config, section)[name]}}), section)[name]
    lines = [f"{sign} {spell((section, name, key))} = {_inline(value)}" for key, value in keys.items()]
    return lines or [f"{sign} [{spell((section, name))}]"]


def _differences(before: Document, after: Document, key: Key) -> Iterator[str]:
    for name in {**before, **after}:
        old, new, inner = before.get(name), after.get(name), (*key, name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, inner)
        elif inner == ("mail", "password"):
            yield from [f"~ {spell(inner)}"] * (old != new)
        elif old is None:
            yield f"+ {spell(inner)} = {_inline(new)}"
        elif new is None:
            yield f"- {spell(inner)} = {_inline(old)}"
        elif old != new:
            yield f"~ {spell(inner)}: {_inline(old)} -> {_inline(new)}"


def _inline(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def with_settings(config: Config, settings: Iterable[str]) -> Config:
    """Applies `KEY=VALUE` settings, such as `scheduler.backfill=none`. `KEY=` removes a key or a whole table."""
    document = _document(config)
    document["queues"] = _own_keys(config, "queues")
    document["scheduler"] = to_document(config.scheduler, defaults=True)
    if (config.scheduler.picker, config.scheduler.backfill) == (ADAPTIVE, "easy"):
        # As in a file that names neither, where naming a kind of backfill alone means `fcfs`.
        del document["scheduler"]["picker"], document["scheduler"]["backfill"]
    given = list(settings)
    for setting in given:
        _set(document, setting)
    try:
        return config_from_document(document)
    except Invalid as error:
        raise Invalid(f"--set {' '.join(given)}: {error}") from None


def added_tables(configs: Sequence[Config], settings: Iterable[str]) -> Iterator[str]:
    """A warning for each setting of one key that brings a table into being, as a mistyped name would."""
    for setting in settings:
        path = key_path(setting.partition("=")[0].strip())
        if len(path) > 2 and path[0] in ("queues", "limits", "resources", "qos", "budgets", "hosts"):
            known = {name for config in configs for name in getattr(config, path[0])}
            if path[1] not in known:
                hint = nearest(path[1], known)
                added = f"{setting} adds {spell(tuple(path[:2]))}, which the config does not have"
                yield f"{added}; {hint}" if hint.endswith("?") else added


def _set(document: Document, setting: str) -> None:
    dotted, equals, text = (part.strip() for part in setting.partition("="))
    path = key_path(dotted) if equals else []
    if not path:
        raise Invalid(f"--set takes KEY=VALUE, as in scheduler.backfill=none, not {setting!r}")
    if len(path) == 1 and path[0] in Scheduler.__struct_fields__:
        path.insert(0, "scheduler")
    for depth, word in enumerate(path[:-1], start=1):
        document = table(document.setdefault(word, {}), tuple(path[:depth]))
    if text and "hosts" in (path[-1], *path[1:2]) and path[0] != "hosts" and typed_value(text) == text:
        document[path[-1]] = host_words(text)
    elif text:
        document[path[-1]] = _setting_value(text, is_list=path[-1] in _LIST_KEYS or path[0] == "groups")
    elif document.pop(path[-1], None) is None:
        raise Invalid(f"--set {setting}: {dotted} is not set, so it cannot be removed; {nearest(path[-1], document)}")


def _setting_value(text: str, *, is_list: bool) -> object:
    value = typed_value(text)
    return [word.strip() for word in text.split(",")] if is_list and value == text else value
