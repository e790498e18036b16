"""What a site's submit rule implements, and how one is put to a job. The leader and the simulator share this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from hasched.model.errors import Invalid, nearest
from hasched.model.jobs import JobSpec, Needs

MAX_MESSAGE = 1000
MAX_MESSAGES = 10
AMENDABLE = frozenset(
    {*Needs.__struct_fields__, "queue", "project", "time_limit", "begin", "estimate", "priority", "name", "comment"}
    | {"retries", "on_lost", "mail_user", "mail_type", "stdout", "stderr"}
)
"""An update can change each of these, so a rule means the same for both."""


class Question(Struct, frozen=True):
    job: JobSpec
    user: str
    admin: bool = False
    before: JobSpec | None = None


class Ruling(Struct, frozen=True, omit_defaults=True):
    changes: dict[str, Any] = {}
    messages: tuple[str, ...] = ()
    refusal: str = ""
    failure: str = ""
    """The rule itself is at fault."""


def amended(spec: JobSpec, changes: Mapping[str, object]) -> JobSpec:
    chosen = {"on_lost_fallback": ""} if "on_lost" in changes else {}
    return msgspec.convert(msgspec.to_builtins(spec) | dict(changes) | chosen, JobSpec) if changes else spec


class Review:
    """One job before one rule."""

    def __init__(self, question: Question) -> None:
        self.job = question.job
        """As its user asked for it, with its queue and project settled. It shows each amendment at once."""
        self.user = question.user
        self.admin = question.admin
        """The request is an admin's."""
        self.before = question.before
        """For an update, the job as it is now."""
        self.changes: dict[str, object] = {}
        self.messages: list[str] = []

    def amend(self, **changes: object) -> None:
        for name in changes:
            if name not in AMENDABLE:
                raise TypeError(f"a rule cannot amend {name!r}; {nearest(name, AMENDABLE)}")
        self.job = amended(self.job, changes)
        self.changes |= {name: getattr(self.job, name) for name in changes}

    def tell(self, message: str) -> None:
        """Shows the user a line."""
        self.messages.append(str(message))


class SubmitRule(ABC):
    def __init__(self, options: Mapping[str, object]) -> None:
        """Raise `Invalid` to refuse the options."""
        self.options = options

    @abstractmethod
    def review(self, review: Review) -> None:
        """Raise `Invalid` to refuse the job, with a message for its user."""


def one_line(text: object) -> str:
    return "".join(each if each.isprintable() else " " for each in str(text)[:MAX_MESSAGE])


def ruling_of(rule: SubmitRule, question: Question) -> Ruling:
    """Raises whatever a faulty rule does. A user is told of every change, by the rule or else here."""
    review = Review(question)
    try:
        rule.review(review)
    except Invalid as error:
        return Ruling(refusal=one_line(error) or "it gives no reason")
    changes = {name: value for name, value in review.changes.items() if value != getattr(question.job, name)}
    plain = [f"it has set {', '.join(f'{name} to {value!r}' for name, value in changes.items())}"] if changes else []
    return Ruling(changes, tuple(map(one_line, review.messages[:MAX_MESSAGES] or plain)))
