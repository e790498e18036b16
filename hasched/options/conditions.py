"""The expressions of `bsub -w`, such as `done(prep) && (exit(41) || ended("fit*"))`.

The cluster takes dependencies that must all hold, of which those in one `group` are alternatives. So an expression is
brought into that form, an AND of ORs, while it is read. A job that is given by name or by several indexes stays so,
until `hasched.client.dependencies` looks it up.
"""

from __future__ import annotations

import re

from hasched.model.errors import Invalid
from hasched.options.table import Settings, array_indexes, job_ref

MAX_CONDITIONS = 25_000
MAX_DEPTH = 32

_ON = {"done": "done", "exit": "failed", "ended": "ended", "started": "started"}
_OF_ALL_ELEMENTS = {"numdone": "done", "numended": "ended"}
_QUOTED = r""""[^"]*"|'[^']*'"""
_JOB = rf"""(?:{_QUOTED}|[^\s()&|!,"'\[]+)(?:\s*\[[^\]]*\])?"""
_TOKEN = re.compile(rf"""\s*(?:(\w+)\s*\(\s*({_JOB})\s*(?:,([^()]*))?\)|({_JOB})|(&&|\|\||\S))""")

Clauses = list[list[Settings]]


def parse_conditions(text: str) -> list[Settings]:
    tokens = [_condition(found) for found in _TOKEN.finditer(text.strip())][::-1]
    clauses = _either(tokens, 0)
    if tokens:
        raise Invalid(f"{text!r} is not conditions joined by && and ||, like 'done(42) && ended(fit)'")
    if any(len(clause) > 1 and each["each"] for clause in clauses for each in clause):
        raise Invalid("a condition on each element, [*], cannot be joined by ||")
    return [
        each | {"group": number} if len(clause) > 1 else each
        for number, clause in enumerate(clauses, 1)
        for each in clause
    ]


def _condition(found: re.Match[str]) -> Settings | str:
    """A dependency, or an operator or bracket."""
    test, job, rest, bare, sign = found.groups()
    if sign:
        return str(sign)
    if test in _OF_ALL_ELEMENTS and rest and rest.strip() == "*":
        return _job(job) | {"on": _OF_ALL_ELEMENTS[test]}
    if test and (test not in _ON or rest is not None):
        raise Invalid(f"{found[0].strip()} is not supported; use done, exit, ended or started of a job, with no code")
    return _job(job or bare) | {"on": _ON[test or "done"]}


def _job(text: str) -> Settings:
    word = re.sub(_QUOTED, lambda quoted: quoted[0][1:-1], text)
    name, indexes = found.groups() if (found := re.fullmatch(r"(.*?)\s*\[([^\[\]]*)\]", word)) else (word, None)
    job: Settings = {"job": name, "each": indexes == "*"}
    if text[0] in "\"'" or not re.fullmatch("[0-9]+", name):
        job["by_name"] = True
    elif indexes and re.fullmatch("[0-9]+", indexes):
        return job | {"job": job_ref(f"{name}_{indexes}")}
    else:
        job["job"] = job_ref(name)
    return job if indexes in (None, "*") else job | {"indexes": array_indexes(indexes or "")}


def _either(tokens: list[Settings | str], depth: int) -> Clauses:
    clauses = _both(tokens, depth)
    while tokens and tokens[-1] == "||":
        tokens.pop()
        others = _both(tokens, depth)
        _check_size(len(others) * sum(map(len, clauses)) + len(clauses) * sum(map(len, others)))
        clauses = [one + other for one in clauses for other in others]
    return clauses


def _both(tokens: list[Settings | str], depth: int) -> Clauses:
    clauses = _one(tokens, depth)
    size = sum(map(len, clauses))
    while tokens and tokens[-1] == "&&":
        tokens.pop()
        clauses += (others := _one(tokens, depth))
        _check_size(size := size + sum(map(len, others)))
    return clauses


def _one(tokens: list[Settings | str], depth: int) -> Clauses:
    token = tokens.pop() if tokens else ""
    if not isinstance(token, str):
        return [[token]]
    if token == "!":
        raise Invalid("! is not supported; the opposite of done(JOB) is exit(JOB)")
    if token != "(":
        raise Invalid(f"a condition like done(42) is missing {f'before {token!r}' if token else 'at the end'}")
    if depth >= MAX_DEPTH:
        raise Invalid(f"brackets are nested more than {MAX_DEPTH} deep")
    clauses = _either(tokens, depth + 1)
    if not tokens or tokens.pop() != ")":
        raise Invalid("a closing bracket is missing")
    return clauses


def _check_size(conditions: int) -> None:
    if conditions > MAX_CONDITIONS:
        raise Invalid(
            f"it comes to more than {MAX_CONDITIONS:,} conditions; wait for an array, or for a job that waits"
        )
