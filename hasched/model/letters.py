"""Mail to a job's owner: which a job asks for, where it goes, and the record that waits to be sent."""

from collections.abc import Iterator

from hasched.model.config import Config, Mail
from hasched.model.errors import nearest
from hasched.model.jobs import JobSpec, JobState, Record
from hasched.model.mailtypes import MAX_RECIPIENTS, TYPES, is_address, types_in, words_in


class Letter(Record, frozen=True):
    """One mail to one address, with the job as it was then. Its output is read only when it is sent."""

    id: int
    time: float
    user: str
    to: str
    kind: str
    """One of `mailtypes.TYPES`."""
    label: str
    """The job's id, or an element's `ARRAY_INDEX`."""
    state: JobState
    name: str = ""
    queue: str = ""
    reason: str = ""
    exit_code: int | None = None
    hosts: str = ""
    submitted: float = 0.0
    started: float | None = None
    ran_for: float | None = None
    time_limit: float | None = None
    counts: dict[JobState, int] = {}
    """Of an array's elements."""
    output_of: tuple[int, int] | None = None
    """The job and the attempt that failed."""
    dropped: int = 0
    """How many later ones of this user found no room."""


def asked_types(spec: JobSpec) -> set[str]:
    """An address alone asks for nothing in Slurm, and in LSF for a report only where no file takes the output."""
    if spec.mail_type or not spec.mail_user or spec.flavor == "slurm" or (spec.flavor == "lsf" and spec.stdout):
        return types_in(spec.mail_type)
    return {"END"}


def recipients(spec: JobSpec, user: str, mail: Mail) -> list[str]:
    named = (words_in(spec.mail_user) or [user])[:MAX_RECIPIENTS]
    whole = (word if "@" in word or not mail.domain else f"{word}@{mail.domain}" for word in named)
    return [address for address in dict.fromkeys(whole) if not _objection(address, mail)]


def _objection(address: str, mail: Mail) -> str:
    if not is_address(address):
        return "it is no mail address"
    domain = address.partition("@")[2].lower()
    if domain and mail.only_domains and domain not in map(str.lower, (mail.domain, *mail.only_domains)):
        return f"this cluster sends mail only to {', '.join(mail.only_domains)}"
    return ""


def mail_warnings(spec: JobSpec, user: str, config: Config) -> Iterator[str]:
    """Why a job will not get the mail that it asks for."""
    if not config.mail.server:
        if not config.notify and asked_types(spec):
            yield "no mail is sent, since the cluster's config has no [mail] server and no receiver of notifications"
        return
    for word in words_in(spec.mail_type.upper()):
        if word not in TYPES:
            yield f"{word!r} is no mail type, and is ignored; {nearest(word, TYPES)}"
    named = words_in(spec.mail_user) or [user]
    for word in named[:MAX_RECIPIENTS] if asked_types(spec) else ():
        if why := _objection(word, config.mail):
            yield f"no mail goes to {word!r}: {why}"
    if len(named) > MAX_RECIPIENTS:
        yield f"mail goes only to the first {MAX_RECIPIENTS} addresses"
