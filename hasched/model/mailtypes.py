"""What `--mail-type` and `--mail-user` mean. Standard library only, and quick to import.

Both are stored as they were given, since receivers of notifications may read them in their own way.
"""

import re

TIME_MARKS = {"TIME_LIMIT_50": 50, "TIME_LIMIT_80": 80, "TIME_LIMIT_90": 90}
_ALL = ("BEGIN", "END", "FAIL", "REQUEUE", "INVALID_DEPEND", "STAGE_OUT")
TYPES = ("NONE", "ALL", *_ALL, "TIME_LIMIT", *TIME_MARKS, "ARRAY_TASKS")
MAX_RECIPIENTS = 10

DOMAIN = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,62}\.[A-Za-z0-9])*[A-Za-z0-9-]{0,62}"
# Without % and !, by which some servers pass mail on to another domain.
ADDRESS = rf"[A-Za-z0-9_][A-Za-z0-9_'+=-]*(?:\.[A-Za-z0-9_'+=-]+)*(?:@{DOMAIN})?"


def words_in(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\s,;]+", text)))


def types_in(mail_type: str) -> set[str]:
    """The known ones, with `ALL` spelled out."""
    words = set(words_in(mail_type.upper())).intersection(TYPES)
    if "NONE" in words:
        return set()
    return words.union(_ALL) - {"ALL"} if "ALL" in words else words


def is_address(word: str) -> bool:
    """It may lack a domain. Nothing that passes can end a header or an SMTP command, or be read as encoded text."""
    return len(word) <= 254 and re.fullmatch(ADDRESS, word) is not None
