"""The syntax of resource requests (`-R`).

`parse` turns text into alternatives, each made of pieces (the parts of a compound request), each holding clauses. It
knows no cluster: what a word in an expression stands for is settled in `selection`. Length, nesting and the numbers of
alternatives and parts are bounded, and the parser is LALR, so any input is answered in linear time.

What a job's requests cost to compile and to try is their `weight`, which is bounded too. A plain request applies to
every part of a compound one, so the cost is a product that no bound on lengths would keep small.
"""

import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput, v_args

from hasched.model.errors import Invalid, nearest
from hasched.model.hostnames import host_count
from hasched.model.text import printable

MAX_LENGTH = 4096
MAX_TOTAL_LENGTH = 3 * MAX_LENGTH
MAX_WEIGHT = 3000
PART_WEIGHT = 8
HOSTS_A_WORD = 10
"""A quoted list of hosts weighs one more for each so many."""
MAX_DEPTH = 32
MAX_PIECES = 16
"""Alternatives in a request, and parts in a compound one."""
MAX_AMOUNT = 1e9
_SHORT = 256

CLAUSES = ("select", "rusage", "span", "order", "same", "affinity")
MEBIBYTES = {"k": 2**-10, "m": 1.0, "g": 2.0**10, "t": 2.0**20, "p": 2.0**30}

_GRAMMAR = r"""
start: body -> alone
     | compound -> alone
     | option (_OR option)* -> alternatives
option: "{" (body | compound) "}" [DELAY]
compound: counted ("+" counted)* ["+" "{" body "}"]
counted: COUNT body "}"
body: [either] clause*
?clause: _SELECT either "]" -> select
       | _RUSAGE usage ((":" | ",") usage)* "]" -> rusage
       | _SPAN setting ((":" | ",") setting)* "]" -> span
       | _ORDER index (":" index)* "]" -> order
       | _SAME WORD (":" WORD)* "]" -> same
       | _AFFINITY WORD ["(" WORD ")"] "]" -> affinity
usage: LABEL "=" WORD ["/" WORD]
setting: WORD "=" [MINUS] WORD
index: [MINUS] LABEL
?either: both (_OR both)*
?both: comparison ("&&" comparison)*
?comparison: sum | sum RELATION sum -> binary
?sum: product | sum (PLUS | MINUS) product -> binary
?product: unary | product TIMES unary -> binary
?unary: atom | (NOT | MINUS) unary -> unary
?atom: WORD -> word | QUOTED -> quoted | "(" either ")" | _DEFINED LABEL ")" -> defined

_SELECT.2: /select\s*\[/
_RUSAGE.2: /rusage\s*\[/
_SPAN.2: /span\s*\[/
_ORDER.2: /order\s*\[/
_SAME.2: /same\s*\[/
_AFFINITY.2: /affinity\s*\[/
_DEFINED.2: /defined\s*\(/
COUNT.2: /[0-9]{1,7}\s*\*\s*\{/
DELAY: /@\s*[0-9]{1,7}/
RELATION: /==|!=|<=|>=|=|<|>/
TIMES: /[*\/]/
_OR: "||"
PLUS: "+"
MINUS: "-"
NOT: "!"
WORD: /[A-Za-z0-9_.]+/
LABEL: /[A-Za-z0-9_.][A-Za-z0-9_.-]*/
QUOTED: /"[^"]*"|'[^']*'/
%ignore /\s+/
"""
_QUANTITY = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(?:([kmgtp])(?:i?b)?)?", re.IGNORECASE)
_CLAUSE_NAME = re.compile(r"""("[^"]*"|'[^']*')|\b(\w+)\s*\[""")
_AFFINITY_TEXT = re.compile(r"\baffinity\s*\[([^\]]*)\]")


class Quantity(NamedTuple):
    value: float
    sized: bool
    """It had a unit, and `value` is in MiB."""


class Expr(NamedTuple):
    """`op` is an operator, `neg`, or a leaf: `word`, `quoted` or `defined`."""

    op: str
    text: str
    """A leaf's word. For `a-b` written without spaces, all of it, since it may be one hyphenated name."""
    operands: tuple["Expr", ...]
    start: int
    end: int
    depth: int = 1
    size: int = 1
    """Its words and operators."""

    def __str__(self) -> str:
        if self.op in ("quoted", "defined"):
            return repr(self.text) if self.op == "quoted" else f"defined({self.text})"
        if self.text:
            return self.text
        shown = [f"({each})" if len(each.operands) > 1 and not each.text else str(each) for each in self.operands]
        if len(shown) == 1:
            return ("-" if self.op == "neg" else self.op) + shown[0]
        return (f" {self.op} " if self.op in ("&&", "||", "-") else self.op).join(shown)


class Rusage(NamedTuple):
    name: str
    amount: Quantity
    per: str
    """`task`, `host`, `job`, or empty for the resource's default."""


class Piece(NamedTuple):
    tasks: int | None = None
    """In a compound request. None takes the job's, or what the other parts leave of them."""
    selects: tuple[Expr, ...] = ()
    usages: tuple[Rusage, ...] = ()
    hosts: int | None = None
    tile: int | None = None
    order: tuple[tuple[str, bool], ...] = ()
    """Each index, and whether it is reversed."""
    same: tuple[str, ...] = ()
    cores: int = 0

    def over(self, base: "Piece") -> "Piece":
        """Both must hold; where they set the same thing, this one wins."""
        named = {usage.name for usage in self.usages}
        span = self if self.hosts or self.tile else base
        return Piece(
            self.tasks or base.tasks,
            base.selects + self.selects,
            tuple(usage for usage in base.usages if usage.name not in named) + self.usages,
            span.hosts,
            span.tile,
            self.order or base.order,
            tuple(dict.fromkeys(base.same + self.same)),
            self.cores or base.cores,
        )


class Alternative(NamedTuple):
    pieces: tuple[Piece, ...]
    delay: float = 0.0
    """Seconds from the submission until it is considered."""


Request = tuple[Alternative, ...]


class _Fault(Exception):
    def __init__(self, position: int | None, message: str) -> None:
        self.position, self.message = position or 0, message


def quantity(word: str) -> Quantity | None:
    if not (match := _QUANTITY.fullmatch(word)):
        return None
    unit = match[2]
    return Quantity(float(match[1]) * (MEBIBYTES[unit.lower()] if unit else 1), bool(unit))


def _whole(token: Token, digits: str | None = None) -> int:
    text = str(token) if digits is None else digits
    if not (text.isdigit() and len(text) <= 7 and 1 <= int(text) <= 1_000_000):
        raise _Fault(token.start_pos, f"expected a whole number from 1 to 1000000, not {text!r}")
    return int(text)


def _leaf(op: str, token: Token, text: str) -> Expr:
    return Expr(op, text, (), token.start_pos or 0, token.end_pos or 0)


def _node(op: str, operands: tuple[Expr, ...], text: str = "") -> Expr:
    depth = 1 + max(operand.depth for operand in operands)
    if depth > MAX_DEPTH:
        raise _Fault(operands[0].start, f"the expression is nested more than {MAX_DEPTH} deep")
    return Expr(op, text, operands, operands[0].start, operands[-1].end, depth, 1 + sum(each.size for each in operands))


@v_args(inline=True)
class _Builder(Transformer[Token, Request]):
    def word(self, token: Token) -> Expr:
        return _leaf("word", token, str(token))

    def quoted(self, token: Token) -> Expr:
        return _leaf("quoted", token, token[1:-1])._replace(size=1 + host_count(token[1:-1]) // HOSTS_A_WORD)

    def defined(self, token: Token) -> Expr:
        return _leaf("defined", token, str(token))

    def unary(self, op: Token, operand: Expr) -> Expr:
        if op == "!" and operand.op == "!" and operand.operands[0].op == "!":
            return operand.operands[0]
        return _node("neg" if op == "-" else "!", (operand,))

    def binary(self, left: Expr, op: Token, right: Expr) -> Expr:
        joined = op == "-" and left.op in ("word", "-") and left.text and right.op == "word"
        text = f"{left.text}-{right.text}" if joined and left.end + 1 == right.start else ""
        return _node("==" if op == "=" else str(op), (left, right), text)

    def either(self, *operands: Expr) -> Expr:
        return _node("||", operands)

    def both(self, *operands: Expr) -> Expr:
        return _node("&&", operands)

    def select(self, expr: Expr) -> Piece:
        terms = expr.operands if expr.op == "&&" else (expr,)
        return Piece(selects=tuple({str(term): term for term in terms}.values()))

    def usage(self, name: Token, value: Token, per: Token | None) -> Rusage:
        if name in ("duration", "decay"):
            raise _Fault(name.start_pos, f"rusage[{name}] is not supported: a reservation lasts as long as its job")
        amount = quantity(value)
        if amount is None or amount.value > MAX_AMOUNT:
            raise _Fault(value.start_pos, f"expected an amount up to {MAX_AMOUNT:.0f}, such as 2 or 4GB")
        if per is not None and per not in ("task", "host", "job"):
            raise _Fault(per.start_pos, "expected /task, /host or /job")
        return Rusage(str(name), amount, str(per or ""))

    def rusage(self, *usages: Rusage) -> Piece:
        return Piece(usages=tuple({usage.name: usage for usage in usages}.values()))

    def setting(self, name: Token, minus: Token | None, value: Token) -> Piece:
        if name not in ("hosts", "ptile"):
            raise _Fault(name.start_pos, f"span[{name}] is not supported; use span[hosts=N] or span[ptile=N]")
        if minus:
            raise _Fault(minus.start_pos, f"a negative span[{name}] is not supported; leave the clause out")
        return Piece(hosts=_whole(value)) if name == "hosts" else Piece(tile=_whole(value))

    def span(self, *settings: Piece) -> Piece:
        hosts = [each.hosts for each in settings if each.hosts]
        tiles = [each.tile for each in settings if each.tile]
        return Piece(hosts=hosts[-1] if hosts else None, tile=tiles[-1] if tiles else None)

    def index(self, minus: Token | None, name: Token) -> tuple[str, bool]:
        return str(name), minus is not None

    def order(self, *indexes: tuple[str, bool]) -> Piece:
        return Piece(order=indexes)

    def same(self, *names: Token) -> Piece:
        return Piece(same=tuple(map(str, names)))

    def affinity(self, unit: Token, count: Token | None) -> Piece:
        return Piece(cores=1 if count is None else _whole(count))

    def body(self, leading: Expr | None, *clauses: Piece) -> tuple[Piece, ...]:
        piece = Piece() if leading is None else self.select(leading)
        for clause in clauses:
            piece = clause.over(piece)
        return (piece,)

    def counted(self, count: Token, body: tuple[Piece]) -> tuple[Piece, ...]:
        return (body[0]._replace(tasks=_whole(count, count.split("*")[0].strip())),)

    def compound(self, *parts: tuple[Piece] | None) -> tuple[Piece, ...]:
        pieces = tuple(part[0] for part in parts if part)
        if len(pieces) > MAX_PIECES:
            raise _Fault(0, f"a compound request has at most {MAX_PIECES} parts")
        return pieces

    def option(self, pieces: tuple[Piece, ...], delay: Token | None) -> Alternative:
        return Alternative(pieces, 60.0 * int(delay[1:].strip()) if delay else 0.0)

    def alone(self, pieces: tuple[Piece, ...]) -> Request:
        return (Alternative(pieces),)

    def alternatives(self, *options: Alternative) -> Request:
        if len(options) > MAX_PIECES:
            raise _Fault(0, f"a request has at most {MAX_PIECES} alternatives")
        return options


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", transformer=_Builder())


def _screen(text: str) -> None:
    """Refuses deep nesting, and names the clauses that LSF has and this language lacks."""
    depth = 0
    for position, char in enumerate(text):
        depth += (char in "({") - (char in ")}")
        if depth > MAX_DEPTH:
            raise _Fault(position, f"brackets are nested more than {MAX_DEPTH} deep")
    for match in _CLAUSE_NAME.finditer(text):
        if match[2] and match[2] not in CLAUSES:
            raise _Fault(match.start(), f"the clause {match[2]}[] is not supported; {nearest(match[2], CLAUSES)}")
    for match in _AFFINITY_TEXT.finditer(text):
        if not re.fullmatch(r"core(\(\w*\))?", "".join(match[1].split())):
            raise _Fault(match.start(1), f"affinity[{printable(match[1])}] is not supported; use affinity[core(N)]")


def _syntax_fault(text: str, error: UnexpectedInput) -> _Fault:
    token = getattr(error, "token", None)
    if token is not None and token.type == "$END":
        return _Fault(len(text.rstrip()), "it ends too early; is a value or a closing bracket missing?")
    position = error.pos_in_stream or 0
    return _Fault(position, f"unexpected {str(token or text[position])[:40]!r}")


def parse(text: str) -> Request:
    """Raises `Invalid`, with the column, for anything but a well-formed request."""
    return (_parse_short if len(text) <= _SHORT else _parse_long)(text)


def _parse(text: str) -> Request:
    if len(text) > MAX_LENGTH:
        raise Invalid(f"a resource request has at most {MAX_LENGTH} characters, and this one has {len(text)}")
    try:
        _screen(text)
        request: Any = _parser().parse(text)
    except UnexpectedInput as error:
        fault = _syntax_fault(text, error)
    except _Fault as error:
        fault = error
    else:
        return tuple(request)
    first = max(0, fault.position - 60)
    before, after = printable(text[first : fault.position]), printable(text[fault.position : fault.position + 40])
    raise Invalid(
        f"bad resource request at column {fault.position + 1}: {fault.message}\n"
        f"  {before}{after}\n  {' ' * len(before)}^"
    )


# A long request takes most of a megabyte once it is parsed.
_parse_short, _parse_long = lru_cache(maxsize=1024)(_parse), lru_cache(maxsize=16)(_parse)


def weight(request: Request) -> int:
    """Each part counts, with the words and operators of its clauses."""
    return sum(
        PART_WEIGHT + sum(term.size for term in piece.selects) + 3 * len((*piece.usages, *piece.order, *piece.same))
        for alternative in request
        for piece in alternative.pieces
    )


def combine(texts: tuple[str, ...]) -> Request:
    """Several requests as one. Later ones override earlier ones, and plain ones apply to every part of another."""
    if (length := sum(map(len, texts))) > MAX_TOTAL_LENGTH:
        raise Invalid(f"a job's requests have at most {MAX_TOTAL_LENGTH:,} characters in all, not {length:,}")
    combined: Request = (Alternative((Piece(),)),)
    for text in texts:
        request = parse(text)
        if _plain(request):
            over = request[0].pieces[0]
            combined = tuple(each._replace(pieces=tuple(over.over(p) for p in each.pieces)) for each in combined)
        elif _plain(combined):
            base = combined[0].pieces[0]
            combined = tuple(each._replace(pieces=tuple(p.over(base) for p in each.pieces)) for each in request)
        else:
            raise Invalid("only one of a job's requests, its queue's included, may be compound or have alternatives")
        if (cost := weight(combined)) > MAX_WEIGHT:
            raise Invalid(
                f"the requests are too costly to try: over all their parts and alternatives they weigh {cost:,}, and "
                f"{MAX_WEIGHT:,} is the most; use fewer terms or parts, and a tag or --only-hosts for a list of hosts"
            )
    return combined


def _plain(request: Request) -> bool:
    first = request[0]
    return len(request) == len(first.pieces) == 1 and first.pieces[0].tasks is None and not first.delay
