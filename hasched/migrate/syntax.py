"""Cuts Slurm's files into settings, each of which knows its file and line. This is the import's only I/O.

In slurm.conf a line holds any number of `Key=Value`. A key such as `NodeName` opens a record, which takes the rest of
the line. In gres.conf every line is a record. A dump of sacctmgr has lines like `User - 'ada':Fairshare=2`.
"""

import glob
import re
import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hasched.migrate.keys import KNOWN
from hasched.migrate.notes import Fate, Ledger, Record, Setting
from hasched.model.errors import Invalid
from hasched.model.text import decode_file

MAX_BYTES = 16 << 20
MAX_FILES = 1000
MAX_DEPTH = 16

_HEADS = ("nodename", "partitionname", "nodeset", "downnodes", "frontendname")
_SYNONYMS = {"feature": "features", "procs": "cpus", "shared": "oversubscribe"}
_KEY = re.compile(r"([A-Za-z][\w.]{0,63})\s*=")
_VALUE = re.compile(r""""([^"]*)"|'([^']*)'|((?:\S|(?<=,)\s++(?!\w+=))*+)""")
_BLANKS, _WORD = re.compile(r"\s*"), re.compile(r"\S+")
_INCLUDE = re.compile(r"\s*include\s+(?!=)(\S.*)", re.IGNORECASE)
_TITLE = re.compile(r"(?:sacctmgr:)?\s*(cluster|parent|account|user|qos)\s*-\s*(.*)", re.IGNORECASE)
# A bare colon is also part of a GPU's type in a list such as `cpu=4,gres/gpu:a100=2`.
_FIELD = re.compile(r"""(?:'[^']*'|"[^"]*"|(?<=gres/)\w+:(?=[\w.-]+=)|[^:])++""")


@dataclass
class Files:
    settings: Record = field(default_factory=dict)
    """Those of the whole cluster."""
    records: list[tuple[Setting, Record]] = field(default_factory=list)
    """Each with the setting that opens it."""

    def of(self, scope: str) -> Iterator[tuple[Setting, Record]]:
        """With what the `DEFAULT` records above each one supply."""
        defaults: Record = {}
        for head, record in self.records:
            if head.scope == scope and head.value.lower() == "default" and scope in ("nodename", "partitionname"):
                defaults = defaults | record
            elif head.scope == scope:
                yield head, defaults | record


def looks_like_slurm_conf(text: str) -> bool:
    return bool(re.search(r"^[ \t]*((nodename|partitionname|clustername)\s*=|include[ \t]+[^=\s])", text, re.I | re.M))


class Reader:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._bytes = self._files = 0
        self.files = Files()

    def read(self, path: Path, scope: str = "") -> None:
        """With a `scope`, every line is a record of that kind."""
        self._read(path, scope, path.parent, ())

    def _text(self, path: Path) -> str:
        piped = str(path) == "-"
        with open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as file:
            data = file.read(MAX_BYTES + 1)
        self._bytes, self._files = self._bytes + len(data), self._files + 1
        if self._bytes > MAX_BYTES or self._files > MAX_FILES:
            raise Invalid(f"{path}: an import reads at most {MAX_FILES:,} files and {MAX_BYTES >> 20} MiB in all")
        if "\0" in (text := decode_file(data, str(path))):
            raise Invalid(f"{path} is not a text file; save it as UTF-8")
        return text

    def _read(self, path: Path, scope: str, folder: Path, trail: tuple[Path, ...]) -> None:
        for text, first, starts in _logical_lines(self._text(path)):
            if included := _INCLUDE.match(text):
                setting = self._ledger.enter(str(path), first, "", "Include", included[1].strip().strip("\"'"))
                self._include(setting, scope, folder, (*trail, path.resolve()))
                continue
            record, kind = self.files.settings, ""
            for offset, key, value in _pairs(text):
                opens = bool(key) and (not kind if scope else key.lower() in _HEADS)
                kind = (scope or key.lower()) if opens else kind
                setting = self._ledger.enter(str(path), first + bisect_right(starts, offset), kind, key, value)
                if opens:
                    self.files.records.append((setting, record := {}))
                if not key:
                    self._ledger.note(Fate.UNREADABLE, 'write Key=Value, with a value that has blanks in ""', setting)
                elif opens and not scope and value.lower() == "default":
                    self._ledger.carried(setting)
                else:
                    record[setting.name if scope else _SYNONYMS.get(setting.name, setting.name)] = setting

    def _include(self, setting: Setting, scope: str, folder: Path, trail: tuple[Path, ...]) -> None:
        cluster = self.files.settings.get("clustername")
        wanted = Path(setting.value.replace("%c", cluster.value.lower()) if cluster else setting.value)
        # Files that were copied off the cluster are no longer where an absolute path says.
        tails = [Path(*wanted.parts[start:]) for start in range(1, min(len(wanted.parts), MAX_DEPTH))]
        places = [wanted, Path(setting.file).parent.absolute() / wanted, *(tails if wanted.is_absolute() else ())]
        found = next(filter(None, (glob.glob(str(place), root_dir=folder) for place in places)), [])
        if not found:
            self._ledger.note(
                Fate.UNREADABLE, f"there is no such file; copy it into {folder}, and import again", setting
            )
        self._ledger.carried(setting)
        for path in (folder / each for each in sorted(found)):
            if path.resolve() in trail or len(trail) >= MAX_DEPTH:
                problem = f"the files include each other in a loop, or over {MAX_DEPTH} deep; remove this line"
                self._ledger.note(Fate.UNREADABLE, problem, setting)
            elif not path.is_file():
                self._ledger.note(Fate.UNREADABLE, f"{path} is not a plain file; name one", setting)
            else:
                self._read(path, scope, folder, trail)

    def read_dump(self, path: Path) -> None:
        before = len(self.files.records)
        for line, text in enumerate(self._text(path).split("\n"), start=1):
            text = re.sub(r"""('[^']*'|"[^"]*")|#.*""", r"\1", text).strip()
            if (found := _TITLE.match(text)) and (fields := _FIELD.findall(found[2])):
                scope = found[1].lower()
                head = self._ledger.enter(str(path), line, scope, found[1], _bare(fields[0]))
                self.files.records.append((head, record := {}))
                for key, _, value in (each.strip().partition("=") for each in fields[1:] if each.strip()):
                    # `QOS+=a` is `QOS=+a`.
                    sign, value = key[-1:] if key[-1:] in "+-" else "", _bare(value)
                    value = ",".join(sign + word for word in value.split(",")) if sign else value
                    setting = self._ledger.enter(str(path), line, scope, key.rstrip("+- "), value)
                    record[setting.name] = setting
            elif text:
                setting = self._ledger.enter(str(path), line, "", "", text)
                self._ledger.note(Fate.UNREADABLE, "start it with Cluster, Parent, Account, User or QOS", setting)
        if len(self.files.records) == before:
            raise Invalid(f"{path} is no dump of accounts; write one with 'sacctmgr dump CLUSTER file=accounts.cfg'")


def _bare(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def _logical_lines(text: str) -> Iterator[tuple[str, int, list[int]]]:
    """Each without comments, with the number of its first line and the offsets at which the further ones start."""
    parts: list[str] = []
    starts: list[int] = []
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        kept = re.split(r"(?<!\\)#", line, maxsplit=1)[0].rstrip()
        goes_on = kept.endswith("\\") or (bool(parts) and not kept and line.rstrip().endswith("\\"))
        parts.append(kept.removesuffix("\\").replace("\\#", "#"))
        if goes_on:
            starts.append(len(parts[-1]) + (starts[-1] if starts else 0))
        else:
            yield "".join(parts), number - len(starts), starts
            parts, starts = [], []


def _pairs(text: str) -> Iterator[tuple[int, str, str]]:
    """Offset, key and value. Words that belong to no key come with an empty one."""

    def past_blanks(at: int) -> int:
        return found.end() if (found := _BLANKS.match(text, at)) else at

    at = past_blanks(0)
    while at < len(text):
        start = at
        if key := _KEY.match(text, at):
            at = past_blanks(key.end())
            following = _KEY.match(text, at) if at > key.end() else None
            value = None if following and following[1].lower() in KNOWN else _VALUE.match(text, at)
            yield start, key[1], "".join(filter(None, value.groups())) if value else ""
            at = past_blanks(value.end()) if value else at
            continue
        while not _KEY.match(text, at) and (word := _WORD.match(text, at)):
            at = past_blanks(word.end())
        yield start, "", text[start:at].strip()
