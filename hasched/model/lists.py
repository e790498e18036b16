"""Whom a list of names takes in.

A word is a name, a group of that kind, or a shell-style pattern, and a leading `~` excludes. A list with nothing but
exclusions takes in all the rest. In a list of users, `@physics` is a Unix group. Whether somebody is in one may not be
known, so such a list has three answers, and each caller takes the third in the way that grants nothing.

Host ranges are written out before a list is stored: see `hasched.model.hostnames`.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

NameGroups = Mapping[str, tuple[str, ...]]
UnixGroups = Mapping[str, bool] | None
"""Whether one user is in each Unix group that could be looked up. With None, `@` means nothing special."""

_LONG = 16
_MAX_KEPT = 1024


class _Words(NamedTuple):
    plain: frozenset[str]
    others: list[str]


_kept: dict[tuple[int, int], tuple[object, _Words, _Words | None]] = {}
"""Long lists by identity, since hashing one costs as much as reading it. An entry keeps its list and groups alive."""


def is_pattern(word: str) -> bool:
    return "*" in word or "?" in word or "[" in word


def _words(words: list[str], groups: NameGroups) -> _Words:
    others = [word for word in words if word in groups or is_pattern(word) or word.startswith("@")]
    return _Words(frozenset(words).difference(others), others)


def _read(names: tuple[str, ...], groups: NameGroups) -> tuple[_Words, _Words | None]:
    """What a list excludes, and what it asks for, if anything."""
    key = id(names), id(groups)
    if (known := _kept.get(key)) is None:
        unwanted = [word[1:] for word in names if word.startswith("~")]
        wanted = [word for word in names if not word.startswith("~")]
        known = (names, groups), _words(unwanted, groups), _words(wanted, groups) if wanted else None
        if len(names) > _LONG:
            if len(_kept) >= _MAX_KEPT:
                _kept.clear()
            _kept[key] = known
    return known[1:]


def _hit(words: _Words, groups: NameGroups, own: tuple[str, ...], unix: UnixGroups) -> bool | None:
    if not words.plain.isdisjoint(own):
        return True
    found: bool | None = False
    for word in words.others:
        if word in groups:
            hit = bool(groups[word]) and takes_in(groups[word], groups, own, unix)
        elif unix is not None and word.startswith("@"):
            hit = unix.get(word[1:])
        else:
            hit = any(word == name or fnmatchcase(name, word) for name in own)
        if hit:
            return True
        found = None if hit is None else found
    return found


def takes_in(names: tuple[str, ...], groups: NameGroups, own: tuple[str, ...], unix: UnixGroups = None) -> bool | None:
    """`own` are the names that one thing answers to, such as a project and those above it. None where it is unknown.

    Parsing refuses groups that contain themselves, which bounds the recursion.
    """
    if not names:
        return True
    unwanted, wanted = _read(names, groups)
    if barred := _hit(unwanted, groups, own, unix):
        return False
    taken = True if wanted is None else _hit(wanted, groups, own, unix)
    return None if taken and barred is None else taken


def covers(names: tuple[str, ...], groups: NameGroups, name: str) -> bool:
    return not names or bool(takes_in(names, groups, (name,)))
