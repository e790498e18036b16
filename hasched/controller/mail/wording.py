"""A letter as a message. No I/O.

A job's name is the only text of a user's in a header. It is made one line, and is encoded wherever a reader could
otherwise take it for encoded text. Addresses were checked when the letter was written.
"""

import time
from collections.abc import Sequence
from email.charset import QP, Charset
from email.header import Header
from email.mime.text import MIMEText
from email.utils import formatdate, parseaddr

from hasched.model.letters import Letter
from hasched.model.mailtypes import TIME_MARKS
from hasched.model.text import printable
from hasched.model.units import format_duration

MAX_NAME = 100
_EVENTS = {"BEGIN": "has started", "REQUEUE": "was requeued", "INVALID_DEPEND": "can never start"} | {
    kind: f"has used {mark}% of its time limit" for kind, mark in TIME_MARKS.items()
}
_ENDS = {
    "done": "is done",
    "failed": "has failed",
    "timeout": "has reached its time limit",
    "cancelled": "was cancelled",
    "lost": "was lost",
}
_UTF8 = Charset("utf-8")
_UTF8.header_encoding = _UTF8.body_encoding = QP


def message_of(letter: Letter, cluster: str, sender: str, output: Sequence[str]) -> bytes:
    name = printable(letter.name)
    event = _EVENTS.get(letter.kind) or _ENDS[letter.state]
    headline = f"{'Array' if letter.counts else 'Job'} {letter.label}{f' ({name[:MAX_NAME]})' * bool(name)} {event}"
    paragraphs = [f"{headline}.", _facts(letter, cluster), *output, f"`hasched show {letter.label}` tells more."]
    if letter.dropped:
        paragraphs.append(f"{letter.dropped:,} later mails about your jobs were dropped, since too many were waiting.")
    message = MIMEText("\n\n".join(paragraphs) + "\n", "plain", _UTF8)  # type: ignore[arg-type]
    subject = f"[{printable(cluster)[:MAX_NAME]}] {headline}"
    plain = subject.isascii() and "=?" not in subject
    message["Subject"] = subject if plain else Header(subject, _UTF8, header_name="Subject").encode()
    message["From"], message["To"], message["Date"] = sender, letter.to, formatdate(letter.time, localtime=True)
    # The same in every repeat, so that a mailbox can drop those.
    message["Message-ID"] = f"<{letter.id}.{letter.time * 1000:.0f}.hasched@{parseaddr(sender)[1].rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    message["X-Hasched-Job"], message["X-Hasched-Mail-Type"] = letter.label, letter.kind
    return message.as_bytes()


def _facts(letter: Letter, cluster: str) -> str:
    facts = {
        "Cluster": cluster,
        "Name": letter.name,
        "User": letter.user,
        "Queue": letter.queue,
        "State": letter.state,
        "Reason": letter.reason,
        "Exit code": letter.exit_code,
        "Elements": ", ".join(f"{number:,} {state}" for state, number in letter.counts.items()),
        "Hosts": letter.hosts,
        "Submitted": _moment(letter.submitted),
        "Started": letter.started and _moment(letter.started),
        "Run time": None if letter.ran_for is None else format_duration(letter.ran_for),
        "Time limit": letter.time_limit and format_duration(letter.time_limit),
    }
    return "\n".join(
        f"{name + ':':<12}{printable(str(fact))}" for name, fact in facts.items() if fact not in ("", None)
    )


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
