"""The one error for bad input. It needs only the standard library, so the submit path can use it."""

from collections.abc import Iterable


class Invalid(ValueError):
    """Input that cannot be used. The message names the cause and, where there is one, the fix."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The tail of an error message: the closest valid word, else the first few of them."""
    import difflib  # Only failures pay for the import.

    known = sorted(choices)
    if close := difflib.get_close_matches(word[:256], known, n=1):
        return f"did you mean {close[0]!r}?"
    if not known:
        return "none is defined"
    return "choose from " + ", ".join(known[:12]) + (", ..." if len(known) > 12 else "")
