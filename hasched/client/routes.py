"""Every route that the client calls, with the types of its query string, its body and its answer.

    job = routes.JOB.at(42).call(transport)
    routes.DRAIN.call(transport, {"names": ["n07"], "reason": "bad fan"})

No path is spelled anywhere else on the client's side, and a test holds this table to the controller's. The types are
for the type checker alone: nothing imports them at run time, so that `hasched submit` stays quick to start.
"""

from __future__ import annotations

import re
from types import GenericAlias

from hasched.client.config import Endpoint
from hasched.client.http import Response, quote
from hasched.client.transport import HEALTH_PATH, Transport, decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Generic, Self, TypeVar

    from hasched.client import answers, requests

    Q = TypeVar("Q", bound=Mapping[str, object] | None)
    B = TypeVar("B")
    A = TypeVar("A")

    class _Generic(Generic[Q, B, A]): ...

else:

    class _Generic:
        __class_getitem__ = classmethod(GenericAlias)


class Route(_Generic["Q", "B", "A"]):
    """`Route[query, body, answer]`, where None is none and `bytes` is anything but JSON.

    A route that `reads` changes nothing though it is no GET, and so takes no request key.
    """

    def __init__(self, method: str, path: str, *, reads: bool = False) -> None:
        self.method, self.path, self.reads = method, path, reads

    def at(self, *values: int | str) -> Self:
        """With the parameters of its path filled in."""
        path = re.sub(r"\{\w+\}", "{}", self.path).format(*(quote(str(value)) for value in values))
        return type(self)(self.method, path, reads=self.reads)

    def call(
        self,
        transport: Transport,
        body: B | None = None,
        *,
        query: Q | None = None,
        key: str | None = None,
        timeout: float | None = None,
        patience: float | None = None,
    ) -> A:
        """The decoded answer. See `Transport.json` for the rest."""
        key = "" if self.reads else key
        answer: A = transport.json(self.method, self.path, body, query, key, timeout, patience)
        return answer

    def read(self, transport: Transport, query: Q, *, timeout: float, patience: float | None) -> Response:
        """For an answer of bytes, with its facts in headers."""
        return transport.raw(self.method, self.path, None, query, None, timeout, patience)

    def ask(self, transport: Transport, endpoint: Endpoint, timeout: float) -> tuple[int, A]:
        """The status and the answer of one controller. See `Transport.ask`."""
        response = transport.ask(endpoint, self.path, timeout)
        return response.status, decode(response)


SUBMIT: Route[requests.SubmitQuery, bytes, answers.Submitted] = Route("POST", "/v1/jobs")
JOBS: Route[requests.JobsQuery, None, answers.JobPage] = Route("GET", "/v1/jobs")
HISTORY: Route[requests.JobsQuery, None, answers.JobPage] = Route("GET", "/v1/history")
WAIT: Route[None, requests.WaitRequest, answers.Waited] = Route("POST", "/v1/jobs/wait", reads=True)
CONTROL: Route[None, requests.ControlRequest, answers.Controlled] = Route("POST", "/v1/jobs/{action}")
JOB: Route[None, None, answers.JobDetail] = Route("GET", "/v1/jobs/{id}")
UPDATE: Route[None, requests.UpdateRequest, answers.UpdatedJob] = Route("PATCH", "/v1/jobs/{id}")
WHY: Route[None, None, answers.WhyView] = Route("GET", "/v1/jobs/{id}/why")
SCRIPT: Route[None, None, answers.ScriptView] = Route("GET", "/v1/jobs/{id}/script")
HOSTS: Route[requests.HostsQuery, None, answers.Placement] = Route("GET", "/v1/jobs/{id}/hosts")
LOGS: Route[requests.LogsQuery, None, bytes] = Route("GET", "/v1/jobs/{id}/logs")

_STEP = "/v1/jobs/{id}/steps/{step}"
STEP: Route[requests.Where, requests.StepSpec, answers.StepView] = Route("PUT", _STEP, reads=True)
STEP_OUTPUT: Route[requests.OutputQuery, None, bytes] = Route("GET", f"{_STEP}/output")
STEP_INPUT: Route[requests.InputQuery, bytes, answers.StepView] = Route("POST", f"{_STEP}/input", reads=True)
STEP_CONTROL: Route[requests.Where, requests.StepControl, answers.StepView] = Route(
    "POST", f"{_STEP}/control", reads=True
)

HEALTH: Route[None, None, answers.Health] = Route("GET", HEALTH_PATH)
READY: Route[None, None, answers.Health] = Route("GET", "/readyz")
STATUS: Route[None, None, answers.Status] = Route("GET", "/v1/status")
TRANSFER: Route[None, requests.TransferRequest, answers.Transferred] = Route("POST", "/v1/leader/transfer")
EVENTS: Route[requests.EventsQuery, None, bytes] = Route("GET", "/v1/events")
USAGE: Route[requests.UsageQuery, None, answers.UsageReport] = Route("GET", "/v1/usage")
BACKUP: Route[None, None, bytes] = Route("GET", "/v1/backup")
RECORDING: Route[None, None, bytes] = Route("GET", "/v1/recording")

QUEUES: Route[None, None, answers.Queues] = Route("GET", "/v1/queues")
LIMITS: Route[None, None, answers.Limits] = Route("GET", "/v1/limits")
RESOURCES: Route[None, None, answers.Resources] = Route("GET", "/v1/resources")
WORKERS: Route[None, None, answers.Workers] = Route("GET", "/v1/workers")
DRAIN: Route[None, requests.DrainRequest, answers.Acknowledged] = Route("POST", "/v1/workers/drain")
UNDRAIN: Route[None, requests.DrainRequest, answers.Acknowledged] = Route("POST", "/v1/workers/resume")
REMOVE_WORKER: Route[None, None, answers.Acknowledged] = Route("DELETE", "/v1/workers/{name}")
REVOKE_WORKER: Route[None, None, answers.Acknowledged] = Route("POST", "/v1/workers/{name}/revoke")
RESERVATIONS: Route[None, None, answers.Reservations] = Route("GET", "/v1/reservations")
RESERVE: Route[None, requests.ReservationRequest, answers.ReservationView] = Route("POST", "/v1/reservations")
UNRESERVE: Route[None, None, answers.Acknowledged] = Route("DELETE", "/v1/reservations/{name}")

CONFIG: Route[requests.ConfigQuery, None, answers.ConfigView] = Route("GET", "/v1/config")
CONFIG_HISTORY: Route[None, None, answers.ConfigHistory] = Route("GET", "/v1/config/history")
CHECK_CONFIG: Route[None, requests.ConfigRequest, answers.ConfigResult] = Route("POST", "/v1/config/check", reads=True)
APPLY_CONFIG: Route[None, requests.ConfigRequest, answers.ConfigResult] = Route("PUT", "/v1/config")
ROLLBACK: Route[None, requests.RollbackRequest, answers.ConfigResult] = Route("POST", "/v1/config/rollback")

WHOAMI: Route[None, None, answers.WhoAmI] = Route("GET", "/v1/whoami")
TOKENS: Route[None, None, answers.Tokens] = Route("GET", "/v1/tokens")
CREATE_TOKEN: Route[None, requests.TokenRequest, answers.NewToken] = Route("POST", "/v1/tokens")
REVOKE_TOKEN: Route[None, None, answers.Acknowledged] = Route("DELETE", "/v1/tokens/{token}")
AUDIT: Route[requests.PageQuery, None, answers.AuditPage] = Route("GET", "/v1/audit")
TRUST: Route[requests.TrustQuery, None, answers.Trust] = Route("GET", "/v1/join")
JOIN: Route[None, requests.JoinRequest, answers.Certified] = Route("POST", "/v1/join")
RENEW: Route[None, requests.RenewRequest, answers.Certified] = Route("POST", "/v1/renew")
