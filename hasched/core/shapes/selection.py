"""Gives a `select` expression its meaning on a fleet, as a function from a room to the hosts that pass.

A host that lacks a value fails every comparison with it. A word is a tag or resource where the cluster has one of that
name, else a number or a size; opposite a string it is a string. Any other word is refused.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hasched.core import gpu_models
from hasched.core.fleet import FROM_ROOM, SIZES, Fleet
from hasched.core.request import MEBIBYTES, Expr, quantity
from hasched.core.room import Floats, Mask, Room
from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import written_out
from hasched.model.levels import WHOLE_WORD_MODELS

Test = Callable[[Room], Mask]
Numbers = Callable[[Room], Floats]

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_RELATIONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class HostTest(NamedTuple):
    label: str
    test: Test
    varies: bool
    """It reads a gauge or what is free."""
    best_when_idle: bool
    """A host that fails it when idle can never pass it."""
    floor: tuple[str, int, float] | None = None
    """Where it says only that a name's value, times a sign, is at least a number, and no job's start can make it so."""


def unknown(name: str, fleet: Fleet) -> Invalid:
    return Invalid(
        f"unknown resource or tag {name!r}; {nearest(name, fleet.known())} "
        "(to use one before any worker has it, declare it under [resources] in the config)"
    )


def bare_size(fleet: Fleet) -> float:
    """The MiB in a size written without a unit."""
    return MEBIBYTES[fleet.config.scheduler.size_unit[0].lower()]


def bind(expr: Expr, fleet: Fleet) -> HostTest:
    binder = _Binder(fleet)
    test = binder.test(expr)

    def quiet(room: Room) -> Mask:
        with np.errstate(all="ignore"):
            return test(room)

    varying = [name for name in binder.names if fleet.varies(name)]
    floor = expr.op in (">", ">=") and varying == [expr.operands[0].text] and varying[0] not in fleet.measured
    return HostTest(f"select[{expr}]", quiet, bool(varying), floor or not varying, _floor(expr, varying, fleet))


def _floor(expr: Expr, varying: list[str], fleet: Fleet) -> tuple[str, int, float] | None:
    if expr.op not in (">", ">=", "<", "<=") or any(each.op != "word" for each in expr.operands):
        return None
    name, amount = expr.operands[0].text, quantity(expr.operands[1].text)
    sign = -1 if name == "ut" and name in fleet.measured else 1
    if varying != [name] or not amount or expr.op.startswith(">") != (sign > 0):
        return None
    least = sign * amount.value * (bare_size(fleet) if name in SIZES and not amount.sized else 1)
    return name, sign, least if expr.op.endswith("=") else math.nextafter(least, math.inf)


class _Binder:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.names: list[str] = []

    def _name(self, expr: Expr) -> str | None:
        """The tag or resource that the expression is, if it is one."""
        if expr.op in ("word", "-") and expr.text and self._fleet.knows(expr.text):
            return expr.text
        return None

    def test(self, expr: Expr) -> Test:
        fleet = self._fleet
        if expr.op in ("&&", "||"):
            tests, join = [self.test(each) for each in expr.operands], np.all if expr.op == "&&" else np.any
            return lambda room: np.asarray(join([test(room) for test in tests], axis=0))
        if expr.op == "!":
            inner = self.test(expr.operands[0])
            return lambda room: ~inner(room)
        if expr.op == "defined":
            return self._defined(expr.text)
        if expr.op in _RELATIONS:
            return self._comparison(expr)
        if expr.text and not self._name(expr) and not (expr.op == "quoted" and fleet.knows(expr.text)):
            raise unknown(expr.text, fleet)
        if expr.text and fleet.texts(expr.text) is not None:
            return self._defined(expr.text)
        numbers = self._lookup(expr.text) if expr.text else self.numbers(expr, 1.0)
        return lambda room: np.nan_to_num(numbers(room)) != 0

    def _defined(self, name: str) -> Test:
        fleet = self._fleet
        if not fleet.knows(name):
            return lambda room: ~fleet.everywhere
        numbers = self._lookup(name)

        def test(room: Room) -> Mask:
            texts = fleet.texts(name)
            return ~np.isnan(numbers(room)) if texts is None else np.array([t is not None for t in texts], dtype=bool)

        return test

    def _lookup(self, name: str) -> Numbers:
        self.names.append(name)
        return lambda room: self._fleet.numbers(name, room)

    def _comparison(self, expr: Expr) -> Test:
        left, right = expr.operands
        if expr.op in ("==", "!="):
            if left.text == "type" and right.text in ("any", "local") and not self._is_a_type(right.text):
                return lambda room: self._fleet.everywhere == (expr.op == "==")
            for name, word in ((self._name(left), right), (self._name(right), left)):
                if name and word.text and self._is_string(name, word):
                    return self._equality(name, word.text, expr.op == "==")
        scale = bare_size(self._fleet)
        first = self.numbers(left, scale if self._sized(right) and not self._sized(left) else 1.0)
        second = self.numbers(right, scale if self._sized(left) and not self._sized(right) else 1.0)
        relation = _RELATIONS[expr.op]

        def test(room: Room) -> Mask:
            one, other = first(room), second(room)
            return np.asarray(relation(one, other) & ~np.isnan(one) & ~np.isnan(other))

        return test

    def _is_a_type(self, word: str) -> bool:
        """Whether a site has given the attribute `type` a meaning of its own, in which this word is a value."""
        types = self._fleet.texts("type") if self._fleet.knows("type") else None
        return types is not None and word in types.tolist()

    def _is_string(self, name: str, word: Expr) -> bool:
        if word.op == "quoted" or (name not in self._fleet.gauges and self._fleet.texts(name) is not None):
            return True
        # A gauge's values come and go, so there the word alone decides.
        numeric = quantity(word.text) or word.text in ("true", "false") or self._name(word)
        return not numeric and name not in FROM_ROOM

    def _equality(self, name: str, word: str, wanted: bool) -> Test:
        fleet = self._fleet
        self.names.append(name)
        if name == "hname":
            listed = written_out((word,), fleet.config.groups.hosts)
            return lambda room: np.asarray(fleet.hosts(listed) == wanted)

        def test(room: Room) -> Mask:
            texts: Any = fleet.texts(name)
            if texts is None:
                return ~np.isnan(fleet.numbers(name, room)) & (not wanted)
            equal = [text == word for text in texts]
            if name == "gpu_model":
                meant = {text for text in set(texts) if gpu_models.means(word, text or "")}
                for column in np.flatnonzero(fleet.levels >= WHOLE_WORD_MODELS).tolist() if meant else ():
                    equal[column] |= texts[column] in meant
            return np.array(
                [text is not None and same == wanted for text, same in zip(texts, equal, strict=True)], bool
            )

        return test

    def _sized(self, expr: Expr) -> bool:
        """Whether it is an amount of memory, as against a count or a ratio."""
        if expr.op == "word":
            amount = quantity(expr.text)
            return expr.text in SIZES or bool(amount and amount.sized)
        sized = [self._sized(each) for each in expr.operands]
        return sized[0] and not sized[1] if expr.op == "/" else any(sized)

    def numbers(self, expr: Expr, scale: float) -> Numbers:
        """`scale` is the unit of a bare number here."""
        fleet = self._fleet
        constant = quantity(expr.text) if expr.op == "word" else None
        if constant or (expr.op == "word" and expr.text in ("true", "false")):
            value = constant.value * (1 if constant.sized else scale) if constant else float(expr.text == "true")
            return lambda room: np.full(fleet.size, value)
        if name := self._name(expr):
            if name in fleet.static and fleet.texts(name) is not None:
                raise Invalid(f"{name!r} is a string, so it can only be compared with == or !=")
            return self._lookup(name)
        if expr.op in ("word", "quoted"):
            raise unknown(expr.text, fleet)
        if expr.op == "neg":
            inner = self.numbers(expr.operands[0], scale)
            return lambda room: -inner(room)
        if expr.op in _ARITHMETIC:
            return self._arithmetic(expr, scale)
        test = self.test(expr)
        return lambda room: test(room).astype(np.float64)

    def _arithmetic(self, expr: Expr, scale: float) -> Numbers:
        left, right = expr.operands
        if expr.op in "+-":
            unit = bare_size(self._fleet) if self._sized(expr) else scale
            first, second = (self.numbers(each, 1.0 if self._sized(each) else unit) for each in expr.operands)
        else:
            # The unit applies once to a product, so it goes on the whole.
            first, second = self.numbers(left, 1.0), self.numbers(right, 1.0)
        factor, apply = 1.0 if expr.op in "+-" else scale, _ARITHMETIC[expr.op]
        return lambda room: np.asarray(apply(first(room), second(room)) * factor)
