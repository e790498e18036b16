"""Request keys: what each keyed call answered, so that a retry gets the same answer and changes nothing.

There may be millions, so they are packed as lines of text into pages, which expire whole. A line is the hash of the
user and key, the hash of the request, and the result: `FIRST+COUNT` for a run of ids, else JSON. Age is on the log's
summed clock. A key is never dropped in its first ten minutes: a user whose part of the room is full is refused.

Each page has an owner, but for those of the levels at which users did not share the room, whose owner is empty.
"""

from functools import lru_cache
from hashlib import blake2b
from itertools import islice

import msgspec
from msgspec.structs import replace
from sortedcontainers import SortedList

from hasched.model.commands import Done, Refusal, RequestKey, Result
from hasched.state.holdings import Holdings
from hasched.state.rows import KeyPage

LIFETIME = 600.0
LASTING_LIFETIME = 86_400.0
MAX_BYTES = 160 * 2**20
"""A submit's line takes about 55 bytes."""
MAX_LASTING_BYTES = 48 * 2**20
"""Above this, the oldest lasting keys of the user who has most go before their day is over."""
PAGE_BYTES = 4096
PAGE_SECONDS = 5.0
PAGE_OVERHEAD = 200
"""Users have pages of their own, so many have only a line."""

_NAME_CHARS = 30
_DIGEST_CHARS = 12
_MAX_REASONS = 8
# Growing one dict of millions would hold the controller's loop.
_SHARDS = 256
_RESULT: msgspec.json.Decoder[Result] = msgspec.json.Decoder(Result)


def _hash(text: str, chars: int) -> str:
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=chars // 2).hexdigest()


@lru_cache(maxsize=1)
def _name(user: str, key: str) -> str:
    """Each call asks twice: to look its key up, and to remember it."""
    return _hash(f"{len(user)}:{user}{key}", _NAME_CHARS)


def line_for(user: str, key: RequestKey, result: Result) -> str:
    run = isinstance(result, Done) and result.ids and result == _run(result.ids[0], len(result.ids))
    if run and isinstance(result, Done):
        answer = f"{result.ids[0]}+{len(result.ids)}"
    else:
        answer = msgspec.json.encode(result).decode()
    return f"{_name(user, key.key)} {_hash(key.digest, _DIGEST_CHARS)} {answer}\n"


def abridged(result: Done) -> Done:
    """Whole, a few thousand bulk answers would fill the room.

    Keeps the count, the first id, and the first job skipped for each reason, by which a client tells a failure.
    """
    firsts: dict[str, int] = {}
    for id_, why in result.skipped.items():
        firsts.setdefault(why, id_)
    return replace(result, ids=result.ids[:1], skipped={id_: why for why, id_ in islice(firsts.items(), _MAX_REASONS)})


def _run(first: int, count: int) -> Done:
    return Done(ids=tuple(range(first, first + count)), count=count)


class KeyIndex:
    """Finds the page of a key, and knows which page expires next."""

    def __init__(self, pages: dict[int, KeyPage]) -> None:
        self._pages = pages
        self._shards: dict[int, dict[int, int]] = {}
        self._order: dict[bool, SortedList[int]] = {False: SortedList(), True: SortedList()}
        """The pages of passing and of lasting keys, oldest first."""
        self._owned: dict[tuple[str, bool], SortedList[int]] = {}
        self._held, self._held_lasting = Holdings(), Holdings()

    def find(self, user: str, key: RequestKey) -> Result | None:
        name = _name(user, key.key)
        number = int(name, 16)
        page = self._shards.get(number % _SHARDS, {}).get(number)
        if page is None:
            return None
        line = ("\n" + self._pages[page].lines).partition(f"\n{name} ")[2].partition("\n")[0]
        digest, _, answer = line.partition(" ")
        if digest != _hash(key.digest, _DIGEST_CHARS):
            return Refusal("conflict", f"the key {key.key[:80]!r} was used for another request; choose a new key")
        return _RESULT.decode(answer) if answer.startswith("{") else _run(*map(int, answer.split("+")))

    def is_full(self, owner: str) -> bool:
        return not self._held.allows(owner, MAX_BYTES) if owner else self._held.total >= MAX_BYTES

    def is_crowded(self, owner: str) -> bool:
        return self._held.total >= MAX_BYTES // 2 and (not owner or self._held.of(owner) >= MAX_BYTES // 100)

    def open_page(self, owner: str, lasting: bool, clock: float) -> int | None:
        """The page that can take one more key."""
        if not (owned := self._owned.get((owner, lasting))):
            return None
        page = self._pages[owned[-1]]
        return owned[-1] if len(page.lines) < PAGE_BYTES and clock < page.opened + PAGE_SECONDS else None

    def expired_page(self, clock: float) -> int | None:
        oldest = [(self._order[False], LIFETIME), (self._order[True], LASTING_LIFETIME)]
        if self._held_lasting.total > MAX_LASTING_BYTES:
            _, owner = max((size, name) for name, size in self._held_lasting.by_user.items())
            oldest.append((self._owned[owner, True], LIFETIME))
        for order, lifetime in oldest:
            if order and clock >= self._pages[order[0]].opened + PAGE_SECONDS + lifetime:
                return int(order[0])
        return None

    def update(self, number: int, old: KeyPage | None, new: KeyPage | None) -> None:
        """A page changes only at its end."""
        page = new or old
        assert page is not None
        was, now = old.lines if old else "", new.lines if new else ""
        growth = len(now) - len(was) + (PAGE_OVERHEAD * ((old is None) - (new is None)) if page.user else 0)
        self._held.add(page.user, growth)
        if page.lasting:
            self._held_lasting.add(page.user, growth)
        if len(now) > len(was):
            for name in _names(now[len(was) :]):
                self._shards.setdefault(name % _SHARDS, {})[name] = number
        else:
            for name in _names(was[len(now) :]):
                del self._shards[name % _SHARDS][name]
        if old is None:
            self._order[page.lasting].add(number)
            self._owned.setdefault((page.user, page.lasting), SortedList()).add(number)
        elif new is None:
            self._order[page.lasting].remove(number)
            self._owned[page.user, page.lasting].remove(number)
            if not self._owned[page.user, page.lasting]:
                del self._owned[page.user, page.lasting]

    def contents(self) -> object:
        """For comparing two indexes."""
        names = {name: page for shard in self._shards.values() for name, page in shard.items()}
        return self._order, self._owned, self._held, self._held_lasting, names


def _names(lines: str) -> list[int]:
    return [int(line[:_NAME_CHARS], 16) for line in lines.split("\n")[:-1]]
