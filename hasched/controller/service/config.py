"""Showing, checking, applying and rolling back the replicated config."""

import asyncio
from collections.abc import Awaitable, Callable, Container
from typing import Any

import msgspec
from msgspec.structs import replace

from hasched.controller.parts import Parts
from hasched.controller.service.base import Caller, Refused, commit, first_result
from hasched.core import plugins
from hasched.core.admission import check_config
from hasched.model import levels
from hasched.model.api.config import (
    ConfigBrief,
    ConfigHistory,
    ConfigRequest,
    ConfigResult,
    ConfigView,
    RollbackRequest,
)
from hasched.model.commands import ApplyConfig, RequestKey
from hasched.model.config import Config, ConfigVersion, SubmitRuleSettings, without_secrets
from hasched.model.configdoubts import doubts
from hasched.model.configfile import config_from_document, diff_configs, render_config
from hasched.model.defaults import named_keys, with_defaults
from hasched.model.errors import Invalid
from hasched.model.hostlists import with_hosts_written_out
from hasched.model.tomlfile import load_document
from hasched.state import State

_DEFAULTS = ConfigVersion(0, Config(), note="the built-in defaults")
_last_rendered: dict[bool, tuple[ConfigVersion, str]] = {}

Trial = Callable[[Config, bool], Awaitable[list[str]]]
"""Tries a config on what is outside the controller, and gives warnings. It is told if the config is to be applied."""


def _version(state: State, number: int) -> ConfigVersion:
    if number and number not in state.configs:
        raise Refused("not_found", f"no config version {number} is kept; `hasched config history` lists those that are")
    return state.configs.get(number, _DEFAULTS)


def show(state: State, caller: Caller, number: int | None) -> ConfigView:
    kept = _version(state, state.config_version if number is None else number)
    config, text = kept.config, kept.text
    # Rules' options and the operator's comments may hold secrets too.
    if not caller.admin:
        rules = dict.fromkeys(config.submit_rules, SubmitRuleSettings())
        config, text = replace(without_secrets(config), submit_rules=rules), ""
    return ConfigView(
        version=kept.version,
        time=kept.time,
        user=kept.user,
        note=kept.note,
        text=text or _rendered(kept, config, caller.admin),
        config=_with_defaults(config),
    )


def _rendered(kept: ConfigVersion, config: Config, admin: bool) -> str:
    """Any user may ask again and again, and long lists of hosts take a while to shorten."""
    if admin not in _last_rendered or _last_rendered[admin][0] is not kept:
        _last_rendered[admin] = kept, render_config(config)
    return _last_rendered[admin][1]


def _with_defaults(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    return {name: _with_defaults(item) for name, item in value.items()} if isinstance(value, dict) else value


def history(state: State) -> ConfigHistory:
    kept = [state.configs[number] for number in sorted(state.configs)]
    return ConfigHistory(versions=msgspec.convert(kept, tuple[ConfigBrief, ...], from_attributes=True))


async def check(parts: Parts, request: ConfigRequest, trial: Trial | None = None) -> ConfigResult:
    config = await _parse(parts, request.text)
    warnings = await _vet(parts, config, trial, applying=False)
    state = parts.replica.state
    diff = tuple(diff_configs(state.config, config))
    return ConfigResult(version=state.config_version, changed=bool(diff), diff=diff, warnings=warnings)


async def apply(
    parts: Parts, caller: Caller, request: ConfigRequest, key: RequestKey | None, trial: Trial
) -> ConfigResult:
    if first := first_result(parts.replica, caller.user, key):
        return _result(parts.replica.state, first.version)
    config = await _parse(parts, request.text)
    return await _apply(parts, caller, ApplyConfig(config, request.text, request.note, request.expected), key, trial)


async def rollback(
    parts: Parts, caller: Caller, request: RollbackRequest, key: RequestKey | None, trial: Trial
) -> ConfigResult:
    state = parts.replica.state
    if first := first_result(parts.replica, caller.user, key):
        return _result(state, first.version)
    if request.version is None and not state.config_version:
        raise Refused("conflict", "no config has been applied yet, so there is none to go back to")
    old = _version(state, state.config_version - 1 if request.version is None else request.version)
    note = request.note or f"rollback to version {old.version}"
    current = state.config_version
    named = await asyncio.get_running_loop().run_in_executor(None, named_keys, old.text)
    config = await asyncio.get_running_loop().run_in_executor(None, with_hosts_written_out, old.config)
    return await _apply(
        parts, caller, ApplyConfig(_at_level(parts, config, named), old.text, note, current), key, trial
    )


def _at_level(parts: Parts, config: Config, named: Container[str]) -> Config:
    """A controller of level 1 knows none of the newer defaults."""
    return with_defaults(config, named, new=parts.replica.state.level >= levels.NEW_DEFAULTS)


async def _parse(parts: Parts, text: str) -> Config:
    """A refusal names the key alone, since only the caller knows which file this is."""

    def parse() -> tuple[Config, Container[str]]:
        return config_from_document(load_document(text, "the config")), named_keys(text)

    # A large file takes long enough to cost heartbeats.
    config, named = await asyncio.get_running_loop().run_in_executor(None, parse)
    return _at_level(parts, config, named)


async def _apply(
    parts: Parts, caller: Caller, command: ApplyConfig, key: RequestKey | None, trial: Trial
) -> ConfigResult:
    warnings = await _vet(parts, command.config, trial, applying=True)
    before = parts.replica.state.config_version
    version = (await commit(parts.replica, caller, command, key)).version
    if version == before:
        return ConfigResult(version=version, changed=False, diff=(), warnings=warnings)
    return _result(parts.replica.state, version, warnings)


def _result(state: State, version: int, warnings: tuple[str, ...] = ()) -> ConfigResult:
    old, new = (state.configs.get(number, _DEFAULTS).config for number in (version - 1, version))
    diff = tuple(diff_configs(old, new))
    return ConfigResult(version=version, changed=bool(diff), diff=diff, warnings=warnings)


async def _vet(parts: Parts, config: Config, trial: Trial | None, *, applying: bool) -> tuple[str, ...]:
    """Raises `Invalid` for a config that must be refused, and returns the warnings for one that need not be."""
    check_config(config)
    warnings, state = _check_plugins(parts, config), parts.replica.state
    hosts = [*state.workers, *(name for name, each in state.enrollments.items() if not each.revoked)]
    warnings += await asyncio.get_running_loop().run_in_executor(None, list, doubts(config, hosts))
    warnings += await trial(config, applying) if trial else ()
    for name, counts in sorted(parts.replica.state.queue_counts.items()):
        if name not in config.queues:
            warnings.append(f"the queue {name} is not in this config, but still has {sum(counts.values()):,} jobs")
    return tuple(warnings)


def _check_plugins(parts: Parts, config: Config) -> list[str]:
    """Any controller may lead next, so each must be able to schedule under the config."""
    current = plugins.required(parts.replica.state.config)
    needed = [(kind, name) for kind, names in plugins.required(config).items() for name in names]
    new = [name for kind, name in needed if name not in current.get(kind, ())]
    warnings = []
    for member in parts.members.views():
        installed = member.info.plugins if member.reachable and member.info else None
        if installed is None and new:
            warnings.append(f"{member.name} could not be asked whether it has {', '.join(new)}")
        for kind, name in needed:
            if installed is not None and name not in installed.get(kind, ()):
                raise Invalid(f"{member.name} lacks the plugin {name!r} ({kind}); install it there and restart it")
    return warnings
